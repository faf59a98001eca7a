/* Frequencies of drawn tokens against probabilities worked out by hand. */
#include "base/arith.h"
#include "engine/sample/sampler.h"
#include "gpu/gpu.h"
#include "tests/support/check.h"

#include <math.h>
#include <string.h>

enum { VOCAB = 6, DRAWS = 40000, BATCH = 1000 };
static const double chances[VOCAB] = {0.1, 0.4, 0.05, 0.3, 0, 0.15};

static void fill_logits(float *out)
{
    for (size_t i = 0; i < VOCAB; i++)
        out[i] = (float)log(chances[i]) + 100;
}

static hx_gpu *gpu;
static hx_stream *stream;
static hx_event *done;
static hx_sampler *sampler;
static float *logits; /* the CPU's device memory is the host's */

static int open_sampler(void **state)
{
    (void)state;
    assert_ok(hx_gpu_open(&(hx_gpu_options){.backend = "cpu", .devices = 1, .threads = 1}, &gpu));
    assert_ok(hx_stream_open(gpu, 0, HX_COMPUTE_STREAM, &stream));
    assert_ok(hx_event_open(gpu, 0, &done));
    assert_ok(hx_gpu_alloc(gpu, 0, VOCAB * sizeof *logits, (void **)&logits));
    assert_ok(hx_sampler_open(gpu, VOCAB, BATCH, &sampler));
    return 0;
}

static int close_sampler(void **state)
{
    (void)state;
    hx_sampler_close(sampler);
    hx_gpu_free(gpu, 0, logits, VOCAB * sizeof *logits);
    hx_event_close(done);
    hx_stream_close(stream);
    hx_gpu_close(gpu);
    return 0;
}

/* With a prompt of one token. */
static hx_sampler_request new_request(const hx_sampling *settings, const uint32_t *tokens, size_t generated)
{
    static uint64_t last_id;
    assert_ok(hx_sampling_check(settings));
    return (hx_sampler_request){++last_id, settings, tokens, 1 + generated, 1, .logits = logits};
}

static const hx_choice *choose(const hx_sampler_request *requests, uint32_t count)
{
    assert_ok(hx_sampler_queue(sampler, stream, requests, count));
    assert_ok(hx_stream_record(stream, done));
    assert_ok(hx_event_wait(done, INT64_MAX));
    return hx_sampler_choices(sampler);
}

/* One seed's draws, and the first draws of consecutive seeds, must both follow the weights. */
static void expect_weights(hx_sampling settings, const double *weights)
{
    static const uint32_t tokens[DRAWS + 1];
    static hx_sampling seeded[BATCH];
    static hx_sampler_request requests[BATCH];
    double counts[2][VOCAB] = {0}, total = 0;
    fill_logits(logits);
    for (size_t first = 0; first < DRAWS; first += BATCH / 2) {
        for (size_t i = 0; i < BATCH; i++) {
            seeded[i] = settings;
            seeded[i].seed = i % 2 ? first + i / 2 : 0;
            requests[i] = new_request(&seeded[i], tokens, i % 2 ? 0 : first + i / 2);
        }
        const hx_choice *choices = choose(requests, BATCH);
        for (size_t i = 0; i < BATCH; i++)
            counts[i % 2][choices[i].chosen.token]++;
    }
    for (size_t i = 0; i < VOCAB; i++)
        total += weights[i];
    for (size_t i = 0; i < 2 * (size_t)VOCAB; i++) {
        double p = weights[i % VOCAB] / total, count = counts[i / VOCAB][i % VOCAB];
        require(fabs(count - p * DRAWS) <= 4 * sqrt(DRAWS * p * (1 - p)), "token %zu: %g draws, not about %g",
                i % VOCAB, count, p * DRAWS);
    }
}

