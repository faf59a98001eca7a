#include "kvstore/pool.h"

#include "base/arith.h"
#include "gpu/device/pages.h"

#include <stdlib.h>
#include <string.h>

#define CHUNK_BYTES (4 * HX_MIB)

/* AddressSanitizer sees misuse and leaks only in what malloc gave. */
#ifdef __SANITIZE_ADDRESS__
enum { USE_MALLOC = 1 };
#else
enum { USE_MALLOC = 0 };
#endif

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

void *hx_pool_take(hx_pool *pool)
{
    if (USE_MALLOC)
        return calloc(1, pool->item_bytes);
    if (pool->spare)
        return memset(pop(&pool->spare), 0, pool->item_bytes);
    if (pool->unused_bytes < pool->item_bytes) {
        void *chunk;
        if (hx_pages_map(CHUNK_BYTES, &chunk) != HX_OK)
            return NULL;
        push(&pool->chunks, chunk);
        pool->unused_bytes = CHUNK_BYTES - sizeof(void *);
    }
    char *item = (char *)pool->chunks + CHUNK_BYTES - pool->unused_bytes;
    pool->unused_bytes -= pool->item_bytes;
    return item;
}

void hx_pool_give_back(hx_pool *pool, void *item)
{
    if (USE_MALLOC)
        free(item);
    else
        push(&pool->spare, item);
}

void hx_pool_destroy(hx_pool *pool)
{
    while (pool->chunks)
        hx_pages_unmap(pop(&pool->chunks), CHUNK_BYTES);
}
