/* Digests as text. */
#ifndef HX_BASE_HEX_H
#define HX_BASE_HEX_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Writes 2 * `size` lower-case digits and a NUL. */
void hx_hex_format(const uint8_t *bytes, size_t size, char *text_out);
/* False unless `text` is exactly 2 * `size` digits. */
bool hx_hex_parse(const char *text, size_t size, uint8_t *bytes_out);

#endif
