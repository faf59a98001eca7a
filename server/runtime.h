/* Wires a model, devices, a store and the engine together, as the options say. Main thread only. */
#ifndef HX_SERVER_RUNTIME_H
#define HX_SERVER_RUNTIME_H

#include "base/file.h"
#include "base/options/options.h"
#include "engine/dist/delete_broadcast.h"
#include "engine/sched/scheduler.h"

/* What is known of a model without loading its weights. */
typedef struct hx_model {
    const char *name; /* as given; borrowed */
    hx_path dir;
    hx_model_config config;
    hx_namespace_spec spec;
} hx_model;

/* Downloads the model if the cache lacks it, and checks it against --kvp, --tpa and --ep. */
hx_status hx_model_find(const hx_options *options, const char *name, hx_model *model_out);
/* The --device-mem that holds one sequence of this length. The layout is the store's. */
uint64_t hx_model_device_bytes(const hx_model *model, hx_layout layout, size_t global_tokens);

typedef struct hx_runtime {
    hx_gpu *gpu;
    hx_store *store;
    hx_delete_broadcast delete_broadcast;
    hx_namespace_info space; /* the model's */
    hx_weights *weights;
    hx_forward *forward;
    hx_scheduler *scheduler;
} hx_runtime;

/* Opens the store, and the devices if it has a device tier. With a model, which must outlive the runtime, it also
 * registers the model's namespace, and sets a `device_bytes` of 0 to the default unless --device-mem was given. Close
 * the runtime even if this fails. */
hx_status hx_runtime_open(const hx_options *options, const hx_model *model, hx_store_options *budgets,
                          hx_runtime *runtime);
/* Loads the weights and starts the scheduler: for one request at a time, or if `serving`, as --max-batch and
 * --max-queue say. Under mpirun it waits for the other processes, and only the first gets a scheduler. */
hx_status hx_runtime_load(const hx_options *options, const hx_model *model, const hx_store_options *budgets,
                          bool serving, hx_runtime *runtime);
/* All that the other processes do: opens and loads a runtime, and follows the first's scheduler until that closes. */
hx_status hx_runtime_follow(const hx_options *options, const hx_model *model, hx_store_options *budgets, bool serving);
/* Flushes the store. */
void hx_runtime_close(hx_runtime *runtime);

#endif
