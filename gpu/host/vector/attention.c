/* Attention over a rank's blocks. The rank's tokens are cut into spans at fixed positions; a query's result is its
 * spans' results folded in order. Prefill shares out tiles of queries among threads and decode shares out spans, but
 * both do that same arithmetic. */
#include "base/arith.h"
#include "gpu/host/vector/vec.h"

#include <assert.h>
#include <math.h>

enum {
    SPAN_TOKENS = HX_KERNEL_SPAN_TOKENS,
    STRIP_TOKENS = 64, /* widened to float32 at a time, to stay in the first-level cache */
    TILE_QUERIES = 96,
    SCORE_STRIDE = SPAN_TOKENS + 16, /* so that rows do not share cache sets */
    MAX_RESULT = HX_KERNEL_MAX_LATENT_DIM + 16,
    LINE_BYTES = 64
};

typedef struct workspace {
    float strip[STRIP_TOKENS * HX_KERNEL_MAX_LATENT_HEAD_DIM];
    float queries[TILE_QUERIES * HX_KERNEL_MAX_LATENT_HEAD_DIM];
    float scores[TILE_QUERIES * SCORE_STRIDE];
    float results[TILE_QUERIES * MAX_RESULT];
    float totals[TILE_QUERIES * MAX_RESULT];
    uint32_t visible[TILE_QUERIES];
} workspace;
static_assert(sizeof(workspace) <= HX_THREAD_SCRATCH_BYTES, "the workspace fits a thread's scratch");

typedef struct attention_job {
    const hx_attention *args;
    uint32_t queries;     /* for each KV head: query q is head q % group of row q / group */
    uint32_t tiles;       /* of those queries */
    uint32_t spans;       /* that the last row sees */
    size_t result_floats; /* o, m and l, padded */
    uint32_t parts;       /* when spans are shared out: the tasks, */
    float *span_results;  /* and [kv head][span][query] */
} attention_job;

/* Some queries of one KV head, which read its K and V once between them. */
typedef struct query_tile {
    const attention_job *job;
    const hx_kv_view *kv;
    workspace *work;
    uint32_t kv_head, first, count;
    uint32_t local_tokens; /* that its last query sees */
} query_tile;

/* Blocks lie far apart, where the hardware cannot guess the next. */
INLINE void prefetch(const char *bytes, size_t size)
{
    for (size_t i = 0; i < size; i += LINE_BYTES)
        __builtin_prefetch(bytes + i, 0, 2);
}

/* Keys become panels of tokens, [panel][dim][token], and the same tokens' values are fetched meanwhile. Slots past
 * `count` hold whatever their block does, and their scores are overwritten. */
INLINE void widen_keys(const query_tile *tile, hx_dtype dtype, uint32_t first, size_t count)
{
    size_t dim = tile->kv->head_dim, pitch = kv_bytes(dtype, dim);
    for (size_t token = 0; token < count; token += LANES) {
        const char *keys = hx_kv_at(tile->kv, tile->kv_head, 0, first + token);
        float *to = tile->work->strip + token / PANEL * PANEL * dim + token % PANEL;
        vec scales = vec_splat(1);
        if (dtype == HX_FP8)
            scales = vec_load(hx_kv_scale_at(tile->kv, tile->kv_head, 0, first + token), LANES) * (float)FP8_SHORTFALL;
        for (size_t d = 0; d < dim; d += LANES) {
            if (!tile->kv->latent_dim)
                prefetch(keys + HX_KERNEL_BLOCK_TOKENS * pitch + kv_bytes(dtype, d * LANES),
                         kv_bytes(dtype, LANES * LANES));
            vec square[LANES];
            UNROLLED for (size_t i = 0; i < LANES; i++) square[i] =
                vec_load_kv(dtype, keys + i * pitch + kv_bytes(dtype, d), dim - d);
            vec_transpose(square);
            UNROLLED for (size_t i = 0; i < LANES; i++) if (d + i < dim)
                vec_store(to + (d + i) * PANEL, LANES, square[i] * scales);
        }
    }
}

