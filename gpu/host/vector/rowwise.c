/* The kernels that treat each row by itself, and this instruction set's table. */
#include "base/arith.h"
#include "gpu/host/vector/vec.h"

#include <math.h>

enum { TASK_ROWS = 16 };

typedef void row_function(const hx_kernel *kernel, size_t row);

typedef struct row_job {
    const hx_kernel *kernel;
    row_function *run;
} row_job;

static void rms_norm(const float *in, const float *weight, size_t width, float epsilon, float *out)
{
    vec squares = vec_splat(0);
    for (size_t i = 0; i < width; i += LANES) {
        vec x = vec_load(in + i, width - i);
        squares = vec_fma(x, x, squares);
    }
    float scale = 1 / sqrtf(vec_sum(squares) / (float)width + epsilon);
    for (size_t i = 0; i < width; i += LANES)
        vec_store(out + i, width - i, vec_load(in + i, width - i) * scale * vec_load(weight + i, width - i));
}

static void norm_row(const hx_kernel *kernel, size_t row)
{
    const hx_norm *args = &kernel->norm;
    size_t width = args->width;
    float *x = args->residual + row * width;
    for (size_t i = 0; args->addend && i < width; i += LANES)
        vec_store(x + i, width - i, vec_load(x + i, width - i) + vec_load(args->addend + row * width + i, width - i));
    rms_norm(x, args->weight, width, args->epsilon, args->out + row * width);
}

static void rotate(float *x, const float *angles, size_t half)
{
    for (size_t i = 0; i < half; i += LANES) {
        size_t left = half - i;
        vec low = vec_load(x + i, left), high = vec_load(x + half + i, left);
        vec cosine = vec_load(angles + i, left), sine = vec_load(angles + half + i, left);
        vec_store(x + i, left, low * cosine - high * sine);
        vec_store(x + half + i, left, high * cosine + low * sine);
    }
}

static void append(const hx_kv_view *kv, void *const *blocks, uint32_t head, uint32_t plane, uint32_t local_token,
                   const float *x)
{
    size_t dim = kv->head_dim;
    float scale = 1;
    if (kv->dtype == HX_FP8) {
        vec largest = vec_splat(0);
        for (size_t i = 0; i < dim; i += LANES)
            largest = vec_max(largest, vec_abs(vec_load(x + i, dim - i)));
        scale = *hx_kv_scale_at(kv, blocks, head, plane, local_token) = hx_kv_scale_for(vec_largest(largest));
    }
    char *to = hx_kv_at(kv, blocks, head, plane, local_token);
    for (size_t i = 0; i < dim; i += LANES)
        vec_store_kv(kv->dtype, to + kv_bytes(kv->dtype, i), dim - i, vec_load(x + i, dim - i) / scale);
}

static void rope_row(const hx_kernel *kernel, size_t row)
{
    const hx_rope *args = &kernel->rope;
    const hx_kv_view *kv = &args->kv;
    size_t dim = kv->head_dim, rotated = hx_kv_rotated_dim(kv), queries = (size_t)kv->kv_heads * kv->group;
    float *x = args->qkv + row * hx_kv_qkv_width(kv);
    for (size_t head = 0; head < queries + kv->kv_heads; head++) {
        const float *weight = head < queries ? args->query_norm : args->key_norm;
        if (weight)
            rms_norm(x + head * dim, weight, hx_kv_value_dim(kv), args->epsilon, x + head * dim);
        rotate(x + head * dim + kv->latent_dim, args->angles + row * rotated, rotated / 2);
    }
    const hx_kv_sequence *sequence = hx_kv_sequence_of(kv, kernel->rows, row);
    uint32_t position = hx_kv_position(kv, sequence, row);
    if (!hx_kv_appends(kv, sequence, position))
        return;
    x += queries * dim;
    for (uint32_t plane = 0; plane < hx_kv_planes(kv); plane++)
        for (uint32_t head = 0; head < kv->kv_heads; head++, x += dim)
            append(kv, sequence->blocks, head, plane, hx_kv_local_tokens(kv, position), x);
}

