/* Runs one request and waits for it. Any thread but the scheduler's. */
#ifndef HX_ENGINE_SCHED_GENERATION_H
#define HX_ENGINE_SCHED_GENERATION_H

#include "engine/sched/scheduler.h"

/* The request's `on_end` is not used. */
hx_status hx_generate(hx_scheduler *scheduler, const hx_request *request, hx_outcome *outcome_out);

#endif
