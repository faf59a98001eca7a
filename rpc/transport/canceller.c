/* Ending a client's calls from another thread. */
#include "base/clock.h"
#include "base/error.h"
#include "rpc/transport/call.h"

void hx_canceller_init(hx_canceller *canceller)
{
    *canceller = (hx_canceller){.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    hx_list_init(&canceller->calls);
}

void hx_canceller_fire(hx_canceller *canceller)
{
    pthread_mutex_lock(&canceller->mutex);
    canceller->fired = true;
    HX_LIST_EACH (link, &canceller->calls) {
        hx_call *call = HX_CONTAINER(link, hx_call, link);
        call->ops->cancel(call);
    }
    pthread_cond_broadcast(&canceller->changed);
    pthread_mutex_unlock(&canceller->mutex);
}

hx_status hx_canceller_pause(hx_canceller *canceller, int64_t ms)
{
    int64_t deadline_ns = hx_deadline_in_ms(ms);
    pthread_mutex_lock(&canceller->mutex);
    while (!canceller->fired && hx_wait_until(&canceller->changed, &canceller->mutex, deadline_ns))
        continue;
    bool fired = canceller->fired;
    pthread_mutex_unlock(&canceller->mutex);
    return fired ? HX_FAIL(HX_CANCELLED, "the call was cancelled") : HX_OK;
}

void hx_canceller_add(hx_canceller *canceller, hx_call *call)
{
    call->canceller = canceller;
    pthread_mutex_lock(&canceller->mutex);
    hx_list_insert_before(&canceller->calls, &call->link);
    if (canceller->fired)
        call->ops->cancel(call);
    pthread_mutex_unlock(&canceller->mutex);
}

void hx_canceller_remove(hx_call *call)
{
    pthread_mutex_lock(&call->canceller->mutex);
    hx_list_remove(&call->link);
    pthread_mutex_unlock(&call->canceller->mutex);
}
