/* Finds a model's files: a local directory as it is, or a hub id through the standard Hugging Face cache. Any
 * thread. */
#ifndef HX_ENGINE_HUB_HUB_H
#define HX_ENGINE_HUB_HUB_H

#include "base/file.h"

/* All files include those for chat only where they are at hand: a cache without them still runs raw prompts. */
typedef enum hx_model_files {
    HX_CONFIG_FILE,
    HX_PLANNING_FILES, /* that, and the quantisation files that the model has */
    HX_TOKENIZER_FILES,
    HX_CHAT_FILES,
    HX_ALL_MODEL_FILES
} hx_model_files;

/* Where ModelOpt, AutoGPTQ, AutoAWQ and others describe a release that config.json may be silent about. Ends with NULL.
 */
extern const char *const hx_quantization_files[];

/* Downloads what the cache lacks, with progress. Honours HF_HOME, HF_HUB_CACHE, HF_TOKEN, HF_ENDPOINT and
 * HF_HUB_OFFLINE. Leaves no thread running. */
hx_status hx_hub_resolve(const char *model, hx_model_files files, hx_path *model_dir_out);
/* The same for a model's config alone, with its quantisation files. `model` may also be the config file itself. */
hx_status hx_hub_find_config(const char *model, hx_path *path_out);

#endif
