/* This process's place among those that mpirun started for one engine. There is one in a program, and it is alone
 * until hx_processes_run says otherwise. Main thread only. */
#ifndef HX_SERVER_PROCESSES_H
#define HX_SERVER_PROCESSES_H

#include "base/options/options.h"
#include "gpu/gpu.h"
#include "kvstore/store.h"

typedef hx_status hx_process_work(const hx_options *options);

/* Runs `lead`, or in all but the first process of mpirun, `follow`. If `serving`, a failure elsewhere arrives as
 * SIGTERM, and followers leave that signal and SIGINT to the leader. */
hx_status hx_processes_run(const hx_options *options, bool serving, hx_process_work *lead, hx_process_work *follow);
/* NULL while it is alone. */
hx_world *hx_processes_world(void);
/* The processes on this host, which share its memory and drives. */
uint32_t hx_processes_neighbours(void);
/* Turns a store's options into this process's: its own ranks, and a folder of its own in each data directory. */
hx_status hx_processes_divide(hx_store_options *store);
/* Everybody gets the leader's. */
hx_status hx_processes_share(uint64_t *number);
/* Fails unless every process has the same model, device and settings for the forward pass. */
hx_status hx_processes_agree(const hx_options *options, const hx_namespace_spec *model, const hx_gpu *gpu);

#endif
