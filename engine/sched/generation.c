#include "engine/sched/generation.h"

#include <pthread.h>

typedef struct waiter {
    const hx_request *request;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    bool ended;
    hx_error result;
    hx_outcome outcome;
} waiter;

static bool pass_token(void *context, const hx_choice *choice, const float *logits)
{
    const hx_request *request = ((waiter *)context)->request;
    return request->on_token(request->context, choice, logits);
}

static void wake(void *context, hx_status status, const hx_outcome *outcome)
{
    waiter *caller = context;
    pthread_mutex_lock(&caller->mutex);
    hx_error_save(&caller->result, status);
    caller->outcome = *outcome;
    caller->ended = true;
    pthread_cond_signal(&caller->changed);
    pthread_mutex_unlock(&caller->mutex);
}

hx_status hx_generate(hx_scheduler *scheduler, const hx_request *request, hx_outcome *outcome_out)
{
    waiter caller = {request, .mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    hx_request wrapped = *request;
    wrapped.on_token = pass_token;
    wrapped.on_end = wake;
    wrapped.context = &caller;
    HX_TRY(hx_scheduler_submit(scheduler, &wrapped, NULL));
    /* No deadline is needed: each of the scheduler's own waits has one. */
    pthread_mutex_lock(&caller.mutex);
    while (!caller.ended)
        pthread_cond_wait(&caller.changed, &caller.mutex);
    pthread_mutex_unlock(&caller.mutex);
    HX_TRY(hx_error_restore(&caller.result));
    *outcome_out = caller.outcome;
    return HX_OK;
}
