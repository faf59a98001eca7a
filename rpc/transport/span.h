/* Bytes that stay where they are while they cross the network. */
#ifndef HX_RPC_TRANSPORT_SPAN_H
#define HX_RPC_TRANSPORT_SPAN_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

typedef struct hx_span {
    const uint8_t *bytes;
    size_t size;
} hx_span;

/* Counts the users of memory that the transport sends without a copy. Its owner starts it at 1, and drops that when
 * done. */
typedef struct hx_refcount {
    atomic_size_t users;
    void (*end)(struct hx_refcount *refs); /* called once, on any thread; must not wait */
} hx_refcount;

static inline void hx_refcount_drop(hx_refcount *refs)
{
    if (atomic_fetch_sub(&refs->users, 1) == 1)
        refs->end(refs);
}

#endif
