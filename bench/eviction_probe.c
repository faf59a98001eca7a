/* Prints the longest hold of the store's lock, in CPU time, while eviction has the most to do: with contexts of a
 * million tokens, and with many thousands of leaves that are leased or named. `eviction_probe DATA_DIR`, which must be
 * new. */
#include "base/clock.h"
#include "bench/probe.h"
#include "kvstore/context.h"
#include "kvstore/group_put.h"
#include "kvstore/store.h"
#include "kvstore/transfer/lease.h"

enum { PAGE = 4096, STEP = 16, LONG_STEPS = 65536, LEASED = 50000, NAMED = 5000, TIMEOUT_MS = 60000 };

static const hx_group FULL = {HX_GROUP_FULL, 1, 1, PAGE / STEP, STEP, HX_RAW_BYTES, .compress_ratio = 1};
static const hx_group WINDOW = {HX_GROUP_WINDOW,      1, 1, PAGE / STEP, STEP, HX_RAW_BYTES, .compress_ratio = 1,
                                .window_tokens = 8192};

static hx_store *store;
static hx_namespace_spec spec;
static int64_t longest_ns;
static const char *longest_site;

static void note_hold(void *context, const char *site, int64_t wall_ns, int64_t cpu_ns)
{
    (void)context, (void)wall_ns;
    longest_site = cpu_ns > longest_ns ? site : longest_site;
    longest_ns = HX_MAX(longest_ns, cpu_ns);
}

static hx_chain *chain_of(uint32_t id, size_t steps)
{
    static uint32_t tokens[LONG_STEPS * STEP];
    hx_chain *chain;
    tokens[0] = id;
    must(hx_chain_create(store, HX_DEFAULT_TENANT, "probe", tokens, steps * STEP, NULL, 0, &chain));
    return chain;
}

static void put(uint32_t id, size_t steps, const hx_context_options *context)
{
    static const char page[PAGE];
    hx_chain *chain = chain_of(id, steps);
    hx_selection all = hx_select_all(&spec, 0);
    hx_put_options options = {.deadline_ns = hx_deadline_in_ms(TIMEOUT_MS), .context = context};
    hx_group_put *writing;
    must(hx_group_put_start(chain, &all, &options, &writing));
    for (uint64_t left = hx_spec_context_bytes(&spec, steps * STEP); left > 0; left -= PAGE)
        must(hx_group_put_append(writing, page, PAGE));
    must(hx_group_put_finish(writing, &(hx_group_put_result){0}));
    hx_chain_free(chain);
}

static void open_store(const char *dir, uint64_t pages, uint64_t disk_bytes, const hx_group_list *groups)
{
    must(hx_store_open(
        &(hx_store_options){.data_dirs = {dir}, .dram_bytes = pages * PAGE, .disk_bytes = disk_bytes, .lru = true},
        &store));
    must(hx_spec_set_groups(&spec, groups));
    must(hx_store_create_namespace(store, "probe", &spec, hx_deadline_in_ms(TIMEOUT_MS)));
}

static void watch(hx_lock_profiler profiler)
{
    hx_chain *any = chain_of(0, 1);
    hx_lock_set_profiler(hx_chain_lock(any), profiler);
    hx_chain_free(any);
}

/* Contexts of this length pass through the tier. */
static void measure(const char *name, size_t steps, uint32_t contexts)
{
    longest_ns = 0;
    watch((hx_lock_profiler){note_hold, NULL});
    for (uint32_t i = 0; i < 2 * contexts; i++)
        put(UINT32_MAX - i / 2, steps - 1 + i % 2, NULL);
    watch((hx_lock_profiler){0});
    printf("%s: %.3f ms, in %s\n", name, (double)longest_ns / 1e6, longest_site);
}

static void close_store(void)
{
    must(hx_store_delete_namespace(store, HX_DEFAULT_TENANT, "probe", hx_deadline_in_ms(TIMEOUT_MS)));
    hx_store_close(store);
}

int main(int argc, char **argv)
{
    static hx_lease *leases[LEASED];
    const hx_group_list plain = {1, {FULL}}, hybrid = {3, {FULL, FULL, WINDOW}};
    if (argc != 2) {
        fputs("usage: eviction_probe DATA_DIR\n", stderr);
        return 2;
    }
    open_store(argv[1], LONG_STEPS * 3 / 2, 0, &plain);
    measure("1M tokens", LONG_STEPS, 3);
    close_store();

    open_store(argv[1], LONG_STEPS * 5 / 2, 0, &hybrid);
    measure("1M tokens in three groups", LONG_STEPS, 3);
    close_store();

    open_store(argv[1], LEASED + 100, 0, &plain);
    for (uint32_t i = 0; i < LEASED; i++) {
        put(i, 1, NULL);
        hx_chain *chain = chain_of(i, 1);
        must(hx_lease_start(chain, 0, 1, hx_deadline_in_ms(TIMEOUT_MS), &leases[i]));
        hx_chain_free(chain);
    }
    measure("50,000 leased leaves", 80, 3);
    for (uint32_t i = 0; i < LEASED; i++)
        hx_lease_release(leases[i]);
    close_store();

    /* Each of a window's blocks is a leaf. */
    open_store(argv[1], (uint64_t)NAMED * 20, HX_GIB, &hybrid);
    for (uint32_t i = 0; i < NAMED / 500; i++) {
        char name[16];
        snprintf(name, sizeof name, "%u", i);
        put(i, 500, &(hx_context_options){.name = name, .pin = HX_DRAM});
    }
    measure("5,000 named leaves", 20000, 3);
    hx_store_close(store);
    return 0;
}
