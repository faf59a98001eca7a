/* Those who wait for one thing, in order of arrival. A lock guards the thing and its queue, and every function here
 * needs that lock. A waiter tests its condition again when it wakes. On a fiber (base/fiber.h), a wait holds no thread.
 */
#ifndef HX_BASE_WAIT_QUEUE_H
#define HX_BASE_WAIT_QUEUE_H

#include "base/clock.h"
#include "base/lock.h"

#include <stdbool.h>
#include <stdint.h>

/* Whether the deadline has passed, or the caller is a call whose client has gone, for which every deadline but
 * INT64_MAX has. A loop that waits must ask this, and not the clock. Needs no lock. */
bool hx_wait_is_over(int64_t deadline_ns);

/* Lets go of the lock until the caller is woken, or until its wait is over. False, at once, if it is over already. A
 * call may come back on another thread, so the caller holds no other mutex. */
bool hx_wait_queue_wait(hx_wait_queue *queue, hx_lock *lock, int64_t deadline_ns);
/* The same, but only the clock ends it: for a call that is cleaning up. */
bool hx_wait_queue_wait_uninterrupted(hx_wait_queue *queue, hx_lock *lock, int64_t deadline_ns);
/* False if nobody was waiting. */
bool hx_wait_queue_wake_one(hx_wait_queue *queue);
void hx_wait_queue_wake_all(hx_wait_queue *queue);

/* A lock that may be held across a wait, and released on another thread. Its `lock` starts as HX_LOCK_INIT. */
typedef struct hx_long_lock {
    hx_lock lock;
    hx_wait_queue waiters;
    bool held;
} hx_long_lock;

/* False if the wait is over first. */
bool hx_long_lock_acquire(hx_long_lock *lock, int64_t deadline_ns);
void hx_long_lock_release(hx_long_lock *lock);

#endif