/* Values become panels of dimensions, [panel][token][dim], and the next span's keys are fetched meanwhile. */
INLINE void widen_values(const query_tile *tile, hx_dtype dtype, uint32_t first, size_t count)
{
    size_t dim = hx_kv_value_dim(tile->kv), pitch = kv_bytes(dtype, tile->kv->head_dim);
    uint32_t plane = hx_kv_planes(tile->kv) - 1;
    for (size_t block = 0; block < count; block += HX_KERNEL_BLOCK_TOKENS) {
        uint32_t ahead = first + block + SPAN_TOKENS;
        const char *values = hx_kv_at(tile->kv, tile->kv_head, plane, first + block);
        const char *keys = ahead < tile->local_tokens ? hx_kv_at(tile->kv, tile->kv_head, 0, ahead) : values;
        const float *scales = dtype == HX_FP8 ? hx_kv_scale_at(tile->kv, tile->kv_head, plane, first + block) : NULL;
        size_t end = HX_MIN(block + HX_KERNEL_BLOCK_TOKENS, count);
        for (size_t token = block; token < end; token++, values += pitch, keys += pitch) {
            prefetch(keys, pitch);
            float *to = tile->work->strip + token * PANEL,
                  scale = dtype == HX_FP8 ? scales[token - block] * FP8_SHORTFALL : 1;
            for (size_t d = 0; d < dim; d += LANES)
                vec_store(to + d / PANEL * PANEL * count + d % PANEL, LANES,
                          vec_load_kv(dtype, values + kv_bytes(dtype, d), dim - d) * scale);
        }
    }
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

/* Each query's result over one span, with o not yet normalised. */
INLINE void attend_span_as(const query_tile *tile, hx_dtype dtype, uint32_t span, float *results)
{
    workspace *work = tile->work;
    size_t dim = hx_kv_value_dim(tile->kv), stride = tile->job->result_floats;
    uint32_t first = span * SPAN_TOKENS, count = HX_MIN(tile->local_tokens - first, (uint32_t)SPAN_TOKENS);
    for (uint32_t token = 0; token < count; token += STRIP_TOKENS) {
        size_t tokens = HX_MIN(count - token, (uint32_t)STRIP_TOKENS);
        widen_keys(tile, dtype, first + token, tokens);
        VECTOR(product)
        (&(hx_product){.in = work->queries,
                       .in_stride = tile->kv->head_dim,
                       .panels = work->strip,
                       .dtype = HX_FP32,
                       .out = work->scores + token,
                       .out_stride = SCORE_STRIDE,
                       .rows = tile->count,
                       .columns = hx_round_up(tokens, PANEL),
                       .depth = tile->kv->head_dim});
    }
    for (size_t q = 0; q < tile->count; q++) {
        uint32_t visible = work->visible[q] > first ? HX_MIN(work->visible[q] - first, count) : 0;
        weigh(work->scores + q * SCORE_STRIDE, visible, count, results + q * stride + dim);
    }
    for (uint32_t token = 0; token < count; token += STRIP_TOKENS) {
        size_t tokens = HX_MIN(count - token, (uint32_t)STRIP_TOKENS);
        widen_values(tile, dtype, first + token, tokens);
        VECTOR(product)
        (&(hx_product){.in = work->scores + token,
                       .in_stride = SCORE_STRIDE,
                       .panels = work->strip,
                       .dtype = HX_FP32,
                       .start = token ? results : NULL,
                       .start_stride = stride,
                       .out = results,
                       .out_stride = stride,
                       .rows = tile->count,
                       .columns = dim,
                       .depth = tokens});
    }
}

static void attend_span(const query_tile *tile, uint32_t span, float *results)
{
    if (tile->kv->dtype == HX_FP16)
        attend_span_as(tile, HX_FP16, span, results);
    else if (tile->kv->dtype == HX_BF16)
        attend_span_as(tile, HX_BF16, span, results);
    else
        attend_span_as(tile, HX_FP8, span, results);
}

static query_tile open_tile(const attention_job *job, workspace *work, uint32_t kv_head, uint32_t first)
{
    const hx_kv_view *kv = &job->args->kv;
    query_tile tile = {job, kv, work, kv_head, first, HX_MIN(job->queries - first, (uint32_t)TILE_QUERIES), 0};
    size_t dim = kv->head_dim;
    vec scale = vec_splat(hx_attention_scale(job->args));
    for (uint32_t q = 0; q < tile.count; q++) {
        uint32_t row = (first + q) / kv->group, head = kv_head * kv->group + (first + q) % kv->group;
        const float *query = job->args->qkv + row * hx_kv_qkv_width(kv) + head * dim;
        for (size_t d = 0; d < dim; d += LANES)
            vec_store(work->queries + q * dim + d, dim - d, vec_load(query + d, dim - d) * scale);
        tile.local_tokens = work->visible[q] = hx_attention_visible(job->args, row);
    }
    return tile;
}

static float *out_of(const query_tile *tile, size_t q)
{
    const hx_attention *args = tile->job->args;
    size_t group = tile->kv->group, row = (tile->first + q) / group,
           head = tile->kv_head * group + (tile->first + q) % group;
    return args->out + (head * args->out_rows + row) * (hx_kv_value_dim(tile->kv) + HX_PARTIAL_EXTRA);
}

static void start_totals(const query_tile *tile)
{
    size_t dim = hx_kv_value_dim(tile->kv), stride = tile->job->result_floats;
    memset(tile->work->totals, 0, tile->count * stride * sizeof(float));
    for (size_t q = 0; q < tile->count; q++) {
        float *total = tile->work->totals + q * stride;
        if (tile->job->args->resumes)
            memcpy(total, out_of(tile, q), (dim + HX_PARTIAL_EXTRA) * sizeof(float));
        else
            total[dim + HX_PARTIAL_M] = -INFINITY;
    }
}

static void fold_into_totals(const query_tile *tile, const float *results)
{
    size_t dim = hx_kv_value_dim(tile->kv), stride = tile->job->result_floats;
    for (size_t q = 0; q < tile->count; q++) {
        const float *result = results + q * stride;
        float *total = tile->work->totals + q * stride;
        if (result[dim + HX_PARTIAL_L] == 0)
            continue;
        float rise = result[dim + HX_PARTIAL_M] - total[dim + HX_PARTIAL_M], lesser = expf(-fabsf(rise));
        float old_weight = rise > 0 ? lesser : 1, new_weight = rise > 0 ? 1 : lesser;
        for (size_t d = 0; d < dim; d += LANES)
            vec_store(total + d, dim - d,
                      vec_load(total + d, dim - d) * old_weight + vec_load(result + d, dim - d) * new_weight);
        total[dim + HX_PARTIAL_L] = total[dim + HX_PARTIAL_L] * old_weight + result[dim + HX_PARTIAL_L] * new_weight;
        if (rise > 0)
            total[dim + HX_PARTIAL_M] = result[dim + HX_PARTIAL_M];
    }
}

static void write_totals(const query_tile *tile)
{
    size_t dim = hx_kv_value_dim(tile->kv);
    for (size_t q = 0; q < tile->count; q++) {
        const float *total = tile->work->totals + q * tile->job->result_floats;
        float *out = out_of(tile, q), sum = total[dim + HX_PARTIAL_L];
        float scale = tile->job->args->continues || sum == 0 ? 1 : 1 / sum;
        for (size_t d = 0; d < dim; d += LANES)
            vec_store(out + d, dim - d, vec_load(total + d, dim - d) * scale);
        memcpy(out + dim, total + dim, HX_PARTIAL_EXTRA * sizeof(float));
    }
}

static float *span_results(const query_tile *tile, uint32_t span)
{
    const attention_job *job = tile->job;
    return job->span_results +
           (((size_t)tile->kv_head * job->spans + span) * job->queries + tile->first) * job->result_floats;
}

/* One tile from start to end. Later tiles see more tokens, so they start first. */
static void tile_task(const void *context, uint32_t index, void *scratch)
{
    const attention_job *job = context;
    uint32_t kv_heads = job->args->kv.kv_heads;
    query_tile tile = open_tile(job, scratch, index % kv_heads, (job->tiles - 1 - index / kv_heads) * TILE_QUERIES);
    start_totals(&tile);
    for (uint32_t span = 0; span * SPAN_TOKENS < tile.local_tokens; span++) {
        float *results = job->span_results ? span_results(&tile, span) : tile.work->results;
        if (!job->span_results)
            attend_span(&tile, span, results);
        fold_into_totals(&tile, results);
    }
    write_totals(&tile);
}

/* A stretch of the (KV head, span) pairs. */
static void spans_task(const void *context, uint32_t index, void *scratch)
{
    const attention_job *job = context;
    hx_range pairs = hx_split(job->args->kv.kv_heads * job->spans, job->parts, index);
    for (uint32_t pair = pairs.first; pair < pairs.first + pairs.count; pair++) {
        for (uint32_t first = 0, span = pair % job->spans; first < job->queries; first += TILE_QUERIES) {
            query_tile tile = open_tile(job, scratch, pair / job->spans, first);
            if (span * SPAN_TOKENS < tile.local_tokens)
                attend_span(&tile, span, span_results(&tile, span));
        }
    }
}

/* Shares out the spans, in windows of as many as the team's scratch memory has room for. */
static void attend_by_spans(attention_job job, uint32_t room_spans, hx_team *team)
{
    const hx_attention *whole = job.args;
    hx_attention window = *whole;
    job.args = &window;
    job.span_results = hx_team_scratch(team);
    for (uint32_t left = job.spans; left > 0; left -= job.spans) {
        job.spans = HX_MIN(left, room_spans);
        window.continues = whole->continues || job.spans < left;
        window.end_local_token =
            job.spans < left ? window.first_local_token + job.spans * SPAN_TOKENS : whole->end_local_token;
        hx_team_run(team, job.parts, spans_task, &job);
        hx_team_run(team, window.kv.kv_heads * job.tiles, tile_task, &job);
        window.resumes = true;
        window.first_local_token = window.end_local_token;
        window.kv.blocks += job.spans < left ? job.spans * (SPAN_TOKENS / HX_KERNEL_BLOCK_TOKENS) : 0;
    }
}

void VECTOR(attention)(const hx_kernel *kernel, hx_team *team)
{
    const hx_kv_view *kv = &kernel->attention.kv;
    if (kernel->rows == 0 || kv->kv_heads == 0 || kv->group == 0)
        return;
    attention_job job = {
        .args = &kernel->attention,
        .queries = kernel->rows * kv->group,
        .tiles = hx_div_up((size_t)kernel->rows * kv->group, TILE_QUERIES),
        .spans = hx_div_up(hx_attention_visible(&kernel->attention, kernel->rows - 1), SPAN_TOKENS),
        .result_floats = hx_round_up(hx_kv_value_dim(kv) + HX_PARTIAL_EXTRA, LANES),
        .parts = hx_team_threads(team),
    };
    size_t room_spans = HX_TEAM_SCRATCH_BYTES / (sizeof(float) * kv->kv_heads * job.queries * job.result_floats);
    bool few_tiles = job.tiles == 1 || kv->kv_heads * job.tiles < 2 * job.parts;
    if (few_tiles && job.parts > 1 && job.spans > 1 && room_spans > 1)
        attend_by_spans(job, room_spans, team);
    else
        hx_team_run(team, kv->kv_heads * job.tiles, tile_task, &job);
}
