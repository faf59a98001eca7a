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

/* Counts the users of memory that is lent to the transport. Its owner starts it at 1 and drops that when done. */
typedef struct hx_refcount {
    atomic_size_t users;
    void (*end)(struct hx_refcount *loan); /* called once, on any thread; must not wait */
} hx_refcount;

static inline void hx_refcount_drop(hx_refcount *loan)
{
    if (atomic_fetch_sub(&loan->users, 1) == 1)
        loan->end(loan);
}

#endif
