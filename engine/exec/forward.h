/* The one forward pass: Helix over KVP x TPA ranks, of which one rank is the smallest case. A step takes a few tokens
 * of each of a few sequences, so it is both a prefill chunk and a decode step. One thread at a time.
 *
 * Where the devices have a world, every process takes the same steps for its own ranks. Its sequences then hold only
 * its shard, and have loaded; its best tokens are those of its share of the vocabulary, and only the first gets logits.
 */
#ifndef HX_ENGINE_EXEC_FORWARD_H
#define HX_ENGINE_EXEC_FORWARD_H

#include "engine/exec/shard_map.h"
#include "engine/model/weights/weights.h"
#include "kvstore/transfer/sequence.h"

typedef struct hx_forward hx_forward;

/* The pointers are borrowed. */
typedef struct hx_forward_options {
    const hx_model_config *config;
    const hx_weights *weights;
    hx_layout layout; /* over all processes */
    hx_dtype kv_dtype;
    uint32_t max_rows;      /* tokens in a step */
    uint32_t max_sequences; /* in a step */
    bool no_hop_b;          /* exchange once in a layer, after all its attention */
    size_t hop_b_bytes;     /* the least KV that a rank reads between two exchanges; 0 to suit the device */
    size_t window_bytes;    /* for streamed sequences, twice on each device; at least 256 tokens of a layer are taken */
} hx_forward_options;

hx_status hx_forward_open(const hx_forward_options *options, hx_forward **forward_out);
void hx_forward_close(hx_forward *forward);

/* These never change, so any thread may ask. */
const hx_forward_options *hx_forward_get_options(const hx_forward *forward);
/* NULL for a process on its own. */
hx_world *hx_forward_world(const hx_forward *forward);
hx_shard_map hx_forward_shard_map(const hx_forward *forward);

/* What a step gives for an item's last token. */
typedef enum hx_step_output {
    HX_NO_OUTPUT,
    HX_BEST_TOKEN,
    HX_BEST_TOKEN_AND_DEVICE_LOGITS,
    HX_BEST_TOKEN_AND_LOGITS /* in host memory too */
} hx_step_output;

/* The sequence has blocks reserved for these tokens, and K and V for all those before. */
typedef struct hx_step_item {
    hx_sequence *sequence;
    hx_range tokens; /* global positions */
    hx_step_output output;
    hx_best best;        /* out */
    bool lacks_blocks;   /* out: the step failed because a cached block of this one was damaged, gone or late, or there
                            was no memory to stream it */
    bool is_streamed;    /* in some process of the world */
    const float *logits; /* out: in host memory, until the next step */
    const float *device_logits;   /* out: on the first device, for an hx_logits_user */
    const atomic_bool *interrupt; /* once this is set, a wait for its prefix to load times out; may be NULL */
    const uint32_t *all_tokens;   /* the context's, if the sequence has only a shard of them */
} hx_step_item;

/* Returns when the devices are idle. Each layer starts as soon as that layer of the cached prefixes has loaded, and
 * waits at most `load_timeout_ms` for that. */
hx_status hx_forward_step(hx_forward *forward, hx_step_item *items, size_t count, int64_t load_timeout_ms);
/* Queues work behind the logits of the items that have `device_logits`. It is part of the step. */
typedef hx_status hx_logits_user(void *context, hx_stream *stream, const hx_step_item *items, size_t count);
/* For the next step only. */
void hx_forward_on_logits(hx_forward *forward, hx_logits_user *user, void *context);
/* In a world: how the last step lacked blocks, or HX_OK. That is the one failure that keeps the processes in step. */
hx_status hx_forward_missing_blocks(const hx_forward *forward);

#endif
