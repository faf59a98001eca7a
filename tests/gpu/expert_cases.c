/* The kernels of a mixture of experts, and products with a matrix for each head, against the scalar reference. */
#include "tests/gpu/rig.h"

#include <math.h>
#include <string.h>

typedef enum logit_kind { SPREAD, TIED, BROKEN } logit_kind;

typedef struct mixture {
    uint32_t rows, width, outputs;
    hx_routing rule;
    hx_range experts; /* this rank's */
    logit_kind logits;
} mixture;

static hx_stack make_stack(rig *on, hx_dtype dtype, uint32_t count, uint32_t outputs, uint32_t inputs)
{
    hx_stack stack = {.first = rig_matrix(on, dtype, outputs, inputs), .count = count};
    /* The rig hands out memory in order, so the matrices are evenly spaced. */
    for (uint32_t i = 1; i < count; i++)
        stack.pitch_bytes = ((char *)rig_matrix(on, dtype, outputs, inputs).data - (char *)stack.first.data) / i;
    return stack;
}

static const float *make_logits(rig *on, const mixture *size)
{
    static const float odd[] = {NAN, -INFINITY, NAN, 1};
    size_t count = (size_t)size->rows * size->rule.experts;
    float *logits = rig_pinned(on, count * sizeof(float));
    for (size_t i = 0; i < count; i++) {
        float value = 4 * test_uniform(&on->seed);
        logits[i] = size->logits == SPREAD ? value
                    : size->logits == TIED ? floorf(value / 2)
                                           : odd[(int)fabsf(value) % 4];
    }
    return rig_put(on, 0, logits, count * sizeof(float));
}

/* Runs the whole mixture on `chunk` rows at a time. The result is the sums, and then each choice's expert and weight.
 */
static rig_output mix(rig *on, const mixture *size, hx_dtype dtype, uint32_t chunk)
{
    size_t sums = (size_t)size->rows * size->outputs, choices = (size_t)size->rows * size->rule.chosen;
    bool extras = size->rule.sigmoid && size->logits == SPREAD;
    on->seed = size->rows + size->width;
    const float *logits = make_logits(on, size), *bias = extras ? rig_floats(on, size->rule.experts, 0.5F) : NULL;
    const float *in = rig_floats(on, (size_t)size->rows * size->width, 1 / sqrtf((float)size->width + 1));
    float *out = rig_floats(on, sums, 1), *sorted = rig_put(on, 0, NULL, choices * size->width * sizeof(float));
    float *products = rig_put(on, 0, NULL, choices * size->outputs * sizeof(float));
    hx_expert_choice *chosen = rig_put(on, 0, NULL, choices * sizeof *chosen);
    hx_row_range *ranges = rig_put(on, 0, NULL, size->experts.count * sizeof *ranges);
    hx_stack_matmul product = {make_stack(on, dtype, size->experts.count, size->outputs, size->width),
                               ranges,
                               sorted,
                               products,
                               {0, size->width},
                               {0, size->outputs}};
    for (size_t row = 0; row < size->rows; row += chunk) {
        uint32_t rows = HX_MIN(chunk, size->rows - row);
        hx_router route = {size->rule, logits + row * size->rule.experts, bias, chosen + row * size->rule.chosen};
        hx_dispatch dispatch = {route.choices,
                                size->rule.chosen,
                                size->experts.first,
                                size->experts.count,
                                size->width,
                                in + row * size->width,
                                sorted,
                                ranges};
        float *sum = out + row * size->outputs;
        hx_combine combine = {route.choices, size->rule.chosen, size->outputs, products, extras ? sum : NULL, sum};
        rig_launch(on, (hx_kernel){HX_ROUTE, rows, .route = route});
        rig_launch(on, (hx_kernel){HX_DISPATCH, rows, .dispatch = dispatch});
        rig_launch(on, (hx_kernel){HX_STACK_MATMUL, hx_dispatch_slots(&dispatch, rows), .stack_matmul = product});
        rig_launch(on, (hx_kernel){HX_COMBINE, rows, .combine = combine});
    }
    float *all = rig_pinned(on, (sums + 2 * choices) * sizeof(float));
    memcpy(all, rig_get(on, 0, out, sums * sizeof(float)), sums * sizeof(float));
    chosen = rig_get(on, 0, chosen, choices * sizeof *chosen);
    for (size_t i = 0; i < choices; i++) {
        all[sums + 2 * i] = (float)chosen[i].expert;
        all[sums + 2 * i + 1] = size->logits == BROKEN ? 0 : chosen[i].weight; /* only the choice must be sound */
    }
    return (rig_output){all, sums + 2 * choices};
}

