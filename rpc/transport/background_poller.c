#include "rpc/transport/background_poller.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "rpc/transport/core.h"

#include <unistd.h>

enum { QUIET_MS = 20, BULK_BYTES = 64 << 10, LONG_WAIT_MS = 100, STREAMING_MS = 1000, LOOK_IN_US = 25000 };

static _Atomic int64_t last_bulk_ns;

static struct {
    pthread_mutex_t lifetime; /* guards the next two, and is held while the thread starts or ends */
    size_t holders;
    pthread_t thread;

    pthread_mutex_t mutex; /* guards all below */
    pthread_cond_t changed;
    bool stopping;
    atomic_size_t listeners;
    bool calls_waited;            /* since the thread last looked */
    grpc_completion_queue *queue; /* that it waits on now, or NULL */
} poller = {
    .lifetime = PTHREAD_MUTEX_INITIALIZER, .mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

static void *poll_sockets(void *unused)
{
    pthread_mutex_lock(&poller.mutex);
    while (!poller.stopping) {
        if (poller.listeners) {
            hx_wait_until(&poller.changed, &poller.mutex, INT64_MAX);
            continue;
        }
        if (poller.calls_waited) {
            poller.calls_waited = false;
            hx_wait_until(&poller.changed, &poller.mutex, hx_deadline_in_ms(QUIET_MS));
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

int64_t hx_background_poller_yield(int64_t started_ns, int64_t deadline_ns)
{
    if (!poller.listeners)
        interrupt(&poller.calls_waited);
    if (!poller.listeners || !started_ns)
        return deadline_ns;
    if (hx_ms_since(started_ns) < LONG_WAIT_MS || hx_ms_since(last_bulk_ns) >= STREAMING_MS) {
        int64_t until_ns = hx_deadline_in_ms(LONG_WAIT_MS);
        return HX_MIN(until_ns, deadline_ns);
    }
    usleep(LOOK_IN_US);
    int64_t now_ns = hx_now_ns();
    return HX_MIN(now_ns, deadline_ns);
}

void hx_background_poller_note_message(size_t size)
{
    if (size >= BULK_BYTES)
        last_bulk_ns = hx_now_ns();
}

int64_t hx_background_poller_last_bulk_ns(void)
{
    return last_bulk_ns;
}

void hx_background_poller_count_listener(int change)
{
    pthread_mutex_lock(&poller.mutex);
    poller.listeners += (size_t)change;
    pthread_cond_signal(&poller.changed);
    pthread_mutex_unlock(&poller.mutex);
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
        pthread_cond_signal(&poller.changed);
        pthread_join(poller.thread, NULL);
        poller.stopping = false;
    }
    pthread_mutex_unlock(&poller.lifetime);
}
