#include "tiers/common/completion.h"

#include <stdatomic.h>
#include <stdlib.h>

struct hx_join {
    hx_done *done;
    void *context;
    atomic_size_t open;
    atomic_bool failed;
    hx_error error;
};

hx_join *hx_join_create(hx_done *done, void *context)
{
    hx_join *join = calloc(1, sizeof *join);
    if (!join) {
        done(context, HX_OUT_OF_MEMORY());
        return NULL;
    }
    join->done = done;
    join->context = context;
    join->open = 1;
    return join;
}

void *hx_join_add(hx_join *join)
{
    join->open++;
    return join;
}

void hx_join_done(void *context, hx_status status)
{
    hx_join *join = context;
    if (status != HX_OK && !atomic_exchange(&join->failed, true))
        hx_error_save(&join->error, status);
    if (--join->open > 0)
        return;
    join->done(join->context, hx_error_restore(&join->error));
    free(join);
}

void *hx_waiter_add(hx_waiter *waiter)
{
    pthread_mutex_lock(&waiter->mutex);
    waiter->open++;
    pthread_mutex_unlock(&waiter->mutex);
    return waiter;
}

void hx_waiter_done(void *context, hx_status status)
{
    hx_waiter *waiter = context;
    pthread_mutex_lock(&waiter->mutex);
    if (waiter->error.status == HX_OK)
        hx_error_save(&waiter->error, status);
    if (--waiter->open == 0)
        pthread_cond_signal(&waiter->idle);
    pthread_mutex_unlock(&waiter->mutex);
}

hx_status hx_waiter_wait(hx_waiter *waiter)
{
    pthread_mutex_lock(&waiter->mutex);
    while (waiter->open > 0)
        pthread_cond_wait(&waiter->idle, &waiter->mutex);
    pthread_mutex_unlock(&waiter->mutex);
    return hx_error_restore(&waiter->error);
}

hx_status hx_arena_transfer(hx_arena *arena, hx_operation operation, const hx_piece *pieces, size_t count)
{
    hx_waiter waiter = HX_WAITER_INIT;
    arena->submit(arena, operation, pieces, count, hx_waiter_done, hx_waiter_add(&waiter));
    return hx_waiter_wait(&waiter);
}
