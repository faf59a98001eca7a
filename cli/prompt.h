/* Reads the text of --prompt or --prompt-file. Main thread only. */
#ifndef HX_CLI_PROMPT_H
#define HX_CLI_PROMPT_H

#include "base/options.h"

/* `source` is HX_OPT_PROMPT or HX_OPT_PROMPT_FILE. Alters no byte. Refuses text that is empty or not
 * UTF-8. It needs no model, so call it before a download. The caller frees the text, which may hold NUL. */
hx_status hx_prompt_read(const hx_options *options, hx_option source, char **text_out, size_t *bytes_out);

#endif
