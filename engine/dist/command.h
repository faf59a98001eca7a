/* What the leader tells the followers to do with their shards of a sequence, and what they answer. These are plain
 * values, and cross between processes byte for byte. */
#ifndef HX_ENGINE_DIST_COMMAND_H
#define HX_ENGINE_DIST_COMMAND_H

#include "engine/exec/forward.h"

/* What a shard is made from, besides its tokens. */
typedef struct hx_sequence_identity {
    char namespace_name[HX_MAX_NAME_BYTES + 1]; /* the model's, for whole contexts */
    hx_namespace_spec spec;
    size_t salt_bytes;
    char salt[HX_MAX_SALT_BYTES];
} hx_sequence_identity;

typedef enum hx_command_kind {
    /* As in kvstore/transfer/sequence.h. Followers answer these: */
    HX_COMMAND_LOAD,
    HX_COMMAND_POLL,
    HX_COMMAND_REWIND,
    HX_COMMAND_TRIM,    /* to `amount` tokens, if it knows more */
    HX_COMMAND_RESERVE, /* `amount` tokens */
    HX_COMMAND_OFFLOAD, /* `amount` blocks, in the `chosen` processes */
    HX_COMMAND_CLOSE,
    HX_COMMAND_OPEN, /* with an hx_sequence_identity, and then `amount` tokens */
    /* These have no answer, or one of their own: */
    HX_COMMAND_APPEND, /* the token `amount` */
    HX_COMMAND_COMMIT, /* `amount` tokens */
    HX_COMMAND_PREEMPT,
    HX_COMMAND_ADD_TO_STEP, /* with an hx_step_entry */
    HX_COMMAND_RESHARD,     /* with an hx_reshard_range */
    HX_COMMAND_STEP,        /* see hx_control_channel_step */
    HX_COMMAND_STOP
} hx_command_kind;

typedef struct hx_shard_command {
    hx_command_kind kind;
    uint32_t slot; /* names the sequence */
    uint64_t amount;
    uint64_t chosen;    /* a bit for each process */
    int64_t timeout_ms; /* of a step or a reshard; no other command waits for the store */
    uint64_t payload_bytes;
} hx_shard_command;

typedef struct hx_step_entry {
    hx_range tokens;
    hx_step_output output;
    uint32_t is_streamed; /* in any process */
} hx_step_entry;

/* A command's result, and the shard's state after it. */
typedef struct hx_shard_answer {
    hx_error result;
    uint32_t loaded_layers;
    size_t known_tokens; /* up to the first that it lacks */
    hx_match match;      /* of its own blocks */
    bool at_quota, expects_room, is_streamed;
} hx_shard_answer;

#endif
