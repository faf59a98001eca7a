/* One pass over this node's share. It offers each path whose owners have changed to the present ones, the most valuable
 * first, and then drops those that are no longer its own. One thread at a time. */
#ifndef HX_CLUSTER_MOVES_MOVE_PASS_H
#define HX_CLUSTER_MOVES_MOVE_PASS_H

#include "cluster/moves/delivery.h"

typedef struct hx_move_request {
    hx_delivery_source *source;
    const hx_view *view;
    const hx_view *settled_view; /* in which the owners last had all that this node owned; may be NULL */
    hx_counter *waiting_paths;   /* is kept up to date */
} hx_move_request;

/* After a failure, some paths have not reached their owners. `*dropped_out` counts blocks, and is set in any case. */
hx_status hx_move_pass_run(const hx_move_request *request, size_t *dropped_out);

#endif
