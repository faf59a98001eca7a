/* The part of a host collective that crosses processes. One thread does it for all of this process's members, once
 * they have arrived. A failure is the world's. */
#ifndef HX_GPU_HOST_CROSS_PROCESS_H
#define HX_GPU_HOST_CROSS_PROCESS_H

#include "gpu/device/backend.h"

/* What one series of collectives keeps. Zero all but the channel; the owner frees the arrays. */
typedef struct hx_cross_process {
    uint32_t channel;
    hx_world_message *messages;
    float *addends;
    size_t messages_bytes, addends_bytes;
} hx_cross_process;

/* The whole all-reduce, with the same bits as among threads. */
hx_status hx_cross_process_all_reduce(hx_world *world, const hx_collective *all, hx_cross_process *cross_process);
/* The shares of an all-to-all that go to or come from other processes. */
hx_status hx_cross_process_all_to_all(hx_world *world, const hx_collective *all, hx_cross_process *cross_process);

#endif
