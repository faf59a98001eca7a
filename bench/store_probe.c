/* Measures, on the store itself, what its public API would blur. Each run prints one JSON object.
 *
 *   store_probe lookup              a lookup of 1M tokens, and their hashing alone
 *   store_probe dram BLOCKS         memory and the cost of operations, with that many blocks in DRAM,
 *   store_probe both BLOCKS DIR     in DRAM and on disk,
 *   store_probe restart BLOCKS DIR  and only on disk, in the directory that `both` left
 *   store_probe latency DIR         a disk read's latency, idle and under full write load */
#include "base/time_slice.h"
#include "bench/probe.h"
#include "kvstore/store.h"

#include <unistd.h>

enum { BLOCK_TOKENS = HX_DEFAULT_BLOCK_TOKENS, LONGEST_BLOCKS = 62500, PATIENCE_MS = 120000, MAX_SAMPLES = 1 << 16 };
/* Small blocks leave the cost of the index, not of moving bytes. */
static const hx_namespace_spec SMALL = {
    .layers = 1, .kv_heads = 1, .head_dim = 4, .block_tokens = BLOCK_TOKENS, .dtype = HX_FP16};
static const hx_namespace_spec LARGE = {
    .layers = 32, .kv_heads = 4, .head_dim = 128, .block_tokens = BLOCK_TOKENS, .dtype = HX_FP16};
static const char SPACE[] = "probe";

static char noise[HX_MIB];

static int64_t deadline(void)
{
    return hx_deadline_in_ms(PATIENCE_MS);
}

static uint64_t next_random(uint64_t *state)
{
    *state = *state * 6364136223846793005 + 1442695040888963407;
    return *state >> 33;
}

typedef struct samples {
    double values[MAX_SAMPLES];
    size_t count;
} samples;

static void add_since(samples *set, int64_t start_ns)
{
    if (set->count < MAX_SAMPLES)
        set->values[set->count++] = hx_ms_since(start_ns);
}

