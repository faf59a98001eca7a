#include "rpc/health/standard_services.h"

#include "base/clock.h"
#include "base/thread.h"
#include "rpc/health/health.h"
#include "rpc/health/reflection.h"

#include <stdlib.h>

/* docs/guides/operations.md states these limits. */
enum { MAX_WATCHES = 256, MAX_OTHERS = 64 };

typedef enum standard_method { CHECK, WATCH, REFLECT, REFLECT_ALPHA, METHODS } standard_method;

static const char *const PATHS[METHODS] = {"/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch",
                                           "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
                                           "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"};

typedef struct standard_call {
    hx_standard_services *services;
    hx_call *call;
    standard_method which;
} standard_call;

static hx_counter *count_of(hx_standard_services *services, standard_method which)
{
    return which == WATCH ? &services->watches : &services->others;
}

static void *run(void *argument)
{
    standard_call own = *(standard_call *)argument;
    hx_standard_services *services = own.services;
    free(argument);
    hx_call_finish(own.call, own.which == CHECK ? hx_health_check(services->store, services->runs_model, own.call)
                             : own.which == WATCH
                                 ? hx_health_watch(services->store, services->runs_model, own.call, &services->ending)
                                 : hx_reflection_serve(own.call, services->runs_model));
    pthread_mutex_lock(&services->mutex);
    --*count_of(services, own.which);
    pthread_cond_signal(&services->call_ended);
    pthread_mutex_unlock(&services->mutex);
    return NULL;
}

static hx_status start(hx_standard_services *services, hx_call *call, standard_method which)
{
    unsigned most = which == WATCH ? MAX_WATCHES : MAX_OTHERS;
    if (*count_of(services, which) >= most)
        return HX_FAIL(HX_BUSY, "the server has its limit of %u such calls open; try again", most);
    standard_call *own = malloc(sizeof *own);
    if (!own)
        return HX_OUT_OF_MEMORY();
    *own = (standard_call){services, call, which};
    ++*count_of(services, which);
    hx_status status = hx_thread_start_detached("health", run, own, 0);
    if (status != HX_OK) {
        --*count_of(services, which);
        free(own);
    }
    return status;
}

static bool take(void *services, hx_call *call)
{
    standard_method which = CHECK;
    while (which < METHODS && strcmp(PATHS[which], hx_call_method(call)) != 0)
        which++;
    hx_status status = which < METHODS ? start(services, call, which) : HX_OK;
    if (status != HX_OK)
        hx_call_refuse(call, status);
    return which < METHODS;
}

/* Watchers are told that the server is going. */
static void stop(void *context, int64_t deadline_ns)
{
    hx_standard_services *services = context;
    hx_canceller_fire(&services->ending);
    pthread_mutex_lock(&services->mutex);
    while (services->watches + services->others > 0 &&
           hx_wait_until(&services->call_ended, &services->mutex, deadline_ns))
        continue;
    pthread_mutex_unlock(&services->mutex);
}

hx_open_service hx_standard_services_init(hx_standard_services *services, hx_store *store, bool runs_model,
                                          hx_metrics *metrics)
{
    *services = (hx_standard_services){.store = store,
                                       .runs_model = runs_model,
                                       .mutex = PTHREAD_MUTEX_INITIALIZER,
                                       .call_ended = PTHREAD_COND_INITIALIZER};
    hx_canceller_init(&services->ending);
    hx_metrics_add(metrics, (hx_metric_group){.name = "rpc"}, "health_watches", HX_GAUGE, &services->watches,
                   "Open streams of the health service.");
    return (hx_open_service){take, stop, services};
}
