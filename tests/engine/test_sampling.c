/* Frequencies of drawn tokens against probabilities worked out by hand. */
#include "base/arith.h"
#include "engine/sample/sampling.h"
#include "tests/support/check.h"

#include <math.h>

enum { VOCAB = 6, DRAWS = 40000 };
static const double chances[VOCAB] = {0.1, 0.4, 0.05, 0.3, 0, 0.15};

static void fill_logits(float *logits)
{
    for (size_t i = 0; i < VOCAB; i++)
        logits[i] = (float)log(chances[i]) + 100;
}

static hx_sampler *open_sampler(hx_sampling settings)
{
    hx_sampler *sampler;
    assert_ok(hx_sampling_check(&settings));
    assert_ok(hx_sampler_open(&settings, VOCAB, (uint32_t[]){1}, 1, &sampler));
    return sampler;
}

/* One sampler's draws, and the first draws of consecutive seeds, must both follow the weights. */
static void expect_weights(hx_sampling settings, const double *weights)
{
    float logits[VOCAB];
    double counts[2][VOCAB] = {0}, total = 0;
    fill_logits(logits);
    hx_sampler *one = open_sampler(settings);
    for (settings.seed = 0; settings.seed < DRAWS; settings.seed++) {
        hx_sampler *fresh = open_sampler(settings);
        counts[0][hx_sampler_choose(one, logits).chosen.token]++;
        counts[1][hx_sampler_choose(fresh, logits).chosen.token]++;
        hx_sampler_close(fresh);
    }
    hx_sampler_close(one);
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

static void expect_tokens(hx_sampling settings, const char *digits)
{
    const float logits[VOCAB] = {-1, 3, NAN, 2.2F, -INFINITY, 0.5F};
    hx_sampler *sampler = open_sampler(settings);
    for (; *digits; digits++)
        assert_int_equal(hx_sampler_choose(sampler, logits).chosen.token, *digits - '0');
    hx_sampler_close(sampler);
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
    float logits[VOCAB];
    fill_logits(logits);
    for (uint32_t most = 0; most <= VOCAB; most++) {
        hx_sampler *sampler =
            open_sampler((hx_sampling){.temperature = 2, .seed = most, .logprobs = true, .top_logprobs = most});
        hx_choice choice = hx_sampler_choose(sampler, logits);
        assert_true(fabs(choice.chosen.logprob - log(chances[choice.chosen.token])) <= 1e-4);
        assert_int_equal(choice.top_count, HX_MIN(most, HX_COUNT(order)));
        for (size_t i = 0; i < HX_MIN(most, HX_COUNT(order)); i++) {
            assert_int_equal(choice.top[i].token, order[i]);
            assert_true(fabs(choice.top[i].logprob - log(chances[order[i]])) <= 1e-4);
        }
        hx_sampler_close(sampler);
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
    return cmocka_run_group_tests(tests, NULL, NULL);
}
