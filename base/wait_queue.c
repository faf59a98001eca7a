#include "base/wait_queue.h"

#include "base/fiber.h"
#include "base/wakeup.h"

typedef struct hx_sleeper {
    struct hx_sleeper *previous, *next;
    hx_fiber *fiber; /* or else `wakeup` */
    hx_wakeup wakeup;
    bool woken;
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

bool hx_wait_queue_wait_uninterrupted(hx_wait_queue *queue, hx_lock *lock, int64_t deadline_ns)
{
    if (hx_now_ns() >= deadline_ns)
        return false;
    hx_sleeper self = {.previous = queue->last, .fiber = hx_fiber_self()};
    hx_wakeup_init(&self.wakeup);
    *(queue->last ? &queue->last->next : &queue->first) = &self;
    queue->last = &self;
    const char *site = lock->site;
    hx_lock_release(lock);
    if (self.fiber)
        hx_fiber_suspend(deadline_ns);
    bool posted = !self.fiber && hx_wakeup_await(&self.wakeup, deadline_ns);
    hx_lock_acquire_at(lock, site);
    if (!self.woken)
        unlink_sleeper(queue, &self);
    /* Woken just as its deadline passed. The waker may need this lock again before it lets go of an outer one. */
    if (self.woken && !self.fiber && !posted) {
        hx_lock_release(lock);
        hx_wakeup_await(&self.wakeup, INT64_MAX);
        hx_lock_acquire_at(lock, site);
    }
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
    if (sleeper->fiber)
        hx_fiber_wake(sleeper->fiber);
    else
        hx_wakeup_send(&sleeper->wakeup);
    return true;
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
