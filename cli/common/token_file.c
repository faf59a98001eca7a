#include "cli/common/token_file.h"

#include "base/error.h"
#include "base/file.h"
#include "kvstore/schema/spec.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MAX_FILE_BYTES (256 * HX_MIB)
#define EXPECTED "expected a JSON array of token ids, like [1, 2, 3], or an object with \"token_ids\""

static hx_status parse_json(const char *path, const char *bytes, size_t size, json_t **root_out)
{
    if (!strncmp(bytes, "\xff\xfe", 2) || !strncmp(bytes, "\xfe\xff", 2))
        return HX_FAIL(HX_INVALID, "%s is UTF-16; save it as UTF-8", path);
    size_t bom_bytes = strncmp(bytes, "\xef\xbb\xbf", 3) ? 0 : 3;
    /* As reals, ids too large for Jansson's integers get the same message as other bad ids. */
    size_t flags = JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES;
    json_error_t error;
    *root_out = json_loadb(bytes + bom_bytes, size - bom_bytes, flags, &error);
    return *root_out ? HX_OK : HX_FAIL(HX_INVALID, "%s line %d: %s; " EXPECTED, path, error.line, error.text);
}

static hx_status read_id(const char *path, const json_t *list, size_t index, uint32_t *id_out)
{
    const json_t *item = json_array_get(list, index);
    if (!json_is_number(item))
        return HX_FAIL(HX_INVALID, "%s: the token at index %zu is %s; " EXPECTED, path, index,
                       json_is_array(item) ? "a nested list" : "not a number");
    double id = json_number_value(item);
    const char *fault = id < 0 ? "negative" : id > UINT32_MAX ? "too large" : id != floor(id) ? "fractional" : NULL;
    if (fault)
        return HX_FAIL(HX_INVALID, "%s: token id %.15g at index %zu is %s; ids are whole numbers from 0 to %u", path,
                       id, index, fault, UINT32_MAX);
    *id_out = (uint32_t)id;
    return HX_OK;
}

static hx_status read_ids(const char *path, const json_t *list, uint32_t **tokens_out, size_t *count_out)
{
    if (!json_is_array(list))
        return HX_FAIL(HX_INVALID, "%s: " EXPECTED, path);
    size_t count = json_array_size(list);
    if (count > HX_MAX_CONTEXT_TOKENS)
        return HX_FAIL(HX_INVALID, "%s has %zu tokens; the limit is %zu", path, count, HX_MAX_CONTEXT_TOKENS);
    uint32_t *tokens = malloc((count + 1) * sizeof *tokens);
    if (!tokens)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < count; i++) {
        if (read_id(path, list, i, &tokens[i]) != HX_OK) {
            free(tokens);
            return HX_INVALID;
        }
    }
    *tokens_out = tokens;
    *count_out = count;
    return HX_OK;
}

hx_status hx_token_file_read(const char *path, uint32_t **tokens_out, size_t *count_out)
{
    char *bytes;
    size_t size;
    HX_TRY(hx_file_read(path, MAX_FILE_BYTES, &bytes, &size));
    json_t *root = NULL;
    hx_status status = parse_json(path, bytes, size, &root);
    free(bytes);
    if (status == HX_OK)
        status =
            read_ids(path, json_is_object(root) ? json_object_get(root, "token_ids") : root, tokens_out, count_out);
    json_decref(root);
    return status;
}
