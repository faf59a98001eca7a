#include "gpu/host/threads/team.h"

#include "base/error.h"
#include "base/thread.h"
#include "gpu/device/pages.h"
#include "gpu/host/threads/signal.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct team_thread {
    hx_team *team;
    void *scratch;
    pthread_t thread;
} team_thread;

struct hx_team {
    /* The job. A thread reads it only after claiming a task, and the job cannot end before that task does. */
    hx_team_task *task;
    const void *context;
    uint32_t count;
    atomic_uint unclaimed;
    atomic_uint unfinished;
    hx_signal started, finished;
    atomic_bool closing;
    char *scratch;
    size_t scratch_bytes;
    uint32_t threads;
    team_thread workers[]; /* the first stands for the caller */
};

static void run_tasks(const team_thread *self)
{
    hx_team *team = self->team;
    for (unsigned left = team->unclaimed; left > 0;) {
        if (!atomic_compare_exchange_weak(&team->unclaimed, &left, left - 1))
            continue;
        team->task(team->context, team->count - left, self->scratch);
        if (--team->unfinished == 0)
            hx_signal_raise(&team->finished);
        left = team->unclaimed;
    }
}

static void *work(void *argument)
{
    const team_thread *self = argument;
    for (hx_team *team = self->team;;) {
        unsigned seen = team->started.count;
        if (team->closing)
            return NULL;
        run_tasks(self);
        hx_signal_wait(&team->started, seen + 1, true, INT64_MAX);
    }
}

hx_status hx_team_open(uint32_t threads, hx_team **team_out)
{
    hx_team *team = calloc(1, sizeof *team + threads * sizeof(team_thread));
    if (!team)
        return HX_OUT_OF_MEMORY();
    team->scratch_bytes = (size_t)threads * HX_THREAD_SCRATCH_BYTES + HX_TEAM_SCRATCH_BYTES;
    hx_status status = hx_pages_map(team->scratch_bytes, (void **)&team->scratch);
    while (status == HX_OK && team->threads < threads) {
        team_thread *next = &team->workers[team->threads];
        *next = (team_thread){.team = team, .scratch = team->scratch + (size_t)team->threads * HX_THREAD_SCRATCH_BYTES};
        if (team->threads > 0 && hx_thread_start("compute", work, next, &next->thread) != HX_OK)
            status = HX_FAIL(HX_NO_MEMORY, "cannot start %u threads; lower --threads", threads);
        else
            team->threads++;
    }
    if (status != HX_OK) {
        hx_team_close(team);
        return status;
    }
    *team_out = team;
    return HX_OK;
}

void hx_team_close(hx_team *team)
{
    if (!team)
        return;
    team->closing = true;
    hx_signal_raise(&team->started);
    for (uint32_t i = 1; i < team->threads; i++)
        pthread_join(team->workers[i].thread, NULL);
    if (team->scratch)
        hx_pages_unmap(team->scratch, team->scratch_bytes);
    free(team);
}

uint32_t hx_team_threads(const hx_team *team)
{
    return team->threads;
}

void *hx_team_scratch(hx_team *team)
{
    return team->scratch + team->scratch_bytes - HX_TEAM_SCRATCH_BYTES;
}

void hx_team_run(hx_team *team, uint32_t count, hx_team_task *task, const void *context)
{
    if (count <= 1 || team->threads == 1) {
        for (uint32_t i = 0; i < count; i++)
            task(context, i, team->workers[0].scratch);
        return;
    }
    unsigned jobs_done = team->finished.count;
    team->task = task;
    team->context = context;
    team->count = count;
    team->unfinished = count;
    team->unclaimed = count; /* publishes the job */
    hx_signal_raise(&team->started);
    run_tasks(&team->workers[0]);
    hx_signal_wait(&team->finished, jobs_done + 1, true, INT64_MAX);
}
