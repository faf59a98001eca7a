#include "base/wait_queue.h"

#include <errno.h>
#include <semaphore.h>
#include <time.h>

typedef struct hx_sleeper {
    struct hx_sleeper *previous, *next;
    sem_t wake;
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
    if (hx_now_ns() >= deadline_ns)
        return false;
    hx_sleeper self = {.previous = queue->last};
    sem_init(&self.wake, 0, 0);
    *(queue->last ? &queue->last->next : &queue->first) = &self;
    queue->last = &self;
    const char *site = lock->site;
    hx_lock_release(lock);
    struct timespec until = {.tv_sec = deadline_ns / 1000000000, .tv_nsec = deadline_ns % 1000000000};
    while (sem_clockwait(&self.wake, CLOCK_MONOTONIC, &until) != 0 && errno == EINTR)
        continue;
    hx_lock_acquire_at(lock, site);
    if (!self.woken)
        unlink_sleeper(queue, &self);
    return true;
}

bool hx_wait_queue_wake_one(hx_wait_queue *queue)
{
    hx_sleeper *sleeper = queue->first;
    if (!sleeper)
        return false;
    unlink_sleeper(queue, sleeper);
    sleeper->woken = true;
    sem_post(&sleeper->wake);
    return true;
}

void hx_wait_queue_wake_all(hx_wait_queue *queue)
{
    while (hx_wait_queue_wake_one(queue))
        continue;
}
