/* Starts threads. Each has a name of up to 15 characters, which `top -H` and debuggers show, and takes no signal that
 * is sent to the process: those are for the program's own threads. Any thread. */
#ifndef HX_BASE_THREAD_H
#define HX_BASE_THREAD_H

#include "helixkv/status.h"

#include <pthread.h>
#include <stddef.h>

typedef void *hx_thread_main(void *argument);

/* The caller joins it. */
hx_status hx_thread_start(const char *name, hx_thread_main *run, void *argument, pthread_t *thread_out);
/* Nobody joins it. A `stack_bytes` of 0 is the system's default. */
hx_status hx_thread_start_detached(const char *name, hx_thread_main *run, void *argument, size_t stack_bytes);

#endif
