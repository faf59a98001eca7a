/* The kernels that every back end runs. All pointers are device memory. Activations are float32, one row a token,
 * and any count may be zero.
 *
 * On the host back end each output depends on its own row alone, summed in an order fixed by the shapes of the model
 * and by token positions. That is why chunking, batching and thread count never change a logit. */
#ifndef HX_GPU_DEVICE_KERNEL_H
#define HX_GPU_DEVICE_KERNEL_H

#include "gpu/device/kernel_experts.h"
#include "gpu/device/kernel_sampling.h"

#include <math.h>
#include <stdbool.h>

enum {
    HX_KERNEL_BLOCK_TOKENS = 16,
    HX_KERNEL_SPAN_TOKENS = 256, /* attention's windows are cut at multiples of this */
    HX_KERNEL_MAX_HEAD_DIM = 256,
    HX_KERNEL_MAX_LATENT_DIM = 512,      /* also the widest attention result */
    HX_KERNEL_MAX_LATENT_HEAD_DIM = 576, /* a latent and its rotated key */
};

/* One rank's view of one sequence in a step. It is read from device memory, so that a recorded step can be replayed
 * for other sequences at other positions. Positions are in global tokens. */
typedef struct hx_kv_sequence {
    void *const *blocks; /* this rank's, in order. NULL for padding, whose rows store nothing and see nothing. */
    uint32_t first_row;  /* in the step: where the sequence before it ends */
    uint32_t rows;       /* at least one */
    uint32_t first;      /* the position of its first row */
    uint32_t first_new;  /* K and V before this are cached already, in blocks that others may be reading */
} hx_kv_sequence;

/* One rank's share of some sequences in one layer. A kernel's rows are those of the sequences, back to back.
 *
 * A block holds [layer][kv head][plane][token][head_dim]. It is aligned to 16 bytes if a token's row is as long as a
 * multiple of that.
 *
 * The planes are K and V. With `latent_dim` (MLA) there is one plane, of a latent and then a rotated key: all
 * `head_dim` values of it are the token's key, and the first `latent_dim` are also its value.
 *
 * In fp8 a head's planes are followed by float32 scales, [plane][token], by which their values are multiplied. */
typedef struct hx_kv_view {
    const hx_kv_sequence *sequences;
    uint32_t sequence_count;
    size_t layer_offset_bytes;
    hx_dtype dtype; /* 16 bits or fp8 */
    uint32_t kv_heads;
    uint32_t group; /* query heads for each KV head */
    uint32_t head_dim;
    uint32_t kvp;
    uint32_t kvp_rank;
    uint32_t latent_dim; /* 0 for K and V */
} hx_kv_view;

/* An attention result is hx_kv_value_dim normalised outputs o, then the largest score m, then the sum l of
 * exp(score - m). With no visible token it is o = 0, m = -inf, l = 0. */
enum { HX_PARTIAL_M, HX_PARTIAL_L, HX_PARTIAL_EXTRA };

/* out[row] = the table's row `tokens[row] - first_token`, or zeros where another rank holds that token. */
typedef struct hx_embed {
    hx_matrix table;
    uint32_t first_token;
    const uint32_t *tokens;
    float *out;
} hx_embed;

/* residual += addend, then out = RMSNorm(residual) * weight. `out` may be `addend`. */
typedef struct hx_norm {
    float *residual;
    const float *addend; /* NULL for none */
    const float *weight;
    float *out;
    uint32_t width;
    float epsilon;
} hx_norm;

/* out = in * weights^T + bias */
typedef struct hx_matmul {
    hx_matrix weights;
    const float *bias; /* NULL for none */
    const float *in;
    float *out;
} hx_matmul;

/* A row of `qkv` is the query heads, the key heads, then the value heads, each of `head_dim` values. Normalises queries
 * and keys where weights are given, rotates them in place, and appends K and V for the new positions that this rank
 * owns. Of the n = hx_kv_rotated_dim last values of a head, value i pairs with value i + n / 2.
 *
 * With a latent, a row has no value heads. A query is `latent_dim` values already multiplied into the latent's space,
 * which are left as they are, and then its rotated part. `key_norm` covers the latent alone; `query_norm` is NULL. */
typedef struct hx_rope {
    hx_kv_view kv;
    float *qkv;
    const float *angles; /* for each row, n / 2 cosines and then as many sines */
    const float *query_norm;
    const float *key_norm;
    float epsilon;
} hx_rope;

