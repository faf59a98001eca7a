/* A mutex for state that many threads share, which measures how long it is held. They sleep on it through
 * base/wait_queue.h. Threads that a holder wakes start once it has let go of its last lock. Any thread. */
#ifndef HX_BASE_LOCK_H
#define HX_BASE_LOCK_H

#include "base/metrics.h"

#include <pthread.h>
#include <stdbool.h>

/* Zeroed is empty. It may be freed once it is, even if those that it woke have yet to run. */
typedef struct hx_wait_queue {
    struct hx_sleeper *first, *last;
} hx_wait_queue;

/* A hold ends when its thread lets go of the lock, sleeps on it or pauses. */
typedef struct hx_lock_counters {
    hx_counter holds, held_ns, longest_hold_ns;
} hx_lock_counters;

/* For benchmarks: costs two system calls a hold. A hold's CPU time includes its page faults, and leaves out the time
 * for which its thread was descheduled. */
typedef struct hx_lock_profiler {
    /* With the lock, at the end of each hold. `site` is the function that took the lock, or that paused. */
    void (*note)(void *context, const char *site, int64_t wall_ns, int64_t cpu_ns);
    void *context;
} hx_lock_profiler;

typedef struct hx_lock {
    pthread_mutex_t mutex;
    _Atomic uint64_t arrivals; /* of threads that found it held */
    uint64_t admissions;       /* of those */
    struct hx_pause *pauses;   /* oldest first */
    const char *site;
    int64_t since_ns, since_cpu_ns;
    unsigned steps;
    hx_lock_profiler profiler;
    hx_lock_counters counters;
} hx_lock;

#define HX_LOCK_INIT                                                                                                   \
    {                                                                                                                  \
        .mutex = PTHREAD_MUTEX_INITIALIZER                                                                             \
    }

#define hx_lock_acquire(lock) hx_lock_acquire_at(lock, __func__)
void hx_lock_acquire_at(hx_lock *lock, const char *site);
void hx_lock_release(hx_lock *lock);
/* Without the lock. Zeroed turns it off. */
void hx_lock_set_profiler(hx_lock *lock, hx_lock_profiler profiler);

/* ---- For long loops, with the lock */

bool hx_lock_has_run_long(const hx_lock *lock);

/* Whether this hold should end. Ask at every step of a microsecond or so: most calls only count. */
static inline bool hx_lock_is_due(hx_lock *lock)
{
    enum { STEPS_PER_CLOCK_READ = 16 };
    return ++lock->steps % STEPS_PER_CLOCK_READ == 0 && hx_lock_has_run_long(lock);
}

/* Lets go of the lock until those who are waiting for it now have had it. A plain release and acquire would not do
 * that, since the caller would win the race. */
#define hx_lock_pause(lock) hx_lock_pause_at(lock, __func__)
void hx_lock_pause_at(hx_lock *lock, const char *site);

/* Pauses if that is due, and returns true then: whatever the lock guards may have changed. */
#define hx_lock_yield(lock) hx_lock_yield_at(lock, __func__)

static inline bool hx_lock_yield_at(hx_lock *lock, const char *site)
{
    if (!hx_lock_is_due(lock))
        return false;
    hx_lock_pause_at(lock, site);
    return true;
}

#endif
