#include "engine/sample/sampling.h"

#include "base/arith.h"
#include "base/error.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Below this a temperature is greedy, rather than overflow. */
#define LEAST_TEMPERATURE 1e-5F
/* A token this far below the best weighs less than 1e-13 of it, and is never drawn. */
#define NEGLIGIBLE_SCORE (-30.0F)

typedef struct weighted {
    float weight;
    uint32_t token;
} weighted;

typedef struct usage {
    uint32_t generated : 31;
    bool in_prompt : 1;
} usage;

struct hx_sampler {
    hx_sampling settings;
    uint32_t vocab;
    uint64_t draws;
    usage *usages; /* [token], if there are penalties */
    weighted tokens[];
};

static hx_status check_range(const char *name, float value, float least, float most)
{
    if (value >= least && value <= most)
        return HX_OK;
    return HX_FAIL(HX_INVALID, "%s is %g; give %g to %g", name, value, least, most);
}

hx_status hx_sampling_check(const hx_sampling *sampling)
{
    HX_TRY(check_range("temperature", sampling->temperature, 0, 2));
    HX_TRY(check_range("top_p", sampling->top_p, 0, 1));
    HX_TRY(check_range("min_p", sampling->min_p, 0, 1));
    HX_TRY(check_range("presence_penalty", sampling->presence_penalty, -2, 2));
    HX_TRY(check_range("frequency_penalty", sampling->frequency_penalty, -2, 2));
    if (sampling->repetition_penalty != 0)
        HX_TRY(check_range("repetition_penalty", sampling->repetition_penalty, 0.01F, 100));
    return check_range("top_logprobs", (float)sampling->top_logprobs, 0, HX_MAX_TOP_LOGPROBS);
}

static bool has_penalties(const hx_sampling *settings)
{
    return settings->presence_penalty != 0 || settings->frequency_penalty != 0 ||
           (settings->repetition_penalty != 0 && settings->repetition_penalty != 1);
}

static bool is_greedy(const hx_sampling *settings)
{
    return settings->temperature < LEAST_TEMPERATURE || settings->top_k == 1;
}

bool hx_sampling_needs_logits(const hx_sampling *sampling)
{
    return !is_greedy(sampling) || has_penalties(sampling) || sampling->logprobs;
}

hx_status hx_sampler_open(const hx_sampling *sampling, uint32_t vocab, const uint32_t *prompt, size_t prompt_tokens,
                          hx_sampler **sampler_out)
{
    hx_sampler *sampler = malloc(sizeof *sampler + vocab * sizeof(weighted));
    usage *usages = has_penalties(sampling) ? calloc(vocab, sizeof *usages) : NULL;
    if (!sampler || (has_penalties(sampling) && !usages)) {
        free(sampler);
        free(usages);
        return HX_OUT_OF_MEMORY();
    }
    *sampler = (hx_sampler){*sampling, vocab, .usages = usages};
    for (size_t i = 0; usages && i < prompt_tokens; i++)
        usages[prompt[i]].in_prompt = true;
    *sampler_out = sampler;
    return HX_OK;
}

void hx_sampler_close(hx_sampler *sampler)
{
    if (sampler)
        free(sampler->usages);
    free(sampler);
}

static float penalise(const hx_sampling *settings, usage used, float logit)
{
    if (settings->repetition_penalty != 0 && (used.in_prompt || used.generated))
        logit = logit < 0 ? logit * settings->repetition_penalty : logit / settings->repetition_penalty;
    if (used.generated)
        logit -= settings->frequency_penalty * (float)used.generated + settings->presence_penalty;
    return logit;
}

/* Lists every token with its penalised logit, and returns the first best. */
static weighted score(hx_sampler *sampler, const float *logits)
{
    weighted best = {-INFINITY, 0};
    for (uint32_t token = 0; token < sampler->vocab; token++) {
        float logit = logits[token];
        if (sampler->usages)
            logit = penalise(&sampler->settings, sampler->usages[token], logit);
        sampler->tokens[token] = (weighted){logit, token};
        if (logit > best.weight)
            best = sampler->tokens[token];
    }
    return best;
}

