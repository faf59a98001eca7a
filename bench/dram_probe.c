/* Churns a full DRAM tier with blocks of mixed sizes, and prints what a block's allocation costs, its evictions
 * included, and how far it scatters them. `dram_probe MIX DRAM_MIB TURNOVERS`, where MIX is one of those below.
 * Contexts are reused at random, so they do not leave in the order in which they came. */
#include "base/clock.h"
#include "kvstore/index/allocator.h"
#include "kvstore/index/block_copy.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/request_tracker.h"
#include "kvstore/store.h"
#include "kvstore/transfer/chain.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_KINDS = 4, MAX_CONTEXT_BLOCKS = 1024, TIMEOUT_MS = 60000 };

/* A layer has 4 * heads * head_dim bytes. */
typedef struct kind {
    uint32_t layers, heads, head_dim;
    uint32_t most_blocks; /* in a context */
    uint32_t weight;      /* among the contexts */
} kind;

static const struct {
    const char *name;
    kind kinds[MAX_KINDS];
} mixes[] = {
    {"uniform", {{5, 1, 512, 128, 1}}},
    {"snapshots", {{5, 1, 512, 128, 100}, {60, 256, 1024, 1, 1}}},
    {"worst", {{1, 1, 256, 1, 65536}, {64, 256, 1024, 1, 1}}},
    {"models", {{7, 3, 1001, 32, 8}, {30, 3, 1024, 16, 4}, {80, 16, 1024, 2, 1}, {5, 1, 512, 128, 16}}},
};

typedef struct tally {
    uint64_t blocks, ranges;
    int64_t spent_ns;
} tally;

static hx_store *store;

static void must(hx_status status)
{
    if (status == HX_OK)
        return;
    fprintf(stderr, "dram_probe: %s\n", hx_last_error());
    exit(1);
}

static uint64_t block_bytes(const kind *of)
{
    return (uint64_t)4 * of->layers * of->heads * of->head_dim;
}

static uint32_t kind_of(const kind *kinds, uint32_t id)
{
    uint64_t total = 0;
    uint32_t i = 0;
    for (size_t k = 0; k < MAX_KINDS; k++)
        total += kinds[k].weight;
    for (uint64_t pick = hx_mix(id + 1) % total; pick >= kinds[i].weight; i++)
        pick -= kinds[i].weight;
    return i;
}

static hx_chain *chain_of(const kind *kinds, uint32_t id)
{
    uint32_t tokens[MAX_CONTEXT_BLOCKS], number = kind_of(kinds, id);
    size_t count = 1 + hx_mix(~(uint64_t)id) % kinds[number].most_blocks;
    for (size_t i = 0; i < count; i++)
        tokens[i] = id;
    hx_chain *chain;
    must(hx_chain_create(store, HX_DEFAULT_TENANT, (char[]){(char)('a' + number), 0}, tokens, count, NULL, 0, &chain));
    return chain;
}

static void use_context(const kind *kinds, uint32_t id)
{
    hx_chain *chain = chain_of(kinds, id);
    hx_lock_acquire(hx_chain_lock(chain));
    hx_tracker_join(chain, HX_ACCESS_READ);
    hx_lock_release(hx_chain_lock(chain));
    hx_chain_free(chain);
}

/* As a put does, but without the bytes. Returns how many it would have had. */
static uint64_t add_context(const kind *kinds, uint32_t id, tally *sums)
{
    hx_chain *chain = chain_of(kinds, id);
    hx_lock *lock = hx_chain_lock(chain);
    size_t blocks = hx_chain_blocks(chain);
    tally *sum = &sums[kind_of(kinds, id)];
    for (size_t depth = 0; depth < blocks; depth++, sum->blocks++) {
        hx_block_copy *copy;
        hx_lock_acquire(lock);
        if (!depth)
            hx_tracker_join(chain, HX_ACCESS_WRITE);
        int64_t start_ns = hx_now_ns();
        must(hx_block_copy_alloc(&(hx_alloc_request){chain, depth, .tier = HX_DRAM}, &copy));
        sum->spent_ns += hx_now_ns() - start_ns;
        sum->ranges += hx_scatter_count(hx_block_copy_bytes(copy));
        must(hx_block_copy_publish(copy, chain, depth));
        hx_tracker_touch(chain, depth);
        hx_block_copy_unpin(chain->index, copy);
        hx_lock_release(lock);
    }
    hx_chain_free(chain);
    return blocks * block_bytes(&kinds[kind_of(kinds, id)]);
}

