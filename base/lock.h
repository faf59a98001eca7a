/* A mutex for state that many threads share. They sleep on it through base/wait_queue.h. Any thread. */
#ifndef HX_BASE_LOCK_H
#define HX_BASE_LOCK_H

#include <pthread.h>

/* Zeroed is empty. It may be freed once it is, even if those that it woke have yet to run. */
typedef struct hx_wait_queue {
    struct hx_sleeper *first, *last;
} hx_wait_queue;

typedef struct hx_lock {
    pthread_mutex_t mutex;
    hx_wait_queue any_change;
} hx_lock;

#define HX_LOCK_INIT                                                                                                   \
    {                                                                                                                  \
        .mutex = PTHREAD_MUTEX_INITIALIZER                                                                             \
    }

static inline void hx_lock_acquire(hx_lock *lock)
{
    pthread_mutex_lock(&lock->mutex);
}

static inline void hx_lock_release(hx_lock *lock)
{
    pthread_mutex_unlock(&lock->mutex);
}

#endif
