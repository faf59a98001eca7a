/* HX_SAMPLE. One thread takes a row through every step, while it is in that core's cache. */
#include "base/arith.h"
#include "gpu/host/vector/vec.h"

/* Few enough that a lane's sums of 20-bit numbers cannot overflow. */
enum { RUN_TOKENS = 256 * LANES };
/* Searches test this many tokens for each branch. */
enum { GROUP_TOKENS = 64 };

/* A bit for each token of the group at `first` whose value lies in [least, most]. */
INLINE uint64_t group_within(const float *values, uint32_t first, uint32_t count, float least, float most)
{
    uint64_t found = 0;
    if (count - first < GROUP_TOKENS) {
        for (uint32_t i = first; i < count; i++)
            found |= (uint64_t)(values[i] >= least && values[i] <= most) << (i - first);
        return found;
    }
    UNROLLED for (uint32_t i = 0; i < GROUP_TOKENS; i += LANES)
    {
        found |= (uint64_t)vec_lanes_within(vec_load(values + first + i, LANES), least, most) << i;
    }
    return found;
}

/* Takes the first token out of what group_within found. */
INLINE uint32_t next_found(uint64_t *found, uint32_t first)
{
    uint32_t token = first + __builtin_ctzll(*found);
    *found &= *found - 1;
    return token;
}

hx_best VECTOR(best_of)(const float *values, uint32_t count)
{
    hx_best best = {-INFINITY, 0};
    for (uint32_t first = 0; first < count; first += GROUP_TOKENS) {
        for (uint64_t found = group_within(values, first, count, best.value, INFINITY); found;) {
            uint32_t token = next_found(&found, first);
            best = values[token] > best.value ? (hx_best){values[token], token} : best;
        }
    }
    return best;
}

static void penalise(const hx_sample_row *row, uint32_t vocab, float *scores)
{
    for (uint32_t first = 0; first < vocab; first += LANES) {
        vec logit = vec_load(row->logits + first, vocab - first);
        vec_ints usage = (vec_ints)vec_load((const float *)row->usage + first, vocab - first);
        vec_ints negative = logit < 0, unused = usage == 0, generated = usage / HX_USED_IN_REPLY;
        vec_ints scaled = ((vec_ints)(logit * row->repetition_penalty) & negative) |
                          ((vec_ints)(logit / row->repetition_penalty) & ~negative);
        vec cost = row->frequency_penalty * __builtin_convertvector(generated, vec) + row->presence_penalty;
        vec_store(scores + first, vocab - first,
                  (vec)(((vec_ints)logit & unused) | (scaled & ~unused)) - (vec)((vec_ints)cost & (generated > 0)));
    }
}

/* Gives NaN to the tokens that are ruled out, since searches pass over that. `masked` may be `scores`. */
static void apply_mask(const uint32_t *mask, const float *scores, uint32_t vocab, float *masked)
{
    vec_ints bits;
    for (uint32_t lane = 0; lane < LANES; lane++)
        bits[lane] = 1 << lane;
    for (uint32_t first = 0; first < vocab; first += LANES) {
        vec_ints refused = (bits & (int32_t)(mask[first / 32] >> first % 32)) == 0;
        vec_store(masked + first, vocab - first, (vec)((vec_ints)vec_load(scores + first, vocab - first) | refused));
    }
}

/* Of at most RUN_TOKENS weights. Units are taken in two halves, since there is no wider conversion. */
static hx_tally tally_of(const float *weights, uint32_t count)
{
    enum { HALF_BITS = 20 };
    vec_ints high = {0}, low = {0}, tokens = {0};
    for (uint32_t first = 0; first < count; first += LANES) {
        vec scaled = vec_load(weights + first, count - first) * (float)(1 << HALF_BITS);
        vec_ints whole = __builtin_convertvector(scaled, vec_ints);
        high += whole;
        low +=
            __builtin_convertvector((scaled - __builtin_convertvector(whole, vec)) * (float)(1 << HALF_BITS), vec_ints);
        tokens -= scaled > 0;
    }
    hx_tally sum = {0, 0};
    for (uint32_t lane = 0; lane < LANES; lane++)
        sum = hx_tally_sum(sum, (hx_tally){((uint64_t)high[lane] << HALF_BITS) + low[lane], tokens[lane]});
    return sum;
}

/* `weights` may be `scores`. */
static hx_tally weigh(const float *scores, uint32_t vocab, float largest, float inverse_temperature, float least_score,
                      float *weights)
{
    hx_tally all = {0, 0};
    for (uint32_t run = 0; run < vocab; run += RUN_TOKENS) {
        uint32_t end = HX_MIN(run + RUN_TOKENS, vocab);
        for (uint32_t first = run; first < end; first += LANES) {
            vec score = (vec_load(scores + first, end - first) - largest) * inverse_temperature;
            vec_ints kept = score >= least_score;
            vec weight = vec_min(vec_splat(1), vec_exp((vec)((vec_ints)score & kept)));
            vec_store(weights + first, end - first, (vec)((vec_ints)weight & kept));
        }
        all = hx_tally_sum(all, tally_of(weights + run, end - run));
    }
    return all;
}

static uint64_t rank_at(const float *weights, uint32_t token)
{
    uint32_t bits;
    memcpy(&bits, &weights[token], sizeof bits);
    return hx_rank_of(bits, token);
}

