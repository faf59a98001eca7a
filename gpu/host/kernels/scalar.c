/* The reference kernels: each is its definition, written plainly, in double precision and on one thread. They also
 * serve CPUs that have no vector set. */
#include "base/arith.h"
#include "gpu/host/kernels/kernels.h"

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
                sum += (double)args->in[row * weights->inputs + i] * hx_panel_weight(weights, 1, output, i);
            args->out[row * weights->outputs + output] = (float)sum;
        }
    }
}

static void rotate(float *x, const float *angles, size_t half)
{
    for (size_t i = 0; i < half; i++) {
        float low = x[i], high = x[i + half], cosine = angles[i], sine = angles[i + half];
        x[i] = low * cosine - high * sine;
        x[i + half] = high * cosine + low * sine;
    }
}

static void append(const hx_kv_view *kv, void *const *blocks, uint32_t head, uint32_t plane, uint32_t local_token,
                   const float *x)
{
    float largest = 0, scale = 1;
    for (size_t i = 0; i < kv->head_dim; i++)
        largest = fmaxf(largest, fabsf(x[i]));
    if (kv->dtype == HX_FP8)
        scale = *hx_kv_scale_at(kv, blocks, head, plane, local_token) = hx_kv_scale_for(largest);
    for (size_t i = 0; i < kv->head_dim; i++)
        hx_dtype_store(kv->dtype, hx_kv_at(kv, blocks, head, plane, local_token), i, x[i] / scale);
}

static void rope(const hx_kernel *kernel, hx_team *team)
{
    (void)team;
    const hx_rope *args = &kernel->rope;
    const hx_kv_view *kv = &args->kv;
    size_t dim = kv->head_dim, rotated = hx_kv_rotated_dim(kv), queries = (size_t)kv->kv_heads * kv->group;
    for (uint32_t row = 0; row < kernel->rows; row++) {
        float *qkv = args->qkv + row * hx_kv_qkv_width(kv);
        for (size_t head = 0; head < queries + kv->kv_heads; head++) {
            const float *weight = head < queries ? args->query_norm : args->key_norm;
            if (weight)
                rms_norm(qkv + head * dim, weight, hx_kv_value_dim(kv), args->epsilon, qkv + head * dim);
            rotate(qkv + head * dim + kv->latent_dim, args->angles + row * rotated, rotated / 2);
        }
        const hx_kv_sequence *sequence = hx_kv_sequence_of(kv, kernel->rows, row);
        uint32_t position = hx_kv_position(kv, sequence, row);
        const float *next = qkv + queries * dim;
        for (uint32_t plane = 0; plane < hx_kv_planes(kv) && hx_kv_appends(kv, sequence, position); plane++)
            for (uint32_t head = 0; head < kv->kv_heads; head++, next += dim)
                append(kv, sequence->blocks, head, plane, hx_kv_local_tokens(kv, position), next);
    }
}

static double stored(const hx_kv_view *kv, void *const *blocks, uint32_t head, uint32_t plane, uint32_t token, size_t i)
{
    double scale = kv->dtype == HX_FP8 ? *hx_kv_scale_at(kv, blocks, head, plane, token) : 1;
    return scale * hx_dtype_load(kv->dtype, hx_kv_at(kv, blocks, head, plane, token), i);
}

/* Adds tokens `first` to `end` to the result, which is rounded to float32 only here, wherever the windows are cut. */
static void attend_span(const hx_attention *args, void *const *blocks, const float *query, uint32_t kv_head,
                        uint32_t first, uint32_t end, float *result)
{
    const hx_kv_view *kv = &args->kv;
    size_t dim = hx_kv_value_dim(kv);
    double scores[HX_KERNEL_SPAN_TOKENS] = {0}, sums[HX_KERNEL_MAX_LATENT_DIM] = {0};
    float largest = result[dim + HX_PARTIAL_M];
    for (uint32_t token = first; token < end; token++) {
        for (size_t i = 0; i < kv->head_dim; i++)
            scores[token - first] += query[i] * stored(kv, blocks, kv_head, 0, token, i) * hx_attention_scale(args);
        largest = fmaxf(largest, (float)scores[token - first]);
    }
    double before = result[dim + HX_PARTIAL_L] * exp((double)result[dim + HX_PARTIAL_M] - largest), total = before;
    for (uint32_t token = first; token < end; token++) {
        double weight = exp(scores[token - first] - largest);
        total += weight;
        for (size_t i = 0; i < dim; i++)
            sums[i] += weight * stored(kv, blocks, kv_head, hx_kv_planes(kv) - 1, token, i);
    }
    for (size_t i = 0; i < dim; i++)
        result[i] = (float)((before * result[i] + sums[i]) / total);
    result[dim + HX_PARTIAL_M] = largest;
    result[dim + HX_PARTIAL_L] = (float)total;
}

static void attention(const hx_kernel *kernel, hx_team *team)
{
    (void)team;
    const hx_attention *args = &kernel->attention;
    const hx_kv_view *kv = &args->kv;
    size_t dim = hx_kv_value_dim(kv);
    for (uint32_t row = 0; row < kernel->rows; row++) {
        const hx_kv_sequence *sequence = hx_kv_sequence_of(kv, kernel->rows, row);
        void *const *blocks = hx_attention_blocks(args, sequence);
        uint32_t tokens = hx_attention_visible(args, sequence, row - hx_kv_first_row(kv, sequence));
        for (uint32_t head = 0; head < kv->kv_heads * kv->group; head++) {
            const float *query = args->qkv + row * hx_kv_qkv_width(kv) + (size_t)head * kv->head_dim;
            float *result = args->out + ((size_t)head * args->out_rows + row) * (dim + HX_PARTIAL_EXTRA);
            for (size_t i = 0; !args->resumes && i < dim + HX_PARTIAL_EXTRA; i++)
                result[i] = i == dim + HX_PARTIAL_M ? -INFINITY : 0;
            for (uint32_t first = 0; first < tokens; first += HX_KERNEL_SPAN_TOKENS)
                attend_span(args, blocks, query, head / kv->group, first, HX_MIN(tokens, first + HX_KERNEL_SPAN_TOKENS),
                            result);
        }
    }
}

static void merge_one(const float *first, size_t part_floats, size_t parts, size_t dim, float *out)
{
    double largest = -INFINITY, total = 0, sums[HX_KERNEL_MAX_LATENT_DIM] = {0};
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
            [HX_ROUTE] = hx_scalar_route,
            [HX_DISPATCH] = hx_scalar_dispatch,
            [HX_STACK_MATMUL] = hx_scalar_stack_matmul,
            [HX_COMBINE] = hx_scalar_combine,
            [HX_ARGMAX] = argmax,
            [HX_SAMPLE] = hx_scalar_sample},
};
