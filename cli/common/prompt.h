/* Turns the text of --prompt, or of a file, into token ids. Main thread only. */
#ifndef HX_CLI_COMMON_PROMPT_H
#define HX_CLI_COMMON_PROMPT_H

#include "base/options/options.h"
#include "engine/text/tokenizer/tokenizer.h"

/* One of the two. */
typedef struct hx_prompt {
    const char *text;
    const char *path;
} hx_prompt;

/* `source` is HX_OPT_PROMPT or HX_OPT_PROMPT_FILE. */
hx_prompt hx_prompt_from(const hx_options *options, hx_option source);

/* Alters no byte, and refuses text that is empty or not UTF-8. The caller frees it. */
hx_status hx_prompt_read(hx_prompt prompt, char **bytes_out, size_t *size_out);
/* Reads the text before it downloads the model's tokenizer. The caller frees
 * the ids, and closes the tokenizer if it was set, even after a failure. */
hx_status hx_prompt_encode(hx_prompt prompt, const char *model, hx_tokenizer **tokenizer_out, uint32_t **tokens_out,
                           size_t *count_out);

#endif
