/* Paths of one namespace on their way to one member, in as many Adopt calls as that takes. One thread at a time. */
#ifndef HX_CLUSTER_MOVES_DELIVERY_H
#define HX_CLUSTER_MOVES_DELIVERY_H

#include "base/buffer.h"
#include "cluster/data/throttle.h"
#include "cluster/membership/members.h"
#include "cluster/moves/offer.h"
#include "kvstore/shard_paths.h"

/* What all of a node's deliveries share. */
typedef struct hx_delivery_source {
    const hx_node *node;
    hx_members *members;
    hx_delete_tracker *tracker;
    hx_throttle outflow;
    hx_counter moved_bytes;
} hx_delivery_source;

/* It must not move. */
typedef struct hx_delivery {
    hx_delivery_source *source;
    const hx_view *view;
    hx_peer *peer;
    const hx_namespace_info *space;
    Helixkv__Internal__AdoptRequest request;
    hx_offer offer;
    hx_buffer path_steps, keys, ages, kinds, marks;
    uint64_t bytes;  /* that it offers */
    bool lacks_room; /* the member could not keep all */
} hx_delivery;

/* Borrows its arguments. */
void hx_delivery_init(hx_delivery *delivery, hx_delivery_source *source, const hx_view *view, hx_peer *peer,
                      const hx_namespace_info *space);
void hx_delivery_destroy(hx_delivery *delivery);
/* Whether one more path might not fit its message. */
bool hx_delivery_is_full(const hx_delivery *delivery);
/* Offers the marked blocks. */
hx_status hx_delivery_add(hx_delivery *delivery, const hx_shard_path *path, const uint8_t *marks);
/* Returns once the member has been sent all that it lacked, and that this node still has. */
hx_status hx_delivery_run(hx_delivery *delivery);

#endif
