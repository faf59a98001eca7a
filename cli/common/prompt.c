#include "cli/common/prompt.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/file.h"
#include "base/text/unicode.h"
#include "engine/hub/hub.h"

#include <stdlib.h>
#include <string.h>

/* Text for about as many tokens as the longest context that the store takes. */
#define MAX_PROMPT_BYTES (64 * HX_MIB)

static hx_status check_text(const char *name, hx_text text)
{
    if (!text.size)
        return HX_FAIL(HX_INVALID, "%s is empty; give some text", name);
    size_t valid_bytes = hx_utf8_valid_bytes(text);
    if (valid_bytes == text.size)
        return HX_OK;
    bool utf16 = !strncmp(text.bytes, "\xff\xfe", 2) || !strncmp(text.bytes, "\xfe\xff", 2);
    return HX_FAIL(HX_INVALID, "%s is not UTF-8 (byte 0x%02x at offset %zu); convert it with iconv -f %s -t UTF-8",
                   name, (uint8_t)text.bytes[valid_bytes], valid_bytes, utf16 ? "UTF-16" : "ENCODING");
}

hx_prompt hx_prompt_from(const hx_options *options, hx_option source)
{
    const char *value = hx_option_text(options, source);
    return source == HX_OPT_PROMPT_FILE ? (hx_prompt){.path = value} : (hx_prompt){.text = value};
}

hx_status hx_prompt_read(hx_prompt prompt, char **bytes_out, size_t *size_out)
{
    char *bytes = prompt.path ? NULL : strdup(prompt.text);
    size_t size = bytes ? strlen(bytes) : 0;
    if (prompt.path)
        HX_TRY(hx_file_read(prompt.path, MAX_PROMPT_BYTES, &bytes, &size));
    hx_status status =
        bytes ? check_text(prompt.path ? prompt.path : "--prompt", (hx_text){bytes, size}) : HX_OUT_OF_MEMORY();
    if (status != HX_OK) {
        free(bytes);
        return status;
    }
    *bytes_out = bytes;
    *size_out = size;
    return HX_OK;
}

static hx_status encode(hx_text text, const char *model, hx_tokenizer **tokenizer_out, uint32_t **tokens_out,
                        size_t *count_out)
{
    hx_path model_dir;
    HX_TRY(hx_hub_resolve(model, HX_TOKENIZER_FILES, &model_dir));
    HX_TRY(hx_tokenizer_open(model_dir.text, tokenizer_out));
    return hx_tokenizer_encode(*tokenizer_out, text.bytes, text.size, tokens_out, count_out);
}

hx_status hx_prompt_encode(hx_prompt prompt, const char *model, hx_tokenizer **tokenizer_out, uint32_t **tokens_out,
                           size_t *count_out)
{
    char *bytes;
    size_t size;
    HX_TRY(hx_prompt_read(prompt, &bytes, &size));
    hx_status status = encode((hx_text){bytes, size}, model, tokenizer_out, tokens_out, count_out);
    free(bytes);
    return status;
}
