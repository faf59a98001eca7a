/* HX_SAMPLE against the reference, which sorts. Back ends round a weight differently, so a draw may fall to the token
 * that the reference gives for a slightly different random number. */
#include "tests/gpu/rig.h"

#include <string.h>

enum { NUDGES = 3, MAX_ROWS = 40 };

typedef enum logit_shape { PEAKED, FLAT, ALL_EQUAL, WITH_GAPS, WITH_INFINITY, NO_NUMBER } logit_shape;

typedef struct sample_case {
    uint32_t vocab, rows;
    logit_shape shape;
} sample_case;

/* On a grid, so that many are equal and no others nearly so. */
static float make_logit(logit_shape shape, uint64_t *seed)
{
    float sum = test_uniform(seed) + test_uniform(seed) + test_uniform(seed);
    uint64_t kind = test_random(seed) % 8;
    if (shape == NO_NUMBER || (shape == WITH_GAPS && kind < 3))
        return kind % 2 ? NAN : -INFINITY;
    if (shape == WITH_INFINITY && kind == 0)
        return INFINITY;
    return shape == ALL_EQUAL ? -7 : roundf(64 * (shape == FLAT ? sum : sum * sum * sum)) / 64;
}

/* Every row has other steps on. In a flat row, rounding could move top-p's cutoff. */
static hx_sample_row make_row(const sample_case *test, uint32_t index, uint64_t *seed)
{
    static const float inverse_temperatures[] = {1, 0.5F, 2, 0, 1, 0.5F, 1e5F};
    const uint32_t top_ks[] = {0, 50, 0, test->vocab / 2, 2, 0, test->vocab + 1, 0};
    static const float top_ps[] = {1, 0.9F, 0.5F, 1, 1e-9F};
    return (hx_sample_row){.repetition_penalty = 2,
                           .presence_penalty = -0.5F,
                           .frequency_penalty = 0.25F,
                           .inverse_temperature = inverse_temperatures[index % HX_COUNT(inverse_temperatures)],
                           .least_score = index % 11 == 5 ? -3.01F : HX_NEGLIGIBLE_SCORE,
                           .top_k = top_ks[index % HX_COUNT(top_ks)],
                           .top_p = test->shape == FLAT ? 1 : top_ps[index % HX_COUNT(top_ps)],
                           .logprobs = index % 2,
                           .top_logprobs = index % 4 == 1 ? HX_MAX_TOP_LOGPROBS : index % 3,
                           .random = index == 9 ? 0 : (double)(test_random(seed) >> 11) * 0x1p-53};
}

/* From a recording that was made before the rows were written. */
static void run_case(rig *on, const sample_case *test, double nudge, hx_choice *choices_out)
{
    rig_reset(on, test->vocab + test->shape);
    float *logits = rig_pinned(on, test->vocab * sizeof *logits);
    uint32_t *usage = rig_pinned(on, test->vocab * sizeof *usage);
    for (uint32_t token = 0; token < test->vocab; token++) {
        logits[token] = make_logit(test->shape, &on->seed);
        usage[token] = test_random(&on->seed) % 3 ? 0 : test_random(&on->seed) % 8;
    }
    size_t mask_bytes = hx_div_up(test->vocab, 32) * sizeof(uint32_t);
    uint32_t *mask = rig_pinned(on, mask_bytes);
    for (uint32_t word = 0; word < mask_bytes / sizeof *mask; word++)
        mask[word] = word % 3 == 1 ? 0 : (uint32_t)test_random(&on->seed) | !word;
    mask = rig_put(on, 0, mask, mask_bytes);
    logits = rig_put(on, 0, logits, test->vocab * sizeof *logits);
    usage = rig_put(on, 0, usage, test->vocab * sizeof *usage);
    hx_sample_row *rows = rig_pinned(on, test->rows * sizeof *rows),
                  *on_device = rig_put(on, 0, NULL, test->rows * sizeof *rows);
    hx_sample args = {on_device, rig_put(on, 0, NULL, sizeof(float) * test->rows * test->vocab),
                      rig_put(on, 0, NULL, test->rows * sizeof(hx_choice)), test->vocab};
    hx_graph *graph;
    MUST(hx_graph_begin(on->compute, 1, &graph));
    rig_launch(on, (hx_kernel){HX_SAMPLE, test->rows, .sample = args});
    MUST(hx_graph_end(graph));
    for (uint32_t i = 0; i < test->rows; i++) {
        rows[i] = make_row(test, i, &on->seed);
        rows[i].logits = logits;
        rows[i].usage = i % 3 == 2 ? usage : NULL;
        rows[i].mask = i % 5 == 2 || i % 5 == 3 ? mask : NULL;
        rows[i].random = fmin(fmax(rows[i].random + nudge, 0), 1 - 0x1p-53);
    }
    MUST(hx_stream_copy(on->compute[0], &(hx_copy){on_device, rows, test->rows * sizeof *rows}, 1));
    MUST(hx_graph_launch(graph));
    memcpy(choices_out, rig_get(on, 0, args.out, test->rows * sizeof(hx_choice)), test->rows * sizeof(hx_choice));
    hx_graph_close(graph);
}

static bool is_same(hx_candidate got, hx_candidate want, bool has_logprobs)
{
    return got.token == want.token && (!has_logprobs || fabsf(got.logprob - want.logprob) <= 1e-5F);
}

static bool matches(const hx_choice *got, const hx_choice *want, bool has_logprobs)
{
    bool same = is_same(got->chosen, want->chosen, has_logprobs) && got->top_count == want->top_count;
    for (uint32_t i = 0; same && i < want->top_count; i++)
        same = is_same(got->top[i], want->top[i], has_logprobs);
    return same;
}

static void compare(rig *subject, rig *reference, const sample_case *test)
{
    static const double nudges[NUDGES] = {0, -5e-7, 5e-7};
    hx_choice got[MAX_ROWS], want[MAX_ROWS];
    run_case(subject, test, 0, got);
    uint64_t wrong = ((uint64_t)1 << test->rows) - 1;
    for (size_t i = 0; i < NUDGES && wrong; i++) {
        run_case(reference, test, nudges[i], want);
        for (uint32_t row = 0; row < test->rows; row++)
            wrong &= ~((uint64_t)matches(&got[row], &want[row], test->shape < WITH_INFINITY) << row);
    }
    rig_check(!wrong, "sample: %u tokens of shape %d, rows %llx", test->vocab, test->shape, (unsigned long long)wrong);
}

void check_sampling(rig *subject, rig *reference)
{
    static const sample_case cases[] = {
        {1, 8, PEAKED},        {7, MAX_ROWS, FLAT},    {100, MAX_ROWS, PEAKED}, {333, MAX_ROWS, WITH_GAPS},
        {1500, 16, ALL_EQUAL}, {70, 4, WITH_INFINITY}, {70, 4, NO_NUMBER},      {9001, 6, FLAT},
        {262147, 3, PEAKED}};
    for (size_t i = 0; i < HX_COUNT(cases); i++)
        compare(subject, reference, &cases[i]);
}