static float weight_at(uint64_t rank)
{
    uint32_t bits = HX_BITS_OF_ONE - (uint32_t)(rank >> HX_SAMPLE_TOKEN_BITS);
    float weight;
    memcpy(&weight, &bits, sizeof weight);
    return weight;
}

typedef struct rank_bucket {
    uint64_t units;
    uint32_t tokens, last_token;
} rank_bucket;

static void count_window(const float *weights, uint32_t vocab, uint64_t first_rank, uint64_t last_rank, uint32_t shift,
                         rank_bucket *buckets)
{
    float least = weight_at(last_rank), most = weight_at(first_rank);
    memset(buckets, 0, HX_BUCKETS * sizeof *buckets);
    for (uint32_t first = 0; first < vocab; first += GROUP_TOKENS) {
        for (uint64_t found = group_within(weights, first, vocab, least, most); found;) {
            uint32_t token = next_found(&found, first);
            uint64_t past = rank_at(weights, token) - first_rank;
            if (past > last_rank - first_rank)
                continue;
            rank_bucket *own = &buckets[past >> shift];
            *own = (rank_bucket){own->units + hx_weight_units(weights[token]), own->tokens + 1, token};
        }
    }
}

/* The first of the tokens within `earlier` that together reach the goal, which all of them do. */
static hx_cutoff cut(const float *weights, uint32_t vocab, hx_cutoff earlier, hx_tally goal)
{
    rank_bucket buckets[HX_BUCKETS];
    hx_tally before = {0, 0};
    for (uint64_t first = 0, shift = HX_FIRST_BUCKET_SHIFT; first <= earlier.rank;) {
        count_window(weights, vocab, first, HX_MIN(first + ((uint64_t)HX_BUCKETS << shift) - 1, earlier.rank), shift,
                     buckets);
        for (const rank_bucket *next = buckets; next < buckets + HX_BUCKETS; next++, first += (uint64_t)1 << shift) {
            hx_tally with = hx_tally_sum(before, (hx_tally){next->units, next->tokens});
            if (!hx_tally_reaches(with, goal)) {
                before = with;
            } else if (next->tokens == 1) {
                return (hx_cutoff){rank_at(weights, next->last_token), with};
            } else {
                shift -= HX_BUCKET_BITS;
                break;
            }
        }
    }
    return earlier;
}

static uint32_t draw_by_token(const float *weights, uint32_t vocab, hx_tally goal)
{
    uint64_t units = 0;
    uint32_t token = 0;
    for (uint64_t run; vocab - token > RUN_TOKENS; token += RUN_TOKENS, units += run)
        if (units + (run = tally_of(weights + token, RUN_TOKENS).units) >= goal.units)
            break;
    while (token + 1 < vocab && (units += hx_weight_units(weights[token])) < goal.units)
        token++;
    return token;
}

static uint32_t choose(const hx_sample_row *row, uint32_t vocab, float *weights)
{
    const float *scores = row->usage ? weights : row->logits;
    if (row->usage)
        penalise(row, vocab, weights);
    if (row->mask) {
        apply_mask(row->mask, scores, vocab, weights);
        scores = weights;
    }
    hx_best best = VECTOR(best_of)(scores, vocab);
    if (row->inverse_temperature == 0 || !isfinite(best.value))
        return best.index;
    hx_cutoff top = {HX_LAST_RANK,
                     weigh(scores, vocab, best.value, row->inverse_temperature, row->least_score, weights)};
    if (hx_sample_cuts_to_top_k(row, top.kept))
        top = cut(weights, vocab, top, hx_goal_of_tokens(row->top_k));
    if (row->top_p < 1)
        top = cut(weights, vocab, top, hx_top_p_goal(row, top.kept));
    if (top.rank == HX_LAST_RANK)
        return draw_by_token(weights, vocab, hx_draw_by_token_goal(row, top.kept));
    return hx_rank_token(cut(weights, vocab, top, hx_draw_by_rank_goal(row, top.kept)).rank);
}

static void add_logprobs(const hx_sample_row *row, uint32_t vocab, float *scratch, hx_choice *choice)
{
    uint32_t most = row->top_logprobs;
    for (uint32_t first = 0; most && first < vocab; first += GROUP_TOKENS) {
        float least = choice->top_count == most ? choice->top[most - 1].logprob : -INFINITY;
        for (uint64_t found = group_within(row->logits, first, vocab, least, INFINITY); found;) {
            uint32_t token = next_found(&found, first);
            hx_list_if_likely(choice, most, (hx_candidate){token, row->logits[token]});
        }
    }
    float largest = VECTOR(best_of)(row->logits, vocab).value;
    hx_normalise_logprobs(choice, row->logits, largest,
                          weigh(row->logits, vocab, largest, 1, HX_NEGLIGIBLE_SCORE, scratch));
}

static void sample_row(const void *context, uint32_t index, void *scratch)
{
    const hx_sample *args = context;
    bool fits = args->vocab <= HX_THREAD_SCRATCH_BYTES / sizeof(float); /* the thread's own stays in its cache */
    float *weights = fits ? scratch : args->scratch + (size_t)index * args->vocab;
    args->out[index] = (hx_choice){.chosen.token = choose(&args->rows[index], args->vocab, weights)};
    if (args->rows[index].logprobs)
        add_logprobs(&args->rows[index], args->vocab, weights, &args->out[index]);
}

void VECTOR(sample)(const hx_kernel *kernel, hx_team *team)
{
    hx_team_run(team, kernel->rows, sample_row, &kernel->sample);
}
