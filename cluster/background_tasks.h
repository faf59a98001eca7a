/* A member's background threads. Each has one chore, so that none waits behind a slow peer or a long repair. */
#ifndef HX_CLUSTER_BACKGROUND_TASKS_H
#define HX_CLUSTER_BACKGROUND_TASKS_H

#include "cluster/state.h"

hx_status hx_background_tasks_start(hx_cluster *cluster);
/* Any thread, between the start and the close. */
void hx_background_tasks_wake(hx_cluster *cluster);
/* Waits for the threads. Repeating it does nothing. */
void hx_background_tasks_stop(hx_cluster *cluster);

#endif
