#include "kvstore/index/slab.h"

#include "kvstore/index/lazy_array.h"

#include <stdlib.h>
#include <string.h>

#define CHUNK_BYTES (64 * HX_MIB)
#define AHEAD_BYTES (2 * HX_LAZY_STEP_BYTES)

static void push(void **list, void *item)
{
    *(void **)item = *list;
    *list = item;
}

static void *pop(void **list)
{
    void *item = *list;
    *list = *(void **)item;
    return item;
}

void *hx_slab_take(hx_slab *slab)
{
    if (HX_SLAB_USES_MALLOC)
        return calloc(1, slab->item_bytes);
    if (slab->spare)
        return memset(pop(&slab->spare), 0, slab->item_bytes);
    if (slab->unused_bytes < slab->item_bytes) {
        void *chunk;
        if (hx_lazy_array_map(CHUNK_BYTES, &chunk) != HX_OK)
            return NULL;
        push(&slab->chunks, chunk);
        slab->unused_bytes = slab->unbacked_bytes = CHUNK_BYTES - sizeof(void *);
    }
    char *item = (char *)slab->chunks + CHUNK_BYTES - slab->unused_bytes;
    slab->unused_bytes -= slab->item_bytes;
    return item;
}

void *hx_slab_next_step(hx_slab *slab)
{
    size_t rest = hx_round_down(HX_MIN(slab->unbacked_bytes, slab->unused_bytes), HX_LAZY_STEP_BYTES);
    if (!rest || slab->unused_bytes - rest > AHEAD_BYTES || CHUNK_BYTES - slab->unused_bytes < HX_LAZY_STEP_BYTES / 2)
        return NULL;
    slab->unbacked_bytes = rest - HX_LAZY_STEP_BYTES;
    return (char *)slab->chunks + CHUNK_BYTES - rest;
}

void hx_slab_give_back(hx_slab *slab, void *item)
{
    if (HX_SLAB_USES_MALLOC)
        free(item);
    else
        push(&slab->spare, item);
}

void hx_slab_destroy(hx_slab *slab)
{
    while (slab->chunks)
        hx_lazy_array_unmap(pop(&slab->chunks), CHUNK_BYTES);
}
