/* Items of one size, for the structs that there are millions of: no header on each, and on large pages. Its memory goes
 * back to the system only when it is destroyed. Not thread-safe. */
#ifndef HX_KVSTORE_POOL_H
#define HX_KVSTORE_POOL_H

#include <stddef.h>

/* Set `item_bytes`, a multiple of 8, and zero the rest. */
typedef struct hx_pool {
    size_t item_bytes;
    void *spare;         /* items that came back; each starts with the next */
    void *chunks;        /* likewise */
    size_t unused_bytes; /* at the end of the first chunk */
} hx_pool;

/* Zeroed, or NULL when out of memory. */
void *hx_pool_take(hx_pool *pool);
void hx_pool_give_back(hx_pool *pool, void *item);
/* After every item has come back. */
void hx_pool_destroy(hx_pool *pool);

#endif
