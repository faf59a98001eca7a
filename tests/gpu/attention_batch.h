/* Random batches for attention and RoPE, and what their results must be. */
#ifndef HX_TESTS_GPU_ATTENTION_BATCH_H
#define HX_TESTS_GPU_ATTENTION_BATCH_H

#include "tests/gpu/rig.h"

typedef struct batch_shape {
    const char *name;
    hx_dtype dtype;
    uint32_t head_dim, kv_heads, group, latent_dim;
    uint32_t kvp;    /* of which this is the last rank; 0 for 1 */
    uint32_t window; /* local tokens in each launch, or 0 for all */
    bool unrounded;  /* otherwise the queries fit 16 bits, which leaves a far tighter bound in prefill */
    struct {
        uint32_t first, rows, copies; /* each copy is a little longer than the one before */
    } sequences[8];
} batch_shape;

void check_attention_batch(rig *on, const batch_shape *shape);
/* A batch with padding stores exactly what its real sequences do one by one. */
void check_rope_batch(rig *on);

#endif
