/* Has a member copy some of a shard's blocks from another into its own share, as cache. A delete that comes meanwhile
 * either finds the copy or prevents it. Any thread that may wait. */
#ifndef HX_CLUSTER_DATA_SHARD_COPY_H
#define HX_CLUSTER_DATA_SHARD_COPY_H

#include "base/wait_queue.h"
#include "cluster/data/member_read.h"

/* A node makes one copy at a time, which bounds their memory, and lets all but the first of the same blocks do nothing.
 * `turn` starts as HX_LOCK_INIT. */
typedef struct hx_shard_copier {
    hx_fetch_source *source;
    hx_long_lock turn;
    hx_counter copied_bytes;
} hx_shard_copier;

typedef struct hx_shard_copy {
    const Helixkv__V1__Chain *shard; /* not named */
    hx_range blocks;                 /* counted from the shard's first */
    hx_peer *from, *to;
} hx_shard_copy;

hx_status hx_shard_copy_run(hx_shard_copier *copier, const hx_shard_copy *copy);
hx_status hx_shard_copy_serve(hx_shard_copier *copier, const Helixkv__Internal__CopyRunRequest *request);

#endif
