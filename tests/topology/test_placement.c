/* Placement against a search of every assignment, and at the size of a rack. */
#include "base/arith.h"
#include "gpu/topology/placement.h"
#include "gpu/topology/route.h"
#include "tests/support/check.h"

enum { MAX_GPUS = HX_TOPOLOGY_MAX_GPUS };

typedef struct problem {
    hx_topology topology;
    hx_bus_id visible[MAX_GPUS];
    uint32_t gpus, kvp, tpa;
    uint64_t cost[MAX_GPUS][MAX_GPUS]; /* by ordinal */
} problem;

/* PCIe only: two GPUs to a switch, and four to a node. */
static problem *new_machine(uint32_t gpus)
{
    problem *p = test_alloc(sizeof *p);
    p->gpus = p->topology.gpu_count = gpus;
    for (uint32_t i = 0; i < gpus; i++) {
        p->visible[i] = hx_bus_id_make(i, 1, 0, 0);
        p->topology.gpus[i] = (hx_gpu_info){
            .pcie = {.bus_id = p->visible[i], .bridges = {i / 2}, .bridge_count = 1, .numa_node = (int)i / 4},
            .nvlink_gb_per_s = 25};
    }
    return p;
}

static void shuffle(problem *p, uint64_t *seed)
{
    for (uint32_t left = p->gpus; left > 1; left--) {
        hx_bus_id *chosen = &p->visible[test_random(seed) % left], last = p->visible[left - 1];
        p->visible[left - 1] = *chosen;
        *chosen = last;
    }
}

static const hx_gpu_info *gpu_at(const problem *p, uint32_t ordinal)
{
    return hx_topology_find_gpu(&p->topology, p->visible[ordinal]);
}

/* Joins the GPUs of ordinals [0, size), [size, 2 * size) and so on. */
static void join_islands(problem *p, uint32_t size, uint8_t links)
{
    for (uint32_t a = 0; a < p->gpus; a++)
        for (uint32_t b = a / size * size; b < a; b++)
            p->topology.gpus[gpu_at(p, a) - p->topology.gpus].peer_nvlinks[gpu_at(p, b) - p->topology.gpus] = links;
}

static void price_routes(problem *p)
{
    for (uint32_t a = 0; a < p->gpus; a++)
        for (uint32_t b = 0; b < p->gpus; b++)
            p->cost[a][b] = a == b ? 0 : hx_route_between(&p->topology, gpu_at(p, a), gpu_at(p, b)).cost;
}

static uint64_t cost_to_earlier(const problem *p, const hx_place *places, uint32_t rank)
{
    require(p->tpa > 0, "no layout");
    uint64_t sum = 0;
    for (uint32_t other = 0; other < rank; other++)
        sum += p->cost[places[rank].gpu][places[other].gpu] * (rank % p->tpa == other % p->tpa ? 2 : 1);
    return sum;
}

static bool is_even(const problem *p, const uint32_t *ranks_on)
{
    uint32_t least = UINT32_MAX, most = 0;
    for (uint32_t gpu = 0; gpu < p->gpus; gpu++) {
        least = HX_MIN(least, ranks_on[gpu]);
        most = HX_MAX(most, ranks_on[gpu]);
    }
    return most <= least + 1;
}

/* Places the ranks, checks that the result is valid, and returns its cost. */
static uint64_t place(problem *p, hx_place *places_out)
{
    price_routes(p);
    assert_ok(hx_place_ranks(&p->topology, p->visible, p->gpus, p->kvp, p->tpa, places_out));
    uint32_t ranks_on[MAX_GPUS] = {0};
    uint64_t cost = 0;
    for (uint32_t rank = 0; rank < p->kvp * p->tpa; rank++) {
        require(places_out[rank].gpu < p->gpus, "no such GPU");
        const hx_gpu_info *gpu = gpu_at(p, places_out[rank].gpu);
        assert_int_equal(places_out[rank].numa_node, gpu ? gpu->pcie.numa_node : HX_ANY_NODE);
        ranks_on[places_out[rank].gpu]++;
        cost += cost_to_earlier(p, places_out, rank);
    }
    assert_true(is_even(p, ranks_on));
    return cost;
}

/* The least cost of the ranks from `rank` on. Those of one group are alike, so they take GPUs in ascending order. */
static uint64_t brute_force(const problem *p, hx_place *places, uint32_t *ranks_on, uint32_t rank)
{
    const uint64_t impossible = UINT64_MAX / 2;
    if (rank == p->kvp * p->tpa)
        return is_even(p, ranks_on) ? 0 : impossible;
    uint64_t least = impossible;
    for (uint32_t gpu = rank < p->tpa ? 0 : places[rank - p->tpa].gpu; gpu < p->gpus; gpu++) {
        if (ranks_on[gpu] == hx_div_up((uint64_t)p->kvp * p->tpa, p->gpus))
            continue;
        places[rank].gpu = gpu;
        ranks_on[gpu]++;
        uint64_t cost = cost_to_earlier(p, places, rank) + brute_force(p, places, ranks_on, rank + 1);
        least = HX_MIN(least, cost);
        ranks_on[gpu]--;
    }
    return least;
}

