/* Which files hold a model's weights. The checkpoint, the fingerprint and the hub all ask here, so they agree. Any
 * thread. */
#ifndef HX_ENGINE_MODEL_CHECKPOINT_WEIGHT_FILES_H
#define HX_ENGINE_MODEL_CHECKPOINT_WEIGHT_FILES_H

#include "base/file.h"

#define HX_WEIGHTS_FILE "model.safetensors"
#define HX_WEIGHTS_INDEX "model.safetensors.index.json"

typedef struct hx_file_name {
    char text[NAME_MAX + 1];
} hx_file_name;

/* HX_WEIGHTS_FILE where there is one, or else the shards that HX_WEIGHTS_INDEX names, each once and in byte order.
 * The shards need not exist yet. The caller frees the names. */
hx_status hx_weight_files(const char *model_dir, hx_file_name **names_out, size_t *count_out);

#endif
