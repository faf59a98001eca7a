/* A mutex with one condition, for state whose waiters each test for their own change. Any thread. */
#ifndef HX_BASE_MONITOR_H
#define HX_BASE_MONITOR_H

#include "base/clock.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct hx_monitor {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} hx_monitor;

#define HX_MONITOR_INIT                                                                                                \
    {                                                                                                                  \
        PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER                                                            \
    }

static inline void hx_monitor_lock(hx_monitor *monitor)
{
    pthread_mutex_lock(&monitor->mutex);
}

static inline void hx_monitor_unlock(hx_monitor *monitor)
{
    pthread_mutex_unlock(&monitor->mutex);
}

/* Lets go of the lock until something changes. False once the deadline has passed. */
static inline bool hx_monitor_wait(hx_monitor *monitor, int64_t deadline_ns)
{
    return hx_wait_until(&monitor->changed, &monitor->mutex, deadline_ns);
}

static inline void hx_monitor_wake(hx_monitor *monitor)
{
    pthread_cond_broadcast(&monitor->changed);
}

#endif
