/* A member's background threads. Each has one task, so that none waits behind a slow peer or a long repair. */
#ifndef HX_CLUSTER_BACKGROUND_TASKS_H
#define HX_CLUSTER_BACKGROUND_TASKS_H

#include "cluster/parts.h"

typedef struct hx_background_tasks hx_background_tasks;

/* Borrows the cluster, whose other parts are open. */
hx_status hx_background_tasks_start(hx_cluster *cluster, hx_background_tasks **tasks_out);
void hx_background_tasks_add_metrics(const hx_background_tasks *tasks, hx_metrics *metrics);
/* After a change in etcd. Any thread, also after the stop. */
void hx_background_tasks_wake(hx_background_tasks *tasks);
/* Waits for the threads. Takes NULL, and repeating it does nothing. */
void hx_background_tasks_stop(hx_background_tasks *tasks);
/* Once stopped, and nothing can wake them. Takes NULL. */
void hx_background_tasks_free(hx_background_tasks *tasks);

#endif
