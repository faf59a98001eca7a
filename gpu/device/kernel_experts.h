/* The kernels of a mixture of experts, under the rules of gpu/device/kernel.h. They run in this order: route, dispatch,
 * the experts' products and combine. What a row chose stays in device memory, so a recorded step serves any choice. */
#ifndef HX_GPU_DEVICE_KERNEL_EXPERTS_H
#define HX_GPU_DEVICE_KERNEL_EXPERTS_H

#include "gpu/device/matrix.h"

#include <float.h>
#include <stdbool.h>

enum { HX_KERNEL_MAX_EXPERTS = 1024 };
#define HX_NO_SLOT UINT32_MAX
#define HX_ROUTE_LEAST_TOTAL 1e-20F /* added to the sum that normalises a row's weights */

typedef struct hx_routing {
    uint32_t experts, chosen;
    /* Equal groups of adjacent experts, ranked by the sum of their two best. The chosen groups hold at least `chosen`
     * experts. */
    uint32_t groups, chosen_groups;
    bool sigmoid;   /* a score is its logit's sigmoid, or else the softmax */
    bool normalise; /* the chosen scores, to a sum of 1 */
    float scale;    /* and then multiply them by this */
} hx_routing;

typedef struct hx_expert_choice {
    uint32_t expert;
    float weight;
    uint32_t slot; /* set by hx_dispatch: its row there, or HX_NO_SLOT if the expert is another rank's */
} hx_expert_choice;

/* Picks each row's best experts, the earlier of equals, and lists them in expert order. */
typedef struct hx_router {
    hx_routing rule;
    const float *logits;       /* [row][expert] */
    const float *bias;         /* added to sigmoid scores for the choice, but not for the weights; NULL for none */
    hx_expert_choice *choices; /* [row][chosen] */
} hx_router;

/* Rows that go through one matrix of a stack. */
typedef struct hx_row_range {
    uint32_t matrix, first, count;
} hx_row_range;

/* Copies each row once for each of this rank's experts that it chose, sorted by expert and then by row. */
typedef struct hx_dispatch {
    hx_expert_choice *choices;
    uint32_t chosen;
    uint32_t first_expert, experts; /* this rank's */
    uint32_t width;
    const float *in;
    float *out;           /* room for hx_dispatch_slots rows */
    hx_row_range *ranges; /* hx_dispatch_ranges of them: one for each expert with rows, and then empty ones */
} hx_dispatch;

/* out[row] = addend[row] + the sum, in order, of weight * in[slot] over its choices. `out` may be `addend`. */
typedef struct hx_combine {
    const hx_expert_choice *choices;
    uint32_t chosen;
    uint32_t width;
    const float *in;
    const float *addend; /* NULL for none */
    float *out;
} hx_combine;

/* In floats. */
typedef struct hx_strides {
    size_t matrix, row;
} hx_strides;

/* out[matrix][row] = in[matrix][row] * weights[matrix]^T. Other floats of `out` are left as they are. */
typedef struct hx_stack_matmul {
    hx_stack weights;
    /* From hx_dispatch, whose slots are this kernel's rows; nothing is then carried, and matrices have no stride. NULL
     * for all rows in each matrix. */
    const hx_row_range *ranges;
    const float *in;
    float *out;
    hx_strides in_strides, out_strides;
    uint32_t carried; /* floats that follow a row's inputs, and are copied to follow its outputs */
} hx_stack_matmul;

/* What experts are ranked by. It is above -inf even for NaN, so that a row always has its full number of choices. */
HX_KERNEL_INLINE float hx_router_key(const hx_router *args, uint32_t expert, float logit, float score)
{
    float key = !args->rule.sigmoid ? logit : args->bias ? score + args->bias[expert] : score;
    return key > -FLT_MAX / 2 ? key : -FLT_MAX / 2;
}

HX_KERNEL_INLINE float hx_router_group_key(const float *keys, size_t count)
{
    float best = -FLT_MAX / 2, second = best;
    for (size_t i = 0; i < count; i++) {
        second = keys[i] > best ? best : keys[i] > second ? keys[i] : second;
        best = keys[i] > best ? keys[i] : best;
    }
    return best + second;
}

/* How many keys are ahead of one. */
HX_KERNEL_INLINE uint32_t hx_router_place(const float *keys, uint32_t count, size_t index)
{
    uint32_t ahead = 0;
    for (uint32_t i = 0; i < count; i++)
        ahead += keys[i] > keys[index] || (keys[i] == keys[index] && i < index);
    return ahead;
}

/* The most that `rows` rows can fill. */
HX_KERNEL_INLINE uint32_t hx_dispatch_slots(const hx_dispatch *args, uint32_t rows)
{
    return rows * (args->chosen < args->experts ? args->chosen : args->experts);
}

HX_KERNEL_INLINE uint32_t hx_dispatch_ranges(const hx_dispatch *args, uint32_t rows)
{
    uint32_t slots = hx_dispatch_slots(args, rows);
    return slots < args->experts ? slots : args->experts;
}

HX_KERNEL_INLINE uint32_t hx_stack_ranges(const hx_stack_matmul *args, uint32_t rows)
{
    return args->ranges && rows < args->weights.count ? rows : args->weights.count;
}

HX_KERNEL_INLINE hx_row_range hx_stack_range(const hx_stack_matmul *args, uint32_t rows, uint32_t index)
{
    hx_row_range all = {index, 0, rows};
    return args->ranges ? args->ranges[index] : all;
}

HX_KERNEL_INLINE size_t hx_stride_offset(hx_strides strides, size_t matrix, size_t row)
{
    return matrix * strides.matrix + row * strides.row;
}

#endif
