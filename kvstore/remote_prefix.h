/* Streams a prefix from the pool into a sequence's device memory, one layer after another, on a thread of its own. */
#ifndef HX_KVSTORE_REMOTE_PREFIX_H
#define HX_KVSTORE_REMOTE_PREFIX_H

#include "kvstore/transfer/sequence.h"

/* Of the first `blocks` of a chain that reads only from the pool. It takes the chain over unless it fails. Each load
 * gives up after `patience_ms`. Any thread. */
hx_status hx_remote_prefix_open(hx_chain *chain, size_t blocks, int64_t patience_ms, hx_remote_prefix **prefix_out);

#endif
