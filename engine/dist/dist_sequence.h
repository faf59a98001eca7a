/* A sequence as the scheduler sees it: the shards of all processes, moved together. Each call does in every process
 * what its namesake in kvstore/transfer/sequence.h does, and only those with a timeout wait for a store. For the
 * scheduler's thread, except that any may open one, and close one that was never announced. */
#ifndef HX_ENGINE_DIST_DIST_SEQUENCE_H
#define HX_ENGINE_DIST_DIST_SEQUENCE_H

#include "engine/dist/control_channel.h"
#include "engine/dist/sequence_shard.h"

/* Blocks on their way between the whole context and the shards. */
typedef struct hx_reshard_progress {
    hx_chain *whole; /* NULL while there is no reshard */
    bool to_whole;
    size_t had, end;
} hx_reshard_progress;

/* Zeroed is closed. Others only read it. */
typedef struct hx_dist_sequence {
    hx_control_channel *channel;
    hx_store *store;
    hx_sequence_shard own;
    hx_sequence_identity identity;
    bool is_announced; /* to the followers, under: */
    uint32_t slot;
    size_t reserved_tokens;
    hx_reshard_progress resharding;
    /* As of the last command that was answered: */
    size_t known_tokens; /* the prefix that every process has */
    hx_match match;
    uint32_t loaded_layers; /* summed */
    bool at_quota, expects_room;
    uint64_t streaming, short_of_room; /* a bit for each process */
} hx_dist_sequence;

/* What a sequence starts from. It is borrowed for the call. */
typedef struct hx_dist_prompt {
    const char *tenant, *namespace_name;
    const uint32_t *tokens;
    size_t token_count;
    const void *salt;
    size_t salt_bytes;
    int64_t pool_deadline_ns; /* for hx_store_pull, unless 0 */
} hx_dist_prompt;

/* It borrows the channel and the store. Close it even if this fails. */
hx_status hx_dist_sequence_open(hx_control_channel *channel, hx_store *store, const hx_dist_prompt *prompt,
                                hx_dist_sequence *sequence);
void hx_dist_sequence_close(hx_dist_sequence *sequence);
const uint32_t *hx_dist_sequence_tokens(const hx_dist_sequence *sequence, size_t *count_out);

/* Before the first load. Tells the followers of it, and starts a reshard that sends them what the leader's store has
 * of the whole context beyond their shards. */
hx_status hx_dist_sequence_announce(hx_dist_sequence *sequence);
/* Starts a reshard that copies the shards' full blocks into the whole context. */
void hx_dist_sequence_start_gather(hx_dist_sequence *sequence);
/* Moves the next few blocks of a reshard. HX_OK ends it: all have moved that the stores allow. Otherwise call again;
 * HX_BUSY if it got further, and HX_TIMEOUT if a store was too slow. */
hx_status hx_dist_sequence_reshard_some(hx_dist_sequence *sequence, int64_t timeout_ms);
void hx_dist_sequence_end_reshard(hx_dist_sequence *sequence);

/* After these two, no process has more than `known_tokens`. */
hx_status hx_dist_sequence_load(hx_dist_sequence *sequence);
hx_status hx_dist_sequence_rewind(hx_dist_sequence *sequence);
hx_status hx_dist_sequence_poll(hx_dist_sequence *sequence);
/* After a failure, some processes may have the blocks. */
hx_status hx_dist_sequence_reserve(hx_dist_sequence *sequence, size_t global_tokens);
/* In the processes that were last short of room, or else in those that stream. It succeeds if any does. */
hx_status hx_dist_sequence_offload(hx_dist_sequence *sequence, size_t blocks);
hx_status hx_dist_sequence_append(hx_dist_sequence *sequence, uint32_t token);
void hx_dist_sequence_commit(hx_dist_sequence *sequence, size_t global_tokens);
void hx_dist_sequence_preempt(hx_dist_sequence *sequence);
/* Puts the item's tokens in the next hx_control_channel_step, and gives the item this process's shard. */
void hx_dist_sequence_add_to_step(hx_dist_sequence *sequence, hx_step_item *item);

#endif
