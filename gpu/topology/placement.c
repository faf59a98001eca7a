/* This is a quadratic assignment problem, too large to solve exactly for a rack. So many placements, some greedy and
 * some scrambled, are each improved by local changes, and the cheapest is kept. */
#include "gpu/topology/placement.h"

#include "base/arith.h"
#include "base/error.h"
#include "gpu/topology/route.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_GPUS = HX_TOPOLOGY_MAX_GPUS, SCRAMBLES = 256 };

/* A placement, whole or not. Its sums price any change in constant time. */
typedef struct placement_trial {
    uint32_t gpu_of[HX_MAX_DEVICES], ranks_on[MAX_GPUS];
    int64_t to_all[MAX_GPUS];                   /* the cost from each GPU to all placed ranks, */
    int64_t to_group[HX_MAX_DEVICES][MAX_GPUS]; /* and to those of each tpa_rank */
    int64_t total;
} placement_trial;

typedef struct placement_search {
    uint32_t gpus, ranks, tpa;
    int64_t cost[MAX_GPUS][MAX_GPUS];
    placement_trial now;
} placement_search;

/* What `rank` pays on `gpu` to reach the placed ranks. */
static int64_t price(const placement_search *s, uint32_t rank, uint32_t gpu)
{
    return s->now.to_all[gpu] + s->now.to_group[rank % s->tpa][gpu];
}

/* Places a rank with a `sign` of 1, and takes it off again with -1. */
static void account(placement_search *s, uint32_t rank, uint32_t gpu, int sign)
{
    s->now.total += sign * price(s, rank, gpu);
    s->now.gpu_of[rank] = gpu;
    s->now.ranks_on[gpu] += (uint32_t)sign;
    for (uint32_t from = 0; from < s->gpus; from++) {
        s->now.to_all[from] += sign * s->cost[gpu][from];
        s->now.to_group[rank % s->tpa][from] += sign * s->cost[gpu][from];
    }
}

static void move(placement_search *s, uint32_t rank, uint32_t gpu)
{
    account(s, rank, s->now.gpu_of[rank], -1);
    account(s, rank, gpu, 1);
}

/* Moves a rank to a GPU that has fewer, if that is cheaper. */
static bool try_move(placement_search *s, uint32_t rank, uint32_t to)
{
    uint32_t from = s->now.gpu_of[rank];
    /* The price at `to` counts the rank's own old place, in both sums. */
    if (s->now.ranks_on[to] >= s->now.ranks_on[from] ||
        price(s, rank, to) - 2 * s->cost[from][to] >= price(s, rank, from))
        return false;
    move(s, rank, to);
    return true;
}

/* Exchanges the GPUs of two ranks, if that is cheaper. The all-reduce costs the same either way. */
static bool try_swap(placement_search *s, uint32_t one, uint32_t other)
{
    uint32_t here = s->now.gpu_of[one], there = s->now.gpu_of[other];
    const int64_t *ours = s->now.to_group[one % s->tpa], *theirs = s->now.to_group[other % s->tpa];
    if (ours == theirs || ours[there] + theirs[here] - 2 * s->cost[here][there] >= ours[here] + theirs[there])
        return false;
    move(s, one, there);
    move(s, other, here);
    return true;
}

static void improve(placement_search *s)
{
    for (bool changed = true; changed;) {
        changed = false;
        for (uint32_t rank = 0; rank < s->ranks; rank++) {
            for (uint32_t gpu = 0; gpu < s->gpus; gpu++)
                changed |= try_move(s, rank, gpu);
            for (uint32_t other = 0; other < rank; other++)
                changed |= try_swap(s, rank, other);
        }
    }
}

