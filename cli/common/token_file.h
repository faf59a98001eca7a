/* Reads token ids from a JSON file: an array, or an object whose `token_ids` is one. Any thread. */
#ifndef HX_CLI_COMMON_TOKEN_FILE_H
#define HX_CLI_COMMON_TOKEN_FILE_H

#include "helixkv/status.h"

#include <stddef.h>
#include <stdint.h>

/* The list may be empty. The caller frees it. */
hx_status hx_token_file_read(const char *path, uint32_t **tokens_out, size_t *count_out);

#endif
