/* Keys in memory, sorted as etcd sorts them. A table owns its entries, and has no lock. */
#ifndef HX_CLUSTER_ETCD_MIRROR_H
#define HX_CLUSTER_ETCD_MIRROR_H

#include "cluster/etcd/etcd.h"
#include "etcd/etcd.pb-c.h"

enum { HX_ETCD_KEY_BYTES = 2048 };

/* Zeroed is empty. Free it with hx_etcd_list_free. */
typedef struct hx_mirror {
    hx_etcd_list list;
    size_t capacity;
    uint64_t bytes; /* of its keys and values */
    uint64_t cluster_id;
} hx_mirror;

/* The entry of a key as etcd gave it, or NULL. */
const hx_etcd_entry *hx_mirror_find(const hx_mirror *mirror, const char *root, const Etcd__Pair *pair);
/* Puts or removes a key as etcd gave it. One that is outside `root`, or is no text, is somebody else's and left out. */
hx_status hx_mirror_apply(hx_mirror *mirror, const char *root, const Etcd__Pair *pair, bool removes);
/* Copies what the query asks for, whatever its freshness. */
hx_status hx_mirror_select(const hx_mirror *mirror, const hx_etcd_query *query, hx_etcd_list *list_out);

#endif
