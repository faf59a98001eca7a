/* The threads of one device, and their scratch memory. The thread that calls hx_team_run is one of them. */
#ifndef HX_GPU_HOST_THREADS_TEAM_H
#define HX_GPU_HOST_THREADS_TEAM_H

#include "helixkv/status.h"

#include <stddef.h>
#include <stdint.h>

enum { HX_THREAD_SCRATCH_BYTES = 1 << 20, HX_TEAM_SCRATCH_BYTES = 16 << 20 };

typedef struct hx_team hx_team;

hx_status hx_team_open(uint32_t threads, hx_team **team_out);
void hx_team_close(hx_team *team);
uint32_t hx_team_threads(const hx_team *team);
/* Shared by the tasks of one kernel. */
void *hx_team_scratch(hx_team *team);

/* `scratch` is the running thread's own. */
typedef void hx_team_task(const void *context, uint32_t index, void *scratch);
/* Runs tasks 0 to count - 1, started in that order by whichever thread is free, and returns when all have ended. */
void hx_team_run(hx_team *team, uint32_t count, hx_team_task *task, const void *context);

#endif
