/* Each target draws a uniform u for the key, and the least -log2(u) / weight wins, which it does in proportion to its
 * weight. All of it is integer arithmetic, since libm's logarithm differs between processors and releases. */
#include "cluster/membership/placement.h"

enum { FRACTION_BITS = 32 };

typedef unsigned __int128 wide;

/* -log2(draw / 2^64), rounded up. Squaring a number in [1, 2) doubles its logarithm, and so gives the next bit. */
static uint64_t cost_of(uint64_t draw)
{
    unsigned zeros = (unsigned)__builtin_clzll(draw);
    uint64_t mantissa = draw << zeros, fraction = 0;
    for (int i = 0; i < FRACTION_BITS; i++) {
        wide square = (wide)mantissa * mantissa;
        uint64_t high = (uint64_t)(square >> 64), bit = high >> 63;
        mantissa = high + ((high + ((uint64_t)square >> 63)) & (bit - 1)); /* square >> (63 + bit), with no branch */
        fraction = fraction << 1 | bit;
    }
    return ((uint64_t)(zeros + 1) << FRACTION_BITS) - fraction;
}

/* Never more than the cost, as 23/16 (1 - u) <= -log2(u). It rules out nearly every target of a large pool. */
static uint64_t least_cost_of(uint64_t draw)
{
    return (~draw >> (64 + 4 - FRACTION_BITS)) * 23;
}

static bool beats(const hx_placement_target *target, uint64_t cost, const hx_placement_target *rival,
                  uint64_t rival_cost)
{
    wide own = (wide)cost * rival->weight, other = (wide)rival_cost * target->weight;
    return own < other || (own == other && target->id < rival->id);
}

size_t hx_placement_rank(const hx_placement_target *targets, size_t target_count, const hx_key *key, size_t most,
                         uint32_t *ranked_out)
{
    uint64_t costs[HX_MAX_MEMBERS], prefix = hx_key_prefix(key);
    uint64_t last_cost = 1, last_weight = 0; /* of the last choice, once there are `most` */
    size_t count = 0;
    most = HX_MIN(most, HX_COUNT(costs));
    for (uint32_t i = 0; most && i < target_count; i++) {
        const hx_placement_target *target = &targets[i];
        uint64_t draw = hx_mix(prefix ^ hx_mix(target->id)) | 1;
        if ((wide)least_cost_of(draw) * last_weight > (wide)last_cost * target->weight || !target->weight)
            continue;
        uint64_t cost = cost_of(draw);
        if (count == most && !beats(target, cost, &targets[ranked_out[most - 1]], last_cost))
            continue;
        size_t place = count < most ? count++ : most - 1;
        for (; place && beats(target, cost, &targets[ranked_out[place - 1]], costs[place - 1]); place--) {
            ranked_out[place] = ranked_out[place - 1];
            costs[place] = costs[place - 1];
        }
        ranked_out[place] = i;
        costs[place] = cost;
        if (count == most) {
            last_cost = costs[most - 1];
            last_weight = targets[ranked_out[most - 1]].weight;
        }
    }
    return count;
}
