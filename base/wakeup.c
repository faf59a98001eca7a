#include "base/wakeup.h"

#include <errno.h>
#include <time.h>

static _Thread_local struct {
    unsigned locks;
    hx_wakeup *first, *last;
} deferred;

void hx_wakeup_init(hx_wakeup *wakeup)
{
    *wakeup = (hx_wakeup){0};
    sem_init(&wakeup->semaphore, 0, 0);
}

bool hx_wakeup_await(hx_wakeup *wakeup, int64_t deadline_ns)
{
    hx_wakeups_flush();
    sem_t *semaphore = &wakeup->semaphore;
    struct timespec until = {.tv_sec = deadline_ns / 1000000000, .tv_nsec = deadline_ns % 1000000000};
    while ((deadline_ns == INT64_MAX ? sem_wait(semaphore) : sem_clockwait(semaphore, CLOCK_MONOTONIC, &until)) != 0)
        if (errno != EINTR)
            return false;
    return wakeup->posted;
}

void hx_wakeups_flush(void)
{
    for (hx_wakeup *wakeup; (wakeup = deferred.first);) {
        deferred.first = wakeup->next;
        wakeup->posted = true;
        sem_post(&wakeup->semaphore);
    }
}

void hx_wakeup_send(hx_wakeup *wakeup)
{
    *(deferred.first ? &deferred.last->next : &deferred.first) = wakeup;
    deferred.last = wakeup;
    if (!deferred.locks)
        hx_wakeups_flush();
}

void hx_wakeups_defer(void)
{
    deferred.locks++;
}

void hx_wakeups_resume(void)
{
    if (--deferred.locks == 0)
        hx_wakeups_flush();
}
