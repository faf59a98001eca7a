/* What a forward pass needs on each rank besides weights and KV: a stream, activations, and a step's inputs. Private to
 * this folder. The forward pass owns it all, and the thread that takes a step uses it. */
#ifndef HX_ENGINE_EXEC_WORKSPACE_H
#define HX_ENGINE_EXEC_WORKSPACE_H

#include "engine/exec/forward.h"

typedef struct hx_offload_attention hx_offload_attention;

/* Written on the host for each step, and copied to every rank. */
typedef struct hx_step_inputs {
    uint32_t *tokens; /* [row] */
    float *angles;    /* [row][rope dim] */
} hx_step_inputs;

/* What a rank's device has of a block table. */
typedef struct hx_sent_table {
    uint64_t placement; /* its sequence's, or 0 */
    size_t blocks;
} hx_sent_table;

typedef struct hx_rank {
    const hx_rank_weights *weights;
    hx_stream *stream;
    hx_event *step_done;
    hx_kv_sequence *host_sequences; /* [item] */
    void **host_tables;             /* [item][table_blocks]: the addresses of its blocks */
    hx_sent_table *sent_tables;     /* [item] */
    hx_best *host_best;             /* [item] */
    /* In its device's memory: */
    hx_step_inputs inputs;
    hx_kv_sequence *sequences;
    void **tables;
    float *residual;
    float *hidden;             /* a sublayer's input, and later its output */
    float *wide;               /* the QKV projection, or the FFN's gates and values */
    float *narrow;             /* the merged heads, or the FFN's activations */
    float *results;            /* of its own attention, for every query head of its TPA group */
    float *peer_results;       /* of every KVP rank's, for its merged heads */
    float *latent_heads;       /* MLA's queries before the key up-projection, or results before the value one */
    hx_expert_choice *choices; /* [row][chosen expert] */
    float *expert_rows;        /* the inputs of its experts, sorted by expert, and later their outputs */
    hx_row_range *expert_ranges;
    float *logits; /* [item][its share of the vocabulary] */
    hx_best *best; /* [item], in that share */
    /* Only on the first rank of all, and otherwise NULL: */
    float *whole_logits; /* [item][vocabulary] */
    float *logit_shares; /* every rank's `logits`, unless there is only one */
    char *memory;
    size_t memory_bytes;
} hx_rank;

enum { HX_RECORDINGS = 32 };

/* A step of one token for each of so many sequences, padding included. */
typedef struct hx_recording {
    hx_graph *graph;
    uint32_t sequences;
    uint32_t micro_batches;
    uint64_t last_use; /* in replays */
} hx_recording;

struct hx_forward {
    hx_forward_options options;
    hx_world *world; /* or NULL */
    hx_shard_map shard_map;
    hx_error
        missing_blocks;  /* in a world: why this step lacks blocks. It goes on without attention, as the others wait. */
    size_t table_blocks; /* the most that a rank has of one sequence */
    /* In host memory that devices can reach: */
    hx_step_inputs inputs;
    float *logits;   /* [item][vocabulary] */
    hx_copy *copies; /* room for a batch: one for each item and rank, and a few more */
    char *memory;
    size_t memory_bytes;
    hx_logits_user *on_logits;
    void *on_logits_context;
    hx_stream *streams[HX_MAX_DEVICES]; /* the ranks' */
    hx_recording recordings[HX_RECORDINGS];
    uint64_t replays, next_recording; /* none is tried before that many replays */
    hx_offload_attention *offload;    /* NULL until a sequence outgrows the devices */
    uint32_t rank_count;              /* in this process */
    hx_rank ranks[];
};

/* warm_up.c */
hx_status hx_warm_up_collectives(const hx_forward *forward);

#endif
