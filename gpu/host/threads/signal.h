/* A counter that threads wait on: they spin briefly, because kernels follow each other within microseconds, and then
 * sleep, so that an idle engine uses no CPU. Zeroed is ready for use. */
#ifndef HX_GPU_HOST_THREADS_SIGNAL_H
#define HX_GPU_HOST_THREADS_SIGNAL_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct hx_signal {
    atomic_uint count;
    atomic_uint sleepers;
} hx_signal;

void hx_signal_raise(hx_signal *signal);
/* Waits until the count has reached `target`, which may have wrapped. False at the deadline. */
bool hx_signal_wait(hx_signal *signal, unsigned target, bool spin, int64_t deadline_ns);

#endif