/* Some GPUs, in any order, of a board with an NVSwitch and a few links down, or with NVLink islands of 1 to 4. */
static problem *random_machine(uint64_t seed)
{
    problem *p = new_machine(8);
    uint32_t island = seed % 5;
    shuffle(p, &seed);
    if (island)
        join_islands(p, island, 6);
    for (uint32_t i = 0; i < p->gpus && !island; i++)
        p->topology.gpus[i].switch_nvlinks = test_random(&seed) % 4 ? 18 : test_random(&seed) % 18;
    shuffle(p, &seed);
    p->gpus -= test_random(&seed) % 2 ? 0 : test_random(&seed) % 8;
    return p;
}

TEST(small_machines_get_the_cheapest_placement)
{
    for (uint64_t seed = 0; seed < 100; seed++) {
        problem *p = random_machine(seed);
        for (p->kvp = 1; p->kvp <= 8; p->kvp++) {
            for (p->tpa = 1; p->kvp * p->tpa <= 8; p->tpa++) {
                hx_place places[8];
                uint64_t got = place(p, places), least = brute_force(p, places, (uint32_t[8]){0}, 0);
                require(got == least, "seed %zu, %u x %u on %u GPUs costs %zu, not %zu", seed, p->kvp, p->tpa, p->gpus,
                        got, least);
            }
        }
        free(p);
    }
}

TEST(each_group_of_a_rack_finds_its_own_island)
{
    uint64_t seed = 1;
    problem *p = new_machine(72);
    shuffle(p, &seed);
    join_islands(p, 8, 18);
    shuffle(p, &seed);
    p->kvp = p->tpa = 8;
    hx_place places[64];
    place(p, places);
    for (uint32_t rank = p->tpa; rank < 64; rank++) {
        const hx_gpu_info *own = gpu_at(p, places[rank].gpu), *first = gpu_at(p, places[rank % p->tpa].gpu);
        assert_int_equal(hx_route_between(&p->topology, own, first).kind, HX_ROUTE_NVLINK);
    }
    free(p);
}

TEST(with_nothing_known_gpus_are_dealt_in_order)
{
    const hx_bus_id visible[] = {7, 3, HX_NO_BUS_ID, 5, 9};
    hx_topology *empty = test_alloc(sizeof *empty);
    for (int i = 0; i < 2; i++) {
        hx_place places[4];
        assert_ok(hx_place_ranks(i ? empty : NULL, visible, HX_COUNT(visible), 2, 2, places));
        for (uint32_t rank = 0; rank < 4; rank++)
            assert_true(places[rank].gpu == rank && places[rank].numa_node == HX_ANY_NODE);
    }
    free(empty);
}

TEST(every_count_of_ranks_is_shared_evenly)
{
    problem *p = new_machine(7);
    hx_place places[HX_MAX_DEVICES];
    for (p->kvp = 1; p->kvp <= HX_MAX_DEVICES; p->kvp++)
        for (p->tpa = 1; p->kvp * p->tpa <= HX_MAX_DEVICES; p->tpa++)
            place(p, places);
    free(p);
}

TEST(bad_counts_are_refused)
{
    hx_place place;
    assert_fails(hx_place_ranks(NULL, NULL, 0, 1, 1, &place), HX_INVALID, "0 GPUs");
    assert_fails(hx_place_ranks(NULL, NULL, MAX_GPUS + 1, 1, 1, &place), HX_INVALID, "CUDA_VISIBLE_DEVICES");
    assert_fails(hx_place_ranks(NULL, NULL, 1, 0, 1, &place), HX_INVALID, "--kvp 0");
    assert_fails(hx_place_ranks(NULL, NULL, 1, 1 << 16, 1 << 16, &place), HX_INVALID, "64 ranks");
}

TEST(bus_ids_read_as_cuda_and_nvml_write_them)
{
    assert_string_equal(hx_bus_id_format(hx_bus_id_parse("0000:3B:1F.7")).text, "0000:3b:1f.7");
    assert_string_equal(hx_bus_id_format(hx_bus_id_parse("00010019:01:00.0")).text, "10019:01:00.0");
    static const char *const bad[] = {"", "3b:00.0", "0000:3b:20.0", "0000:3b:00.0x", "0000::00.0", "-1:00:00.0"};
    for (size_t i = 0; i < HX_COUNT(bad); i++)
        require(hx_bus_id_parse(bad[i]) == HX_NO_BUS_ID, "'%s' was accepted", bad[i]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(small_machines_get_the_cheapest_placement),
        cmocka_unit_test(each_group_of_a_rack_finds_its_own_island),
        cmocka_unit_test(with_nothing_known_gpus_are_dealt_in_order),
        cmocka_unit_test(every_count_of_ranks_is_shared_evenly),
        cmocka_unit_test(bad_counts_are_refused),
        cmocka_unit_test(bus_ids_read_as_cuda_and_nvml_write_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
