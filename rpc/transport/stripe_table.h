/* Where a server's stripes meet their call. Either may come first, as each has a connection of its own. The table owns
 * a stripe until the call claims it, and frees one whose client ends it meanwhile. Any thread. */
#ifndef HX_RPC_TRANSPORT_STRIPE_TABLE_H
#define HX_RPC_TRANSPORT_STRIPE_TABLE_H

#include "rpc/transport/core.h"

#define HX_STRIPE_METHOD "/helixkv.v1.Store/Stripe"
/* The first names a call and its stripes alike. The second numbers a stripe, from 1. */
#define HX_STRIPES_HEADER "helixkv-stripes"
#define HX_STRIPE_HEADER "helixkv-stripe"

enum { HX_STRIPES_ID_BYTES = 16 };
/* How many of a server's stripes may receive a message before their call asks for it. */
enum { HX_MAX_STRIPES_AHEAD = 256 };

typedef struct hx_stripe_table {
    hx_lock lock; /* guards the list and its sets; it comes before a call's lock */
    hx_link sets;
    atomic_size_t stripes_ahead;
} hx_stripe_table;

typedef struct hx_stripe_set hx_stripe_set;

void hx_stripe_table_init(hx_stripe_table *table);
/* Frees the unclaimed stripes that have ended. */
void hx_stripe_table_sweep(hx_stripe_table *table);

/* For a call with HX_STRIPES_HEADER. Only stripes of the same `owner` join it, and each completes `arrival`. NULL if it
 * has no valid header, or another call has the same. */
hx_stripe_set *hx_stripe_set_open(hx_grpc_call *call, const void *owner, hx_grpc_batch *arrival);
/* Hands over the stripes that have come since, at their numbers less 1. Other places keep their values. */
void hx_stripe_set_claim(hx_stripe_set *set, hx_grpc_call *stripes[HX_MAX_STRIPES]);
void hx_stripe_set_close(hx_stripe_set *set);

#endif
