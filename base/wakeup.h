/* Wakes one sleeping thread, but not while the waker holds an hx_lock. Waking takes microseconds, and the woken thread
 * may take the waker's core and then find the lock held. The sleeper owns its hx_wakeup, which is for one use. */
#ifndef HX_BASE_WAKEUP_H
#define HX_BASE_WAKEUP_H

#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct hx_wakeup {
    struct hx_wakeup *next;
    sem_t semaphore;
    atomic_bool posted; /* its waker has read the last of it */
} hx_wakeup;

void hx_wakeup_init(hx_wakeup *wakeup);
/* False if the deadline came first. One that has been sent must be awaited again until this is true. */
bool hx_wakeup_await(hx_wakeup *wakeup, int64_t deadline_ns);
/* At once, or when the calling thread lets go of its last hx_lock. */
void hx_wakeup_send(hx_wakeup *wakeup);
/* Delivers what this thread has put off. For a thread that is about to block, and may hold an hx_lock. */
void hx_wakeups_flush(void);

/* For base/lock.c. They nest. */
void hx_wakeups_defer(void);
void hx_wakeups_resume(void);

#endif
