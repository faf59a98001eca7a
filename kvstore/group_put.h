/* Writes what a chain's layer groups need to resume at its end, as one put (kvstore/transfer/put.h) for each. It serves
 * a namespace without groups as one full group. It borrows its chain, and belongs to one thread at a time, which does
 * not hold the store's lock. */
#ifndef HX_KVSTORE_GROUP_PUT_H
#define HX_KVSTORE_GROUP_PUT_H

#include "kvstore/schema/selection.h"
#include "kvstore/transfer/put.h"

typedef struct hx_group_put hx_group_put;

typedef struct hx_group_put_result {
    size_t stored_tokens; /* the chain's match now */
    size_t new_tokens;    /* in the blocks that this put completed, in the group where those are most */
} hx_group_put_result;

/* The selection takes the place of the options' `slice` and `first_block`. A named context needs every group's blocks,
 * so those that are not selected must be cached. If they are, a durable put makes them durable too. */
hx_status hx_group_put_start(const hx_chain *chain, const hx_selection *selection, const hx_put_options *options,
                             hx_group_put **put_out);
/* Each selected group's blocks in turn, cut anywhere. After a failure, abort. */
hx_status hx_group_put_append(hx_group_put *put, const void *bytes, size_t size);
/* The same, as hx_put_fill. */
hx_status hx_group_put_fill(hx_group_put *put, size_t size, hx_put_filler *fill, void *context);
/* A selected group's own put, for a caller that gives it its bytes directly. */
hx_put *hx_group_put_part(const hx_group_put *put, uint32_t group);
/* These two free it. */
hx_status hx_group_put_finish(hx_group_put *put, hx_group_put_result *result_out);
void hx_group_put_abort(hx_group_put *put);

#endif
