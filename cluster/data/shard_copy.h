/* Has a member copy some of a shard's blocks from another into its own share, as cache. A delete that comes meanwhile
 * either finds the copy or prevents it. Any thread that may wait. */
#ifndef HX_CLUSTER_DATA_SHARD_COPY_H
#define HX_CLUSTER_DATA_SHARD_COPY_H

#include "base/wait_queue.h"
#include "cluster/data/member_read.h"

/* A node makes one hot copy at a time, and one for a put. That bounds their memory, and lets all but the first of the
 * same blocks do nothing. Each turn starts as HX_LOCK_INIT. */
typedef struct hx_shard_copier {
    hx_fetch_source *source;
    hx_long_lock put_turn, hot_turn;
    hx_counter copied_bytes;
} hx_shard_copier;

typedef struct hx_shard_copy {
    const Helixkv__V1__Chain *shard; /* not named */
    hx_range blocks;                 /* counted from the shard's first */
    hx_peer *from, *to;
    int64_t deadline_ns; /* of the put that waits for it; 0 for a hot copy */
} hx_shard_copy;

hx_status hx_shard_copy_run(hx_shard_copier *copier, const hx_shard_copy *copy);
hx_status hx_shard_copy_serve(hx_shard_copier *copier, const Helixkv__Internal__CopyRunRequest *request,
                              int64_t deadline_ns);

#endif
