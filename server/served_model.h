/* The model that `serve --model` runs. Main thread only. */
#ifndef HX_SERVER_SERVED_MODEL_H
#define HX_SERVER_SERVED_MODEL_H

#include "rpc/api/inference.h"
#include "server/runtime.h"

/* With --device-mem 0, --model only registers a namespace, for an engine beside the server. */
bool hx_serves_model(const hx_options *options);
/* Loads the weights into the runtime, and whatever the model has for text. Close it even if this fails. */
hx_status hx_served_model_open(const hx_options *options, const hx_model *model, const hx_store_options *budgets,
                               hx_runtime *runtime, hx_served_model *served);
/* `serve --model` in all but the first process of mpirun. */
hx_status hx_served_model_follow(const hx_options *options);
/* Takes a zeroed one. */
void hx_served_model_close(hx_served_model *served);

#endif
