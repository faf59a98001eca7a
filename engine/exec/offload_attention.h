/* Attention over a sequence that is larger than device memory. One layer of it passes through two windows on each
 * rank: a second stream fills one while attention reads the other. Each window goes on from the last one's result, so
 * only timing differs from attending over it all in place. One thread at a time. */
#ifndef HX_ENGINE_EXEC_OFFLOAD_ATTENTION_H
#define HX_ENGINE_EXEC_OFFLOAD_ATTENTION_H

#include "engine/exec/step.h"

/* Queues `kernels[rank]`, which is the item's attention as if all its blocks were in its table, window by window. The
 * first call takes the windows' memory. */
hx_status hx_offload_attention_queue(const hx_step *now, hx_step_item *item, const hx_kernel *kernels);
/* Once the ranks' own streams are closed. Takes NULL. */
void hx_offload_attention_close(hx_offload_attention *offload);

#endif
