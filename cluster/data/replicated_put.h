/* A put into the pool: its bytes pass straight on to each shard's owners. These are operations of hx_remote_blocks. */
#ifndef HX_CLUSTER_DATA_REPLICATED_PUT_H
#define HX_CLUSTER_DATA_REPLICATED_PUT_H

#include "cluster/state.h"

hx_status hx_replicated_put_start(hx_cluster *cluster, const hx_chain *chain, const hx_put_options *options,
                                  hx_scatter **put_out);
hx_status hx_replicated_put_append(hx_scatter *put, const void *bytes, size_t size);
hx_status hx_replicated_put_finish(hx_scatter *put, hx_put_result *result_out);
void hx_replicated_put_free(hx_scatter *put);

#endif
