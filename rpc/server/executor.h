/* The threads that run calls, and the one timer for the calls that are suspended. Groups share no thread. A group
 * starts threads on demand up to its usual number, and more only while all of those are stuck on what they run. Any
 * thread. Its mutex comes after every other. */
#ifndef HX_RPC_SERVER_EXECUTOR_H
#define HX_RPC_SERVER_EXECUTOR_H

#include "base/list.h"
#include "base/metrics.h"
#include "helixkv/status.h"

typedef struct hx_executor hx_executor;

/* Part of its owner's struct, and only the executor's to read. */
typedef struct hx_runnable {
    hx_link link;
    struct hx_thread_group *group;
    enum { HX_RUNNABLE_QUEUED, HX_RUNNABLE_ON_THREAD, HX_RUNNABLE_WOKEN_ON_THREAD, HX_RUNNABLE_SUSPENDED } state;
    int64_t until_ns;
} hx_runnable;

typedef enum hx_step_result {
    HX_STEP_ENDED, /* so it may have been freed */
    HX_STEP_SUSPENDED,
    HX_STEP_NEEDS_POLL /* suspended until the network has something for it */
} hx_step_result;

typedef struct hx_thread_limits {
    size_t usual;
    size_t quota; /* beyond it, a thread is added only to end a standstill */
} hx_thread_limits;

typedef struct hx_executor_options {
    const hx_thread_limits *groups; /* for opening only */
    size_t group_count;
    /* Runs it until it ends or is suspended. The next step comes after a wake, or at `*until_ns_out`. */
    hx_step_result (*step)(hx_runnable *runnable, int64_t *until_ns_out);
    /* For a thread that has nothing else to do after HX_STEP_NEEDS_POLL. What it wakes last runs on that thread. */
    void (*poll)(void *context);
    void *context;
    hx_counter *thread_count; /* borrowed */
} hx_executor_options;

hx_status hx_executor_open(const hx_executor_options *options, hx_executor **executor_out);
/* After every runnable has ended. Takes NULL. */
void hx_executor_close(hx_executor *executor);

/* Neither waits, nor starts a thread itself. A wake may come at any time from the start to the end. */
void hx_executor_start(hx_executor *executor, size_t group, hx_runnable *runnable);
void hx_executor_wake(hx_runnable *runnable);

#endif
