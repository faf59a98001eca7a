/* Placement against its definition, and a simulated pool of 1,000 nodes. PLACEMENT_SCALE multiplies its keys. */
#include "cluster/membership/placement.h"
#include "cluster/records/pool_record.h"
#include "tests/support/check.h"

#include <math.h>
#include <stdio.h>

/* With 2,000 copies a node, chance alone is 2.2% of its load, so 10% is 4.5 standard deviations. */
enum { NODES = 1000, REPLICAS = 4, KEYS = 500 * 1000, JOIN_KEYS = 100 * 1000 };

static size_t scale;

static hx_key random_key(uint64_t *seed)
{
    uint64_t words[4] = {test_random(seed)};
    hx_key key;
    memcpy(&key, words, sizeof key);
    return key;
}

/* The one in docs/reference/formats.md. */
TEST(the_test_vector)
{
    const hx_placement_target targets[] = {{1, 1000}, {2, 1000}, {3, 2000}, {4, 0}, {5, 4000}, {6, 500}};
    const hx_key key = {{0x16, 0x80, 0xbd, 0xdb, 0x98, 0x98, 0xbf, 0x98}};
    const uint64_t expected[] = {5, 3, 1, 6, 2};
    uint32_t ranked[HX_COUNT(targets)];
    assert_int_equal(hx_placement_rank(targets, HX_COUNT(targets), &key, HX_COUNT(targets), ranked),
                     HX_COUNT(expected));
    for (size_t i = 0; i < HX_COUNT(expected); i++)
        assert_int_equal(targets[ranked[i]].id, expected[i]);
    assert_int_equal(hx_placement_rank(targets, HX_COUNT(targets), &key, 0, NULL), 0);
    assert_int_equal(hx_placement_rank(NULL, 0, &key, 2, ranked), 0);
}

static double textbook_score(const hx_placement_target *target, const hx_key *key)
{
    return (double)target->weight / -log(0x1p-64 * (double)hx_mix(hx_key_prefix(key) ^ hx_mix(target->id)));
}

TEST(it_ranks_as_the_textbook_formula_does_in_any_order_of_seats)
{
    enum { TARGETS = 100 };
    uint64_t seed = 1;
    for (int round = 0; round < 2000; round++) {
        hx_placement_target targets[TARGETS], reversed[TARGETS];
        for (size_t i = 0; i < TARGETS; i++) {
            uint64_t id = test_random(&seed);
            targets[i] = reversed[TARGETS - 1 - i] = (hx_placement_target){id, test_random(&seed) >> (round % 60) | 1};
        }
        hx_key key = random_key(&seed);
        uint32_t all[TARGETS], few[HX_MAX_REPLICAS];
        size_t most = 1 + (size_t)round % HX_MAX_REPLICAS;
        assert_int_equal(hx_placement_rank(targets, TARGETS, &key, TARGETS, all), TARGETS);
        assert_int_equal(hx_placement_rank(reversed, TARGETS, &key, most, few), most);
        for (size_t i = 1; i < TARGETS; i++)
            assert_true(textbook_score(&targets[all[i]], &key) <=
                        textbook_score(&targets[all[i - 1]], &key) * (1 + 1e-5));
        for (size_t i = 0; i < most; i++)
            assert_int_equal(reversed[few[i]].id, targets[all[i]].id);
    }
}

static void check_load(const char *title, const hx_placement_target *targets, size_t keys)
{
    size_t load[NODES] = {0};
    uint64_t seed = 2;
    for (size_t i = 0; i < keys; i++) {
        hx_key key = random_key(&seed);
        uint32_t owners[REPLICAS];
        require(hx_placement_rank(targets, NODES, &key, REPLICAS, owners) == REPLICAS && owners[0] != owners[1],
                "too few owners");
        for (size_t r = 0; r < REPLICAS; r++)
            load[owners[r]]++;
    }
    double weight = 0, least = INFINITY, most = 0;
    for (size_t i = 0; i < NODES; i++)
        weight += (double)targets[i].weight;
    for (size_t i = 0; i < NODES; i++) {
        double share = (double)load[i] / ((double)keys * REPLICAS * (double)targets[i].weight / weight);
        least = fmin(least, share);
        most = fmax(most, share);
    }
    printf("%s, %zu copies: each node has %.3f to %.3f of its share\n", title, keys * REPLICAS, least, most);
    assert_true(least >= 0.9 && most <= 1.1);
}

TEST(equal_nodes_get_even_loads)
{
    hx_placement_target targets[NODES];
    for (size_t i = 0; i < NODES; i++)
        targets[i] = (hx_placement_target){i, 1024 * HX_GIB}; /* ids in a row are the hardest on a hash */
    check_load("1,000 equal nodes", targets, scale * KEYS);
}

TEST(loads_follow_the_weights)
{
    hx_placement_target targets[NODES];
    uint64_t seed = 3;
    for (size_t i = 0; i < NODES; i++)
        targets[i] = (hx_placement_target){test_random(&seed), (i % 10 ? 1024 * HX_GIB : 4096 * HX_GIB)};
    check_load("900 nodes of 1 TiB and 100 of 4 TiB", targets, scale * KEYS * 13 / 10);
}

TEST(a_join_moves_its_share_and_only_to_the_new_node)
{
    hx_placement_target targets[NODES + 1];
    uint64_t seed = 4;
    for (size_t i = 0; i <= NODES; i++)
        targets[i] = (hx_placement_target){test_random(&seed), 1024 * HX_GIB};
    size_t keys = scale * JOIN_KEYS, moved = 0;
    for (size_t i = 0; i < keys; i++) {
        hx_key key = random_key(&seed);
        uint32_t before[REPLICAS], after[REPLICAS];
        hx_placement_rank(targets, NODES, &key, REPLICAS, before);
        hx_placement_rank(targets, NODES + 1, &key, REPLICAS, after);
        for (size_t r = 0, kept = 0; r < REPLICAS; r++) {
            moved += after[r] == NODES;
            require(after[r] == NODES || after[r] == before[kept++], "a copy moved between old nodes");
        }
    }
    double thousandths = 1000.0 * (double)moved / (double)(keys * REPLICAS);
    printf("a join moves %.3f thousandths of %zu copies\n", thousandths, keys * REPLICAS);
    assert_true(thousandths >= 0.8 && thousandths <= 1.2);
}

int main(void)
{
    const char *asked = getenv("PLACEMENT_SCALE");
    scale = asked ? strtoul(asked, NULL, 10) : 1;
    const struct CMUnitTest exact[] = {
        cmocka_unit_test(the_test_vector),
        cmocka_unit_test(it_ranks_as_the_textbook_formula_does_in_any_order_of_seats),
    };
    const struct CMUnitTest simulated[] = {
        cmocka_unit_test(equal_nodes_get_even_loads),
        cmocka_unit_test(loads_follow_the_weights),
        cmocka_unit_test(a_join_moves_its_share_and_only_to_the_new_node),
    };
    return cmocka_run_group_tests(exact, NULL, NULL) + (scale ? cmocka_run_group_tests(simulated, NULL, NULL) : 0);
}