/* Places one group after another, each rank on the cheapest GPU that has room. Ties go to the first from `start`. */
static void grow_from(placement_search *s, uint32_t start)
{
    uint32_t kvp = s->ranks / s->tpa, share = s->ranks / s->gpus, extras = s->ranks % s->gpus;
    for (uint32_t i = 0; i < s->ranks; i++) {
        uint32_t rank = i % kvp * s->tpa + i / kvp, best = s->gpus;
        for (uint32_t step = 0; step < s->gpus; step++) {
            uint32_t gpu = (start + step) % s->gpus;
            bool has_room = s->now.ranks_on[gpu] < share + (extras > 0);
            if (has_room && (best == s->gpus || price(s, rank, gpu) < price(s, rank, best)))
                best = gpu;
        }
        extras -= s->now.ranks_on[best] == share;
        account(s, rank, best, 1);
    }
}

static void shuffle(uint32_t *order_out, uint32_t count, unsigned *seed)
{
    for (uint32_t i = 0; i < count; i++) {
        uint32_t other = (uint32_t)rand_r(seed) % (i + 1);
        order_out[i] = order_out[other];
        order_out[other] = i;
    }
}

/* An even placement that depends only on `*seed`, which it advances. */
static void scramble(placement_search *s, unsigned *seed)
{
    uint32_t gpus[MAX_GPUS] = {0}, ranks[HX_MAX_DEVICES] = {0};
    shuffle(gpus, s->gpus, seed);
    shuffle(ranks, s->ranks, seed);
    for (uint32_t i = 0; i < s->ranks; i++)
        account(s, ranks[i], gpus[i % s->gpus], 1);
}

static void keep_if_cheapest(placement_search *s, int64_t *least, hx_place *places)
{
    if (s->now.total < *least) {
        *least = s->now.total;
        for (uint32_t rank = 0; rank < s->ranks; rank++)
            places[rank].gpu = s->now.gpu_of[rank];
    }
    memset(&s->now, 0, sizeof s->now);
}

static void choose_gpus(placement_search *s, hx_place *places_out)
{
    int64_t least = INT64_MAX;
    for (uint32_t rank = 0; rank < s->ranks; rank++)
        account(s, rank, rank % s->gpus, 1);
    keep_if_cheapest(s, &least, places_out);
    unsigned seed = 1;
    for (uint32_t start = 0; start < s->gpus + SCRAMBLES; start++) {
        if (start < s->gpus)
            grow_from(s, start);
        else
            scramble(s, &seed);
        improve(s);
        keep_if_cheapest(s, &least, places_out);
    }
}

hx_status hx_place_check(uint32_t kvp, uint32_t tpa)
{
    if (!kvp || !tpa || (uint64_t)kvp * tpa > HX_MAX_DEVICES)
        return HX_FAIL(HX_INVALID, "--kvp %u times --tpa %u must be from 1 to %d ranks", kvp, tpa, HX_MAX_DEVICES);
    return HX_OK;
}

hx_status hx_place_ranks(const hx_topology *topology, const hx_bus_id *bus_ids, uint32_t gpu_count, uint32_t kvp,
                         uint32_t tpa, hx_place *places_out)
{
    HX_TRY(hx_place_check(kvp, tpa));
    if (!gpu_count || gpu_count > MAX_GPUS)
        return HX_FAIL(HX_INVALID, "cannot place ranks on %u GPUs; name 1 to %d in CUDA_VISIBLE_DEVICES", gpu_count,
                       MAX_GPUS);
    placement_search *s = calloc(1, sizeof *s);
    if (!s)
        return HX_OUT_OF_MEMORY();
    s->gpus = gpu_count;
    s->ranks = kvp * tpa;
    s->tpa = tpa;
    const hx_gpu_info *known[MAX_GPUS] = {0};
    for (uint32_t gpu = 0; gpu < gpu_count; gpu++) {
        known[gpu] = topology ? hx_topology_find_gpu(topology, bus_ids[gpu]) : NULL;
        for (uint32_t other = 0; other < gpu; other++)
            s->cost[gpu][other] = s->cost[other][gpu] = hx_route_between(topology, known[gpu], known[other]).cost;
    }
    choose_gpus(s, places_out);
    for (uint32_t rank = 0; rank < s->ranks; rank++) {
        const hx_gpu_info *gpu = known[places_out[rank].gpu];
        places_out[rank].numa_node = gpu ? gpu->pcie.numa_node : HX_ANY_NODE;
    }
    free(s);
    return HX_OK;
}