/* Causal attention of the queries in `qkv`, each over this rank's tokens of its own sequence, as stored.
 *
 * The tokens may come in windows, one launch each and in order. A window may be empty, or hidden from some rows.
 * Between windows `out` holds a running result, in the back end's own form. On the host, the last window leaves the
 * same bits as one launch over all the tokens. */
typedef struct hx_attention {
    hx_kv_view kv;
    const float *qkv;
    float *out; /* [query head][out_rows] results, of which this fills the first `rows` of each head */
    uint32_t out_rows;
    uint32_t decodes;           /* how many of the sequences have exactly one row */
    float scale;                /* of scores; 0 for 1 / sqrt(head_dim) */
    uint32_t first_local_token; /* a multiple of HX_KERNEL_SPAN_TOKENS */
    uint32_t end_local_token;   /* one too, except in the last window; 0 for all that remain */
    void *const *window_blocks; /* if set, replaces the only sequence's blocks from `first_local_token` on */
    bool resumes;               /* a window came before this one */
    bool continues;             /* another follows */
} hx_attention;

/* Joins `parts` results, [part][head][row], in order, into out[row][head][dim]. */
typedef struct hx_merge {
    const float *in;
    float *out;
    uint32_t parts;
    uint32_t heads;
    uint32_t head_dim;
} hx_merge;

/* A row of `in` is `width` gates and then `width` values; out = silu(gate) * value. */
typedef struct hx_swiglu {
    const float *in;
    float *out;
    uint32_t width;
} hx_swiglu;

typedef struct hx_best {
    float value;
    uint32_t index;
} hx_best;

/* out[row] = the row's first largest value. NaN is never the largest; with no other value it is -inf at index 0. */
typedef struct hx_argmax {
    const float *in;
    hx_best *out;
    uint32_t width;
} hx_argmax;

typedef enum hx_kernel_kind {
    HX_EMBED,
    HX_NORM,
    HX_MATMUL,
    HX_ROPE,
    HX_ATTENTION,
    HX_MERGE,
    HX_SWIGLU,
    HX_ROUTE,
    HX_DISPATCH,
    HX_STACK_MATMUL,
    HX_COMBINE,
    HX_ARGMAX,
    HX_SAMPLE,
    HX_KERNEL_KINDS
} hx_kernel_kind;

typedef struct hx_kernel {
    hx_kernel_kind kind;
    uint32_t rows;
    union {
        hx_embed embed;
        hx_norm norm;
        hx_matmul matmul;
        hx_rope rope;
        hx_attention attention;
        hx_merge merge;
        hx_swiglu swiglu;
        hx_router route;
        hx_dispatch dispatch;
        hx_stack_matmul stack_matmul;
        hx_combine combine;
        hx_argmax argmax;
        hx_sample sample;
    };
} hx_kernel;

/* How many of a sequence's first `global_tokens` tokens this rank holds. */
HX_KERNEL_INLINE uint32_t hx_kv_local_tokens(const hx_kv_view *kv, uint32_t global_tokens)
{
    uint32_t round = HX_KERNEL_BLOCK_TOKENS * kv->kvp, mine = HX_KERNEL_BLOCK_TOKENS * kv->kvp_rank;
    uint32_t rest = global_tokens % round, past = rest > mine ? rest - mine : 0;
    return global_tokens / round * HX_KERNEL_BLOCK_TOKENS +
           (past < HX_KERNEL_BLOCK_TOKENS ? past : (uint32_t)HX_KERNEL_BLOCK_TOKENS);
}

/* The kernel's row that is a sequence's first. */
HX_KERNEL_INLINE uint32_t hx_kv_first_row(const hx_kv_view *kv, const hx_kv_sequence *sequence)
{
    return sequence->first_row - kv->sequences->first_row;
}

/* The sequence that has one of a kernel's `rows` rows. The bounds leave nothing to search in a decode step. */
HX_KERNEL_INLINE const hx_kv_sequence *hx_kv_sequence_of(const hx_kv_view *kv, uint32_t rows, uint32_t row)
{
    uint32_t last = kv->sequence_count - 1, after = rows - 1 - row;
    uint32_t low = last > after ? last - after : 0, high = row < last ? row : last;
    while (low < high) {
        uint32_t middle = (low + high + 1) / 2;
        if (hx_kv_first_row(kv, kv->sequences + middle) <= row)
            low = middle;
        else
            high = middle - 1;
    }
    return kv->sequences + low;
}

