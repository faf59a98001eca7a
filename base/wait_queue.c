#include "base/wait_queue.h"

typedef struct hx_sleeper {
    struct hx_sleeper *previous, *next;
    pthread_cond_t wake;
    bool woken;
} hx_sleeper;

static void unlink_sleeper(hx_wait_queue *queue, const hx_sleeper *sleeper)
{
    *(sleeper->previous ? &sleeper->previous->next : &queue->first) = sleeper->next;
    *(sleeper->next ? &sleeper->next->previous : &queue->last) = sleeper->previous;
}

bool hx_wait_is_over(int64_t deadline_ns)
{
    return hx_now_ns() >= deadline_ns;
}

bool hx_wait_queue_wait(hx_wait_queue *queue, hx_lock *lock, int64_t deadline_ns)
{
    hx_sleeper self = {.previous = queue->last, .wake = PTHREAD_COND_INITIALIZER};
    *(queue->last ? &queue->last->next : &queue->first) = &self;
    queue->last = &self;
    bool waited = hx_wait_until(&self.wake, &lock->mutex, deadline_ns);
    if (!self.woken)
        unlink_sleeper(queue, &self);
    return waited;
}

bool hx_wait_queue_wake_one(hx_wait_queue *queue)
{
    hx_sleeper *sleeper = queue->first;
    if (!sleeper)
        return false;
    unlink_sleeper(queue, sleeper);
    sleeper->woken = true;
    pthread_cond_signal(&sleeper->wake);
    return true;
}

void hx_wait_queue_wake_all(hx_wait_queue *queue)
{
    while (hx_wait_queue_wake_one(queue))
        continue;
}
