/* A put into the pool: its bytes pass straight on to each shard's owners. Any thread may start one, and one thread at a
 * time may use it. */
#ifndef HX_CLUSTER_DATA_REPLICATED_PUT_H
#define HX_CLUSTER_DATA_REPLICATED_PUT_H

#include "cluster/data/fetcher.h"

/* What all of a node's puts share. */
typedef struct hx_replicator hx_replicator;
typedef struct hx_replicated_put hx_replicated_put;

/* Borrows the fetcher. */
hx_status hx_replicator_open(hx_fetcher *fetcher, hx_replicator **replicator_out);
/* Takes NULL. */
void hx_replicator_close(hx_replicator *replicator);
void hx_replicator_add_metrics(const hx_replicator *replicator, hx_metrics *metrics);

/* These are as the operations of hx_remote_blocks, and borrow the chain, whose hx_put_plan_make comes first. They give
 * a context no name, and leave its missing copies to the commit that does. */
hx_status hx_replicated_put_start(hx_replicator *replicator, const hx_chain *chain, const hx_put_options *options,
                                  hx_replicated_put **put_out);
hx_status hx_replicated_put_append(hx_replicated_put *put, const void *bytes, size_t size);
hx_status hx_replicated_put_finish(hx_replicated_put *put, hx_put_result *result_out);
void hx_replicated_put_free(hx_replicated_put *put);

#endif
