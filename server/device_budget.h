/* The default --device-mem of a server with a model. Any thread. */
#ifndef HX_SERVER_DEVICE_BUDGET_H
#define HX_SERVER_DEVICE_BUDGET_H

#include "server/runtime.h"

/* Sets `device_bytes`, before the weights have been loaded onto `gpu`. */
hx_status hx_choose_device_budget(const hx_options *options, const hx_model *model, hx_gpu *gpu,
                                  hx_store_options *budgets);

#endif
