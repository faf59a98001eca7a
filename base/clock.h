/* Monotonic time, and waits that end at a deadline. A deadline is a value of hx_now_ns(). */
#ifndef HX_BASE_CLOCK_H
#define HX_BASE_CLOCK_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

int64_t hx_now_ns(void);
int64_t hx_deadline_in_ms(int64_t ms);
double hx_ms_since(int64_t start_ns);
/* The wall clock, for times that outlive the process. */
int64_t hx_unix_ms(void);

/* pthread_cond_wait that returns false once the deadline has passed. */
bool hx_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline_ns);

#endif
