/* One process's stripe of a sequence, in its own store, and the orders that move every process's portion together.
 * Tokens are counted globally here. One thread at a time.
 *
 * A stripe has a namespace of its own, since its blocks follow other parents than in the whole context. Each block's
 * key is made from the whole context's key for it, and so stands for the other processes' tokens too. */
#ifndef HX_ENGINE_DIST_SEQUENCE_SHARD_H
#define HX_ENGINE_DIST_SEQUENCE_SHARD_H

#include "base/buffer.h"
#include "engine/exec/forward.h"

/* What a portion is made from, besides its tokens. */
typedef struct hx_opening {
    char namespace_name[HX_MAX_NAME_BYTES + 1]; /* the model's, for whole contexts */
    hx_namespace_spec spec;
    size_t salt_bytes;
    char salt[HX_MAX_SALT_BYTES];
} hx_opening;

/* Zeroed is closed. */
typedef struct hx_portion {
    hx_sequence *sequence; /* of its own tokens */
    hx_shard_map stripe;
    hx_buffer tokens; /* all of them, unless the stripe is whole */
    hx_key key;       /* of their last full block */
    uint32_t loaded_layers;
} hx_portion;

/* Close it even if this fails. */
hx_status hx_portion_open(hx_store *store, hx_shard_map stripe, const hx_opening *opening, const uint32_t *tokens,
                          size_t count, hx_portion *portion);
void hx_portion_close(hx_portion *portion);
/* Whether a namespace holds stripes, in any layout, of contexts with this spec. */
bool hx_portion_is_stripe_of(const hx_namespace_info *space, const hx_namespace_spec *whole);

typedef enum hx_order_kind {
    /* As in kvstore/transfer/sequence.h. Followers answer these: */
    HX_ORDER_LOAD,
    HX_ORDER_POLL,
    HX_ORDER_REWIND,
    HX_ORDER_TRIM,    /* to `amount` tokens, if it knows more */
    HX_ORDER_RESERVE, /* `amount` tokens */
    HX_ORDER_SHED,    /* `amount` blocks, in the `chosen` processes */
    HX_ORDER_CLOSE,
    HX_ORDER_OPEN, /* with an hx_opening, and then `amount` tokens */
    /* These have no answer, or one of their own: */
    HX_ORDER_APPEND, /* the token `amount` */
    HX_ORDER_COMMIT, /* `amount` tokens */
    HX_ORDER_PARK,
    HX_ORDER_ENLIST, /* in the next step, with an hx_enlistment */
    HX_ORDER_FERRY,  /* with an hx_crossing */
    HX_ORDER_STEP,   /* see hx_relay_step */
    HX_ORDER_STOP
} hx_order_kind;

typedef struct hx_order {
    hx_order_kind kind;
    uint32_t slot; /* names the sequence */
    uint64_t amount;
    uint64_t chosen;    /* a bit for each process */
    int64_t timeout_ms; /* of a step or a ferry; no other order waits for the store */
    uint64_t payload_bytes;
} hx_order;

typedef struct hx_enlistment {
    hx_range tokens;
    hx_step_output output;
    uint32_t is_streamed; /* in any process */
} hx_enlistment;

/* An order's result, and the portion's state after it. */
typedef struct hx_answer {
    hx_error result;
    uint32_t loaded_layers;
    size_t known_tokens; /* up to the first that it lacks */
    hx_match match;      /* of its own blocks */
    bool at_quota, expects_room, is_streamed;
} hx_answer;

/* For the orders that concern only an open portion. */
hx_status hx_portion_obey(hx_portion *portion, const hx_order *order, uint32_t process);
/* With this thread's error text. The portion may be closed. */
hx_answer hx_portion_answer(const hx_portion *portion, hx_status status);
hx_step_item hx_portion_item(const hx_portion *portion, const hx_enlistment *enlistment);

#endif
