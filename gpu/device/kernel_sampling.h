/* The kernel that chooses tokens from logits, and the arithmetic that its versions share. All pointers are device
 * memory, and so are each row's settings, so that a recorded launch can be replayed with others.
 *
 * A row passes through a chain of steps: the mask, penalties, weights (temperature and min-p), top-k, top-p, the draw,
 * and log-probabilities. Weights are summed as integers, so no order of summing, and hence no batch or thread count,
 * changes a token. */
#ifndef HX_GPU_DEVICE_KERNEL_SAMPLING_H
#define HX_GPU_DEVICE_KERNEL_SAMPLING_H

#include "gpu/device/matrix.h"

#include <math.h>
#include <stdbool.h>

enum { HX_MAX_TOP_LOGPROBS = 20, HX_SAMPLE_TOKEN_BITS = 24 };

/* A log-probability is the model's own, before the mask, penalties and temperature. */
typedef struct hx_candidate {
    uint32_t token;
    float logprob;
} hx_candidate;

typedef struct hx_choice {
    hx_candidate chosen; /* its logprob is set only if they were asked for */
    uint32_t top_count;
    hx_candidate top[HX_MAX_TOP_LOGPROBS]; /* the likeliest first; only tokens with finite logits */
} hx_choice;

/* A token's usage has the first if it is in the prompt, and the second for each time that it has been generated. */
enum { HX_USED_IN_PROMPT = 1, HX_USED_IN_REPLY = 2 };

/* A token this far below the best weighs less than 1e-13 of it, and is never drawn. */
#define HX_NEGLIGIBLE_SCORE (-30.0F)

typedef struct hx_sample_row {
    const float *logits;   /* [token] */
    const uint32_t *usage; /* [token]; NULL for no penalties */
    const uint32_t *mask;  /* a bit for each token that may be chosen; NULL for all */
    float repetition_penalty, presence_penalty, frequency_penalty;
    float inverse_temperature; /* 0 chooses the first best */
    float least_score;         /* log(min_p), from HX_NEGLIGIBLE_SCORE to 0 */
    uint32_t top_k;            /* 0 is off. Of equal tokens, the first count. */
    float top_p;               /* 1 is off */
    uint32_t top_logprobs;
    bool logprobs;
    double random; /* in [0, 1) */
} hx_sample_row;

/* NaN is never chosen. A row whose best logit is not finite gets some token of the vocabulary. */
typedef struct hx_sample {
    const hx_sample_row *rows;
    float *scratch; /* [row][vocab] */
    hx_choice *out;
    uint32_t vocab; /* at least 1 */
} hx_sample;

HX_KERNEL_INLINE float hx_sample_penalised(const hx_sample_row *row, uint32_t usage, float logit)
{
    uint32_t generated = usage / HX_USED_IN_REPLY;
    if (usage)
        logit = logit < 0 ? logit * row->repetition_penalty : logit / row->repetition_penalty;
    return generated ? logit - (row->frequency_penalty * (float)generated + row->presence_penalty) : logit;
}

HX_KERNEL_INLINE bool hx_sample_allows(const hx_sample_row *row, uint32_t token)
{
    return !row->mask || row->mask[token / 32] >> token % 32 & 1;
}

/* A weight is a token's probability over the best's, from 0 to 1. It is summed in whole units. */
#define HX_WEIGHT_UNITS 0x1p40F

HX_KERNEL_INLINE uint64_t hx_weight_units(float weight)
{
    return (uint64_t)(int64_t)(weight * HX_WEIGHT_UNITS);
}

/* Of some tokens that have weights above 0. */
typedef struct hx_tally {
    uint64_t units;
    uint32_t tokens;
} hx_tally;

HX_KERNEL_INLINE hx_tally hx_tally_sum(hx_tally a, hx_tally b)
{
    hx_tally sum = {a.units + b.units, a.tokens + b.tokens};
    return sum;
}

HX_KERNEL_INLINE bool hx_tally_reaches(hx_tally tally, hx_tally goal)
{
    return tally.units >= goal.units || tally.tokens >= goal.tokens;
}

HX_KERNEL_INLINE hx_tally hx_goal_of_units(uint64_t units)
{
    hx_tally goal = {units ? units : 1, UINT32_MAX};
    return goal;
}

HX_KERNEL_INLINE hx_tally hx_goal_of_tokens(uint32_t tokens)
{
    hx_tally goal = {UINT64_MAX, tokens};
    return goal;
}

/* A share below 1 of the units, rounded down. */
HX_KERNEL_INLINE uint64_t hx_share_of_units(double share, uint64_t units)
{
    uint64_t part = (uint64_t)(share * (double)units);
    return part < units ? part : units - 1;
}

/* Ranks order the tokens: the heaviest has the lowest, and then the first of equals. A rank is how far the weight's
 * bits lie below those of 1, and then the token. */
enum { HX_BITS_OF_ONE = 0x3f800000 };

HX_KERNEL_INLINE uint64_t hx_rank_of(uint32_t weight_bits, uint32_t token)
{
    return (uint64_t)(HX_BITS_OF_ONE - weight_bits) << HX_SAMPLE_TOKEN_BITS | token;
}

HX_KERNEL_INLINE uint32_t hx_rank_token(uint64_t rank)
{
    return (uint32_t)rank & ((1U << HX_SAMPLE_TOKEN_BITS) - 1);
}

/* The tokens up to some rank. */
typedef struct hx_cutoff {
    uint64_t rank;
    hx_tally kept;
} hx_cutoff;

/* The fast versions sort nothing. They look for the cutoff that reaches a goal by counting a window of ranks into
 * buckets: first the weights from 1 down to 2^-8, then either the next such window or the bucket that has the cutoff.
 * Most of a vocabulary lies below the windows that they need, and costs only a comparison. */
enum { HX_BUCKET_BITS = 10, HX_BUCKETS = 1 << HX_BUCKET_BITS, HX_FIRST_BUCKET_SHIFT = 40 };

/* Beyond the rank of any weight above 0. */
#define HX_LAST_RANK ((uint64_t)6 << (HX_FIRST_BUCKET_SHIFT + HX_BUCKET_BITS))

HX_KERNEL_INLINE bool hx_sample_cuts_to_top_k(const hx_sample_row *row, hx_tally kept)
{
    return row->top_k && row->top_k < kept.tokens;
}

HX_KERNEL_INLINE hx_tally hx_top_p_goal(const hx_sample_row *row, hx_tally kept)
{
    return hx_goal_of_units(hx_share_of_units(row->top_p, kept.units));
}

/* After a cut, the draw goes through the kept tokens from the lightest up. The goal counts from the heaviest. */
HX_KERNEL_INLINE hx_tally hx_draw_by_rank_goal(const hx_sample_row *row, hx_tally kept)
{
    return hx_goal_of_units(kept.units - hx_share_of_units(row->random, kept.units));
}

/* With no cut, it goes through the vocabulary in order. */
HX_KERNEL_INLINE hx_tally hx_draw_by_token_goal(const hx_sample_row *row, hx_tally kept)
{
    return hx_goal_of_units(hx_share_of_units(row->random, kept.units) + 1);
}

/* What a logit's log-probability lies below its distance from the largest, given all the weights at temperature 1. */
HX_KERNEL_INLINE float hx_log_of_total(hx_tally all)
{
    return (float)log((double)all.units / (double)HX_WEIGHT_UNITS);
}

#endif
