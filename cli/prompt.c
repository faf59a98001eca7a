#include "cli/prompt.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/file.h"
#include "engine/unicode.h"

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

hx_status hx_prompt_read(const hx_options *options, hx_option source, char **text_out, size_t *bytes_out)
{
    const char *value = hx_option_text(options, source);
    char *text = NULL;
    size_t size = strlen(value);
    if (source == HX_OPT_PROMPT_FILE)
        HX_TRY(hx_file_read(value, MAX_PROMPT_BYTES, &text, &size));
    else
        text = strdup(value);
    if (!text)
        return HX_OUT_OF_MEMORY();
    hx_status status = check_text(source == HX_OPT_PROMPT_FILE ? value : "--prompt", (hx_text){text, size});
    if (status != HX_OK) {
        free(text);
        return status;
    }
    *text_out = text;
    *bytes_out = size;
    return HX_OK;
}
