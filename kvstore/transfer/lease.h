/* Reads blocks through host memory. A lease pins a few of a chain's blocks there; kvstore/read_cursor.h reads
 * a long context with one after another. It belongs to one thread at a time, which does not hold the store's lock. */
#ifndef HX_KVSTORE_TRANSFER_LEASE_H
#define HX_KVSTORE_TRANSFER_LEASE_H

#include "base/scatter.h"
#include "kvstore/index/chain.h"

typedef struct hx_lease hx_lease;

/* Leases up to `max_blocks` cached blocks from `first_block` on, in host memory, and starts loading those that are not
 * there. It takes fewer where room is short, so only an empty lease means a miss. HX_BUSY: all room is leased. */
hx_status hx_lease_start(const hx_chain *chain, size_t first_block, size_t max_blocks, int64_t deadline_ns,
                         hx_lease **lease_out);
/* The same for a cursor over a long context: the store chooses how many of `blocks` make a good window for the tier
 * that has them, and loads only `layers`. Blocks that are read in part are not promoted. */
hx_status hx_lease_start_window(const hx_chain *chain, hx_range blocks, hx_range layers, int64_t deadline_ns,
                                hx_lease **lease_out);
/* The same for a caller that holds no lease, which waits for others' until its deadline rather than briefly. */
hx_status hx_lease_await_window(const hx_chain *chain, hx_range blocks, hx_range layers, int64_t deadline_ns,
                                hx_lease **lease_out);
/* For a reader that goes over the blocks once for each few layers. It takes the leading ones that this server has in
 * memory, or with a `slowest` of HX_DISK in any tier, while half of the tenant's DRAM stays unpinned. Those on disk are
 * read in order of layer. It never waits, and gives NULL for none. */
hx_lease *hx_lease_start_prefix(const hx_chain *chain, hx_range blocks, hx_range layers, hx_tier slowest);
/* How much DRAM a call may pin for its copies in flight, beside such a lease. */
uint64_t hx_chain_in_flight_bytes(const hx_chain *chain);
/* In how many stretches of DRAM such a lease's blocks lie. */
size_t hx_lease_runs(const hx_lease *lease);
/* A number that changes as the first of such a lease's unfinished loads gets further. */
uint64_t hx_lease_progress(const hx_lease *lease);
/* How many windows a cursor should hold at once to keep the drives busy, though segments are not in strict turns. */
size_t hx_chain_windows(const hx_chain *chain);
/* What the lease counts for among those, in eighths of a window. A short fetch counts for less than a whole one. */
enum { HX_WINDOW_SHARES = 8 };
size_t hx_lease_window_shares(const hx_lease *lease);
/* How many blocks the lease took; the next lease may start there before this one has loaded. */
size_t hx_lease_blocks(const hx_lease *lease);
/* Waits for the loads. `*blocks_out` leading blocks are readable; if that is fewer than it took, the next was damaged
 * and is now a miss. */
hx_status hx_lease_wait(hx_lease *lease, int64_t deadline_ns, size_t *blocks_out);
/* Waits only for one of the lease's layers, which arrive in order. `*blocks_out` leading blocks have that layer
 * verified and readable, though a later layer of one may yet turn out to be damaged. */
hx_status hx_lease_wait_layer(hx_lease *lease, uint32_t layer, int64_t deadline_ns, size_t *blocks_out);
/* Some of the lease's layers of a block, in interchange order, valid until the release. */
hx_scatter hx_lease_layers(const hx_lease *lease, size_t index, hx_range layers);
/* All of them. */
hx_scatter hx_lease_block(const hx_lease *lease, size_t index);
/* Never waits: memory that a load is still filling is reused only once that ends. */
void hx_lease_release(hx_lease *lease);

/* Starts bringing the cached prefix of `blocks` from disk into DRAM, behind other reads, and never waits. The match
 * covers what is in memory or now on its way, by where it was: it stops at a miss, and where room is short. */
hx_status hx_chain_prefetch(const hx_chain *chain, hx_range blocks, hx_match *match_out);

/* After a wait: whether its rows are in the chain's hx_read_target. */
bool hx_lease_is_in_target(const hx_lease *lease);

/* ---- Within the store, with its lock */

/* For a put that is about to skip a block because the disk has it. If that is unverified, it is read with those that
 * follow, letting go of the lock meanwhile, and is then either known to be good or gone. */
hx_status hx_verify_block(const hx_chain *chain, size_t depth, int64_t deadline_ns);

#endif