static int compare_values(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double percentile_ms(samples *set, size_t percent)
{
    require(set->count, "nothing was measured");
    qsort(set->values, set->count, sizeof *set->values, compare_values);
    return set->values[hx_div_up(set->count * percent, 100) - 1];
}

/* ---- Contexts, which differ by their salt */

static uint32_t tokens[LONGEST_BLOCKS * BLOCK_TOKENS];

static hx_store *open_store(const hx_store_options *options, const hx_namespace_spec *spec)
{
    hx_store *store;
    must(hx_store_open(options, &store));
    must(hx_store_create_namespace(store, SPACE, spec, deadline()));
    return store;
}

static hx_chain *chain_of(hx_store *store, uint64_t context, size_t blocks)
{
    hx_chain *chain;
    must(hx_chain_create(store, HX_DEFAULT_TENANT, SPACE, tokens, blocks * BLOCK_TOKENS, &context, sizeof context,
                         &chain));
    return chain;
}

static void put(hx_store *store, uint64_t context, size_t blocks)
{
    hx_chain *chain = chain_of(store, context, blocks);
    hx_put *writing;
    hx_put_result result;
    must(hx_put_start(chain, &(hx_put_options){.deadline_ns = deadline()}, &writing));
    for (size_t i = 0; i < blocks; i++)
        must(hx_put_append(writing, noise, hx_spec_block_bytes(hx_chain_spec(chain))));
    must(hx_put_finish(writing, &result));
    hx_chain_free(chain);
}

static hx_match lookup(hx_store *store, uint64_t context, size_t blocks)
{
    hx_chain *chain = chain_of(store, context, blocks);
    hx_match match = hx_chain_lookup(chain);
    hx_chain_free(chain);
    return match;
}

/* Whether all of it came. */
static bool get(hx_store *store, uint64_t context, size_t blocks)
{
    hx_chain *chain = chain_of(store, context, blocks);
    hx_lease *lease;
    size_t readable;
    must(hx_lease_start(chain, 0, blocks, deadline(), &lease));
    must(hx_lease_wait(lease, deadline(), &readable));
    for (size_t i = 0; i < readable; i++) {
        hx_scatter block = hx_lease_block(lease, i);
        const char *expected = (const char *)noise;
        for (struct iovec range; hx_scatter_next(&block, &range); expected += range.iov_len)
            require(memcmp(range.iov_base, expected, range.iov_len) == 0, "a block has wrong bytes");
    }
    hx_lease_release(lease);
    hx_chain_free(chain);
    return readable == blocks;
}

static uint64_t metric(const hx_store *store, const char *name)
{
    return hx_metrics_get(hx_store_metrics(store), name);
}

/* ---- Lookup. Contexts take turns, so that the CPU's cache holds little of the index. */

enum { LOOKUP_CONTEXTS = 16, LOOKUPS = 48 };

static void probe_lookup(void)
{
    static samples looking, hashing;
    hx_store *store = open_store(&(hx_store_options){.dram_bytes = 512 * HX_MIB}, &SMALL);
    for (uint64_t context = 0; context < LOOKUP_CONTEXTS; context++)
        put(store, context, LONGEST_BLOCKS);
    hx_key key = {0};
    for (uint64_t i = 0; i < LOOKUPS; i++) {
        int64_t start_ns = hx_now_ns();
        require(lookup(store, i % LOOKUP_CONTEXTS, LONGEST_BLOCKS).blocks == LONGEST_BLOCKS, "a lookup missed");
        add_since(&looking, start_ns);
        start_ns = hx_now_ns();
        for (size_t block = 0; block < LONGEST_BLOCKS; block++)
            key = hx_key_child(&key, tokens + block * BLOCK_TOKENS, BLOCK_TOKENS, NULL, 0);
        add_since(&hashing, start_ns);
    }
    printf("{\"lookup_ms\": %f, \"hashing_ms\": %f}\n", percentile_ms(&looking, 50), percentile_ms(&hashing, 50));
    hx_store_close(store);
}

/* ---- Scale */

enum { CONTEXT_BLOCKS = 100, TIMED_CONTEXTS = 1000, DISK_BYTES_A_BLOCK = 4096 };

/* The process's own memory, less the blocks' bytes. */
static double overhead_bytes(const hx_store *store)
{
    return resident_bytes() - (double)metric(store, "dram_used_bytes");
}

static double ns_a_block(int64_t start_ns, size_t contexts)
{
    return (double)(hx_now_ns() - start_ns) / (double)(contexts * CONTEXT_BLOCKS);
}

/* The mean over all puts and their writes, so that no growth of a table or log can fall outside it. */
static double fill(hx_store *store, size_t contexts)
{
    int64_t start_ns = hx_now_ns();
    for (uint64_t context = 0; context < contexts; context++)
        put(store, context, CONTEXT_BLOCKS);
    must(hx_store_flush(store, deadline()));
    return ns_a_block(start_ns, contexts);
}

static void probe_scale(size_t blocks, const char *dir, bool restart)
{
    size_t contexts = blocks / CONTEXT_BLOCKS;
    require(contexts, "give at least 100 blocks");
    hx_store_options options = {.dram_bytes = restart ? 0 : blocks * hx_spec_block_bytes(&SMALL) + HX_MIB,
                                .disk_bytes = dir ? blocks * DISK_BYTES_A_BLOCK + 16 * HX_MIB : 0,
                                .data_dirs = {dir}};
    int64_t start_ns = hx_now_ns();
    hx_store *store = open_store(&options, &SMALL);
    double open_ms = hx_ms_since(start_ns), put_ns = restart ? 0 : fill(store, contexts),
           memory = overhead_bytes(store);
    size_t held = metric(store, dir ? "disk_blocks" : "dram_blocks"), dropped = metric(store, "dropped_writes");
    if (held != contexts * CONTEXT_BLOCKS)
        must(HX_FAIL(HX_NO_SPACE, "the tier holds only %zu blocks, and %zu writes were dropped", held, dropped));
    uint64_t seed = 1;
    start_ns = hx_now_ns();
    for (size_t i = 0; i < TIMED_CONTEXTS; i++)
        require(lookup(store, next_random(&seed) % contexts, CONTEXT_BLOCKS).blocks == CONTEXT_BLOCKS,
                "a lookup missed");
    double lookup_ns = ns_a_block(start_ns, TIMED_CONTEXTS);
    size_t gets = HX_MIN(contexts, (size_t)TIMED_CONTEXTS);
    start_ns = hx_now_ns();
    for (size_t i = 0; i < gets; i++) /* each once, so that none finds an earlier one's load */
        require(get(store, i * contexts / gets, CONTEXT_BLOCKS), "a get missed");
    printf("{\"open_ms\": %f, \"memory_bytes\": %.0f, \"put_ns\": %f, \"lookup_ns\": %f, \"get_ns\": %f}\n", open_ms,
           memory, put_ns, lookup_ns, ns_a_block(start_ns, gets));
    fflush(stdout);
    _exit(0); /* so the restart is one after a crash */
}

/* ---- Latency. Idle and loaded spells alternate, as a shared drive's speed drifts. */

enum { READ_SET_BLOCKS = 512, WRITE_BLOCKS = 32, SPELLS = 3, SPELL_MS = 1500, READ_GAP_US = 1000 };

typedef struct load {
    hx_store *store;
    uint64_t next_context;
    atomic_bool stop;
} load;

static void *write_flat_out(void *argument)
{
    load *writer = argument;
    hx_time_slice_set(HX_SLICE_LONG_US); /* as the server does for a put */
    while (!writer->stop)
        put(writer->store, writer->next_context++, WRITE_BLOCKS);
    return NULL;
}

/* Counts only blocks that no faster tier has. */
static void read_for_a_spell(hx_store *store, samples *latencies)
{
    static uint64_t next;
    for (int64_t end_ns = hx_deadline_in_ms(SPELL_MS); hx_now_ns() < end_ns;) {
        uint64_t context = next++ % READ_SET_BLOCKS;
        if (!lookup(store, context, 1).blocks_at[HX_DISK])
            continue;
        usleep(READ_GAP_US);
        int64_t start_ns = hx_now_ns();
        if (get(store, context, 1))
            add_since(latencies, start_ns);
    }
}

static void probe_latency(const char *dir)
{
    static samples idle, loaded;
    hx_time_slice_set(HX_SLICE_SHORT_US); /* and for a get */
    hx_store *store = open_store(
        &(hx_store_options){.dram_bytes = 256 * HX_MIB, .disk_bytes = 4 * HX_GIB, .data_dirs = {dir}}, &LARGE);
    load writer = {.store = store, .next_context = READ_SET_BLOCKS};
    uint64_t written_bytes = 0;
    for (int spell = 0; spell < SPELLS; spell++) {
        for (uint64_t context = 0; context < READ_SET_BLOCKS; context++) /* the load may have evicted some */
            put(store, context, 1);
        must(hx_store_flush(store, deadline()));
        hx_store_evict_all(store, HX_DRAM);
        read_for_a_spell(store, &idle);
        pthread_t thread;
        writer.stop = false;
        uint64_t before = metric(store, "disk_written_bytes");
        require(pthread_create(&thread, NULL, write_flat_out, &writer) == 0, "cannot start a thread");
        read_for_a_spell(store, &loaded);
        written_bytes += metric(store, "disk_written_bytes") - before;
        writer.stop = true;
        pthread_join(thread, NULL);
    }
    printf("{\"idle_p50_ms\": %f, \"idle_p99_ms\": %f, \"loaded_p50_ms\": %f, \"loaded_p99_ms\": %f, \"loaded_reads\": "
           "%zu, \"write_gb_per_s\": %f}\n",
           percentile_ms(&idle, 50), percentile_ms(&idle, 99), percentile_ms(&loaded, 50), percentile_ms(&loaded, 99),
           loaded.count, (double)written_bytes / (SPELLS * SPELL_MS * 1e6));
    hx_store_close(store);
}

int main(int argc, char **argv)
{
    uint64_t seed = 0;
    for (size_t i = 0; i < sizeof noise; i++)
        noise[i] = (char)next_random(&seed);
    for (size_t i = 0; i < HX_COUNT(tokens); i++)
        tokens[i] = (uint32_t)next_random(&seed);
    const char *probe = argc > 1 ? argv[1] : "";
    bool restart = !strcmp(probe, "restart");
    if (argc == 2 && !strcmp(probe, "lookup"))
        probe_lookup();
    else if (argc == 3 && !strcmp(probe, "latency"))
        probe_latency(argv[2]);
    else if ((argc == 3 && !strcmp(probe, "dram")) || (argc == 4 && (restart || !strcmp(probe, "both"))))
        probe_scale(strtoul(argv[2], NULL, 10), argv[3], restart);
    else
        require(false, "give lookup, dram BLOCKS, both BLOCKS DIR, restart BLOCKS DIR or latency DIR");
    return 0;
}
