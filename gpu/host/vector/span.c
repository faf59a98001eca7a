/* Attention over one span. Many queries are bound by arithmetic, so K and V are widened once for a matrix product. A
 * few are bound by memory, so they use K and V straight from the blocks, while later ones are fetched. Both ways sum a
 * score in order of dimension and an output in order of token, and so give the same bits. */
#include "gpu/host/vector/span.h"

#include "base/arith.h"

enum {
    BLOCK_TOKENS = HX_KERNEL_BLOCK_TOKENS,
    FEW_QUERIES = 8,
    PASS_QUERIES = 4,          /* of those at a time */
    PASS_SUMS = 2 * TILE_ROWS, /* vectors that stay in registers */
    MAX_PASS_VECTORS = 4,      /* of an output at a time */
    AHEAD_BLOCKS = 3,
    LINE_BYTES = 64
};

/* One plane of a block, and the one to fetch while it is used: blocks lie too far apart for the hardware to guess. */
typedef struct block_plane {
    const char *rows, *ahead;
} block_plane;

typedef struct span {
    const query_tile *tile;
    size_t tokens, blocks;
    block_plane keys[SPAN_TOKENS / BLOCK_TOKENS], values[SPAN_TOKENS / BLOCK_TOKENS];
} span;

INLINE void prefetch(const char *bytes, size_t size)
{
    for (size_t i = 0; i < size; i += LINE_BYTES)
        __builtin_prefetch(bytes + i);
}

/* Planes are used in this order: the span's keys, its values, the next span's keys. Past the end, any will do. */
static const char *nth_plane(const span *part, uint32_t first_token, size_t nth)
{
    const query_tile *tile = part->tile;
    bool is_value = nth >= part->blocks && nth < 2 * part->blocks;
    size_t token = first_token + (nth < part->blocks ? nth : nth - part->blocks) * BLOCK_TOKENS;
    return hx_kv_at(tile->kv, tile->blocks, tile->kv_head, is_value ? hx_kv_planes(tile->kv) - 1 : 0,
                    token < tile->local_tokens ? token : first_token);
}

static void open_span(const query_tile *tile, uint32_t first_token, span *part)
{
    part->tile = tile;
    part->tokens = HX_MIN(tile->local_tokens - first_token, (uint32_t)SPAN_TOKENS);
    part->blocks = hx_div_up(part->tokens, BLOCK_TOKENS);
    for (size_t i = 0; i < part->blocks; i++) {
        part->keys[i] = (block_plane){nth_plane(part, first_token, i), nth_plane(part, first_token, i + AHEAD_BLOCKS)};
        part->values[i] = (block_plane){nth_plane(part, first_token, part->blocks + i),
                                        nth_plane(part, first_token, part->blocks + i + AHEAD_BLOCKS)};
    }
    for (size_t i = 0; first_token == 0 && i < AHEAD_BLOCKS; i++)
        prefetch(nth_plane(part, 0, i), BLOCK_TOKENS * hx_kv_row_bytes(tile->kv));
}

/* square[i] = dimension d + i of LANES keys from the block's `token`. Slots past the span's end hold whatever their
 * block does, and their scores are overwritten. */
INLINE void load_square(hx_dtype dtype, block_plane keys, size_t dim, size_t token, size_t d, size_t count,
                        vec square[LANES])
{
    prefetch(keys.ahead + kv_bytes(dtype, token * dim + d * LANES), kv_bytes(dtype, (size_t)LANES * LANES));
    UNROLLED for (size_t i = 0; i < LANES; i++) square[i] =
        vec_load_kv(dtype, keys.rows + kv_bytes(dtype, (token + i) * dim + d), count);
    vec_transpose(square);
}

/* ---- Many queries */

/* Keys become panels of tokens, [panel][dim][token]. */
INLINE void widen_keys(const span *part, hx_dtype dtype, size_t first, size_t count)
{
    size_t dim = part->tile->kv->head_dim;
    for (size_t token = 0; token < count; token += LANES) {
        float *to = part->tile->work->strip + token / PANEL * PANEL * dim + token % PANEL;
        for (size_t d = 0; d < dim; d += LANES) {
            vec square[LANES];
            load_square(dtype, part->keys[(first + token) / BLOCK_TOKENS], dim, token % BLOCK_TOKENS, d, dim - d,
                        square);
            UNROLLED for (size_t i = 0; i < LANES; i++) if (d + i < dim)
                vec_store(to + (d + i) * PANEL, LANES, square[i]);
        }
    }
}

/* Values become panels of dimensions, [panel][token][dim]. */
INLINE void widen_values(const span *part, hx_dtype dtype, size_t first, size_t count)
{
    size_t dim = hx_kv_value_dim(part->tile->kv), pitch = hx_kv_row_bytes(part->tile->kv);
    for (size_t token = 0; token < count; token++) {
        block_plane values = part->values[(first + token) / BLOCK_TOKENS];
        const char *row = values.rows + token % BLOCK_TOKENS * pitch;
        prefetch(values.ahead + token % BLOCK_TOKENS * pitch, pitch);
        float *to = part->tile->work->strip + token * PANEL;
        for (size_t d = 0; d < dim; d += LANES)
            vec_store(to + d / PANEL * PANEL * count + d % PANEL, LANES,
                      vec_load_kv(dtype, row + kv_bytes(dtype, d), dim - d));
    }
}