/* A GPU rounds the factors. product_cases.c holds its products exactly. */
static float product_tolerance(const rig *on)
{
    return hx_gpu_uses_host_memory(on->gpu) ? 1e-5F : 1e-2F;
}

static void check_mixture(rig *subject, rig *reference, const mixture *size, hx_dtype dtype)
{
    rig_reset(subject, 0);
    rig_reset(reference, 0);
    rig_output want = mix(reference, size, dtype, size->rows), got = mix(subject, size, dtype, size->rows);
    size_t sums = (size_t)size->rows * size->outputs;
    size_t at = rig_first_difference(got, (rig_output){want.values, sums}, product_tolerance(subject));
    if (at == sums)
        at += rig_first_difference((rig_output){got.values + sums, got.count - sums},
                                   (rig_output){want.values + sums, want.count - sums}, 1e-5F);
    rig_check(at == want.count, "%u rows through %u of %u experts in %s: value %zu differs", size->rows,
              size->rule.chosen, size->rule.experts, hx_dtype_name(dtype), at);
    for (uint32_t chunk = 1; hx_gpu_uses_host_memory(subject->gpu) && chunk < HX_MIN(size->rows, 9); chunk += 6)
        rig_check(!memcmp(mix(subject, size, dtype, chunk).values, got.values, got.count * sizeof(float)),
                  "%u rows through %u experts: chunks of %u rows give other bits", size->rows, size->rule.experts,
                  chunk);
}

typedef struct heads {
    uint32_t rows, count, inputs, outputs, carried;
} heads;

/* From [row][head] to [head][row], with gaps on both sides that must stay as they were. */
static rig_output project_heads(rig *on, const heads *size, hx_dtype dtype)
{
    rig_reset(on, size->rows);
    size_t in_width = size->inputs + size->carried + 1, out_width = size->outputs + size->carried + 3;
    size_t vectors = (size_t)size->rows * size->count;
    hx_stack_matmul args = {.weights = make_stack(on, dtype, size->count, size->outputs, size->inputs),
                            .in_strides = {in_width, size->count * in_width},
                            .out_strides = {size->rows * out_width, out_width},
                            .carried = size->carried};
    args.in = rig_floats(on, vectors * in_width, 1 / sqrtf((float)in_width));
    args.out = rig_floats(on, vectors * out_width, 1);
    rig_launch(on, (hx_kernel){HX_STACK_MATMUL, size->rows, .stack_matmul = args});
    return (rig_output){rig_get(on, 0, args.out, vectors * out_width * sizeof(float)), vectors * out_width};
}

void check_experts(rig *subject, rig *reference)
{
    static const mixture mixtures[] = {
        {1, 40, 300, {128, 8, 1, 1, false, true, 1}, {0, 128}},
        {3, 33, 20, {256, 8, 8, 4, true, true, 2.5F}, {64, 96}},
        {130, 19, 37, {3, 2, 1, 1, false, false, 1}, {0, 3}},
        {37, 70, 9, {12, 5, 4, 2, true, false, 0.5F}, {10, 2}},
        {9, 8, 8, {40, 3, 1, 1, false, true, 1}, {3, 35}, TIED},
        {9, 8, 8, {12, 3, 3, 1, true, true, 1}, {0, 12}, TIED},
        {9, 8, 0, {12, 6, 4, 2, true, true, 1}, {0, 12}, BROKEN},
        {9, 8, 0, {7, 7, 1, 1, false, true, 1}, {0, 7}, BROKEN},
        {2, 5, 5, {HX_KERNEL_MAX_EXPERTS, 2, 2, 1, true, true, 1}, {0, 1}},
        {4, 6, 7, {2, 1, 1, 1, false, true, 1}, {2, 0}},
        {4, 0, 7, {1, 1, 1, 1, false, true, 1}, {0, 1}},
    };
    static const heads projections[] = {{1, 3, 512, 128, 2}, {101, 2, 21, 70, 0}, {5, 9, 40, 3, 2},
                                        {2, 1, 7, 300, 1},   {3, 2, 0, 4, 2},     {3, 0, 4, 4, 0}};
    for (size_t i = 0; i < HX_COUNT(mixtures); i++)
        check_mixture(subject, reference, &mixtures[i], (hx_dtype)(HX_FP16 + (i + 2) % 4));
    for (size_t i = 0; i < HX_COUNT(projections); i++) {
        hx_dtype dtype = (hx_dtype)(HX_FP16 + (i + 2) % 4);
        rig_output want = project_heads(reference, &projections[i], dtype);
        size_t at =
            rig_first_difference(project_heads(subject, &projections[i], dtype), want, product_tolerance(subject));
        rig_check(at == want.count, "%u rows of %u heads in %s: value %zu differs", projections[i].rows,
                  projections[i].count, hx_dtype_name(dtype), at);
    }
}