TEST(draws_follow_temperature_top_k_and_top_p)
{
    expect_weights((hx_sampling){.temperature = 1}, chances);
    expect_weights((hx_sampling){.temperature = 0.5F}, (double[]){0.01, 0.16, 0.0025, 0.09, 0, 0.0225});
    expect_weights((hx_sampling){.temperature = 1, .top_k = 3}, (double[]){0, 0.4, 0, 0.3, 0, 0.15});
    expect_weights((hx_sampling){.temperature = 1, .top_p = 0.9F}, (double[]){0.1, 0.4, 0, 0.3, 0, 0.15});
    /* Min-p is a share of the best chance after temperature: 0.0225 is less than 0.16 / 5. */
    expect_weights((hx_sampling){.temperature = 1, .min_p = 0.3F}, (double[]){0, 0.4, 0, 0.3, 0, 0.15});
    expect_weights((hx_sampling){.temperature = 0.5F, .min_p = 0.2F}, (double[]){0, 0.16, 0, 0.09, 0, 0});
    expect_weights((hx_sampling){.temperature = 1, .min_p = 1}, (double[]){0, 1, 0, 0, 0, 0});
    /* Top-p is of what top-k leaves: 0.7 of 0.85 is past 0.8. */
    expect_weights((hx_sampling){.temperature = 1, .top_k = 3, .top_p = 0.8F}, (double[]){0, 0.4, 0, 0.3, 0, 0});
    expect_weights((hx_sampling){.temperature = 1, .top_p = 1e-9F}, (double[]){0, 1, 0, 0, 0, 0});
    expect_weights((hx_sampling){.temperature = 1e-30F}, (double[]){0, 1, 0, 0, 0, 0});
}

/* Twice as many requests as the sampler has room for take turns, in batches of changing sizes and directions. So some
 * find their usage still there, and others must have it counted again. */
static void expect_tokens(hx_sampling settings, const char *digits)
{
    enum { REQUESTS = 2 * BATCH, MAX_TOKENS = 8 };
    static hx_sampler_request all[REQUESTS], batch[BATCH];
    uint32_t tokens[MAX_TOKENS] = {1};
    memcpy(logits, (float[]){-1, 3, NAN, 2.2F, -INFINITY, 0.5F}, VOCAB * sizeof *logits);
    for (size_t i = 0; i < REQUESTS; i++)
        all[i] = new_request(&settings, tokens, 0);
    for (size_t step = 0; digits[step]; step++) {
        size_t count = step % 3 ? BATCH : BATCH / 3;
        for (size_t i = 0; i < count; i++) {
            batch[i] = all[(step * 300 + (step % 2 ? count - i : i)) % REQUESTS];
            batch[i].token_count = step + 1;
        }
        const hx_choice *choices = choose(batch, count);
        tokens[step + 1] = digits[step] - '0';
        for (size_t i = 0; i < count; i++)
            assert_int_equal(choices[i].chosen.token, tokens[step + 1]);
    }
}

TEST(penalties_count_the_tokens_that_they_should)
{
    expect_tokens((hx_sampling){.frequency_penalty = 1}, "1313153");
    expect_tokens((hx_sampling){.presence_penalty = 1}, "13111");
    expect_tokens((hx_sampling){.repetition_penalty = 10}, "35111"); /* the prompt has token 1 */
}

TEST(logprobs_are_the_models_own)
{
    static const uint32_t order[] = {1, 3, 5, 0, 2};
    fill_logits(logits);
    for (uint32_t most = 0; most <= VOCAB; most++) {
        hx_sampling settings = {.temperature = 2, .seed = most, .logprobs = true, .top_logprobs = most};
        hx_sampler_request request = new_request(&settings, order, 0);
        hx_choice choice = *choose(&request, 1);
        assert_true(fabs(choice.chosen.logprob - log(chances[choice.chosen.token])) <= 1e-4);
        assert_int_equal(choice.top_count, HX_MIN(most, HX_COUNT(order)));
        for (size_t i = 0; i < HX_MIN(most, HX_COUNT(order)); i++) {
            assert_int_equal(choice.top[i].token, order[i]);
            assert_true(fabs(choice.top[i].logprob - log(chances[order[i]])) <= 1e-4);
        }
    }
}

TEST(a_setting_out_of_range_is_named)
{
    assert_fails(hx_sampling_check(&(hx_sampling){.temperature = NAN}), HX_INVALID, "temperature");
    assert_fails(hx_sampling_check(&(hx_sampling){.top_p = 1.5F}), HX_INVALID, "top_p is 1.5");
    assert_fails(hx_sampling_check(&(hx_sampling){.repetition_penalty = -1}), HX_INVALID, "repetition_penalty");
    assert_fails(hx_sampling_check(&(hx_sampling){.top_logprobs = 21}), HX_INVALID, "top_logprobs");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(draws_follow_temperature_top_k_and_top_p),
        cmocka_unit_test(penalties_count_the_tokens_that_they_should),
        cmocka_unit_test(logprobs_are_the_models_own),
        cmocka_unit_test(a_setting_out_of_range_is_named),
    };
    return cmocka_run_group_tests(tests, open_sampler, close_sampler);
}