static bool outranks(weighted one, weighted other)
{
    return one.weight > other.weight || (one.weight == other.weight && one.token < other.token);
}

static void sift_down(weighted *heap, size_t count, size_t place)
{
    weighted moving = heap[place];
    for (size_t child; (child = 2 * place + 1) < count; place = child) {
        child += child + 1 < count && outranks(heap[child + 1], heap[child]);
        if (!outranks(heap[child], moving))
            break;
        heap[place] = heap[child];
    }
    heap[place] = moving;
}

/* Takes the heaviest, which are few, until there are `most` or they weigh `enough`. They end up last in the array, the
 * heaviest at its very end. Returns how many. */
static size_t take_heaviest(weighted *tokens, size_t count, size_t most, double enough)
{
    for (size_t place = count / 2; place-- > 0;)
        sift_down(tokens, count, place);
    size_t left = count;
    for (double taken = 0; left > 0 && count - left < most && taken < enough;) {
        weighted heaviest = tokens[0];
        tokens[0] = tokens[--left];
        sift_down(tokens, left, 0);
        tokens[left] = heaviest;
        taken += heaviest.weight;
    }
    return count - left;
}

static double total_weight(const weighted *tokens, size_t count)
{
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += tokens[i].weight;
    return total;
}

static uint32_t draw(hx_sampler *sampler, weighted best)
{
    const hx_sampling *settings = &sampler->settings;
    weighted *end = sampler->tokens;
    float least = settings->min_p > 0 ? HX_MAX(logf(settings->min_p), NEGLIGIBLE_SCORE) : NEGLIGIBLE_SCORE;
    for (uint32_t token = 0; token < sampler->vocab; token++) {
        float scaled = (sampler->tokens[token].weight - best.weight) / settings->temperature;
        if (scaled >= least)
            *end++ = (weighted){expf(scaled), token};
    }
    size_t count = end - sampler->tokens;
    if (settings->top_k && settings->top_k < count)
        count = take_heaviest(end - count, count, settings->top_k, INFINITY);
    if (settings->top_p > 0 && settings->top_p < 1)
        count = take_heaviest(end - count, count, count, settings->top_p * total_weight(end - count, count));
    uint64_t bits = hx_mix(hx_mix(settings->seed) + ++sampler->draws * 0x9e3779b97f4a7c15);
    double rest = (double)(bits >> 11) * 0x1p-53 * total_weight(end - count, count);
    for (const weighted *next = end - count; next < end; next++) {
        rest -= next->weight;
        if (rest < 0)
            return next->token;
    }
    return best.token;
}

static void add_logprobs(const hx_sampler *sampler, const float *logits, hx_choice *choice)
{
    uint32_t most = sampler->settings.top_logprobs;
    float largest = -INFINITY;
    for (uint32_t token = 0; token < sampler->vocab; token++) {
        float logit = logits[token];
        largest = logit > largest ? logit : largest;
        if (!most || !isfinite(logit) || (choice->top_count == most && logit <= choice->top[most - 1].logprob))
            continue;
        uint32_t place = choice->top_count < most ? choice->top_count++ : most - 1;
        for (; place > 0 && choice->top[place - 1].logprob < logit; place--)
            choice->top[place] = choice->top[place - 1];
        choice->top[place] = (hx_candidate){token, logit};
    }
    double total = 0;
    for (uint32_t token = 0; token < sampler->vocab; token++)
        if (logits[token] - largest > NEGLIGIBLE_SCORE)
            total += expf(logits[token] - largest);
    float offset = (float)log(total);
    choice->chosen.logprob = logits[choice->chosen.token] - largest - offset;
    for (uint32_t i = 0; i < choice->top_count; i++)
        choice->top[i].logprob = choice->top[i].logprob - largest - offset;
}

hx_choice hx_sampler_choose(hx_sampler *sampler, const float *logits)
{
    weighted best = score(sampler, logits);
    hx_choice choice = {.chosen.token = is_greedy(&sampler->settings) ? best.token : draw(sampler, best)};
    if (sampler->settings.logprobs)
        add_logprobs(sampler, logits, &choice);
    if (sampler->usages)
        sampler->usages[choice.chosen.token].generated++;
    return choice;
}
