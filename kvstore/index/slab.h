/* Items of one size, for the structs that there are millions of: no header on each. Its memory goes
 * back to the system only when it is destroyed. Not thread-safe. */
#ifndef HX_KVSTORE_INDEX_SLAB_H
#define HX_KVSTORE_INDEX_SLAB_H

#include <stddef.h>

/* AddressSanitizer sees misuse and leaks only in what malloc gave. */
#ifdef __SANITIZE_ADDRESS__
enum { HX_SLAB_USES_MALLOC = 1 };
#else
enum { HX_SLAB_USES_MALLOC = 0 };
#endif

/* Set `item_bytes`, a multiple of 8, and zero the rest. */
typedef struct hx_slab {
    size_t item_bytes;
    void *spare;           /* items that came back; each starts with the next */
    void *chunks;          /* likewise */
    size_t unused_bytes;   /* at the end of the first chunk */
    size_t unbacked_bytes; /* at the end of that chunk */
} hx_slab;

/* Zeroed, or NULL when out of memory. */
void *hx_slab_take(hx_slab *slab);
void hx_slab_give_back(hx_slab *slab, void *item);
/* If HX_SLAB_USES_MALLOC, after every item has come back. */
void hx_slab_destroy(hx_slab *slab);
/* A step that it will soon use, for hx_lazy_array_back; or NULL. A small slab has none, and so stays small. */
void *hx_slab_next_step(hx_slab *slab);

#endif
