#include "cli/bench/workers.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/thread.h"

#include <signal.h>
#include <stdlib.h>

enum { ENOUGH_TIMED_MS = 250, ENOUGH_IN_ALL_MS = 1000, SILENT_MS = 5000 };

typedef struct worker_group worker_group;

typedef struct bench_worker {
    worker_group *all;
    pthread_t thread;
    hx_bench_request request;
    int64_t start_ns, end_ns; /* of its latest timed action */
    hx_error error;
} bench_worker;

struct worker_group {
    const hx_bench_step *step;
    hx_bench_timing *timing;
    bench_worker *workers;
    hx_progress progress;
    pthread_mutex_t mutex; /* guards the timing, and holds the workers back until all exist */
    pthread_barrier_t barrier;
    atomic_bool failed;
    bool stopped; /* `failed` as of the last round's end, so that all leave in the same round */
};

static atomic_bool interrupted;

static void interrupt(int signal_number)
{
    (void)signal_number;
    interrupted = true;
}

void hx_bench_catch_signals(void)
{
    const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < HX_COUNT(signals); i++) {
        struct sigaction before, action = {.sa_handler = interrupt, .sa_flags = SA_RESTART | SA_RESETHAND};
        if (sigaction(signals[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN) /* as under nohup */
            sigaction(signals[i], &action, NULL);
    }
}

hx_status hx_bench_check_signals(void)
{
    return interrupted ? HX_FAIL(HX_UNAVAILABLE, "the benchmark was interrupted") : HX_OK;
}

static void act(bench_worker *self, hx_bench_action *action)
{
    if (!action || self->all->failed)
        return;
    hx_status status = hx_bench_check_signals();
    if (status == HX_OK)
        status = action(&self->request);
    if (status != HX_OK) {
        hx_error_save(&self->error, status);
        self->all->failed = true;
    }
}

static void act_timed(bench_worker *self)
{
    worker_group *all = self->all;
    self->request.moved_bytes = 0;
    self->start_ns = hx_now_ns();
    act(self, all->step->timed);
    self->end_ns = hx_now_ns();
    pthread_mutex_lock(&all->mutex);
    all->timing->bytes += self->request.moved_bytes;
    if (self->request.moved_bytes)
        all->timing->latencies_ns[all->timing->requests++] = self->end_ns - self->start_ns;
    pthread_mutex_unlock(&all->mutex);
}

static void end_round(worker_group *all)
{
    int64_t start_ns = INT64_MAX, end_ns = 0;
    for (uint32_t i = 0; i < all->step->workers; i++) {
        start_ns = HX_MIN(start_ns, all->workers[i].start_ns);
        end_ns = HX_MAX(end_ns, all->workers[i].end_ns);
    }
    all->timing->elapsed_ns += end_ns - start_ns;
    all->stopped = all->failed;
}

/* False once the step has failed. */
static bool run_round(bench_worker *self)
{
    worker_group *all = self->all;
    bool together = !all->step->continuous;
    act(self, all->step->before);
    if (together)
        pthread_barrier_wait(&all->barrier);
    if (together ? all->stopped : all->failed)
        return false;
    act_timed(self);
    if (together)
        pthread_barrier_wait(&all->barrier);
    if (together && self == all->workers)
        end_round(all);
    act(self, all->step->after);
    return true;
}

static void *work(void *argument)
{
    bench_worker *self = argument;
    worker_group *all = self->all;
    pthread_mutex_lock(&all->mutex);
    bool complete = !all->stopped;
    pthread_mutex_unlock(&all->mutex);
    for (; complete && self->request.round < all->step->rounds && run_round(self); self->request.round++)
        if (self == all->workers)
            hx_progress_update(&all->progress, self->request.round + 1, all->step->rounds);
    return NULL;
}

static hx_status run_threads(worker_group *all)
{
    uint32_t started = 0, count = all->step->workers;
    pthread_mutex_lock(&all->mutex);
    for (; started < count; started++) {
        bench_worker *one = &all->workers[started];
        *one = (bench_worker){.all = all, .request = {.user = all->step->user, .worker = started}};
        if (hx_thread_start("bench", work, one, &one->thread) != HX_OK)
            break;
    }
    all->stopped = started < count;
    int64_t start_ns = hx_now_ns();
    pthread_mutex_unlock(&all->mutex);
    for (uint32_t i = 0; i < started; i++)
        pthread_join(all->workers[i].thread, NULL);
    if (all->step->continuous)
        all->timing->elapsed_ns += hx_now_ns() - start_ns;
    for (uint32_t i = 0; i < started; i++)
        HX_TRY(hx_error_restore(&all->workers[i].error));
    return started == count ? HX_OK : HX_FAIL(HX_NO_MEMORY, "cannot start %u threads; lower --clients", count);
}

hx_status hx_bench_run(const hx_bench_step *step, hx_bench_timing *timing)
{
    hx_bench_timing unused = {0};
    timing = timing ? timing : &unused;
    int64_t *grown =
        reallocarray(timing->latencies_ns, timing->requests + step->workers * step->rounds + 1, sizeof *grown);
    if (!grown)
        return HX_OUT_OF_MEMORY();
    timing->latencies_ns = grown;
    worker_group all = {.step = step,
                        .timing = timing,
                        .workers = calloc(step->workers, sizeof(bench_worker)),
                        .progress = hx_progress_start("this pass", "rounds"),
                        .mutex = PTHREAD_MUTEX_INITIALIZER};
    all.progress.next_ns = hx_deadline_in_ms(SILENT_MS);
    pthread_barrier_init(&all.barrier, NULL, step->workers);
    hx_status status = all.workers ? run_threads(&all) : HX_OUT_OF_MEMORY();
    pthread_barrier_destroy(&all.barrier);
    hx_progress_end(&all.progress);
    free(all.workers);
    free(unused.latencies_ns);
    return status;
}

bool hx_bench_enough(const hx_bench_timing *timing, int64_t started_ns)
{
    return timing->elapsed_ns >= ENOUGH_TIMED_MS * INT64_C(1000000) || hx_ms_since(started_ns) >= ENOUGH_IN_ALL_MS;
}

static int compare_latencies(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

/* By nearest rank, of sorted latencies. */
static double percentile_ms(const hx_bench_timing *timing, uint64_t percent)
{
    return (double)timing->latencies_ns[hx_div_up(timing->requests * percent, 100) - 1] / 1e6;
}

hx_bench_speed hx_bench_finish(hx_bench_timing *timing)
{
    hx_bench_speed speed = {0};
    if (timing->requests && timing->elapsed_ns > 0) {
        qsort(timing->latencies_ns, timing->requests, sizeof *timing->latencies_ns, compare_latencies);
        speed = (hx_bench_speed){timing->bytes, timing->requests, (double)timing->bytes / (double)timing->elapsed_ns,
                                 percentile_ms(timing, 50), percentile_ms(timing, 99)};
    }
    free(timing->latencies_ns);
    *timing = (hx_bench_timing){0};
    return speed;
}
