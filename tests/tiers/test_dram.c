/* The DRAM tier's ranges, pages and nodes. The topology is described to hwloc: two nodes, with CPUs 0 and 1. */
#include "gpu/device/pages.h"
#include "tests/support/check.h"
#include "tiers/memory/dram.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static const hx_memory_nodes NO_NODES = {0};

static hx_dram *open_dram(uint64_t bytes, const hx_memory_nodes *nodes)
{
    hx_dram *dram;
    assert_ok(hx_dram_open(&(hx_dram_options){.bytes = bytes, .nodes = nodes, .checks_pages = true}, &dram));
    return dram;
}

static hx_dram_place take(hx_dram *dram, hx_dram_request request)
{
    hx_dram_place place = {0};
    if (!hx_dram_take_whole(dram, &request, &place))
        while (request.bytes)
            assert_ok(hx_dram_take_range(dram, &request, &place));
    return place;
}

TEST(any_free_bytes_serve_any_block_and_join_again)
{
    enum { CAPACITY = 4 << 20, SLOTS = 300, MOST_BYTES = 1 << 17, STEPS = 30000 };
    static unsigned char pattern[MOST_BYTES + SLOTS], got[MOST_BYTES];
    struct {
        hx_dram_place place;
        size_t size;
    } held[SLOTS] = {0};
    hx_memory_nodes nodes = {.count = 2, .items = {{0, 1, true}, {1, 1, true}}};
    hx_dram *dram = open_dram(CAPACITY, &nodes);
    uint64_t seed = 1, used = 0, split = 0;
    for (size_t i = 0; i < sizeof pattern; i++)
        pattern[i] = (unsigned char)test_random(&seed);
    for (size_t step = 0; step < STEPS + SLOTS; step++) {
        size_t slot = step < STEPS ? test_random(&seed) % SLOTS : step - STEPS, size = held[slot].size;
        if (size) {
            size_t offset = test_random(&seed) % size, count = test_random(&seed) % (size - offset + 1);
            hx_scatter bytes = hx_dram_place_bytes(held[slot].place, size);
            require(!memcmp(hx_scatter_read(bytes, got), pattern + slot, size), "blocks overlap");
            hx_scatter part =
                hx_scatter_part(hx_scatter_part(bytes, offset / 2, size - offset / 2), offset - offset / 2, count);
            require(!memcmp(hx_scatter_read(part, got), pattern + slot + offset, count), "a part has wrong bytes");
            hx_dram_give_back(dram, held[slot].place, hx_round_up(size, HX_DRAM_UNIT_BYTES));
            used -= hx_round_up(size, HX_DRAM_UNIT_BYTES);
            held[slot].size = 0;
        }
        while (hx_dram_settle(dram))
            continue;
        assert_int_equal(hx_dram_free_bytes(dram), CAPACITY - used);
        bool pages = step % 3 == 0;
        size = hx_round_up(1 + test_random(&seed) % (MOST_BYTES >> step % 4), pages ? 4096 : 1);
        uint64_t bytes = hx_round_up(size, HX_DRAM_UNIT_BYTES);
        if (step >= STEPS || used + bytes > CAPACITY)
            continue;
        bool has_pages = pages && hx_dram_free_page_bytes(dram) >= bytes;
        held[slot].place = take(dram, (hx_dram_request){bytes, pages, (int)(step % 2)});
        held[slot].size = size;
        used += bytes;
        hx_scatter taken = hx_dram_place_bytes(held[slot].place, size);
        hx_scatter_write(taken, pattern + slot);
        split += taken.later_count > 0;
        bool paged = true;
        for (struct iovec range; hx_scatter_next(&taken, &range);)
            paged &= ((uintptr_t)range.iov_base | range.iov_len) % 4096 == 0;
        assert_true(!pages || (paged == has_pages && paged == hx_dram_place_is_paged(held[slot].place)));
    }
    assert_true(split > STEPS / 100);
    for (int node = 0; node < 2; node++)
        assert_true(hx_dram_take_whole(dram, &(hx_dram_request){CAPACITY / 2, true, node}, &held->place));
    hx_dram_close(dram);
}

/* ---- Pages */

static bool file_has(const char *path, const char *text)
{
    char line[128] = "";
    FILE *file = fopen(path, "re");
    bool has = file && fgets(line, sizeof line, file) && strstr(line, text);
    if (file)
        fclose(file);
    return has;
}

static uint64_t huge_bytes_in_process(void)
{
    char line[256];
    uint64_t kib = 0;
    FILE *file = fopen("/proc/self/smaps_rollup", "re");
    assert_non_null(file);
    while (fgets(line, sizeof line, file))
        if (!strncmp(line, "AnonHugePages:", 14) || !strncmp(line, "Private_Hugetlb:", 16))
            kib += strtoull(strchr(line, ':') + 1, NULL, 10);
    fclose(file);
    return kib * HX_KIB;
}

TEST(it_says_which_pages_it_got)
{
    char text[80];
    uint64_t before = huge_bytes_in_process();
    hx_dram *dram = open_dram(8 * HX_MIB + 4096, &NO_NODES);
    char *first = take(dram, (hx_dram_request){.bytes = 8 * HX_MIB}).bytes;
    *first = 7;
    hx_dram_describe(dram, text, sizeof text);
    assert_int_equal(*first, 7);
    assert_int_equal((uintptr_t)first % HX_HUGE_PAGE_BYTES, 0);
    assert_int_equal(strstr(text, "huge") != NULL, huge_bytes_in_process() > before);
    if (file_has("/sys/kernel/mm/transparent_hugepage/enabled", "[never]"))
        assert_null(strstr(text, "transparent"));
    hx_dram_close(dram);
}

