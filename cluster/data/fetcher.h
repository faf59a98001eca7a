/* The threads that fetch shards, several at once, and the memory that the shards arrive in. Any thread. */
#ifndef HX_CLUSTER_DATA_FETCHER_H
#define HX_CLUSTER_DATA_FETCHER_H

#include "cluster/data/fetch.h"

hx_status hx_fetcher_open(hx_cluster *cluster);
/* After every fetch has been released. */
void hx_fetcher_close(hx_cluster *cluster);

/* These are operations of hx_remote_blocks. */
size_t hx_fetcher_match(hx_cluster *cluster, const hx_chain *chain, hx_range blocks, bool prefetch);
hx_status hx_fetcher_start(hx_cluster *cluster, const hx_chain *chain, hx_range blocks, hx_range layers,
                           hx_fetch **fetch_out, size_t *taken_out);
hx_status hx_fetcher_await(hx_fetch *fetch, int64_t deadline_ns, const char **bytes_out, size_t *blocks_out);
void hx_fetcher_release(hx_fetch *fetch);

#endif
