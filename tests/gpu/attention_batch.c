/* Long sequences are random lists of blocks from a small pool. The reference then takes each distinct token once, and
 * counts how often a query sees it. A sequence's last block is its own, and holds NaN past its end. */
#include "tests/gpu/attention_batch.h"

#include "base/error.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK = HX_KERNEL_BLOCK_TOKENS, POOL_BLOCKS = 61, MAX_SEQUENCES = 96, FIRST_ROW = 5 };
enum { MOST_COMPARED = 1500 }; /* of a sequence's queries; the rest need only be written */
enum { MAX_TOKENS = (POOL_BLOCKS + MAX_SEQUENCES) * BLOCK };

typedef struct batch {
    const batch_shape *shape;
    hx_attention args;
    uint32_t rows;
    hx_kv_sequence sequences[MAX_SEQUENCES];
    uint32_t *block_ids[MAX_SEQUENCES]; /* NULL for padding */
    float *stored;                      /* [distinct token][plane][kv head][head_dim], as the back end will read it */
    float *qkv;
} batch;

static void list_sequences(batch *made)
{
    for (size_t i = 0; i < HX_COUNT(made->shape->sequences); i++) {
        uint32_t rows = made->shape->sequences[i].rows, copies = made->shape->sequences[i].copies;
        for (uint32_t copy = 0; copy < (copies ? copies : rows > 0); copy++) {
            MUST(made->args.kv.sequence_count < MAX_SEQUENCES ? HX_OK : HX_FAIL(HX_INVALID, "too many sequences"));
            made->sequences[made->args.kv.sequence_count++] =
                (hx_kv_sequence){.first_row = FIRST_ROW + made->rows,
                                 .rows = HX_MAX(rows, 1),
                                 .first = made->shape->sequences[i].first + 7 * copy,
                                 .first_new = rows ? 0 : UINT32_MAX};
            made->rows += HX_MAX(rows, 1);
            made->args.decodes += rows <= 1;
        }
    }
}

static void fill_block(rig *on, batch *made, void *const *blocks, uint32_t block, uint32_t tokens)
{
    const hx_kv_view *kv = &made->args.kv;
    size_t dim = kv->head_dim, lines = (size_t)hx_kv_planes(kv) * kv->kv_heads;
    for (uint32_t token = block * BLOCK; token < block * BLOCK + tokens; token++) {
        float *x = made->stored + token * lines * dim;
        for (size_t line = 0; line < lines; line++) {
            float size = 1.5F + test_uniform(&on->seed) / 2; /* so that fp8's scales differ */
            for (size_t i = 0; i < dim; i++)
                x[line * dim + i] = size * test_uniform(&on->seed);
        }
        rig_store_token(kv, blocks, token, x);
        for (uint32_t line = 0; line < lines; line++) {
            uint32_t plane = line / kv->kv_heads, head = line % kv->kv_heads;
            float scale = kv->dtype == HX_FP8 ? *hx_kv_scale_at(kv, blocks, head, plane, token) : 1;
            for (size_t i = 0; i < dim; i++)
                x[line * dim + i] = scale * hx_dtype_load(kv->dtype, hx_kv_at(kv, blocks, head, plane, token), i);
        }
    }
}

static uint32_t local_tokens(const batch *of, size_t sequence)
{
    return hx_kv_local_tokens(&of->args.kv, of->sequences[sequence].first + of->sequences[sequence].rows);
}