/* A host with reserved pages, which a container may not be allowed to touch. */
static enum { AS_THE_HOST, RESERVED, RESERVED_BUT_FORBIDDEN } huge_pages;

void *real_mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset) __asm__("__real_mmap");
void *pretend_mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset) __asm__("__wrap_mmap");

void *pretend_mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset)
{
    if (huge_pages == AS_THE_HOST || !(flags & MAP_HUGETLB))
        return real_mmap(at, size, protection, flags, fd, offset);
    assert_true(size % HX_HUGE_PAGE_BYTES == 0 && !(flags & MAP_NORESERVE));
    return real_mmap(at, size, huge_pages == RESERVED ? protection : PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, fd,
                     offset);
}

TEST(reserved_pages_are_used_only_if_all_can_be_touched)
{
    for (huge_pages = RESERVED_BUT_FORBIDDEN; huge_pages != AS_THE_HOST; huge_pages--) {
        char text[80];
        hx_dram *dram = open_dram(3 * HX_MIB, &NO_NODES);
        hx_dram_describe(dram, text, sizeof text);
        assert_int_equal(strstr(text, "reserved") != NULL, huge_pages == RESERVED);
        memset(take(dram, (hx_dram_request){.bytes = 3 * HX_MIB}).bytes, 1, 3 * HX_MIB);
        hx_dram_close(dram);
    }
}

/* ---- Nodes */

static bool run_on(int first_cpu, int last_cpu)
{
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    for (int cpu = first_cpu; cpu <= last_cpu; cpu++)
        CPU_SET((size_t)cpu, &cpus);
    return sched_setaffinity(0, sizeof cpus, &cpus) == 0;
}

static void find_two_nodes(hx_memory_nodes *nodes_out)
{
    if (!run_on(0, 0) || !run_on(1, 1) || !run_on(0, 1))
        skip();
    hx_memory_nodes_find(nodes_out);
    if (!nodes_out->count) /* the test itself runs under a memory policy */
        skip();
    assert_int_equal(nodes_out->count, 2);
}

static int node_of_next(hx_dram *dram, uint64_t bytes, int numa_node)
{
    return hx_dram_node_of(dram, take(dram, (hx_dram_request){bytes, false, numa_node}).bytes);
}

TEST(a_block_goes_to_its_writers_node_and_spills_to_the_other)
{
    hx_memory_nodes nodes;
    char text[80];
    find_two_nodes(&nodes);
    hx_dram *dram = open_dram(8 * HX_MIB, &nodes);
    hx_dram_describe(dram, text, sizeof text);
    assert_non_null(strstr(text, "2 NUMA nodes"));
    for (int cpu = 0; cpu < 2; cpu++) {
        assert_true(run_on(cpu, cpu));
        assert_int_equal(node_of_next(dram, HX_MIB, HX_ANY_NODE), cpu);
    }
    assert_int_equal(node_of_next(dram, HX_MIB, 0), 0); /* where its device is */
    assert_int_equal(node_of_next(dram, 2 * HX_MIB, HX_ANY_NODE), 1);
    assert_int_equal(node_of_next(dram, 3 * HX_MIB / 2, HX_ANY_NODE), 0);
    hx_dram_place both = take(dram, (hx_dram_request){3 * HX_MIB / 2, false, HX_ANY_NODE});
    assert_int_equal(hx_scatter_count(hx_dram_place_bytes(both, 3 * HX_MIB / 2)), 2);
    assert_int_equal(hx_dram_free_bytes(dram), 0);
    hx_dram_give_back(dram, both, 3 * HX_MIB / 2);
    hx_dram_close(dram);
}

TEST(nodes_share_the_budget_as_they_do_the_devices)
{
    hx_memory_nodes nodes;
    hx_dram *dram;
    find_two_nodes(&nodes);
    assert_ok(hx_dram_open(&(hx_dram_options){NULL, 8 * HX_MIB, &nodes, (int[]){0, 1, 1, 1}, 4, false}, &dram));
    assert_int_equal(node_of_next(dram, 6 * HX_MIB, 1), 1);
    assert_int_equal(node_of_next(dram, 2 * HX_MIB, 1), 0);
    hx_dram_close(dram);
}

TEST(the_processs_own_placement_is_honoured)
{
    hx_memory_nodes nodes;
    find_two_nodes(&nodes);
    assert_true(run_on(1, 1));
    hx_memory_nodes_find(&nodes);
    hx_dram *dram = open_dram(8 * HX_MIB, &nodes);
    assert_int_equal(node_of_next(dram, 8 * HX_MIB, 0), 1);
    hx_dram_close(dram);

    if (syscall(SYS_set_mempolicy, MPOL_INTERLEAVE, &(uint64_t){1}, 64) != 0)
        skip();
    hx_memory_nodes_find(&nodes);
    syscall(SYS_set_mempolicy, MPOL_DEFAULT, NULL, 0);
    dram = open_dram(8 * HX_MIB, &nodes);
    assert_int_equal(node_of_next(dram, 8 * HX_MIB, 0), HX_ANY_NODE);
    hx_dram_close(dram);
}

int main(void)
{
    setenv("HWLOC_SYNTHETIC", "numa:2 pu:1", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_free_bytes_serve_any_block_and_join_again),
        cmocka_unit_test(it_says_which_pages_it_got),
        cmocka_unit_test(reserved_pages_are_used_only_if_all_can_be_touched),
        cmocka_unit_test(a_block_goes_to_its_writers_node_and_spills_to_the_other),
        cmocka_unit_test(nodes_share_the_budget_as_they_do_the_devices),
        cmocka_unit_test(the_processs_own_placement_is_honoured),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
