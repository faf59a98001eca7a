#include "rpc/health/standard_services.h"

#include "base/clock.h"
#include "base/thread.h"
#include "rpc/health/health.h"
#include "rpc/health/reflection.h"

#include <stdlib.h>

/* docs/operations.md states these limits. */
enum { MAX_WATCHES = 256, MAX_OTHERS = 64 };

typedef enum method { CHECK, WATCH, REFLECT, REFLECT_ALPHA, METHODS } method;

static const char *const PATHS[METHODS] = {"/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch",
                                           "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
                                           "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"};

typedef struct task {
    hx_standard_calls *calls;
    hx_call *call;
    method which;
} task;

static hx_counter *count_of(hx_standard_calls *calls, method which)
{
    return which == WATCH ? &calls->watches : &calls->others;
}

static void *run(void *argument)
{
    task own = *(task *)argument;
    hx_standard_calls *calls = own.calls;
    free(argument);
    hx_call_finish(own.call, own.which == CHECK ? hx_health_check(calls->store, calls->runs_model, own.call)
                             : own.which == WATCH
                                 ? hx_health_watch(calls->store, calls->runs_model, own.call, &calls->ending)
                                 : hx_reflection_serve(own.call, calls->runs_model));
    pthread_mutex_lock(&calls->mutex);
    --*count_of(calls, own.which);
    pthread_cond_signal(&calls->call_ended);
    pthread_mutex_unlock(&calls->mutex);
    return NULL;
}

static hx_status start(hx_standard_calls *calls, hx_call *call, method which)
{
    unsigned most = which == WATCH ? MAX_WATCHES : MAX_OTHERS;
    if (*count_of(calls, which) >= most)
        return HX_FAIL(HX_BUSY, "the server has its limit of %u such calls open; try again", most);
    task *own = malloc(sizeof *own);
    if (!own)
        return HX_OUT_OF_MEMORY();
    *own = (task){calls, call, which};
    ++*count_of(calls, which);
    hx_status status = hx_thread_start_detached("health", run, own, 0);
    if (status != HX_OK) {
        --*count_of(calls, which);
        free(own);
    }
    return status;
}

bool hx_standard_calls_take(hx_standard_calls *calls, hx_call *call)
{
    method which = CHECK;
    while (which < METHODS && strcmp(PATHS[which], hx_call_method(call)) != 0)
        which++;
    hx_status status = which < METHODS ? start(calls, call, which) : HX_OK;
    if (status != HX_OK)
        hx_call_refuse(call, status);
    return which < METHODS;
}

void hx_standard_calls_init(hx_standard_calls *calls, hx_store *store, bool runs_model, hx_metrics *metrics)
{
    *calls = (hx_standard_calls){.store = store,
                                 .runs_model = runs_model,
                                 .mutex = PTHREAD_MUTEX_INITIALIZER,
                                 .call_ended = PTHREAD_COND_INITIALIZER};
    hx_canceller_init(&calls->ending);
    hx_metrics_add(metrics, (hx_metric_group){.name = "rpc"}, "health_watches", HX_GAUGE, &calls->watches,
                   "Open streams of the health service.");
}

void hx_standard_calls_stop(hx_standard_calls *calls, int64_t deadline_ns)
{
    hx_canceller_fire(&calls->ending);
    pthread_mutex_lock(&calls->mutex);
    while (calls->watches + calls->others > 0 && hx_wait_until(&calls->call_ended, &calls->mutex, deadline_ns))
        continue;
    pthread_mutex_unlock(&calls->mutex);
}
