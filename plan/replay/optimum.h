/* The most that any eviction policy could hit, if it knew the future. Any thread. */
#ifndef HX_PLAN_REPLAY_OPTIMUM_H
#define HX_PLAN_REPLAY_OPTIMUM_H

#include "plan/replay/trace.h"

/* Each request hits its leading cached blocks; then any of its blocks may be cached, and any others evicted. */
hx_status hx_optimum(const hx_trace *trace, uint64_t capacity_blocks, uint64_t *hit_tokens_out);

#endif
