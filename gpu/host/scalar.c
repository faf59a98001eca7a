/* The reference kernels: each is its definition, written plainly, in double precision and on one thread. They also
 * serve CPUs that have no vector set. */
#include "gpu/host/kernels.h"

#include <math.h>

static void embed(const hx_kernel *kernel, hx_team *team)
{
    (void)team;
    hx_panel_embed(kernel, 1);
}

static void rms_norm(const float *in, const float *weight, size_t width, float epsilon, float *out)
{
    double squares = 0;
    for (size_t i = 0; i < width; i++)
        squares += (double)in[i] * in[i];
    double scale = 1 / sqrt(squares / (double)width + epsilon);
    for (size_t i = 0; i < width; i++)
        out[i] = (float)(in[i] * scale * weight[i]);
}

static void norm(const hx_kernel *kernel, hx_team *team)
{
    (void)team;
    const hx_norm *args = &kernel->norm;
    for (size_t row = 0; row < kernel->rows; row++) {
        size_t first = row * args->width;
        for (size_t i = first; args->addend && i < first + args->width; i++)
            args->residual[i] += args->addend[i];
        rms_norm(args->residual + first, args->weight, args->width, args->epsilon, args->out + first);
    }
}

static void matmul(const hx_kernel *kernel, hx_team *team)
{
    (void)team;
    const hx_matmul *args = &kernel->matmul;
    const hx_matrix *weights = &args->weights;
    for (size_t row = 0; row < kernel->rows; row++) {
        for (size_t output = 0; output < weights->outputs; output++) {
            double sum = args->bias ? args->bias[output] : 0;
            for (size_t i = 0; i < weights->inputs; i++)
                sum += (double)args->in[row * weights->inputs + i] *
                       hx_dtype_load(weights->dtype, weights->data, output * weights->inputs + i);
            args->out[row * weights->outputs + output] = (float)sum;
        }
    }
}

static void rope(const hx_kernel *kernel, hx_team *team)
{
    (void)team;
    const hx_rope *args = &kernel->rope;
    const hx_kv_view *kv = &args->kv;
    size_t dim = kv->head_dim, half = dim / 2, queries = (size_t)kv->kv_heads * kv->group;
    for (uint32_t row = 0; row < kernel->rows; row++) {
        float *qkv = args->qkv + row * hx_kv_qkv_width(kv);
        const float *cosines = args->angles + row * dim, *sines = cosines + half;
        for (size_t head = 0; head < queries + kv->kv_heads; head++) {
            float *x = qkv + head * dim;
            if (args->query_norm)
                rms_norm(x, head < queries ? args->query_norm : args->key_norm, dim, args->epsilon, x);
            for (size_t i = 0; i < half; i++) {
                float low = x[i], high = x[i + half];
                x[i] = low * cosines[i] - high * sines[i];
                x[i + half] = high * cosines[i] + low * sines[i];
            }
        }
        uint32_t position = kv->positions->first + row;
        const float *next = qkv + queries * dim;
        for (uint32_t plane = 0; plane < 2 && hx_kv_appends(kv, position); plane++)
            for (uint32_t head = 0; head < kv->kv_heads; head++)
                for (size_t i = 0; i < dim; i++)
                    hx_dtype_store(kv->dtype, hx_kv_at(kv, head, plane, hx_kv_local_tokens(kv, position)), i, *next++);
    }
}

static double score(const hx_kv_view *kv, const float *query, uint32_t kv_head, uint32_t local_token)
{
    const uint16_t *key = hx_kv_at(kv, kv_head, 0, local_token);
    double sum = 0;
    for (size_t i = 0; i < kv->head_dim; i++)
        sum += (double)query[i] * hx_dtype_load(kv->dtype, key, i);
    return sum / sqrt(kv->head_dim);
}

