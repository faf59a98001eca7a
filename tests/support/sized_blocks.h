/* Contexts in namespaces of many block sizes, in the test store. Each block is one token, and its bytes follow from its
 * context and depth. Any thread. */
#ifndef HX_TESTS_SIZED_BLOCKS_H
#define HX_TESTS_SIZED_BLOCKS_H

#include "tests/support/test_store.h"

/* A layer has 4 * heads * head_dim bytes. */
typedef struct shape {
    uint32_t layers, heads, head_dim;
    const char *tenant; /* NULL for the default */
} shape;

static inline size_t bytes_of(shape size)
{
    return (size_t)4 * size.layers * size.heads * size.head_dim;
}

/* It creates the namespace if need be. */
hx_chain *sized_chain(shape size, uint32_t id, size_t blocks);
/* With a slice, only that part of each block. Without a deadline it has a long one. */
hx_status try_put_sized(shape size, uint32_t id, size_t blocks, hx_put_options options, size_t *stored_out);
/* Returns the blocks stored. */
size_t put_sized(shape size, uint32_t id, size_t blocks);
/* Reads these layers of the longest prefix, a window at a time, and checks every byte. No layers is all. */
hx_status try_get_sized(shape size, uint32_t id, size_t blocks, hx_range layers, int64_t deadline_ns,
                        size_t *found_out);
size_t get_sized(shape size, uint32_t id, size_t blocks);
/* Of one block, which must be cached. */
hx_lease *lease_sized(shape size, uint32_t id, size_t depth);
void delete_sized(shape size, uint32_t id);

#endif
