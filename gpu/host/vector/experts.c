/* A mixture of experts: routing, sorting rows by expert, products with a stack of matrices, and the weighted sum. */
#include "base/arith.h"
#include "gpu/host/vector/vec.h"

#include <math.h>

enum { TASK_ROWS = 96, TASK_PANELS = 4, TASKS_A_THREAD = 4 };

static void score_experts(const hx_routing *rule, const float *logits, float *scores)
{
    size_t count = rule->experts;
    if (rule->sigmoid) {
        for (size_t i = 0; i < count; i += LANES)
            vec_store(scores + i, count - i, 1 / (1 + vec_exp(-vec_load(logits + i, count - i))));
        return;
    }
    float largest = -INFINITY;
    vec sums = vec_splat(0);
    for (size_t i = 0; i < count; i++)
        largest = HX_MAX(largest, logits[i]);
    for (size_t i = 0; i < count; i += LANES) {
        vec_store(scores + i, count - i, vec_exp(vec_load(logits + i, count - i) - largest));
        sums += vec_load(scores + i, count - i);
    }
    float total = vec_sum(sums);
    for (size_t i = 0; i < count; i += LANES)
        vec_store(scores + i, count - i, vec_load(scores + i, count - i) / total);
}

/* Marks the `wanted` best of the keys, and spoils those. */
static void mark_best(float *keys, uint32_t count, uint32_t wanted, bool *marks)
{
    memset(marks, 0, count * sizeof *marks);
    for (uint32_t taken = 0; taken < wanted; taken++) {
        uint32_t best = 0;
        for (uint32_t i = 1; i < count; i++)
            best = keys[i] > keys[best] ? i : best;
        marks[best] = true;
        keys[best] = -INFINITY;
    }
}

static void drop_groups(const hx_routing *rule, float *keys)
{
    float group_keys[HX_KERNEL_MAX_EXPERTS];
    bool kept[HX_KERNEL_MAX_EXPERTS];
    size_t size = rule->experts / rule->groups;
    for (size_t group = 0; group < rule->groups; group++)
        group_keys[group] = hx_router_group_key(keys + group * size, size);
    mark_best(group_keys, rule->groups, rule->chosen_groups, kept);
    for (size_t group = 0; group < rule->groups; group++)
        for (size_t i = 0; !kept[group] && i < size; i++)
            keys[group * size + i] = -INFINITY;
}

void VECTOR(route_row)(const hx_kernel *kernel, size_t row)
{
    const hx_router *args = &kernel->route;
    const hx_routing *rule = &args->rule;
    const float *logits = args->logits + row * rule->experts;
    hx_expert_choice *choices = args->choices + row * rule->chosen;
    float scores[HX_KERNEL_MAX_EXPERTS] = {0}, keys[HX_KERNEL_MAX_EXPERTS] = {0}, total = HX_ROUTE_LEAST_TOTAL;
    bool chosen[HX_KERNEL_MAX_EXPERTS];
    score_experts(rule, logits, scores);
    for (uint32_t i = 0; i < rule->experts; i++)
        keys[i] = hx_router_key(args, i, logits[i], scores[i]);
    if (rule->chosen_groups < rule->groups)
        drop_groups(rule, keys);
    mark_best(keys, rule->experts, rule->chosen, chosen);
    for (uint32_t i = 0, count = 0; i < rule->experts; i++) {
        if (chosen[i]) {
            choices[count++] = (hx_expert_choice){.expert = i, .weight = scores[i]};
            total += scores[i];
        }
    }
    for (uint32_t i = 0; i < rule->chosen; i++)
        choices[i].weight = choices[i].weight / (rule->normalise ? total : 1) * rule->scale;
}

/* A counting sort. */
void VECTOR(assign_slots)(const hx_kernel *kernel)
{
    const hx_dispatch *args = &kernel->dispatch;
    hx_expert_choice *end = args->choices + (size_t)kernel->rows * args->chosen;
    uint32_t next[HX_KERNEL_MAX_EXPERTS] = {0}, ranges = 0;
    for (const hx_expert_choice *choice = args->choices; choice < end; choice++)
        if (choice->expert - args->first_expert < args->experts)
            next[choice->expert - args->first_expert]++;
    for (uint32_t expert = 0, slot = 0; expert < args->experts; expert++) {
        uint32_t count = next[expert];
        if (count)
            args->ranges[ranges++] = (hx_row_range){expert, slot, count};
        next[expert] = slot;
        slot += count;
    }
    while (ranges < hx_dispatch_ranges(args, kernel->rows))
        args->ranges[ranges++] = (hx_row_range){0};
    for (hx_expert_choice *choice = args->choices; choice < end; choice++) {
        uint32_t expert = choice->expert - args->first_expert;
        choice->slot = expert < args->experts ? next[expert]++ : HX_NO_SLOT;
    }
}

