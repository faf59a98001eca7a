/* A client's background operations, and the threads that run them. Any thread. */
#ifndef HX_CLIENT_OP_QUEUE_H
#define HX_CLIENT_OP_QUEUE_H

#include "base/list.h"

#include <pthread.h>

/* include/helixkv/client.h states these limits. */
enum { HX_MAX_RUNNING_OPS = 8, HX_MAX_WAITING_OPS = 1024 };

typedef struct hx_op_queue {
    pthread_mutex_t mutex; /* guards all below, and the operations' progress */
    pthread_cond_t arrived;
    hx_link waiting;
    size_t waiting_count, running_count;
    pthread_t threads[HX_MAX_RUNNING_OPS]; /* started as the load asks for them */
    size_t thread_count;
    bool stopping;
} hx_op_queue;

void hx_op_queue_init(hx_op_queue *queue);
/* Waits for the threads. */
void hx_op_queue_stop(hx_op_queue *queue);

#endif
