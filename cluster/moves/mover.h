/* Decides when this node's unnamed cache has to move to its owners, and says how far that has come. Any thread, unless
 * a function says otherwise. */
#ifndef HX_CLUSTER_MOVES_MOVER_H
#define HX_CLUSTER_MOVES_MOVER_H

#include "cluster/contexts/contexts.h"

typedef struct hx_mover hx_mover;

/* Borrows its arguments. It sends at most `bytes_per_s`, unless that is 0. */
hx_status hx_mover_open(const hx_node *node, hx_members *members, hx_delete_tracker *tracker,
                        hx_pool_contexts *contexts, uint64_t bytes_per_s, hx_mover **mover_out);
/* Once no other thread uses it. Takes NULL. */
void hx_mover_close(hx_mover *mover);
void hx_mover_add_metrics(const hx_mover *mover, hx_metrics *metrics);

/* For one background thread: makes a pass over the share, if one is due. */
hx_status hx_mover_run(hx_mover *mover);

typedef struct hx_move_progress {
    bool is_moving;         /* it has yet to finish among these members */
    uint64_t waiting_paths; /* as far as it has looked */
    uint64_t moved_bytes;   /* since the start */
} hx_move_progress;

hx_move_progress hx_mover_progress(hx_mover *mover, const hx_view *view);

#endif