/* Layer 1 of each block is used. It lies where the next block starts, which wastes no memory. */
static void make_kv(rig *on, batch *made)
{
    hx_kv_view *kv = &made->args.kv;
    size_t block_bytes = kv->layer_offset_bytes = kv->kv_heads * hx_kv_head_bytes(kv);
    size_t count = POOL_BLOCKS + kv->sequence_count, bytes = (count + 1) * block_bytes;
    char *pool = memset(rig_pinned(on, bytes), 0xff, bytes);
    void *blocks[POOL_BLOCKS + MAX_SEQUENCES];
    made->stored = rig_pinned(on, sizeof(float) * count * BLOCK * hx_kv_planes(kv) * kv->kv_heads * kv->head_dim);
    for (uint32_t block = 0; block < count; block++) {
        blocks[block] = pool + block * block_bytes;
        fill_block(on, made, blocks, block,
                   block < POOL_BLOCKS ? BLOCK : local_tokens(made, block - POOL_BLOCKS) % BLOCK);
    }
    char *on_device = rig_put(on, 0, pool, bytes);
    for (uint32_t i = 0; i < kv->sequence_count; i++) {
        if (made->sequences[i].first_new)
            continue;
        uint32_t full = local_tokens(made, i) / BLOCK,
                 *ids = made->block_ids[i] = rig_pinned(on, (full + 1) * sizeof *ids);
        void **table = rig_pinned(on, (full + 1) * sizeof *table);
        for (uint32_t block = 0; block <= full; block++) {
            ids[block] = block < full ? test_random(&on->seed) % POOL_BLOCKS : POOL_BLOCKS + i;
            table[block] = on_device + ids[block] * block_bytes;
        }
        made->sequences[i].blocks = rig_put(on, 0, table, (full + 1) * sizeof *table);
    }
    kv->sequences = rig_put(on, 0, made->sequences, kv->sequence_count * sizeof *made->sequences);
}

/* Some heads attend to a few tokens, so that each value matters. Others attend to all, so that each token does. */
static void make_queries(rig *on, batch *made)
{
    const hx_kv_view *kv = &made->args.kv;
    size_t count = made->rows * hx_kv_qkv_width(kv);
    made->qkv = rig_pinned(on, count * sizeof(float));
    for (size_t i = 0; i < count; i++) {
        float value = test_uniform(&on->seed);
        made->qkv[i] = (made->shape->unrounded ? value : roundf(128 * value) / 128) * (i / kv->head_dim % 3 ? 8.0F : 1);
    }
    made->args.qkv = rig_put(on, 0, made->qkv, count * sizeof(float));
}

static void launch_by_windows(rig *on, const batch *of, hx_attention args, hx_range sequences)
{
    uint32_t rows = 0, tokens = 0, window = of->shape->window;
    for (uint32_t i = sequences.first; i < sequences.first + sequences.count; i++) {
        rows += of->sequences[i].rows;
        tokens = HX_MAX(tokens, local_tokens(of, i));
    }
    void *const *blocks = sequences.count == 1 && window ? of->sequences[sequences.first].blocks : NULL;
    do {
        args.continues = window && args.first_local_token + window < tokens;
        args.end_local_token = args.continues ? args.first_local_token + window : 0;
        args.window_blocks = blocks && args.resumes ? blocks + args.first_local_token / BLOCK : NULL;
        rig_launch(on, (hx_kernel){HX_ATTENTION, rows, .attention = args});
        args.first_local_token = args.end_local_token;
        args.resumes = true;
    } while (args.continues);
}

/* How far results are from the reference, in units of their bounds. A NaN stays. */
typedef struct errors {
    double score, sum, output;
} errors;

static void note(double *worst, double error, double bound)
{
    *worst = isnan(*worst) || *worst > fabs(error) / bound ? *worst : fabs(error) / bound;
}

/* One query, and how often it sees each distinct token. */
typedef struct query_view {
    const float *query;
    uint32_t kv_head, tokens;
    const uint32_t *counts;
    double query_rounding, weight_rounding; /* relative, in the back end */
} query_view;

static const float *stored_at(const batch *of, size_t token, size_t plane, size_t head)
{
    const hx_kv_view *kv = &of->args.kv;
    return of->stored + ((token * hx_kv_planes(kv) + plane) * kv->kv_heads + head) * kv->head_dim;
}

