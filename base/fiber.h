/* A function with a stack of its own, which can stop in a wait and go on later, on any thread. Its owner supplies the
 * threads and the timer. base/wait_queue.h suspends a fiber where it would block a thread.
 *
 * The error text and the time slice follow a fiber. Other thread-local state does not, so across a wait it holds no
 * mutex, and no function uses errno on both sides of one: the compiler keeps the first thread's address of it. */
#ifndef HX_BASE_FIBER_H
#define HX_BASE_FIBER_H

#include "helixkv/status.h"

#include <stdbool.h>
#include <stdint.h>

typedef struct hx_fiber hx_fiber;
typedef void hx_fiber_function(void *context);

/* ---- For its owner, one thread at a time */

/* `wake` asks the owner to resume it. That is called on any thread, under locks, and perhaps before the fiber has
 * stopped. The fiber takes this thread's signal mask. */
hx_status hx_fiber_create(hx_fiber_function *run, hx_fiber_function *wake, void *context, hx_fiber **fiber_out);
/* Runs it on this thread. False once it has ended. Otherwise, resume it after a wake or at `*until_ns_out`. */
bool hx_fiber_resume(hx_fiber *fiber, int64_t *until_ns_out);
/* After its end. Takes NULL. */
void hx_fiber_free(hx_fiber *fiber);

/* ---- Any thread, until it is freed */

void hx_fiber_wake(hx_fiber *fiber);
/* Wakes it, and ends its waits from now on; see hx_wait_is_over. */
void hx_fiber_interrupt(hx_fiber *fiber);
bool hx_fiber_is_interrupted(const hx_fiber *fiber);

/* ---- On the fiber */

/* NULL on a thread's own stack. */
hx_fiber *hx_fiber_self(void);
/* May return early. */
void hx_fiber_suspend(int64_t until_ns);
/* Runs `function` on the thread's own stack, for code that is not ours. */
void hx_fiber_call_outside(hx_fiber_function *function, void *context);

#endif
