/* Reads a model's chat templates and special tokens from the files that transformers reads them from. Any thread. */
#ifndef HX_ENGINE_TEXT_CHAT_CHAT_FILES_H
#define HX_ENGINE_TEXT_CHAT_CHAT_FILES_H

#include "base/text/json.h"

/* Fills two empty objects: with templates by name, such as "default" and "tool_use", and with variables such as
 * bos_token. All are strings. */
hx_status hx_chat_files_read(const char *model_dir, json_t *templates, json_t *special_tokens);

/* Makes the template in a file the only one of `templates`. */
hx_status hx_chat_files_replace(const char *path, json_t *templates);

#endif