void VECTOR(dispatch_row)(const hx_kernel *kernel, size_t row)
{
    const hx_dispatch *args = &kernel->dispatch;
    const hx_expert_choice *choices = args->choices + row * args->chosen;
    for (const hx_expert_choice *choice = choices; choice < choices + args->chosen; choice++)
        if (choice->slot != HX_NO_SLOT)
            memcpy(args->out + (size_t)choice->slot * args->width, args->in + row * args->width,
                   args->width * sizeof(float));
}

void VECTOR(combine_row)(const hx_kernel *kernel, size_t row)
{
    const hx_combine *args = &kernel->combine;
    const hx_expert_choice *choices = args->choices + row * args->chosen;
    size_t width = args->width;
    for (size_t i = 0; i < width; i += LANES) {
        vec sum = args->addend ? vec_load(args->addend + row * width + i, width - i) : vec_splat(0);
        for (const hx_expert_choice *choice = choices; choice < choices + args->chosen; choice++)
            if (choice->slot != HX_NO_SLOT)
                sum = vec_fma(vec_splat(choice->weight), vec_load(args->in + choice->slot * width + i, width - i), sum);
        vec_store(args->out + row * width + i, width - i, sum);
    }
}

typedef struct stack_job {
    const hx_kernel *kernel;
    uint32_t column_parts;
} stack_job;

/* Some columns of one matrix, for all its rows. A few panels at a time, so that they come from memory once. */
static void stack_task(const void *context, uint32_t index, void *scratch)
{
    (void)scratch;
    const stack_job *job = context;
    const hx_stack_matmul *args = &job->kernel->stack_matmul;
    hx_row_range range = hx_stack_range(args, job->kernel->rows, index / job->column_parts);
    hx_matrix weights = hx_stack_at(&args->weights, range.matrix);
    hx_range panels = hx_split(hx_div_up(weights.outputs, PANEL), job->column_parts, index % job->column_parts);
    size_t first = (size_t)panels.first * PANEL, end = HX_MIN(first + (size_t)panels.count * PANEL, weights.outputs);
    const float *in = args->in + hx_stride_offset(args->in_strides, range.matrix, range.first);
    float *out = args->out + hx_stride_offset(args->out_strides, range.matrix, range.first);
    for (size_t column = first; column < end; column += (size_t)TASK_PANELS * PANEL) {
        for (size_t row = 0; row < range.count; row += TASK_ROWS) {
            hx_product part = {.in = in + row * args->in_strides.row,
                               .in_stride = args->in_strides.row,
                               .panels =
                                   (const char *)weights.data + column * weights.inputs * hx_dtype_bytes(weights.dtype),
                               .dtype = weights.dtype,
                               .out = out + row * args->out_strides.row + column,
                               .out_stride = args->out_strides.row,
                               .rows = HX_MIN(range.count - row, TASK_ROWS),
                               .columns = HX_MIN(end - column, (size_t)TASK_PANELS * PANEL)};
            VECTOR(multiply)(&weights, column, part);
        }
    }
    for (size_t row = 0; first == 0 && args->carried && row < range.count; row++)
        memcpy(out + row * args->out_strides.row + weights.outputs, in + row * args->in_strides.row + weights.inputs,
               args->carried * sizeof(float));
}

void VECTOR(stack_matmul)(const hx_kernel *kernel, hx_team *team)
{
    const hx_stack_matmul *args = &kernel->stack_matmul;
    uint32_t ranges = hx_stack_ranges(args, kernel->rows), panels = hx_div_up(args->weights.first.outputs, PANEL);
    while (ranges && !hx_stack_range(args, kernel->rows, ranges - 1).count)
        ranges--;
    if (!ranges)
        return;
    /* Experts' rows differ in number, so each matrix is cut at least once for each thread. */
    uint32_t threads = hx_team_threads(team), parts = hx_div_up((uint64_t)threads * TASKS_A_THREAD, ranges);
    parts = args->ranges ? HX_MAX(parts, threads) : parts;
    stack_job job = {kernel, HX_MAX(1, HX_MIN(parts, hx_div_up(panels, TASK_PANELS)))};
    hx_team_run(team, ranges * job.column_parts, stack_task, &job);
}
