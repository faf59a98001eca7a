/* The optimum, against a search of every way to manage the cache. */
#include "kvstore/events/trace_recorder.h"
#include "plan/replay/optimum.h"
#include "plan/replay/replay.h"
#include "tests/support/check.h"

enum { BLOCKS = 8, SETS = 1 << BLOCKS, REQUESTS = 14, TRACES = 150 };

typedef struct sample {
    hx_trace trace;
    hx_trace_request requests[REQUESTS];
    uint32_t parents[BLOCKS], path[REQUESTS * BLOCKS];
} sample;

/* A random forest of blocks, and requests for the paths to some of them. A few requests have no whole block. */
static void draw(uint64_t seed, sample *out)
{
    seed <<= 16;
    for (uint32_t block = 0; block < BLOCKS; block++) {
        uint32_t parent = (uint32_t)(hx_mix(++seed) % (block + 2));
        out->parents[block] = parent < block ? parent : HX_TRACE_NO_PARENT;
    }
    for (size_t i = 0, first = 0; i < REQUESTS; first += out->requests[i++].blocks) {
        uint32_t last = (uint32_t)(hx_mix(++seed) % (BLOCKS + 1)), blocks = 0;
        for (uint32_t block = last; block < BLOCKS; block = out->parents[block])
            blocks++;
        out->requests[i] = (hx_trace_request){.first = first, .blocks = blocks};
        for (uint32_t block = last; block < BLOCKS; block = out->parents[block])
            out->path[first + --blocks] = block;
    }
    out->trace = (hx_trace){.requests = out->requests,
                            .request_count = REQUESTS,
                            .path = out->path,
                            .parents = out->parents,
                            .block_count = BLOCKS,
                            .longest_blocks = BLOCKS};
}

/* After each request the cache may be any set of the blocks that it had and those of the request. */
static int most_hits(const hx_trace *trace, int capacity)
{
    int later[SETS] = {0}, now[SETS];
    for (size_t i = REQUESTS; i-- > 0;) {
        const uint32_t *path = trace->path + trace->requests[i].first;
        for (unsigned cached = 0; cached < SETS; cached++) {
            unsigned at_hand = cached;
            int hits = 0, best = 0;
            for (int depth = 0; depth < (int)trace->requests[i].blocks; depth++) {
                hits += hits == depth && cached >> path[depth] & 1;
                at_hand |= 1U << path[depth];
            }
            for (unsigned kept = at_hand; kept && __builtin_popcount(cached) <= capacity; kept = (kept - 1) & at_hand)
                best = __builtin_popcount(kept) <= capacity ? HX_MAX(best, later[kept]) : best;
            now[cached] = hits + HX_MAX(best, later[0]);
        }
        memcpy(later, now, sizeof later);
    }
    return later[0];
}

static void it_hits_as_much_as_the_best_of_all_choices(void **state)
{
    (void)state;
    int wins = 0;
    for (uint64_t seed = 1; seed <= TRACES; seed++) {
        sample drawn;
        draw(seed, &drawn);
        uint64_t capacity = seed % 6, hit_tokens;
        hx_replay_totals lru;
        assert_ok(hx_optimum(&drawn.trace, capacity, &hit_tokens));
        assert_ok(hx_replay(&drawn.trace, (hx_replay_tier){HX_POLICY_LRU, capacity, .takes_all = true}, NULL, &lru));
        assert_int_equal(hit_tokens, (uint64_t)most_hits(&drawn.trace, (int)capacity) * HX_TRACE_BLOCK_TOKENS);
        wins += hit_tokens > lru.hit_tokens;
    }
    assert_true(wins > TRACES / 2); /* or the traces would be too easy to tell */
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(it_hits_as_much_as_the_best_of_all_choices)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