static void compare_query(const batch *of, const query_view *view, const float *got, errors *worst)
{
    const hx_kv_view *kv = &of->args.kv;
    size_t dim = hx_kv_value_dim(kv);
    double scores[MAX_TOKENS], largest = -INFINITY, magnitude = 0, total = 0, scale = 1 / sqrt(kv->head_dim);
    double sums[HX_KERNEL_MAX_LATENT_DIM] = {0}, sizes[HX_KERNEL_MAX_LATENT_DIM] = {0};
    for (size_t token = 0; token < MAX_TOKENS; token++) {
        if (!view->counts[token])
            continue;
        const float *key = stored_at(of, token, 0, view->kv_head);
        double sum = 0, size = 0;
        for (size_t i = 0; i < kv->head_dim; i++) {
            sum += (double)view->query[i] * key[i];
            size += fabs((double)view->query[i] * key[i]);
        }
        largest = fmax(largest, scores[token] = sum * scale);
        magnitude = fmax(magnitude, size * scale);
    }
    for (size_t token = 0; token < MAX_TOKENS; token++) {
        if (!view->counts[token])
            continue;
        const float *value = stored_at(of, token, hx_kv_planes(kv) - 1, view->kv_head);
        double weight = view->counts[token] * exp(scores[token] - largest);
        total += weight;
        for (size_t i = 0; i < dim; i++) {
            sums[i] += weight * value[i];
            sizes[i] += weight * fabsf(value[i]);
        }
    }
    double score_bound = (2e-5 + view->query_rounding) * magnitude, m = got[dim + HX_PARTIAL_M];
    double output_bound = view->weight_rounding + 2 * score_bound + view->tokens * 0x1p-24;
    note(&worst->score, m - largest, score_bound);
    note(&worst->sum, m + log((double)got[dim + HX_PARTIAL_L]) - largest - log(total),
         score_bound + view->tokens * 0x1p-28);
    for (size_t i = 0; i < dim; i++)
        note(&worst->output, got[i] - sums[i] / total, output_bound * sizes[i] / total + 1e-7);
}

static bool is_empty(const float *result, size_t dim)
{
    bool empty = result[dim + HX_PARTIAL_M] == -INFINITY && result[dim + HX_PARTIAL_L] == 0;
    for (size_t i = 0; i < dim; i++)
        empty = empty && result[i] == 0;
    return empty;
}

static void compare_sequence(const batch *of, size_t index, bool on_host, const float *out, errors *worst)
{
    const hx_kv_view *kv = &of->args.kv;
    const hx_kv_sequence *sequence = &of->sequences[index];
    uint32_t counts[MAX_TOKENS] = {0}, position = 0;
    size_t heads = (size_t)kv->kv_heads * kv->group, stride = sequence->rows * heads / MOST_COMPARED | 1;
    double rounding = on_host ? 0 : kv->dtype == HX_FP16 ? 0x1p-11 : 0x1p-8;
    query_view view = {.counts = counts,
                       .query_rounding = of->shape->unrounded && sequence->rows > 1 ? rounding : 0,
                       .weight_rounding = rounding};
    for (size_t row = sequence->first_row - FIRST_ROW, i = 0; i < sequence->rows; row++, i++) {
        for (; of->block_ids[index] && position <= sequence->first + i; position++) {
            if (position / BLOCK % kv->kvp != kv->kvp_rank)
                continue;
            counts[of->block_ids[index][view.tokens / BLOCK] * BLOCK + view.tokens % BLOCK]++;
            view.tokens++;
        }
        for (size_t head = 0; head < heads; head++) {
            const float *got = out + (head * of->args.out_rows + row) * (hx_kv_value_dim(kv) + HX_PARTIAL_EXTRA);
            view.query = of->qkv + row * hx_kv_qkv_width(kv) + head * kv->head_dim;
            view.kv_head = head / kv->group;
            if (view.tokens && (i + head) % stride == 0)
                compare_query(of, &view, got, worst);
            else if (view.tokens ? !isfinite(got[0]) : !is_empty(got, hx_kv_value_dim(kv)))
                worst->output = INFINITY;
        }
    }
}

/* On the host, a batch changes no bit. */
static void check_one_by_one(rig *on, const batch *of, const float *together, size_t out_bytes)
{
    float *out = rig_put(on, 0, NULL, out_bytes);
    for (uint32_t i = 0; i < of->args.kv.sequence_count; i++) {
        size_t row = of->sequences[i].first_row - FIRST_ROW;
        hx_attention args = of->args;
        args.kv.sequences += i;
        args.kv.sequence_count = 1;
        args.decodes = of->sequences[i].rows == 1;
        args.qkv += row * hx_kv_qkv_width(&args.kv);
        args.out = out + row * (hx_kv_value_dim(&args.kv) + HX_PARTIAL_EXTRA);
        launch_by_windows(on, of, args, (hx_range){i, 1});
    }
    rig_check(!memcmp(rig_get(on, 0, out, out_bytes), together, out_bytes), "attention, %s: the same bits one by one",
              of->shape->name);
}

