/* One process's shard of a sequence, in its own store. The caller owns it. Tokens are counted globally here.
 * One thread at a time.
 *
 * A shard has a namespace of its own, since its blocks follow other parents than in the whole context. Each block's
 * key is made from the whole context's key for it, and so stands for the other processes' tokens too. */
#ifndef HX_ENGINE_DIST_SEQUENCE_SHARD_H
#define HX_ENGINE_DIST_SEQUENCE_SHARD_H

#include "base/buffer.h"
#include "engine/dist/command.h"

/* Zeroed is closed. */
typedef struct hx_sequence_shard {
    hx_sequence *sequence; /* of its own tokens */
    hx_shard_map shard_map;
    hx_buffer tokens; /* all of them, unless the shard is whole */
    hx_key key;       /* of their last full block */
    uint32_t loaded_layers;
} hx_sequence_shard;

/* Close it even if this fails. */
hx_status hx_sequence_shard_open(hx_store *store, hx_shard_map shard_map, const hx_sequence_identity *identity,
                                 const uint32_t *tokens, size_t count, hx_sequence_shard *shard);
void hx_sequence_shard_close(hx_sequence_shard *shard);
/* Whether a namespace holds shards, in any layout, of contexts with this spec. */
bool hx_is_shard_namespace(const hx_namespace_info *space, const hx_namespace_spec *whole);

/* For the commands that concern only an open shard. */
hx_status hx_sequence_shard_apply(hx_sequence_shard *shard, const hx_shard_command *command, uint32_t process);
/* With this thread's error text. The shard may be closed. */
hx_shard_answer hx_sequence_shard_answer(const hx_sequence_shard *shard, hx_status status);
hx_step_item hx_sequence_shard_item(const hx_sequence_shard *shard, const hx_step_entry *entry);

#endif
