#include "base/wait_queue.h"

#include "base/fiber.h"

#include <errno.h>
#include <semaphore.h>
#include <time.h>

typedef struct hx_sleeper {
    struct hx_sleeper *previous, *next;
    hx_fiber *fiber; /* or else `wake` */
    sem_t wake;
    hx_lock *lock;
    bool woken;
    atomic_bool posted; /* its waker has read the last of it */
} hx_sleeper;

static void unlink_sleeper(hx_wait_queue *queue, const hx_sleeper *sleeper)
{
    *(sleeper->previous ? &sleeper->previous->next : &queue->first) = sleeper->next;
    *(sleeper->next ? &sleeper->next->previous : &queue->last) = sleeper->previous;
}

static bool is_interrupted(int64_t deadline_ns)
{
    const hx_fiber *fiber = hx_fiber_self();
    return fiber && deadline_ns != INT64_MAX && hx_fiber_is_interrupted(fiber);
}

bool hx_wait_is_over(int64_t deadline_ns)
{
    return is_interrupted(deadline_ns) || hx_now_ns() >= deadline_ns;
}

/* False if the deadline came first. */
static bool block_thread(sem_t *wake, int64_t deadline_ns)
{
    struct timespec until = {.tv_sec = deadline_ns / 1000000000, .tv_nsec = deadline_ns % 1000000000};
    while (sem_clockwait(wake, CLOCK_MONOTONIC, &until) != 0)
        if (errno != EINTR)
            return false;
    return true;
}

bool hx_wait_queue_wait_uninterrupted(hx_wait_queue *queue, hx_lock *lock, int64_t deadline_ns)
{
    if (hx_now_ns() >= deadline_ns)
        return false;
    hx_sleeper self = {.previous = queue->last, .fiber = hx_fiber_self(), .lock = lock};
    sem_init(&self.wake, 0, 0);
    *(queue->last ? &queue->last->next : &queue->first) = &self;
    queue->last = &self;
    const char *site = lock->site;
    hx_lock_release(lock);
    if (self.fiber)
        hx_fiber_suspend(deadline_ns);
    bool posted = !self.fiber && block_thread(&self.wake, deadline_ns) && self.posted;
    hx_lock_acquire_at(lock, site);
    if (!self.woken)
        unlink_sleeper(queue, &self);
    /* Woken just as its deadline passed: the waker has let go of the lock, and is about to post. */
    while (self.woken && !self.fiber && !posted)
        posted = sem_wait(&self.wake) == 0 && self.posted;
    return true;
}

bool hx_wait_queue_wait(hx_wait_queue *queue, hx_lock *lock, int64_t deadline_ns)
{
    return !is_interrupted(deadline_ns) && hx_wait_queue_wait_uninterrupted(queue, lock, deadline_ns);
}

bool hx_wait_queue_wake_one(hx_wait_queue *queue)
{
    hx_sleeper *sleeper = queue->first;
    if (!sleeper)
        return false;
    unlink_sleeper(queue, sleeper);
    sleeper->woken = true;
    if (sleeper->fiber) {
        hx_fiber_wake(sleeper->fiber);
        return true;
    }
    hx_wait_queue *later = &sleeper->lock->woken;
    sleeper->next = NULL;
    *(later->last ? &later->last->next : &later->first) = sleeper;
    later->last = sleeper;
    return true;
}

void hx_wait_queue_post(hx_wait_queue woken)
{
    for (hx_sleeper *sleeper = woken.first, *next; sleeper; sleeper = next) {
        next = sleeper->next;
        sleeper->posted = true;
        sem_post(&sleeper->wake);
    }
}

void hx_wait_queue_wake_all(hx_wait_queue *queue)
{
    while (hx_wait_queue_wake_one(queue))
        continue;
}

bool hx_long_lock_acquire(hx_long_lock *lock, int64_t deadline_ns)
{
    hx_lock_acquire(&lock->lock);
    while (lock->held && hx_wait_queue_wait(&lock->waiters, &lock->lock, deadline_ns))
        continue;
    bool acquired = !lock->held;
    lock->held = true;
    hx_lock_release(&lock->lock);
    return acquired;
}

void hx_long_lock_release(hx_long_lock *lock)
{
    hx_lock_acquire(&lock->lock);
    lock->held = false;
    hx_wait_queue_wake_one(&lock->waiters);
    hx_lock_release(&lock->lock);
}
