#include "base/lock.h"

#include "base/clock.h"
#include "base/wait_queue.h"
#include "base/wakeup.h"

#include <time.h>

enum { HOLD_NS = 100000 };

typedef struct hx_pause {
    struct hx_pause *next;
    uint64_t until_admissions;
    hx_wait_queue over;
} hx_pause;

static int64_t thread_cpu_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void wait_for_turn(hx_lock *lock)
{
    lock->arrivals++;
    pthread_mutex_lock(&lock->mutex);
    lock->admissions++;
    for (; lock->pauses && lock->pauses->until_admissions <= lock->admissions; lock->pauses = lock->pauses->next)
        hx_wait_queue_wake_one(&lock->pauses->over);
}

void hx_lock_acquire_at(hx_lock *lock, const char *site)
{
    hx_wakeups_defer();
    if (pthread_mutex_trylock(&lock->mutex) != 0)
        wait_for_turn(lock);
    lock->site = site;
    if (lock->profiler.note)
        lock->since_cpu_ns = thread_cpu_ns();
    lock->since_ns = hx_now_ns();
}

void hx_lock_release(hx_lock *lock)
{
    hx_lock_counters *counters = &lock->counters;
    int64_t held_ns = hx_now_ns() - lock->since_ns;
    hx_counter_add_locked(&counters->holds, 1);
    hx_counter_add_locked(&counters->held_ns, (uint64_t)held_ns);
    if ((uint64_t)held_ns > counters->longest_hold_ns)
        counters->longest_hold_ns = (uint64_t)held_ns;
    if (lock->profiler.note)
        lock->profiler.note(lock->profiler.context, lock->site, held_ns, thread_cpu_ns() - lock->since_cpu_ns);
    pthread_mutex_unlock(&lock->mutex);
    hx_wakeups_resume();
}

void hx_lock_set_profiler(hx_lock *lock, hx_lock_profiler profiler)
{
    hx_lock_acquire(lock);
    lock->profiler = profiler;
    lock->since_cpu_ns = thread_cpu_ns();
    hx_lock_release(lock);
}

bool hx_lock_has_run_long(const hx_lock *lock)
{
    return hx_now_ns() - lock->since_ns >= HOLD_NS;
}

void hx_lock_pause_at(hx_lock *lock, const char *site)
{
    hx_pause self = {.until_admissions = lock->arrivals}, **last = &lock->pauses;
    if (self.until_admissions == lock->admissions) {
        hx_lock_release(lock);
        hx_lock_acquire_at(lock, site);
        return;
    }
    while (*last)
        last = &(*last)->next;
    *last = &self;
    while (lock->admissions < self.until_admissions)
        hx_wait_queue_wait(&self.over, lock, INT64_MAX);
    lock->site = site;
}
