/* Ways to collect the completions of several transfers. */
#ifndef HX_TIERS_COMMON_COMPLETION_H
#define HX_TIERS_COMMON_COMPLETION_H

#include "base/error.h"
#include "tiers/common/arena.h"

#include <pthread.h>

/* Joins several completions into one. It starts with one part open, the submitter's, which ends with hx_join_done(join,
 * HX_OK); the last part to end calls `done` with the first failure, and frees the join. */
typedef struct hx_join hx_join;
/* When out of memory it calls `done` and returns NULL. */
hx_join *hx_join_create(hx_done *done, void *context);
/* Opens one more part, and returns the join as the context for hx_join_done. */
void *hx_join_add(hx_join *join);
hx_done hx_join_done;

/* Lets a thread block on completions: pass hx_waiter_done, with hx_waiter_add() as its context. */
typedef struct hx_waiter {
    pthread_mutex_t mutex;
    pthread_cond_t idle;
    size_t open;
    hx_error error;
} hx_waiter;

#define HX_WAITER_INIT                                                                                                 \
    {                                                                                                                  \
        PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0,                                                        \
        {                                                                                                              \
            HX_OK, ""                                                                                                  \
        }                                                                                                              \
    }
void *hx_waiter_add(hx_waiter *waiter);
hx_done hx_waiter_done;
/* The first failure so far. There is no deadline, as the buffers are in use until it returns: background threads and
 * start-up only. */
hx_status hx_waiter_wait(hx_waiter *waiter);
/* One submit, and that wait. */
hx_status hx_arena_transfer(hx_arena *arena, hx_operation operation, const hx_piece *pieces, size_t count);

#endif
