/* One tier's order, against a plain model of a tree of blocks. */
#include "kvstore/policy/policy.h"
#include "tests/support/check.h"

enum { BLOCKS = 400, ROOTS = 20, MAX_DEPTH = BLOCKS, NONE = -1 };

typedef struct model {
    hx_history *history;
    hx_policy policy;
    hx_policy_node nodes[BLOCKS];
    int parents[BLOCKS];
    bool cached[BLOCKS];
    uint64_t ticks[BLOCKS];
    uint64_t seed;
} model;

static model *make_model(hx_policy_rule rule)
{
    model *tier = test_alloc(sizeof *tier);
    tier->history = hx_history_create(true);
    hx_policy_init(&tier->policy, rule, tier->history);
    for (int block = 0; block < BLOCKS; block++)
        tier->parents[block] = block < ROOTS ? NONE : block - 1 - (int)(test_random(&tier->seed) % ROOTS);
    return tier;
}

static hx_policy_parent kin_of(model *tier, int block)
{
    int parent = tier->parents[block];
    return (hx_policy_parent){parent != NONE && tier->cached[parent] ? &tier->nodes[parent] : NULL,
                              .first = parent == NONE};
}

static void request_any(model *tier)
{
    int path[MAX_DEPTH], *first = path + MAX_DEPTH;
    uint64_t hashes[MAX_DEPTH];
    for (int block = (int)(test_random(&tier->seed) % BLOCKS); block != NONE; block = tier->parents[block])
        *--first = block;
    uint32_t blocks = (uint32_t)(path + MAX_DEPTH - first);
    for (size_t depth = 0; depth < blocks; depth++)
        hashes[depth] = hx_mix((uint64_t)first[depth] + 1);
    hx_visit visit = hx_history_add(tier->history, &(hx_path_keys){hashes, sizeof *hashes, blocks, .block_tokens = 16});
    for (size_t depth = 0; depth < blocks; depth++) {
        int block = first[depth];
        (tier->cached[block] ? hx_policy_touch : hx_policy_admit)(&tier->policy, &tier->nodes[block],
                                                                  kin_of(tier, block), hx_visit_use(&visit, depth));
        tier->cached[block] = true;
        tier->ticks[block] = visit.tick;
    }
}

static void drop(model *tier, int block)
{
    hx_policy_remove(&tier->policy, &tier->nodes[block], kin_of(tier, block).parent);
    tier->cached[block] = false;
}

static void check_victims(hx_policy_rule rule)
{
    model *tier = make_model(rule);
    for (int round = 0; round < 5000; round++) {
        request_any(tier);
        while (tier->policy.blocks > 100) {
            int victim = (int)(hx_policy_victim(&tier->policy) - tier->nodes);
            for (int other = 0; other < BLOCKS; other++) {
                require(!tier->cached[other] || tier->parents[other] != victim, "block %d is not a leaf", victim);
                require(!tier->cached[other] || rule != HX_POLICY_LRU || tier->ticks[other] >= tier->ticks[victim],
                        "block %d is not the oldest", victim);
            }
            drop(tier, victim);
        }
    }
    free(tier->history);
    free(tier);
}

TEST(victims_are_leaves_and_under_lru_the_oldest)
{
    check_victims(HX_POLICY_LEARNED);
    check_victims(HX_POLICY_LRU);
}

/* Deletions and damage take blocks from the middle of a context, which may then come back under old children. */
TEST(no_block_is_stranded_by_gaps)
{
    model *tier = make_model(HX_POLICY_LEARNED);
    for (int round = 1; round <= 20000; round++) {
        request_any(tier);
        int block = (int)(test_random(&tier->seed) % BLOCKS);
        if (tier->cached[block] && round % 3)
            drop(tier, block);
        else if (tier->cached[block])
            hx_policy_disown(&tier->policy, &tier->nodes[block], kin_of(tier, block).parent);
        hx_policy_node *victim = hx_policy_victim(&tier->policy);
        if (victim && round % 7 == 0)
            hx_policy_set_aside(&tier->policy, victim);
        if (round % 100)
            continue;
        while ((victim = hx_policy_next_aside(&tier->policy, NULL)))
            hx_policy_bring_back(&tier->policy, victim);
        while ((victim = hx_policy_victim(&tier->policy)))
            drop(tier, (int)(victim - tier->nodes));
        assert_null(memchr(tier->cached, true, BLOCKS));
        assert_int_equal(tier->policy.aside_count, 0);
    }
    free(tier->history);
    free(tier);
}

static hx_visit add(hx_history *history, uint64_t id, uint32_t blocks)
{
    uint64_t hashes[MAX_DEPTH];
    for (uint32_t depth = 0; depth < blocks; depth++)
        hashes[depth] = hx_mix(id * MAX_DEPTH + depth + 1);
    return hx_history_add(history, &(hx_path_keys){hashes, sizeof *hashes, blocks, .block_tokens = 16});
}

TEST(the_distance_of_a_reuse_counts_each_block_once)
{
    hx_history *history = hx_history_create(true);
    for (uint64_t id = 10; id < HX_HORIZON_TICKS + 7; id++) /* so that what follows wraps round */
        add(history, id, 1);
    add(history, 1, 30), add(history, 2, 7), add(history, 3, 5), add(history, 2, 9), add(history, 3, 5);
    hx_visit visit = add(history, 1, 40);
    assert_int_equal(visit.known, 30);
    assert_int_equal(visit.distance_blocks, 9 + 5);
    free(history);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(victims_are_leaves_and_under_lru_the_oldest),
        cmocka_unit_test(no_block_is_stranded_by_gaps),
        cmocka_unit_test(the_distance_of_a_reuse_counts_each_block_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