/* Of one of the kernel's rows, which is the sequence's. */
HX_KERNEL_INLINE uint32_t hx_kv_position(const hx_kv_view *kv, const hx_kv_sequence *sequence, uint32_t row)
{
    return sequence->first + row - hx_kv_first_row(kv, sequence);
}

/* Whether this rank writes K and V for a position. */
HX_KERNEL_INLINE int hx_kv_appends(const hx_kv_view *kv, const hx_kv_sequence *sequence, uint32_t position)
{
    return sequence->blocks && position >= sequence->first_new &&
           position / HX_KERNEL_BLOCK_TOKENS % kv->kvp == kv->kvp_rank;
}

HX_KERNEL_INLINE uint32_t hx_kv_planes(const hx_kv_view *kv)
{
    return kv->latent_dim ? 1 : 2;
}

HX_KERNEL_INLINE uint32_t hx_kv_value_dim(const hx_kv_view *kv)
{
    return kv->latent_dim ? kv->latent_dim : kv->head_dim;
}

HX_KERNEL_INLINE uint32_t hx_kv_rotated_dim(const hx_kv_view *kv)
{
    return kv->head_dim - kv->latent_dim;
}

/* Of one token of one plane. */
HX_KERNEL_INLINE size_t hx_kv_row_bytes(const hx_kv_view *kv)
{
    return (size_t)kv->head_dim * (kv->dtype == HX_FP8 ? 1 : 2);
}

/* Of one KV head of one layer of a block. */
HX_KERNEL_INLINE size_t hx_kv_head_bytes(const hx_kv_view *kv)
{
    return (hx_kv_row_bytes(kv) + (kv->dtype == HX_FP8 ? sizeof(float) : 0)) * hx_kv_planes(kv) *
           HX_KERNEL_BLOCK_TOKENS;
}

/* The key (plane 0) or value (the last plane) of one head of a token, counted from `blocks[0]`. */
HX_KERNEL_INLINE char *hx_kv_at(const hx_kv_view *kv, void *const *blocks, uint32_t head, uint32_t plane,
                                uint32_t local_token)
{
    char *layer = (char *)blocks[local_token / HX_KERNEL_BLOCK_TOKENS] + kv->layer_offset_bytes;
    size_t row = (size_t)plane * HX_KERNEL_BLOCK_TOKENS + local_token % HX_KERNEL_BLOCK_TOKENS;
    return layer + head * hx_kv_head_bytes(kv) + row * hx_kv_row_bytes(kv);
}

/* Its scale, in fp8. */
HX_KERNEL_INLINE float *hx_kv_scale_at(const hx_kv_view *kv, void *const *blocks, uint32_t head, uint32_t plane,
                                       uint32_t local_token)
{
    uint32_t slot = local_token % HX_KERNEL_BLOCK_TOKENS;
    void *scales = hx_kv_at(kv, blocks, head, hx_kv_planes(kv), local_token - slot);
    return (float *)scales + (size_t)plane * HX_KERNEL_BLOCK_TOKENS + slot;
}

/* What a token's values are divided by, given the largest of their magnitudes. */
HX_KERNEL_INLINE float hx_kv_scale_for(float largest)
{
    return (largest > 0x1p-64F ? largest : 0x1p-64F) / HX_FP8_MAX;
}

HX_KERNEL_INLINE size_t hx_kv_qkv_width(const hx_kv_view *kv)
{
    return (size_t)kv->kv_heads * (kv->group + hx_kv_planes(kv)) * kv->head_dim;
}

HX_KERNEL_INLINE float hx_attention_scale(const hx_attention *args)
{
    return args->scale != 0 ? args->scale : 1 / sqrtf((float)args->kv.head_dim);
}

/* A sequence's blocks from the window's first token on. */
HX_KERNEL_INLINE void *const *hx_attention_blocks(const hx_attention *args, const hx_kv_sequence *sequence)
{
    if (args->window_blocks || !sequence->blocks)
        return args->window_blocks;
    return sequence->blocks + args->first_local_token / HX_KERNEL_BLOCK_TOKENS;
}

/* How many of the window's tokens a row sees. `row` counts from the sequence's first. */
HX_KERNEL_INLINE uint32_t hx_attention_visible(const hx_attention *args, const hx_kv_sequence *sequence, uint32_t row)
{
    uint32_t end = sequence->blocks ? hx_kv_local_tokens(&args->kv, sequence->first + row + 1) : 0;
    if (args->end_local_token && args->end_local_token < end)
        end = args->end_local_token;
    return end > args->first_local_token ? end - args->first_local_token : 0;
}

#endif
