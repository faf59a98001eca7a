#include "rpc/transport/background_poller.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "rpc/transport/core.h"

enum { QUIET_MS = 20 };

static struct {
    pthread_mutex_t lifetime; /* guards the next two, and is held while the thread starts or ends */
    size_t holders;
    pthread_t thread;

    pthread_mutex_t mutex; /* guards all below */
    pthread_cond_t stop_asked;
    bool stopping;
    bool calls_waited;            /* since the thread last looked */
    grpc_completion_queue *queue; /* that it waits on now, or NULL */
} poller = {
    .lifetime = PTHREAD_MUTEX_INITIALIZER, .mutex = PTHREAD_MUTEX_INITIALIZER, .stop_asked = PTHREAD_COND_INITIALIZER};

static void *poll_sockets(void *unused)
{
    pthread_mutex_lock(&poller.mutex);
    while (!poller.stopping) {
        if (poller.calls_waited) {
            poller.calls_waited = false;
            hx_wait_until(&poller.stop_asked, &poller.mutex, hx_deadline_in_ms(QUIET_MS));
            continue;
        }
        grpc_completion_queue *queue = poller.queue = grpc_completion_queue_create_for_next(NULL);
        pthread_mutex_unlock(&poller.mutex);
        grpc_completion_queue_next(queue, hx_core_time(INT64_MAX), NULL);
        pthread_mutex_lock(&poller.mutex);
        grpc_completion_queue_destroy(queue);
    }
    pthread_mutex_unlock(&poller.mutex);
    return unused;
}

/* A shutdown is the only way that the C API has to wake a queue's thread. */
static void interrupt(bool *reason)
{
    pthread_mutex_lock(&poller.mutex);
    *reason = true;
    if (poller.queue)
        grpc_completion_queue_shutdown(poller.queue);
    poller.queue = NULL;
    pthread_mutex_unlock(&poller.mutex);
}

void hx_background_poller_yield(void)
{
    interrupt(&poller.calls_waited);
}

hx_status hx_background_poller_hold(void)
{
    pthread_mutex_lock(&poller.lifetime);
    bool running = poller.holders || hx_thread_start("hx poller", poll_sockets, NULL, &poller.thread) == HX_OK;
    poller.holders += running;
    pthread_mutex_unlock(&poller.lifetime);
    return running ? HX_OK : HX_FAIL(HX_NO_MEMORY, "cannot start the client's thread");
}

void hx_background_poller_release(void)
{
    pthread_mutex_lock(&poller.lifetime);
    if (--poller.holders == 0) {
        interrupt(&poller.stopping);
        pthread_cond_signal(&poller.stop_asked);
        pthread_join(poller.thread, NULL);
        poller.stopping = false;
    }
    pthread_mutex_unlock(&poller.lifetime);
}
