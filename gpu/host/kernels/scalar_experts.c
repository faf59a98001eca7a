/* The reference kernels of a mixture of experts, as plain as those of scalar.c. */
#include "gpu/host/kernels/kernels.h"

#include <math.h>
#include <string.h>

static void score_experts(const hx_routing *rule, const float *logits, double *scores)
{
    double largest = -INFINITY, total = 0;
    for (uint32_t i = 0; i < rule->experts; i++)
        largest = fmax(largest, logits[i]);
    for (uint32_t i = 0; i < rule->experts; i++)
        total += exp(logits[i] - largest);
    for (uint32_t i = 0; i < rule->experts; i++)
        scores[i] = rule->sigmoid ? 1 / (1 + exp(-(double)logits[i])) : exp(logits[i] - largest) / total;
}

static void drop_groups(const hx_routing *rule, float *keys)
{
    float group_keys[HX_KERNEL_MAX_EXPERTS];
    size_t size = rule->experts / rule->groups;
    for (uint32_t group = 0; group < rule->groups; group++)
        group_keys[group] = hx_router_group_key(keys + group * size, size);
    for (uint32_t group = 0; group < rule->groups; group++) {
        bool dropped = hx_router_place(group_keys, rule->groups, group) >= rule->chosen_groups;
        for (size_t i = 0; dropped && i < size; i++)
            keys[group * size + i] = -INFINITY;
    }
}

static void route_row(const hx_router *args, const float *logits, hx_expert_choice *choices)
{
    const hx_routing *rule = &args->rule;
    double scores[HX_KERNEL_MAX_EXPERTS], total = HX_ROUTE_LEAST_TOTAL;
    float keys[HX_KERNEL_MAX_EXPERTS] = {0};
    score_experts(rule, logits, scores);
    for (uint32_t i = 0; i < rule->experts; i++)
        keys[i] = hx_router_key(args, i, logits[i], (float)scores[i]);
    if (rule->chosen_groups < rule->groups)
        drop_groups(rule, keys);
    for (uint32_t i = 0, count = 0; i < rule->experts; i++) {
        if (hx_router_place(keys, rule->experts, i) < rule->chosen) {
            choices[count++] = (hx_expert_choice){.expert = i, .weight = (float)scores[i]};
            total += scores[i];
        }
    }
    for (uint32_t i = 0; i < rule->chosen; i++)
        choices[i].weight = (float)(choices[i].weight / (rule->normalise ? total : 1) * rule->scale);
}

void hx_scalar_route(const hx_kernel *kernel, hx_team *team)
{
    (void)team;
    const hx_router *args = &kernel->route;
    for (size_t row = 0; row < kernel->rows; row++)
        route_row(args, args->logits + row * args->rule.experts, args->choices + row * args->rule.chosen);
}

void hx_scalar_dispatch(const hx_kernel *kernel, hx_team *team)
{
    (void)team;
    const hx_dispatch *args = &kernel->dispatch;
    size_t choices = (size_t)kernel->rows * args->chosen;
    uint32_t slot = 0, ranges = 0;
    for (size_t i = 0; i < choices; i++)
        args->choices[i].slot = HX_NO_SLOT;
    for (uint32_t expert = 0; expert < args->experts; expert++) {
        uint32_t first = slot;
        for (size_t i = 0; i < choices; i++) {
            if (args->choices[i].expert != args->first_expert + expert)
                continue;
            memcpy(args->out + (size_t)slot * args->width, args->in + i / args->chosen * args->width,
                   args->width * sizeof(float));
            args->choices[i].slot = slot++;
        }
        if (slot > first)
            args->ranges[ranges++] = (hx_row_range){expert, first, slot - first};
    }
    while (ranges < hx_dispatch_ranges(args, kernel->rows))
        args->ranges[ranges++] = (hx_row_range){0};
}

void hx_scalar_stack_matmul(const hx_kernel *kernel, hx_team *team)
{
    const hx_stack_matmul *args = &kernel->stack_matmul;
    for (uint32_t i = 0; i < hx_stack_ranges(args, kernel->rows); i++) {
        hx_row_range range = hx_stack_range(args, kernel->rows, i);
        hx_matrix weights = hx_stack_at(&args->weights, range.matrix);
        for (size_t row = range.first; row < range.first + range.count; row++) {
            const float *in = args->in + hx_stride_offset(args->in_strides, range.matrix, row);
            float *out = args->out + hx_stride_offset(args->out_strides, range.matrix, row);
            hx_scalar_kernels.run[HX_MATMUL](&(hx_kernel){HX_MATMUL, 1, .matmul = {weights, NULL, in, out}}, team);
            memcpy(out + weights.outputs, in + weights.inputs, args->carried * sizeof(float));
        }
    }
}

void hx_scalar_combine(const hx_kernel *kernel, hx_team *team)
{
    (void)team;
    const hx_combine *args = &kernel->combine;
    for (size_t row = 0; row < kernel->rows; row++) {
        const hx_expert_choice *choices = args->choices + row * args->chosen;
        for (size_t column = 0; column < args->width; column++) {
            double sum = args->addend ? args->addend[row * args->width + column] : 0;
            for (const hx_expert_choice *choice = choices; choice < choices + args->chosen; choice++)
                if (choice->slot != HX_NO_SLOT)
                    sum += (double)choice->weight * args->in[(size_t)choice->slot * args->width + column];
            args->out[row * args->width + column] = (float)sum;
        }
    }
}