static void merge_row(const hx_kernel *kernel, size_t row)
{
    const hx_merge *args = &kernel->merge;
    size_t dim = args->head_dim, head_floats = kernel->rows * (dim + HX_PARTIAL_EXTRA);
    size_t part_floats = args->heads * head_floats;
    for (size_t head = 0; head < args->heads; head++) {
        const float *first = args->in + head * head_floats + row * (dim + HX_PARTIAL_EXTRA);
        const float *end = first + args->parts * part_floats;
        float *out = args->out + (row * args->heads + head) * dim, largest = -INFINITY, total = 0;
        for (const float *in = first; in != end; in += part_floats)
            largest = HX_MAX(largest, in[dim + HX_PARTIAL_M]);
        memset(out, 0, dim * sizeof(float));
        for (const float *in = first; in != end; in += part_floats) {
            float weight = in[dim + HX_PARTIAL_L] * expf(in[dim + HX_PARTIAL_M] - largest);
            total += weight;
            for (size_t i = 0; i < dim; i += LANES)
                vec_store(out + i, dim - i, vec_load(out + i, dim - i) + vec_load(in + i, dim - i) * weight);
        }
        for (size_t i = 0; i < dim; i += LANES)
            vec_store(out + i, dim - i, vec_load(out + i, dim - i) / total);
    }
}

static void swiglu_row(const hx_kernel *kernel, size_t row)
{
    size_t width = kernel->swiglu.width;
    const float *gates = kernel->swiglu.in + row * 2 * width;
    for (size_t i = 0; i < width; i += LANES) {
        vec gate = vec_load(gates + i, width - i), value = vec_load(gates + width + i, width - i);
        vec_store(kernel->swiglu.out + row * width + i, width - i, gate / (1 + vec_exp(-gate)) * value);
    }
}

static void argmax_row(const hx_kernel *kernel, size_t row)
{
    kernel->argmax.out[row] = VECTOR(best_of)(kernel->argmax.in + row * kernel->argmax.width, kernel->argmax.width);
}

static void rows_task(const void *context, uint32_t index, void *scratch)
{
    (void)scratch;
    const row_job *job = context;
    size_t first = (size_t)index * TASK_ROWS, end = HX_MIN(first + TASK_ROWS, job->kernel->rows);
    for (size_t row = first; row < end; row++)
        job->run(job->kernel, row);
}

static void each_row(const hx_kernel *kernel, hx_team *team)
{
    static row_function *const functions[HX_KERNEL_KINDS] = {[HX_NORM] = norm_row,
                                                             [HX_ROPE] = rope_row,
                                                             [HX_MERGE] = merge_row,
                                                             [HX_SWIGLU] = swiglu_row,
                                                             [HX_ROUTE] = VECTOR(route_row),
                                                             [HX_DISPATCH] = VECTOR(dispatch_row),
                                                             [HX_COMBINE] = VECTOR(combine_row),
                                                             [HX_ARGMAX] = argmax_row};
    hx_team_run(team, hx_div_up(kernel->rows, TASK_ROWS), rows_task, &(row_job){kernel, functions[kernel->kind]});
}

static void dispatch(const hx_kernel *kernel, hx_team *team)
{
    VECTOR(assign_slots)(kernel);
    each_row(kernel, team);
}

static void embed(const hx_kernel *kernel, hx_team *team)
{
    (void)team;
    hx_panel_embed(kernel, PANEL);
}

const hx_host_kernels VECTOR(kernels) = {
    .name = ISA_NAME,
    .panel_outputs = PANEL,
    .run = {[HX_EMBED] = embed,
            [HX_NORM] = each_row,
            [HX_MATMUL] = VECTOR(matmul),
            [HX_ROPE] = each_row,
            [HX_ATTENTION] = VECTOR(attention),
            [HX_MERGE] = each_row,
            [HX_SWIGLU] = each_row,
            [HX_ROUTE] = each_row,
            [HX_DISPATCH] = dispatch,
            [HX_STACK_MATMUL] = VECTOR(stack_matmul),
            [HX_COMBINE] = each_row,
            [HX_ARGMAX] = each_row,
            [HX_SAMPLE] = VECTOR(sample)},
};