static void note_hold(void *longest_ns, const char *site, int64_t wall_ns, int64_t cpu_ns)
{
    (void)site, (void)wall_ns;
    *(int64_t *)longest_ns = HX_MAX(*(int64_t *)longest_ns, cpu_ns);
}

static void print_round(const kind *kinds, const tally *sums, uint64_t dram_bytes)
{
    printf("%5.1f%% used",
           100.0 * (double)hx_metrics_get(hx_store_metrics(store), "dram_used_bytes") / (double)dram_bytes);
    for (size_t i = 0; i < MAX_KINDS; i++)
        if (sums[i].blocks)
            printf(" | %.0f KiB: %.2f ranges, %.2f us", (double)block_bytes(&kinds[i]) / HX_KIB,
                   (double)sums[i].ranges / (double)sums[i].blocks,
                   (double)sums[i].spent_ns / 1e3 / (double)sums[i].blocks);
    printf("\n");
}

/* The last of the rounds has the lock's profiler on, which slows each hold. */
static void churn(const kind *kinds, uint64_t dram_bytes, uint64_t turnovers)
{
    enum { ROUNDS = 5 };
    int64_t longest_ns = 0;
    uint32_t id = 0;
    hx_chain *any = chain_of(kinds, 0);
    for (int round = 0; round <= ROUNDS; round++) {
        tally sums[MAX_KINDS] = {0};
        if (round == ROUNDS)
            hx_lock_set_profiler(hx_chain_lock(any), (hx_lock_profiler){note_hold, &longest_ns});
        for (uint64_t done = 0; done < dram_bytes * turnovers / ROUNDS; id++) {
            done += add_context(kinds, id, sums);
            uint64_t cached = hx_metrics_get(hx_store_metrics(store), "dram_blocks") / (kinds->most_blocks / 2 + 1);
            use_context(kinds, id - (uint32_t)(hx_mix((uint64_t)id << 32) % (HX_MIN(cached, id) + 1)));
        }
        if (round < ROUNDS)
            print_round(kinds, sums, dram_bytes);
    }
    hx_lock_set_profiler(hx_chain_lock(any), (hx_lock_profiler){0});
    hx_chain_free(any);
    printf("longest hold: %.0f us of CPU\n", (double)longest_ns / 1e3);
}

int main(int count, char **arguments)
{
    size_t mix = 0;
    while (count == 4 && mix < HX_COUNT(mixes) && strcmp(mixes[mix].name, arguments[1]) != 0)
        mix++;
    if (count != 4 || mix == HX_COUNT(mixes)) {
        fprintf(stderr, "usage: dram_probe uniform|snapshots|worst|models DRAM_MIB TURNOVERS\n");
        return 2;
    }
    const kind *kinds = mixes[mix].kinds;
    hx_store_options options = {.dram_bytes = strtoull(arguments[2], NULL, 10) * HX_MIB, .lru = true};
    must(hx_store_open(&options, &store));
    printf("%s\n", hx_store_describe(store));
    for (size_t i = 0; i < MAX_KINDS && kinds[i].weight; i++) {
        hx_namespace_spec spec = {.layers = kinds[i].layers,
                                  .kv_heads = kinds[i].heads,
                                  .head_dim = kinds[i].head_dim,
                                  .block_tokens = 1,
                                  .dtype = HX_FP16};
        must(hx_store_create_namespace(store, (char[]){(char)('a' + i), 0}, &spec, hx_deadline_in_ms(TIMEOUT_MS)));
    }
    churn(kinds, options.dram_bytes, strtoull(arguments[3], NULL, 10));
    hx_store_close(store);
    return 0;
}
