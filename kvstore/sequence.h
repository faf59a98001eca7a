/* The engine's hold on the store: one sequence's blocks, in device memory, to attend over in place. Its cached prefix
 * is leased; its tail is private blocks that the engine writes, and that are keyed where they lie once full.
 *
 * A sequence belongs to one thread at a time. Commit, rewind and close it only while no device work uses it. */
#ifndef HX_KVSTORE_SEQUENCE_H
#define HX_KVSTORE_SEQUENCE_H

#include "gpu/gpu.h"
#include "kvstore/store.h"

typedef struct hx_sequence hx_sequence;

/* Takes over the chain, even on failure. Leases its longest cached prefix and starts loading that onto the devices. */
hx_status hx_sequence_open(hx_chain *chain, int64_t deadline_ns, hx_sequence **sequence_out);
/* Its full blocks stay cached. */
void hx_sequence_close(hx_sequence *sequence);

/* The prefix that came from the cache, and the tiers that it came from. */
hx_match hx_sequence_match(const hx_sequence *sequence);
const uint32_t *hx_sequence_tokens(const hx_sequence *sequence, size_t *count_out);
hx_status hx_sequence_append(hx_sequence *sequence, uint32_t token);

/* What a sequence this long takes of its fullest device, and whether that fits a budget at all. */
uint64_t hx_sequence_device_bytes(const hx_namespace_spec *spec, hx_layout layout, size_t global_tokens);
hx_status hx_sequence_check_fit(const hx_namespace_spec *spec, hx_layout layout, uint64_t device_bytes,
                                size_t global_tokens);

/* Makes sure of blocks for this many tokens: on all ranks, or on none. HX_BUSY if other sequences hold the room. */
hx_status hx_sequence_reserve(hx_sequence *sequence, size_t global_tokens, int64_t deadline_ns);
/* Where a reserved block lies on device `block % kvp * tpa + tpa_rank`: [layer][its kv heads][plane][token][dim].
 * With `attend_in_dram` it may be in host memory that the device can read. */
void *hx_sequence_shard(const hx_sequence *sequence, size_t block, uint32_t tpa_rank);

/* Whether a step must still order itself after the prefix's loads. That ends with the first commit. */
bool hx_sequence_is_loading(const hx_sequence *sequence);
/* Makes each device's stream wait for one layer of the prefix. The caller itself waits only for the disk, until the
 * layer is verified. HX_CORRUPT if some block of it is damaged or late. */
hx_status hx_sequence_order_layer(hx_sequence *sequence, uint32_t layer, hx_stream *const *streams,
                                  int64_t deadline_ns);
/* After such a failure: keeps only the blocks before it, as far as they load by the deadline. The rest is recomputed.
 */
void hx_sequence_rewind(hx_sequence *sequence, int64_t deadline_ns);

/* K and V now stand for this many tokens. Keys the full blocks, which may move them, and writes them behind, never
 * waiting for a tier. */
void hx_sequence_commit(hx_sequence *sequence, size_t global_tokens);

#endif
