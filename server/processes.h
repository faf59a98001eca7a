/* This process's place among those that mpirun started for one engine. There is one in a program, and it is alone
 * until hx_processes_join says otherwise. Main thread only. */
#ifndef HX_SERVER_PROCESSES_H
#define HX_SERVER_PROCESSES_H

#include "base/options/options.h"
#include "gpu/gpu.h"
#include "kvstore/store.h"

#include <signal.h>

/* Finds the others, if there are any. If `serving`, a failure elsewhere arrives as SIGTERM, and followers leave that
 * signal and SIGINT to the leader. Leave even if this fails. */
hx_status hx_processes_join(const hx_options *options, bool serving);
/* All but the first process follow it. */
bool hx_processes_is_follower(void);
/* Takes this process's result, and returns that of all. */
hx_status hx_processes_leave(hx_status status);
/* SIGTERM and SIGINT. Threads inherit the mask, so from now on only sigwait sees them. */
void hx_processes_block_stop_signals(sigset_t *signals_out);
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
