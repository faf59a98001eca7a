#include "base/clock.h"

#include <time.h>

static const int64_t NS_PER_MS = 1000000, NS_PER_S = 1000000000;

int64_t hx_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

int64_t hx_deadline_in_ms(int64_t ms)
{
    int64_t now = hx_now_ns();
    return ms < (INT64_MAX - now) / NS_PER_MS ? now + ms * NS_PER_MS : INT64_MAX;
}

double hx_ms_since(int64_t start_ns)
{
    return (double)(hx_now_ns() - start_ns) / (double)NS_PER_MS;
}

bool hx_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline_ns)
{
    if (hx_now_ns() >= deadline_ns)
        return false;
    struct timespec until = {.tv_sec = deadline_ns / NS_PER_S, .tv_nsec = deadline_ns % NS_PER_S};
    pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &until);
    return true;
}

int64_t hx_unix_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}
