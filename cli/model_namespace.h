/* The namespace of the model that --model names. Main thread only. */
#ifndef HX_CLI_MODEL_NAMESPACE_H
#define HX_CLI_MODEL_NAMESPACE_H

#include "base/options.h"
#include "kvstore/store.h"

/* For --model and --kv-dtype. Downloads the model if the cache lacks it. */
hx_status hx_model_namespace_spec(const hx_options *options, hx_namespace_spec *spec_out);

/* Creates the namespace under the model's hub id or its directory's name. Where other weights or another dtype have
 * that name already, it gains "@" and the start of the spec's digest. */
hx_status hx_model_namespace_register(hx_store *store, const char *model, const hx_namespace_spec *spec,
                                      hx_namespace_info *info_out);

#endif
