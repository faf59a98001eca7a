/* The engine's hold on the store: one sequence's blocks, in device memory, to attend over in place. Its cached prefix
 * is leased; its tail is private blocks that the engine writes, and that are keyed where they lie once full. Full
 * blocks that do not fit are *away*: only a lower tier has them, and the engine leases them a layer at a time.
 *
 * A sequence belongs to one thread at a time. Commit, rewind, shed, park and close it only while no device work uses
 * it. A deadline of 0 never waits. */
#ifndef HX_KVSTORE_TRANSFER_SEQUENCE_H
#define HX_KVSTORE_TRANSFER_SEQUENCE_H

#include "gpu/device/device.h"
#include "kvstore/index/chain.h"
#include "kvstore/schema/store_options.h"
#include "kvstore/transfer/lease.h"

typedef struct hx_sequence hx_sequence;
struct hx_load;

/* A disk that ends no write for this long loses the writes that a sequence is waiting for. */
enum { HX_WRITE_STALL_MS = 2000 };

/* Takes over the chain, even on failure. It holds no block yet. */
hx_status hx_sequence_open(hx_chain *chain, hx_sequence **sequence_out);
/* Its full blocks stay cached. */
void hx_sequence_close(hx_sequence *sequence);

/* A prefix that the pool has. It is loaded into private blocks, which are keyed once they are whole. */
typedef struct hx_remote_prefix {
    size_t blocks;
    /* Fills the load's blocks in the background, layer by layer, and then releases it. It soon gives up on a load that
     * the sequence has let go of, and both of these wait for that. Without the store's lock. */
    hx_status (*start)(struct hx_remote_prefix *prefix, struct hx_load *load, size_t first_block);
    void (*release)(struct hx_remote_prefix *prefix);
} hx_remote_prefix;

/* Whether the devices can take all of its tokens so far, as such a prefix needs. */
bool hx_sequence_fits_devices(const hx_sequence *sequence);
/* Before its first load, which then goes on where the store's own prefix ends. Takes it over. */
void hx_sequence_set_remote_prefix(hx_sequence *sequence, hx_remote_prefix *prefix);

/* For one that is new or parked: leases its longest cached prefix and starts loading that onto the devices. Of a prefix
 * too long for them, the end stays away. HX_BUSY if some stays away only because others hold the room; the sequence is
 * usable even then. */
hx_status hx_sequence_load(hx_sequence *sequence, int64_t deadline_ns);

/* The prefix that the last load found, and the tiers that it came from. */
hx_match hx_sequence_match(const hx_sequence *sequence);
/* The leading tokens whose K and V it has, or is loading. */
size_t hx_sequence_known_tokens(const hx_sequence *sequence);
/* The leading blocks that other sequences can find. */
size_t hx_sequence_keyed_blocks(const hx_sequence *sequence);
const hx_chain *hx_sequence_chain(const hx_sequence *sequence);
const uint32_t *hx_sequence_tokens(const hx_sequence *sequence, size_t *count_out);
hx_status hx_sequence_append(hx_sequence *sequence, uint32_t token);
/* For a sequence that has only some of a context's blocks: `mark` alone decides the key of a block that this completes,
 * so it must stand for all the tokens so far. */
hx_status hx_sequence_append_marked(hx_sequence *sequence, uint32_t token, const hx_key *mark);

/* What a sequence this long takes of its fullest device. */
uint64_t hx_sequence_device_bytes(const hx_namespace_spec *spec, hx_layout layout, size_t global_tokens);
/* Whether these budgets can hold it at all: on the devices, or else in a lower tier. */
hx_status hx_sequence_check_fit(const hx_namespace_spec *spec, const hx_store_options *budgets, size_t global_tokens);
/* The same, for its tokens so far, in its own store and within its tenant's quotas. */
hx_status hx_sequence_check_own_fit(const hx_sequence *sequence);

/* Makes sure of blocks for this many tokens: on all ranks, or on none. HX_BUSY if others hold the room, and HX_NO_SPACE
 * if its own blocks do. */
hx_status hx_sequence_reserve(hx_sequence *sequence, size_t global_tokens, int64_t deadline_ns);
/* Whether its tenant's quota was why a load or a reservation last came short. */
bool hx_sequence_is_at_quota(const hx_sequence *sequence);
/* Whether loads or writes held room then, which they will let go of by themselves. */
bool hx_sequence_expects_room(const hx_sequence *sequence);
/* Where a reserved block lies on device `block % kvp * tpa + tpa_rank`: [layer][its kv heads][plane][token][dim]. With
 * `attend_in_dram` it may be in host memory that the device can read. NULL if it is away, or in several ranges there.
 */
void *hx_sequence_block_memory(const hx_sequence *sequence, size_t block, uint32_t tpa_rank);
/* A number above 0 that no other sequence has. While it stays the same, so do the addresses of the blocks. */
uint64_t hx_sequence_placement(hx_sequence *sequence);
bool hx_sequence_is_streamed(const hx_sequence *sequence);

/* Whether a step must still order itself after the prefix's loads. That ends with a commit, or a poll that finds them
 * over. */
bool hx_sequence_is_loading(const hx_sequence *sequence);
/* Never waits. HX_OK once the prefix has loaded, and HX_CORRUPT once all before a damaged block has. Until then it is
 * HX_BUSY, and `*layers` grows as they arrive. */
hx_status hx_sequence_poll(hx_sequence *sequence, uint32_t *layers);
/* Makes each device's stream wait for one layer of the prefix. The caller itself waits only for the disk, until the
 * layer is verified. HX_CORRUPT if some block of it is damaged, and HX_TIMEOUT if one is late. */
hx_status hx_sequence_order_layer(hx_sequence *sequence, uint32_t layer, hx_stream *const *streams,
                                  int64_t deadline_ns);
/* A block that is away could not be read. */
void hx_sequence_lose(hx_sequence *sequence, size_t block);
/* Takes over a lease on away blocks, from `block` on, that is slow to load. A poll waits for it, as for the prefix. */
void hx_sequence_await_late(hx_sequence *sequence, hx_lease *lease, size_t block);
/* Keeps only the blocks before the first that is lost, damaged, or still loading at the deadline. */
void hx_sequence_rewind(hx_sequence *sequence, int64_t deadline_ns);
/* Keeps at most this many blocks, loaded or not. Never waits. */
void hx_sequence_trim(hx_sequence *sequence, size_t blocks);

/* K and V now stand for this many tokens. Keys the full blocks, which may move them, and writes them behind, never
 * waiting for a tier. */
void hx_sequence_commit(hx_sequence *sequence, size_t global_tokens);

/* Sends away its deepest full blocks: a share of those on the devices, and at least `blocks` if it has them. It never
 * waits: the result is HX_TIMEOUT while they are on their way down, or HX_IO while the disk has stalled, and the next
 * call goes on from there. HX_BUSY if none is left to go, or its prefix is loading. If no tier takes them,
 * HX_UNAVAILABLE, or HX_NO_SPACE if none ever could. */
hx_status hx_sequence_shed(hx_sequence *sequence, size_t blocks);
/* Lets go of all its device memory, never waiting. Its blocks move down as far as the tiers have room, the partial last
 * one too, for the next load to find. */
void hx_sequence_park(hx_sequence *sequence);

#endif
