/* The namespace for a model that the engine need not be able to run. Main thread only. */
#ifndef HX_CLI_STORE_MODEL_SPEC_H
#define HX_CLI_STORE_MODEL_SPEC_H

#include "engine/model/cache/model_groups.h"
#include "kvstore/schema/spec.h"

/* `model` is a directory, a hub id or a config file. Without weights, it warns and leaves the fingerprint zero. */
hx_status hx_model_spec_find(const char *model, hx_dtype kv_dtype, uint32_t block_tokens, hx_model_groups *groups_out,
                             hx_namespace_spec *spec_out);

#endif
