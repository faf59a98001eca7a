/* Attention over a rank's blocks. The rank's tokens are cut into spans at fixed positions; a query's result is its
 * spans' results folded in order. Threads share out the tiles of queries of a whole batch, or the spans of a sequence
 * that is too long for one thread, but both do that same arithmetic. */
#include "base/arith.h"
#include "gpu/host/vector/span.h"

#include <assert.h>
#include <math.h>

enum { MAX_RESULT = HX_KERNEL_MAX_LATENT_DIM + 16 };
/* A tile is left to one thread if a thread's share of the batch is as much as this many of them. */
enum { TILES_PER_THREAD = 8 };

typedef struct workspace {
    span_scratch span;
    float results[TILE_QUERIES * MAX_RESULT];
    float totals[TILE_QUERIES * MAX_RESULT];
} workspace;
static_assert(sizeof(workspace) <= HX_THREAD_SCRATCH_BYTES, "the workspace fits a thread's scratch");

/* One sequence's attention. */
typedef struct attention_job {
    const hx_attention *args;
    const hx_kv_sequence *sequence;
    void *const *blocks;
    uint32_t first_row;
    uint32_t queries;     /* for each KV head: query q is head q % group of row q / group */
    uint32_t tiles;       /* of those queries */
    uint32_t spans;       /* that the last row sees */
    size_t result_floats; /* o, m and l, padded */
    uint32_t parts;       /* when spans are shared out: the tasks, */
    float *span_results;  /* and [kv head][span][query] */
} attention_job;

/* Sequences whose tiles are shared out together. */
typedef struct attention_batch {
    attention_job jobs[64];
    uint32_t count, tasks;
} attention_batch;

static query_tile open_tile(const attention_job *job, span_scratch *work, uint32_t kv_head, uint32_t first)
{
    const hx_kv_view *kv = &job->args->kv;
    query_tile tile = {
        kv, job->blocks,       work, kv_head, first, HX_MIN(job->queries - first, (uint32_t)TILE_QUERIES),
        0,  job->result_floats};
    size_t dim = kv->head_dim;
    vec scale = vec_splat(hx_attention_scale(job->args));
    for (uint32_t q = 0; q < tile.count; q++) {
        uint32_t row = (first + q) / kv->group, head = kv_head * kv->group + (first + q) % kv->group;
        const float *query = job->args->qkv + (job->first_row + row) * hx_kv_qkv_width(kv) + head * dim;
        for (size_t d = 0; d < dim; d += LANES)
            vec_store(work->queries + q * dim + d, dim - d, vec_load(query + d, dim - d) * scale);
        tile.local_tokens = work->visible[q] = hx_attention_visible(job->args, job->sequence, row);
    }
    return tile;
}

static float *out_of(const attention_job *job, const query_tile *tile, size_t q)
{
    size_t group = tile->kv->group, row = job->first_row + (tile->first + q) / group,
           head = tile->kv_head * group + (tile->first + q) % group;
    return job->args->out + (head * job->args->out_rows + row) * (hx_kv_value_dim(tile->kv) + HX_PARTIAL_EXTRA);
}

static void start_totals(const attention_job *job, const query_tile *tile, float *totals)
{
    size_t dim = hx_kv_value_dim(tile->kv), stride = tile->result_floats;
    memset(totals, 0, tile->count * stride * sizeof(float));
    for (size_t q = 0; q < tile->count; q++) {
        float *total = totals + q * stride;
        if (job->args->resumes)
            memcpy(total, out_of(job, tile, q), (dim + HX_PARTIAL_EXTRA) * sizeof(float));
        else
            total[dim + HX_PARTIAL_M] = -INFINITY;
    }
}

