#include "base/hex.h"

#include <stdlib.h>
#include <string.h>

void hx_hex_format(const uint8_t *bytes, size_t size, char *text_out)
{
    static const char digits[] = "0123456789abcdef";
    for (size_t i = 0; i < size; i++) {
        text_out[2 * i] = digits[bytes[i] >> 4];
        text_out[2 * i + 1] = digits[bytes[i] & 15];
    }
    text_out[2 * size] = '\0';
}

bool hx_hex_parse(const char *text, size_t size, uint8_t *bytes_out)
{
    if (strspn(text, "0123456789abcdefABCDEF") != 2 * size || text[2 * size])
        return false;
    for (size_t i = 0; i < size; i++)
        bytes_out[i] = (uint8_t)strtoul((char[]){text[2 * i], text[2 * i + 1], '\0'}, NULL, 16);
    return true;
}
