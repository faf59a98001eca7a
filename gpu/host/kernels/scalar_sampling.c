/* The reference for HX_SAMPLE, which sorts the tokens. */
#include "gpu/host/kernels/kernels.h"

#include "base/arith.h"

#include <stdlib.h>
#include <string.h>

static hx_best best_of(const float *scores, uint32_t vocab)
{
    hx_best best = {-INFINITY, 0};
    for (uint32_t token = 0; token < vocab; token++)
        best = scores[token] > best.value ? (hx_best){scores[token], token} : best;
    return best;
}

static float weight_of(float score, float least_score)
{
    return score >= least_score ? expf(score) : 0;
}

static int by_rank(const void *one, const void *other, void *weights)
{
    uint32_t a = *(const uint32_t *)one, b = *(const uint32_t *)other;
    int order = HX_COMPARE(((float *)weights)[b], ((float *)weights)[a]);
    return order ? order : HX_COMPARE(a, b);
}

/* The first of the listed tokens that together reach the goal. */
static hx_tally keep_until(const float *weights, const uint32_t *tokens, uint32_t count, hx_tally goal)
{
    hx_tally kept = {0, 0};
    while (kept.tokens < count && !hx_tally_reaches(kept, goal))
        kept = hx_tally_sum(kept, (hx_tally){hx_weight_units(weights[tokens[kept.tokens]]), 1});
    return kept;
}

static uint32_t choose(const hx_sample_row *row, uint32_t vocab, float *weights, uint32_t *tokens)
{
    for (uint32_t token = 0; token < vocab; token++)
        weights[token] = hx_sample_allows(row, token)
                             ? hx_sample_penalised(row, row->usage ? row->usage[token] : 0, row->logits[token])
                             : -INFINITY;
    hx_best best = best_of(weights, vocab);
    if (row->inverse_temperature == 0 || !isfinite(best.value))
        return best.index;
    uint32_t count = 0;
    for (uint32_t token = 0; token < vocab; token++)
        if ((weights[token] = weight_of((weights[token] - best.value) * row->inverse_temperature, row->least_score)) >
            0)
            tokens[count++] = token;
    hx_tally kept = keep_until(weights, tokens, count, hx_goal_of_tokens(count));
    if (!hx_sample_cuts_to_top_k(row, kept) && row->top_p >= 1)
        return tokens[keep_until(weights, tokens, count, hx_draw_by_token_goal(row, kept)).tokens - 1];
    qsort_r(tokens, count, sizeof *tokens, by_rank, weights);
    if (hx_sample_cuts_to_top_k(row, kept))
        kept = keep_until(weights, tokens, count, hx_goal_of_tokens(row->top_k));
    if (row->top_p < 1)
        kept = keep_until(weights, tokens, count, hx_top_p_goal(row, kept));
    return tokens[keep_until(weights, tokens, count, hx_draw_by_rank_goal(row, kept)).tokens - 1];
}

void hx_list_if_likely(hx_choice *choice, uint32_t most, hx_candidate offered)
{
    if (!most || !isfinite(offered.logprob) ||
        (choice->top_count == most && offered.logprob <= choice->top[most - 1].logprob))
        return;
    uint32_t place = choice->top_count < most ? choice->top_count++ : most - 1;
    for (; place > 0 && choice->top[place - 1].logprob < offered.logprob; place--)
        choice->top[place] = choice->top[place - 1];
    choice->top[place] = offered;
}

void hx_normalise_logprobs(hx_choice *choice, const float *logits, float largest, hx_tally all)
{
    float offset = hx_log_of_total(all);
    choice->chosen.logprob = logits[choice->chosen.token] - largest - offset;
    for (hx_candidate *each = choice->top; each < choice->top + choice->top_count; each++)
        each->logprob = each->logprob - largest - offset;
}

static void add_logprobs(const hx_sample_row *row, uint32_t vocab, hx_choice *choice)
{
    float largest = best_of(row->logits, vocab).value;
    hx_tally all = {0, 0};
    for (uint32_t token = 0; token < vocab; token++) {
        hx_list_if_likely(choice, row->top_logprobs, (hx_candidate){token, row->logits[token]});
        all.units += hx_weight_units(weight_of(row->logits[token] - largest, HX_NEGLIGIBLE_SCORE));
    }
    hx_normalise_logprobs(choice, row->logits, largest, all);
}

void hx_scalar_sample(const hx_kernel *kernel, hx_team *team)
{
    const hx_sample *args = &kernel->sample;
    assert(args->vocab <= HX_TEAM_SCRATCH_BYTES / sizeof(uint32_t));
    for (uint32_t i = 0; i < kernel->rows; i++) {
        args->out[i] =
            (hx_choice){.chosen.token = choose(&args->rows[i], args->vocab, args->scratch, hx_team_scratch(team))};
        if (args->rows[i].logprobs)
            add_logprobs(&args->rows[i], args->vocab, &args->out[i]);
    }
}
