/* A model's weights, shared out among the ranks as Helix needs them. Attention's input projections are split by TPA
 * rank and repeated across KVP ranks; the output projection, the FFN and the vocabulary are split over all ranks.
 * Experts are dealt out to `ep` groups of ranks, and each is split over its group. Any split may be uneven, and a
 * rank's share may be empty. The weights borrow the devices and own their memory there. Once they are loaded, any
 * thread may read them. */
#ifndef HX_ENGINE_MODEL_WEIGHTS_WEIGHTS_H
#define HX_ENGINE_MODEL_WEIGHTS_WEIGHTS_H

#include "engine/model/config/model_config.h"
#include "gpu/device/device.h"
#include "kvstore/store.h"

typedef struct hx_share {
    uint32_t kvp_rank, tpa_rank;
    hx_range kv_heads;     /* attended over, with all their query heads */
    hx_range merged_heads; /* the query heads that it merges and projects */
    hx_range ffn;
    hx_range shared_ffn; /* of the shared experts */
    hx_range experts;
    hx_range expert_ffn; /* of each of those */
    hx_range vocab;
} hx_share;

hx_status hx_layout_check(const hx_model_config *config, hx_layout layout, uint32_t ep);
hx_share hx_share_of(const hx_model_config *config, hx_layout layout, uint32_t ep, uint32_t rank);

/* A bias that sums over ranks is on the first rank only. */
typedef struct hx_linear {
    hx_matrix weights;
    const float *bias;
} hx_linear;

/* MLA's stand-in for the QKV projection. */
typedef struct hx_latent_weights {
    hx_linear down;       /* to the latent and the rotated key */
    hx_linear query_down; /* this and the next only with a query latent */
    const float *query_norm;
    hx_linear query;
    hx_stack key_up;   /* for each head, from its query to the latent's space */
    hx_stack value_up; /* for each head, from the latent's space to its output */
} hx_latent_weights;

typedef struct hx_expert_weights {
    hx_linear router;
    const float *choice_bias; /* may be NULL */
    hx_stack gate_up, down;
} hx_expert_weights;

typedef struct hx_layer_weights {
    const float *attention_norm, *query_norm, *key_norm, *ffn_norm;
    hx_linear qkv, output;
    hx_linear gate_up, down; /* the FFN, or the shared experts */
    hx_latent_weights latent;
    hx_expert_weights experts;
} hx_layer_weights;

/* All in the rank's device memory. */
typedef struct hx_rank_weights {
    hx_share share;
    hx_matrix embedding;
    hx_linear head; /* the embedding's own bytes, where they are tied */
    const float *final_norm;
    hx_layer_weights *layers;
    char *memory;
    size_t memory_bytes;
} hx_rank_weights;

typedef struct hx_weights {
    hx_gpu *gpu;
    uint32_t rank_count; /* in this process */
    hx_rank_weights ranks[];
} hx_weights;

/* Checks every tensor before it takes any memory. Matrices keep the dtype of their files. */
hx_status hx_weights_load(hx_gpu *gpu, const char *model_dir, const hx_model_config *config, hx_layout layout,
                          uint32_t ep, hx_weights **weights_out);
void hx_weights_free(hx_weights *weights);

#endif