INLINE void score_many(const span *part, hx_dtype dtype)
{
    const query_tile *tile = part->tile;
    for (size_t token = 0; token < part->tokens; token += STRIP_TOKENS) {
        size_t tokens = HX_MIN(part->tokens - token, (size_t)STRIP_TOKENS);
        widen_keys(part, dtype, token, tokens);
        VECTOR(product)
        (&(hx_product){.in = tile->work->queries,
                       .in_stride = tile->kv->head_dim,
                       .panels = tile->work->strip,
                       .dtype = HX_FP32,
                       .out = tile->work->scores + token,
                       .out_stride = SCORE_STRIDE,
                       .rows = tile->count,
                       .columns = hx_round_up(tokens, PANEL),
                       .depth = tile->kv->head_dim});
    }
}

INLINE void sum_many(const span *part, hx_dtype dtype, float *results)
{
    const query_tile *tile = part->tile;
    for (size_t token = 0; token < part->tokens; token += STRIP_TOKENS) {
        size_t tokens = HX_MIN(part->tokens - token, (size_t)STRIP_TOKENS);
        widen_values(part, dtype, token, tokens);
        VECTOR(product)
        (&(hx_product){.in = tile->work->scores + token,
                       .in_stride = SCORE_STRIDE,
                       .panels = tile->work->strip,
                       .dtype = HX_FP32,
                       .start = token ? results : NULL,
                       .start_stride = tile->result_floats,
                       .out = results,
                       .out_stride = tile->result_floats,
                       .rows = tile->count,
                       .columns = hx_kv_value_dim(tile->kv),
                       .depth = tokens});
    }
}

/* ---- A few queries, from `first`. `dtype` and `queries` are constants where these are inlined. */

INLINE void score_few(const span *part, hx_dtype dtype, size_t first, size_t queries)
{
    enum { SQUARES = BLOCK_TOKENS / LANES };
    const size_t dim = part->tile->kv->head_dim;
    const float *query = part->tile->work->queries + first * dim;
    float *scores = part->tile->work->scores + first * SCORE_STRIDE;
    for (size_t block = 0; block < part->blocks; block++, scores += BLOCK_TOKENS) {
        block_plane keys = part->keys[block];
        vec sums[SQUARES][PASS_QUERIES] = {0};
        for (size_t d = 0; d < dim; d += LANES) {
            UNROLLED for (size_t s = 0; s < SQUARES; s++)
            {
                vec square[LANES];
                load_square(dtype, keys, dim, s * LANES, d, LANES, square);
                OPAQUE(query);
                UNROLLED for (size_t i = 0; i < LANES; i++)
                {
                    UNROLLED for (size_t q = 0; q < queries; q++) sums[s][q] =
                        vec_fma(vec_splat(query[q * dim + d + i]), square[i], sums[s][q]);
                }
            }
        }
        UNROLLED for (size_t s = 0; s < SQUARES; s++)
        {
            UNROLLED for (size_t q = 0; q < queries; q++)
                vec_store(scores + q * SCORE_STRIDE + s * LANES, LANES, sums[s][q]);
        }
    }
}

/* Adds a block's tokens to `vectors` vectors of each output, from dimension `d`. */
INLINE void sum_block(const span *part, hx_dtype dtype, size_t block, const float *weights, size_t queries, size_t d,
                      size_t vectors, float *results)
{
    const size_t pitch = kv_bytes(dtype, part->tile->kv->head_dim), stride = part->tile->result_floats;
    const size_t tokens = HX_MIN(part->tokens - block * BLOCK_TOKENS, (size_t)BLOCK_TOKENS),
                 step = kv_bytes(dtype, vectors * LANES);
    const char *row = part->values[block].rows + kv_bytes(dtype, d),
               *ahead = part->values[block].ahead + kv_bytes(dtype, d * BLOCK_TOKENS);
    vec sums[PASS_QUERIES][MAX_PASS_VECTORS];
    UNROLLED for (size_t q = 0; q < queries; q++)
    {
        UNROLLED for (size_t i = 0; i < vectors; i++) sums[q][i] =
            block ? vec_load(results + q * stride + d + i * LANES, LANES) : vec_splat(0);
    }
    for (size_t token = 0; token < tokens; token++, row += pitch, ahead += step) {
        prefetch(ahead, step);
        UNROLLED for (size_t i = 0; i < vectors; i++)
        {
            vec value = vec_load_kv(dtype, row + kv_bytes(dtype, i * LANES), LANES);
            UNROLLED for (size_t q = 0; q < queries; q++) sums[q][i] =
                vec_fma(vec_splat(weights[q * SCORE_STRIDE + token]), value, sums[q][i]);
        }
    }
    UNROLLED for (size_t q = 0; q < queries; q++)
    {
        UNROLLED for (size_t i = 0; i < vectors; i++)
            vec_store(results + q * stride + d + i * LANES, LANES, sums[q][i]);
    }
}