void check_attention_batch(rig *on, const batch_shape *shape)
{
    rig_reset(on, (uint64_t)shape->sequences->first * 31 + shape->dtype);
    uint32_t kvp = HX_MAX(shape->kvp, 1);
    batch made = {shape,
                  {.kv = {NULL, 0, 0, shape->dtype, shape->kv_heads, shape->group, shape->head_dim, kvp, kvp - 1,
                          shape->latent_dim}}};
    list_sequences(&made);
    make_kv(on, &made);
    make_queries(on, &made);
    made.args.out_rows = made.rows + 1;
    size_t heads = (size_t)shape->kv_heads * shape->group, floats = hx_kv_value_dim(&made.args.kv) + HX_PARTIAL_EXTRA;
    size_t out_bytes = sizeof(float) * heads * made.args.out_rows * floats;
    made.args.out = rig_put(on, 0, NULL, out_bytes);
    launch_by_windows(on, &made, made.args, (hx_range){0, made.args.kv.sequence_count});

    const float *out = rig_get(on, 0, made.args.out, out_bytes);
    bool on_host = hx_gpu_uses_host_memory(on->gpu), stays_inside = true;
    errors worst = {0};
    for (size_t i = 0; i < made.args.kv.sequence_count; i++)
        compare_sequence(&made, i, on_host, out, &worst);
    for (size_t i = 0; i < heads * floats; i++)
        stays_inside &= isnan(out[(i / floats * made.args.out_rows + made.rows) * floats + i % floats]) != 0;
    rig_check(worst.score <= 1 && worst.sum <= 1 && worst.output <= 1 && stays_inside,
              "attention, %s in %s: errors in m, l and o are %.2g, %.2g and %.2g of their bounds%s", shape->name,
              hx_dtype_name(shape->dtype), worst.score, worst.sum, worst.output,
              stays_inside ? "" : ", and a row past the last was written");
    if (on_host)
        check_one_by_one(on, &made, out, out_bytes);
}

void check_rope_batch(rig *on)
{
    enum { SEQUENCES = 7, BLOCKS = 2, ROWS = 50, DIM = 32 };
    static const hx_kv_sequence listed[SEQUENCES] = {{NULL, 0, 1, 17},  {NULL, 1, 25, 10, 18}, {NULL, 26, 1, 3},
                                                     {NULL, 27, 1, 16}, {NULL, 28, 20, 40},    {NULL, 48, 1, 63},
                                                     {NULL, 49, 1, 16}};
    const char *results[2][2];
    hx_kv_view kv = {.dtype = HX_FP8, .kv_heads = 2, .group = 2, .head_dim = DIM, .kvp = 2, .kvp_rank = 1};
    size_t block_bytes = kv.kv_heads * hx_kv_head_bytes(&kv), kv_bytes = block_bytes * SEQUENCES * BLOCKS;
    size_t width = hx_kv_qkv_width(&kv);
    rig_reset(on, 0);
    for (int together = 0; together < 2; together++) {
        on->seed = 1;
        char *memory = rig_put(on, 0, NULL, kv_bytes);
        float *qkv = rig_floats(on, ROWS * width, 1), *angles = rig_floats(on, (size_t)ROWS * DIM, 1);
        hx_kv_sequence sequences[SEQUENCES];
        for (size_t i = 0; i < SEQUENCES; i++) {
            void *table[BLOCKS] = {memory + i * block_bytes, memory + (SEQUENCES + i) * block_bytes};
            sequences[i] = listed[i];
            sequences[i].blocks = i % 3 == 0 && i ? NULL : rig_put(on, 0, table, sizeof table);
        }
        const hx_kv_sequence *on_device = rig_put(on, 0, sequences, sizeof sequences);
        for (size_t i = 0; i < (together ? 1 : SEQUENCES); i++) {
            size_t row = listed[i].first_row;
            kv.sequences = on_device + i;
            kv.sequence_count = together ? SEQUENCES : 1;
            rig_launch(on, (hx_kernel){HX_ROPE, together ? ROWS : listed[i].rows,
                                       .rope = {kv, qkv + row * width, angles + row * DIM}});
        }
        results[together][0] = rig_get(on, 0, memory, kv_bytes);
        results[together][1] = rig_get(on, 0, qkv, sizeof(float) * ROWS * width);
    }
    rig_check(!memcmp(results[0][0], results[1][0], kv_bytes) &&
                  !memcmp(results[0][1], results[1][1], sizeof(float) * ROWS * width),
              "rope: a batch gives the same bytes as its sequences one by one");
}
