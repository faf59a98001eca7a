/* The threads that fetch blocks, and the memory that those arrive in. Blocks are asked for in *batches* of up to a
 * shard's size, and handed to the reader in short windows as they arrive. A chain's next batches start as its reader
 * nears them. Any thread. */
#ifndef HX_CLUSTER_DATA_FETCHER_H
#define HX_CLUSTER_DATA_FETCHER_H

#include "cluster/data/hot_copies.h"
#include "kvstore/remote_source.h"

typedef struct hx_fetcher hx_fetcher;

/* Borrows its arguments. */
hx_status hx_fetcher_open(const hx_node *node, hx_members *members, hx_delete_tracker *tracker,
                          hx_fetcher **fetcher_out);
/* After every fetch has been released. Takes NULL. */
void hx_fetcher_close(hx_fetcher *fetcher);
void hx_fetcher_add_metrics(const hx_fetcher *fetcher, hx_metrics *metrics);
/* These live as long as the fetcher. */
const hx_fetch_source *hx_fetcher_source(const hx_fetcher *fetcher);
hx_shard_copier *hx_fetcher_copier(hx_fetcher *fetcher);
hx_hot_copies *hx_fetcher_hot_copies(const hx_fetcher *fetcher);

/* These are as the operations of hx_remote_blocks. */
size_t hx_fetcher_match(hx_fetcher *fetcher, const hx_chain *chain, hx_range blocks, bool prefetch);
hx_status hx_fetcher_start(hx_fetcher *fetcher, const hx_chain *chain, hx_range blocks, hx_range layers,
                           hx_fetch **fetch_out, size_t *taken_out);
hx_status hx_fetcher_await(hx_fetch *fetch, int64_t deadline_ns, const char **bytes_out, size_t *blocks_out);
void hx_fetcher_release(hx_fetch *fetch);

#endif