INLINE void sum_few(const span *part, hx_dtype dtype, size_t first, size_t queries, float *results)
{
    const size_t dim = hx_kv_value_dim(part->tile->kv),
                 vectors = queries * MAX_PASS_VECTORS <= PASS_SUMS ? MAX_PASS_VECTORS : MAX_PASS_VECTORS / 2;
    const float *weights = part->tile->work->scores + first * SCORE_STRIDE;
    for (size_t block = 0; block < part->blocks; block++, weights += BLOCK_TOKENS)
        for (size_t d = 0; d < dim; d += vectors * LANES)
            sum_block(part, dtype, block, weights, queries, d, vectors, results);
}

/* ---- Both */

/* fp8's scales apply to scores and weights, which are fewer than the keys and values. */
static void gather_scales(const query_tile *tile, uint32_t first_token, size_t tokens)
{
    for (uint32_t plane = 0; plane < 2; plane++) {
        float *scales = tile->work->scales[plane];
        for (size_t token = 0; token < tokens; token += LANES) {
            const float *from = hx_kv_scale_at(tile->kv, tile->blocks, tile->kv_head, plane % hx_kv_planes(tile->kv),
                                               first_token + token);
            vec_store(scales + token, LANES, vec_load(from, tokens - token) * (float)FP8_SHORTFALL);
        }
    }
}

static void multiply(float *values, const float *factors, size_t count)
{
    for (size_t i = 0; i < count; i += LANES)
        vec_store(values + i, LANES, vec_load(values + i, LANES) * vec_load(factors + i, LANES));
}

/* Turns a query's scores into weights, and writes its m and l. Hidden tokens weigh exactly 0, so the sums are the
 * same however many of them a tile happens to span. */
static void weigh(float *scores, size_t visible, size_t count, float *extra)
{
    size_t padded = hx_round_up(count, LANES);
    for (size_t i = visible; i < padded; i++)
        scores[i] = -INFINITY;
    vec largest = vec_splat(-INFINITY), total = vec_splat(0);
    for (size_t i = 0; i < visible; i += LANES)
        largest = vec_max(largest, vec_load(scores + i, LANES));
    extra[HX_PARTIAL_M] = vec_largest(largest);
    largest = vec_splat(visible ? extra[HX_PARTIAL_M] : 0);
    for (size_t i = 0; i < padded; i += LANES) {
        vec weights = vec_exp(vec_load(scores + i, LANES) - largest);
        vec_store(scores + i, LANES, weights);
        total += weights;
    }
    extra[HX_PARTIAL_L] = vec_sum(total);
}

static void weigh_all(const span *part, uint32_t first_token, float *results)
{
    const query_tile *tile = part->tile;
    span_scratch *work = tile->work;
    size_t scaled = tile->kv->dtype == HX_FP8 ? part->tokens : 0;
    gather_scales(tile, first_token, scaled);
    for (size_t q = 0; q < tile->count; q++) {
        float *scores = work->scores + q * SCORE_STRIDE;
        size_t visible = work->visible[q] > first_token ? HX_MIN(work->visible[q] - first_token, part->tokens) : 0;
        multiply(scores, work->scales[0], scaled);
        weigh(scores, visible, part->tokens, results + q * tile->result_floats + hx_kv_value_dim(tile->kv));
        multiply(scores, work->scales[1], scaled);
    }
}

/* Without `results` the scores, and with them the outputs. */
INLINE void pass_few(const span *part, hx_dtype dtype, size_t first, size_t queries, float *results)
{
    if (results)
        sum_few(part, dtype, first, queries, results + first * part->tile->result_floats);
    else
        score_few(part, dtype, first, queries);
}

INLINE void pass_as(const span *part, hx_dtype dtype, float *results)
{
    const query_tile *tile = part->tile;
    if (tile->count > FEW_QUERIES || tile->kv->head_dim % LANES ||
        hx_kv_value_dim(tile->kv) % (MAX_PASS_VECTORS * LANES)) {
        if (results)
            sum_many(part, dtype, results);
        else
            score_many(part, dtype);
        return;
    }
    for (size_t first = 0; first < tile->count; first += PASS_QUERIES) {
        if (tile->count - first == 1)
            pass_few(part, dtype, first, 1, results);
        else if (tile->count - first == 2)
            pass_few(part, dtype, first, 2, results);
        else if (tile->count - first == 3)
            pass_few(part, dtype, first, 3, results);
        else
            pass_few(part, dtype, first, PASS_QUERIES, results);
    }
}

static void pass(const span *part, float *results)
{
    if (part->tile->kv->dtype == HX_FP16)
        pass_as(part, HX_FP16, results);
    else if (part->tile->kv->dtype == HX_BF16)
        pass_as(part, HX_BF16, results);
    else
        pass_as(part, HX_FP8, results);
}

void VECTOR(attend_span)(const query_tile *tile, uint32_t index, float *results)
{
    span part = {0};
    open_span(tile, index * SPAN_TOKENS, &part);
    pass(&part, NULL);
    weigh_all(&part, index * SPAN_TOKENS, results);
    pass(&part, results);
}
