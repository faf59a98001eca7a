/* The digest that ties cached KV to the model that computed it. docs/reference/models.md gives the bytes. Any thread.
 */
#ifndef HX_ENGINE_MODEL_FINGERPRINT_H
#define HX_ENGINE_MODEL_FINGERPRINT_H

#include "kvstore/schema/spec.h"

/* Covers config.json and every weight. Digests of unchanged files are remembered between runs. */
hx_status hx_model_fingerprint(const char *model_dir, hx_key *fingerprint_out);

/* The namespace of this model's KV. It is for the engine, and so has one geometry. */
hx_status hx_model_namespace(const char *model_dir, hx_dtype kv_dtype, hx_namespace_spec *spec_out);

#endif