static void fold_into_totals(const query_tile *tile, const float *results, float *totals)
{
    size_t dim = hx_kv_value_dim(tile->kv), stride = tile->result_floats;
    for (size_t q = 0; q < tile->count; q++) {
        const float *result = results + q * stride;
        float *total = totals + q * stride;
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

static void write_totals(const attention_job *job, const query_tile *tile, const float *totals)
{
    size_t dim = hx_kv_value_dim(tile->kv);
    for (size_t q = 0; q < tile->count; q++) {
        const float *total = totals + q * tile->result_floats;
        float *out = out_of(job, tile, q), sum = total[dim + HX_PARTIAL_L];
        float scale = job->args->continues || sum == 0 ? 1 : 1 / sum;
        for (size_t d = 0; d < dim; d += LANES)
            vec_store(out + d, dim - d, vec_load(total + d, dim - d) * scale);
        memcpy(out + dim, total + dim, HX_PARTIAL_EXTRA * sizeof(float));
    }
}

static float *span_results(const attention_job *job, const query_tile *tile, uint32_t span)
{
    return job->span_results +
           (((size_t)tile->kv_head * job->spans + span) * job->queries + tile->first) * job->result_floats;
}

/* One tile from start to end. Later tiles see more tokens, so they start first. */
static void tile_task(const void *context, uint32_t index, void *scratch)
{
    const attention_job *job = context;
    uint32_t kv_heads = job->args->kv.kv_heads;
    workspace *work = scratch;
    query_tile tile = open_tile(job, &work->span, index % kv_heads, (job->tiles - 1 - index / kv_heads) * TILE_QUERIES);
    start_totals(job, &tile, work->totals);
    for (uint32_t span = 0; span * SPAN_TOKENS < tile.local_tokens; span++) {
        float *results = job->span_results ? span_results(job, &tile, span) : work->results;
        if (!job->span_results)
            VECTOR(attend_span)(&tile, span, results);
        fold_into_totals(&tile, results, work->totals);
    }
    write_totals(job, &tile, work->totals);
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
                VECTOR(attend_span)(&tile, span, span_results(job, &tile, span));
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
        job.blocks += job.spans < left ? job.spans * (SPAN_TOKENS / HX_KERNEL_BLOCK_TOKENS) : 0;
    }
}

static void batch_task(const void *context, uint32_t index, void *scratch)
{
    const attention_job *job = ((const attention_batch *)context)->jobs;
    for (uint32_t kv_heads = job->args->kv.kv_heads; index >= kv_heads * job->tiles; job++)
        index -= kv_heads * job->tiles;
    tile_task(job, index, scratch);
}

static void run_batch(attention_batch *batch, hx_team *team)
{
    hx_team_run(team, batch->tasks, batch_task, batch);
    batch->count = batch->tasks = 0;
}

static attention_job job_of(const hx_attention *args, const hx_kv_sequence *sequence, const hx_team *team)
{
    const hx_kv_view *kv = &args->kv;
    return (attention_job){
        .args = args,
        .sequence = sequence,
        .blocks = hx_attention_blocks(args, sequence),
        .first_row = hx_kv_first_row(kv, sequence),
        .queries = sequence->rows * kv->group,
        .tiles = hx_div_up((size_t)sequence->rows * kv->group, TILE_QUERIES),
        .spans = hx_div_up(hx_attention_visible(args, sequence, sequence->rows - 1), SPAN_TOKENS),
        .result_floats = hx_round_up(hx_kv_value_dim(kv) + HX_PARTIAL_EXTRA, LANES),
        .parts = hx_team_threads(team),
    };
}

void VECTOR(attention)(const hx_kernel *kernel, hx_team *team)
{
    const hx_attention *args = &kernel->attention;
    const hx_kv_view *kv = &args->kv;
    if (kernel->rows == 0 || kv->kv_heads == 0 || kv->group == 0)
        return;
    size_t all_spans = 0;
    for (uint32_t i = 0; i < kv->sequence_count; i++) {
        attention_job job = job_of(args, &kv->sequences[i], team);
        all_spans += (size_t)kv->kv_heads * job.tiles * job.spans;
    }
    attention_batch batch;
    batch.count = batch.tasks = 0;
    for (uint32_t i = 0; i < kv->sequence_count; i++) {
        attention_job job = job_of(args, &kv->sequences[i], team);
        size_t room_spans = HX_TEAM_SCRATCH_BYTES / (sizeof(float) * kv->kv_heads * job.queries * job.result_floats);
        bool few_tiles = job.tiles == 1 || kv->kv_heads * job.tiles < 2 * job.parts;
        bool is_long = job.spans > 1 && (size_t)job.spans * job.parts * TILES_PER_THREAD > all_spans;
        if (few_tiles && is_long && job.parts > 1 && room_spans > 1) {
            attend_by_spans(job, room_spans, team);
            continue;
        }
        batch.jobs[batch.count++] = job;
        batch.tasks += kv->kv_heads * job.tiles;
        if (batch.count == HX_COUNT(batch.jobs))
            run_batch(&batch, team);
    }
    run_batch(&batch, team);
}
