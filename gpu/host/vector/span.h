/* What attention.c, which shares out the work and folds its results, asks of span.c, which does the arithmetic. */
#ifndef HX_GPU_HOST_VECTOR_SPAN_H
#define HX_GPU_HOST_VECTOR_SPAN_H

#include "gpu/host/vector/vec.h"

enum {
    SPAN_TOKENS = HX_KERNEL_SPAN_TOKENS,
    STRIP_TOKENS = 64, /* widened to float32 at a time, to stay in the first-level cache */
    TILE_QUERIES = 96,
    SCORE_STRIDE = SPAN_TOKENS + 16 /* so that rows do not share cache sets */
};

typedef struct span_scratch {
    float strip[STRIP_TOKENS * HX_KERNEL_MAX_LATENT_HEAD_DIM];
    float queries[TILE_QUERIES * HX_KERNEL_MAX_LATENT_HEAD_DIM]; /* scaled */
    float scores[TILE_QUERIES * SCORE_STRIDE];
    float scales[2][SPAN_TOKENS]; /* of fp8 keys and values */
    uint32_t visible[TILE_QUERIES];
} span_scratch;

/* Some queries of one KV head, which read its K and V once between them. */
typedef struct query_tile {
    const hx_kv_view *kv;
    void *const *blocks; /* of the queries' sequence, from the window's first token on */
    span_scratch *work;
    uint32_t kv_head, first, count;
    uint32_t local_tokens; /* that its last query sees */
    size_t result_floats;  /* o, m and l, padded to whole vectors */
} query_tile;

/* Each query's result over one span, with o not yet normalised. */
void VECTOR(attend_span)(const query_tile *tile, uint32_t index, float *results);

#endif