static void attend(const hx_kv_view *kv, const float *query, uint32_t kv_head, uint32_t local_tokens, float *out)
{
    double largest = -INFINITY, total = 0, sums[HX_KERNEL_MAX_HEAD_DIM] = {0};
    for (uint32_t token = 0; token < local_tokens; token++)
        largest = fmax(largest, score(kv, query, kv_head, token));
    for (uint32_t token = 0; token < local_tokens; token++) {
        double weight = exp(score(kv, query, kv_head, token) - largest);
        total += weight;
        for (size_t i = 0; i < kv->head_dim; i++)
            sums[i] += weight * hx_dtype_load(kv->dtype, hx_kv_at(kv, kv_head, 1, token), i);
    }
    for (size_t i = 0; i < kv->head_dim; i++)
        out[i] = local_tokens ? (float)(sums[i] / total) : 0;
    out[kv->head_dim + HX_PARTIAL_M] = (float)largest;
    out[kv->head_dim + HX_PARTIAL_L] = (float)total;
}

static void attention(const hx_kernel *kernel, hx_team *team)
{
    (void)team;
    const hx_attention *args = &kernel->attention;
    const hx_kv_view *kv = &args->kv;
    for (uint32_t row = 0; row < kernel->rows; row++)
        for (uint32_t head = 0; head < kv->kv_heads * kv->group; head++)
            attend(kv, args->qkv + row * hx_kv_qkv_width(kv) + (size_t)head * kv->head_dim, head / kv->group,
                   hx_kv_local_tokens(kv, kv->positions->first + row + 1),
                   args->out + ((size_t)head * args->out_rows + row) * (kv->head_dim + HX_PARTIAL_EXTRA));
}

static void merge_one(const float *first, size_t part_floats, size_t parts, size_t dim, float *out)
{
    double largest = -INFINITY, total = 0, sums[HX_KERNEL_MAX_HEAD_DIM] = {0};
    for (size_t part = 0; part < parts; part++)
        largest = fmax(largest, first[part * part_floats + dim + HX_PARTIAL_M]);
    for (size_t part = 0; part < parts; part++) {
        const float *in = first + part * part_floats;
        double weight = in[dim + HX_PARTIAL_L] * exp(in[dim + HX_PARTIAL_M] - largest);
        total += weight;
        for (size_t i = 0; i < dim; i++)
            sums[i] += weight * in[i];
    }
    for (size_t i = 0; i < dim; i++)
        out[i] = (float)(sums[i] / total);
}

static void merge(const hx_kernel *kernel, hx_team *team)
{
    (void)team;
    const hx_merge *args = &kernel->merge;
    size_t result_floats = args->head_dim + HX_PARTIAL_EXTRA, head_floats = kernel->rows * result_floats;
    for (size_t row = 0; row < kernel->rows; row++)
        for (size_t head = 0; head < args->heads; head++)
            merge_one(args->in + head * head_floats + row * result_floats, args->heads * head_floats, args->parts,
                      args->head_dim, args->out + (row * args->heads + head) * args->head_dim);
}

static void swiglu(const hx_kernel *kernel, hx_team *team)
{
    (void)team;
    const hx_swiglu *args = &kernel->swiglu;
    for (size_t row = 0; row < kernel->rows; row++) {
        const float *gates = args->in + row * 2 * args->width, *values = gates + args->width;
        for (size_t i = 0; i < args->width; i++)
            args->out[row * args->width + i] = (float)(gates[i] / (1 + exp(-(double)gates[i])) * values[i]);
    }
}

static void argmax(const hx_kernel *kernel, hx_team *team)
{
    (void)team;
    const hx_argmax *args = &kernel->argmax;
    for (size_t row = 0; row < kernel->rows; row++) {
        args->out[row] = (hx_best){-INFINITY, 0};
        for (uint32_t i = 0; i < args->width; i++)
            if (args->in[row * args->width + i] > args->out[row].value)
                args->out[row] = (hx_best){args->in[row * args->width + i], i};
    }
}

const hx_host_kernels hx_scalar_kernels = {
    .name = "scalar",
    .panel_outputs = 1,
    .run = {[HX_EMBED] = embed,
            [HX_NORM] = norm,
            [HX_MATMUL] = matmul,
            [HX_ROPE] = rope,
            [HX_ATTENTION] = attention,
            [HX_MERGE] = merge,
            [HX_SWIGLU] = swiglu,
            [HX_ARGMAX] = argmax},
};
