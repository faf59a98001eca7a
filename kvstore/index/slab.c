#include "kvstore/index/slab.h"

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

void *hx_slab_take(hx_slab *slab)
{
    if (USE_MALLOC)
        return calloc(1, slab->item_bytes);
    if (slab->spare)
        return memset(pop(&slab->spare), 0, slab->item_bytes);
    if (slab->unused_bytes < slab->item_bytes) {
        void *chunk;
        if (hx_pages_map(CHUNK_BYTES, &chunk) != HX_OK)
            return NULL;
        push(&slab->chunks, chunk);
        slab->unused_bytes = CHUNK_BYTES - sizeof(void *);
    }
    char *item = (char *)slab->chunks + CHUNK_BYTES - slab->unused_bytes;
    slab->unused_bytes -= slab->item_bytes;
    return item;
}

void hx_slab_give_back(hx_slab *slab, void *item)
{
    if (USE_MALLOC)
        free(item);
    else
        push(&slab->spare, item);
}

void hx_slab_destroy(hx_slab *slab)
{
    while (slab->chunks)
        hx_pages_unmap(pop(&slab->chunks), CHUNK_BYTES);
}
