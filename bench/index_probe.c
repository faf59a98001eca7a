/* Measures the index of a large store: its memory, the holds of its lock, and a restart. The drive is simulated, and
 * forgets all but its first sectors; the catalog and the key database are real files in DIR. Each phase prints one JSON
 * object.
 *
 *   index_probe fill BLOCKS DIR     puts that many blocks, in segments of 40, and stops cleanly
 *   index_probe restart BLOCKS DIR  starts on what `fill` left as after a power cut, and ends by deleting it all
 *
 * A hold's CPU time leaves out the time for which its thread was descheduled. */
#include "bench/probe.h"
#include "kvstore/context.h"
#include "kvstore/segment/metadata/format.h"
#include "tiers/simulated/simulated_drive.h"

#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

#define DRAM_BYTES (32 * HX_MIB)
#define DRIVE_MEMORY_BYTES (32 * HX_MIB)
enum { BLOCK_TOKENS = HX_DEFAULT_BLOCK_TOKENS, CONTEXT_BLOCKS = 40, LONG_BLOCKS = 62500, DISK_BYTES_A_BLOCK = 4096 };
enum {
    TIMED_CONTEXTS = 2000,
    MOST_FOLLOWED_CONTEXTS = 25000,
    CONTEXTS_A_TAKE = 250,
    SCRUB_MS = 2000,
    PATIENCE_MS = 600000
};
static const hx_namespace_spec SPEC = {
    .layers = 1, .kv_heads = 1, .head_dim = 4, .block_tokens = BLOCK_TOKENS, .dtype = HX_FP16};
static const char LARGE[] = "large", FOLLOWED[] = "followed";

static hx_store *store;
static hx_drive_backend *drive;
static hx_lock *lock;
static uint32_t tokens[LONG_BLOCKS * BLOCK_TOKENS];

static int64_t deadline(void)
{
    return hx_deadline_in_ms(PATIENCE_MS);
}

static uint64_t metric(const char *name)
{
    return hx_metrics_get(hx_store_metrics(store), name);
}

/* ---- Phases */

static struct {
    int64_t start_ns, longest_ns, longest_cpu_ns;
    uint64_t held_ns, holds, long_holds, long_cpu_holds;
    const char *site;
} phase;

static void note_hold(void *unused, const char *site, int64_t wall_ns, int64_t cpu_ns)
{
    (void)unused;
    phase.holds++;
    phase.long_holds += wall_ns > 1000000;
    phase.long_cpu_holds += cpu_ns > 1000000;
    phase.longest_ns = HX_MAX(phase.longest_ns, wall_ns);
    phase.site = cpu_ns > phase.longest_cpu_ns ? site : phase.site;
    phase.longest_cpu_ns = HX_MAX(phase.longest_cpu_ns, cpu_ns);
}

static void begin_phase(void)
{
    memset(&phase, 0, sizeof phase);
    phase.start_ns = hx_now_ns();
    phase.held_ns = metric("lock_held_ns");
    hx_lock_set_profiler(lock, (hx_lock_profiler){.note = note_hold});
}

/* With a hold for each block, the profiler's system calls add to the time under the lock. */
static void begin_unprofiled_phase(void)
{
    begin_phase();
    hx_lock_set_profiler(lock, (hx_lock_profiler){0});
}

static void end_phase(const char *name, uint64_t blocks)
{
    hx_lock_set_profiler(lock, (hx_lock_profiler){0});
    printf("{\"phase\": \"%s\", \"seconds\": %.2f, \"blocks\": %" PRIu64
           ", \"lock_ns_a_block\": %.0f, \"holds\": %" PRIu64
           ", \"longest_cpu_us\": %.0f, \"in\": \"%s\", \"cpu_over_1ms\": %" PRIu64
           ", \"longest_wall_us\": %.0f, \"wall_over_1ms\": %" PRIu64 "}\n",
           name, hx_ms_since(phase.start_ns) / 1000, blocks,
           (double)(metric("lock_held_ns") - phase.held_ns) / (double)HX_MAX(blocks, 1), phase.holds,
           (double)phase.longest_cpu_ns / 1000, phase.site ? phase.site : "", phase.long_cpu_holds,
           (double)phase.longest_ns / 1000, phase.long_holds);
}

/* All of the process, less the DRAM tier and the simulated drive. */
static void report_memory(const char *name, uint64_t drive_bytes)
{
    double bytes = resident_bytes() - (double)metric("dram_used_bytes") - (double)drive_bytes;
    printf("{\"phase\": \"%s\", \"blocks\": %" PRIu64 ", \"bytes_a_block\": %.1f}\n", name, metric("disk_blocks"),
           bytes / (double)metric("disk_blocks"));
}

/* ---- Contexts, which differ in their first token */

static hx_chain *chain_of(const char *space, uint64_t context, size_t blocks)
{
    hx_chain *chain;
    tokens[0] = (uint32_t)context;
    must(hx_chain_create(store, HX_DEFAULT_TENANT, space, tokens, blocks * BLOCK_TOKENS, NULL, 0, &chain));
    return chain;
}

static void put(const char *space, uint64_t context, size_t blocks, const char *name)
{
    static const char zeros[CONTEXT_BLOCKS * 256];
    hx_chain *chain = chain_of(space, context, blocks);
    hx_put *writing;
    hx_context_options named = {.name = name, .pin = HX_DISK};
    must(hx_put_start(chain, &(hx_put_options){.deadline_ns = deadline(), .context = name ? &named : NULL}, &writing));
    for (size_t i = 0; i < blocks; i += CONTEXT_BLOCKS)
        must(hx_put_append(writing, zeros, HX_MIN(blocks - i, CONTEXT_BLOCKS) * hx_spec_block_bytes(&SPEC)));
    must(hx_put_finish(writing, &(hx_put_result){0}));
    hx_chain_free(chain);
}

static uint64_t put_all(const char *space, uint64_t first, uint64_t end)
{
    for (uint64_t context = first; context < end; context++)
        put(space, context, CONTEXT_BLOCKS, NULL);
    must(hx_store_flush(store, deadline()));
    return (end - first) * CONTEXT_BLOCKS;
}

static size_t lookup(const char *space, uint64_t context, size_t blocks)
{
    hx_chain *chain = chain_of(space, context, blocks);
    size_t found = hx_chain_lookup(chain).blocks;
    hx_chain_free(chain);
    return found;
}

static size_t get(uint64_t context)
{
    hx_chain *chain = chain_of(LARGE, context, CONTEXT_BLOCKS);
    hx_lease *lease;
    size_t readable;
    must(hx_lease_start(chain, 0, CONTEXT_BLOCKS, deadline(), &lease));
    must(hx_lease_wait(lease, deadline(), &readable));
    hx_lease_release(lease);
    hx_chain_free(chain);
    require(readable == CONTEXT_BLOCKS, "a get missed");
    return readable;
}

static hx_status delete (uint64_t context, size_t blocks, bool purge, int64_t deadline_ns)
{
    hx_chain *chain = chain_of(LARGE, context, blocks);
    hx_status status = hx_chain_delete(chain, 0, purge, deadline_ns, &(size_t){0});
    hx_chain_free(chain);
    return status;
}

/* ---- The store */

static void open_store(uint64_t blocks, const char *dir)
{
    static hx_event_log_name followed = {.name = "followed"};
    hx_store_options options = {.dram_bytes = DRAM_BYTES,
                                .disk_bytes = (blocks + 2 * (uint64_t)MOST_FOLLOWED_CONTEXTS * CONTEXT_BLOCKS) *
                                              DISK_BYTES_A_BLOCK,
                                .data_dirs = {dir},
                                .drives = &drive,
                                .event_log_count = 1,
                                .event_logs = &followed};
    drive->bytes = drive->bytes ? drive->bytes : options.disk_bytes / 16 * 15; /* as if it held what `fill` wrote */
    must(hx_store_open(&options, &store));
    must(hx_store_create_namespace(store, LARGE, &SPEC, deadline()));
    hx_chain *chain = chain_of(LARGE, 0, 1);
    lock = hx_chain_lock(chain);
    hx_chain_free(chain);
}

static void close_store(void)
{
    uint64_t blocks = metric("disk_blocks");
    int64_t start_ns = hx_now_ns();
    hx_store_close(store);
    printf("{\"phase\": \"stop\", \"seconds\": %.2f, \"blocks\": %" PRIu64 "}\n", hx_ms_since(start_ns) / 1000, blocks);
}

static void look_up_at_random(uint64_t contexts)
{
    uint64_t found = 0;
    begin_phase();
    for (uint64_t i = 0; i < TIMED_CONTEXTS; i++)
        found += lookup(LARGE, hx_mix(i) % contexts, CONTEXT_BLOCKS);
    end_phase("lookup", found);
    require(found == (uint64_t)TIMED_CONTEXTS * CONTEXT_BLOCKS, "a lookup missed");
}

/* A 1M-token context, which comes after all others. */
static void use_long_context(uint64_t context, bool purge)
{
    begin_phase();
    put(LARGE, context, LONG_BLOCKS, "long");
    end_phase("put and pin 1M tokens", LONG_BLOCKS);
    begin_phase();
    require(lookup(LARGE, context, LONG_BLOCKS) == LONG_BLOCKS, "a lookup missed");
    end_phase("look up 1M tokens", LONG_BLOCKS);
    begin_phase();
    must(hx_context_delete(store, HX_DEFAULT_TENANT, "long", purge, deadline(), &(size_t){0}));
    end_phase(purge ? "purge 1M tokens" : "delete 1M tokens", LONG_BLOCKS);
}

/* New contexts, which the drive remembers. Returns the next. */
static uint64_t put_and_get(uint64_t first)
{
    uint64_t end = first + MOST_FOLLOWED_CONTEXTS / 2;
    begin_phase();
    end_phase("put", put_all(LARGE, first, (first + end) / 2));
    begin_unprofiled_phase();
    end_phase("put, not profiled", put_all(LARGE, (first + end) / 2, end));
    uint64_t got = 0;
    begin_phase();
    for (uint64_t context = first; context < first + TIMED_CONTEXTS / 2; context++)
        got += get(context);
    end_phase("get from disk", got);
    return end;
}

static void fill(uint64_t blocks, const char *dir)
{
    uint64_t contexts = blocks / CONTEXT_BLOCKS;
    open_store(blocks, dir);
    put_all(LARGE, 0, contexts);
    require(metric("disk_blocks") == contexts * CONTEXT_BLOCKS, "the disk has not kept every block");
    report_memory("memory", DRIVE_MEMORY_BYTES);
    use_long_context(contexts, true);
    close_store();
}

static struct stat stat_catalog(const hx_path *path)
{
    struct stat about;
    require(stat(path->text, &about) == 0, "there is no catalog; run `fill` first");
    return about;
}

static uint64_t take_events(void)
{
    static hx_changes changes;
    uint64_t count = 0;
    for (bool more = true; more; count += changes.count)
        more = hx_event_log_take(hx_store_event_log(store, 0), &changes);
    return count;
}

static void await_sweep(void)
{
    while (metric("deleted_blocks"))
        usleep(10000);
}

/* Takes their events meanwhile, as a publisher does. */
static uint64_t put_followed(uint64_t first, uint64_t end)
{
    for (uint64_t next = first; next < end; next += CONTEXTS_A_TAKE, take_events())
        put_all(FOLLOWED, next, HX_MIN(next + CONTEXTS_A_TAKE, end));
    return (end - first) * CONTEXT_BLOCKS;
}

static void follow_events(uint64_t contexts)
{
    must(hx_store_create_namespace(store, FOLLOWED, &SPEC, deadline()));
    begin_phase();
    end_phase("put with events", put_followed(0, contexts / 2));
    begin_unprofiled_phase();
    end_phase("put with events, not profiled", put_followed(contexts / 2, contexts));
    uint64_t blocks = contexts * CONTEXT_BLOCKS;
    begin_phase();
    hx_event_log_restart(hx_store_event_log(store, 0));
    require(take_events() == blocks, "the replay lacks blocks");
    end_phase("replay events", blocks);
    begin_phase();
    must(hx_store_delete_namespace(store, HX_DEFAULT_TENANT, FOLLOWED, deadline()));
    take_events();
    await_sweep();
    end_phase("delete a followed namespace", blocks);
}

/* Holds that do nothing but read the clock. One that is long all the same has lost its time to an interrupt or to the
 * hypervisor. */
static void hold_idly(uint64_t holds)
{
    begin_phase();
    hx_lock_acquire(lock);
    while (phase.holds < holds)
        hx_lock_yield(lock);
    hx_lock_release(lock);
    end_phase("control", holds);
}

static void restart(uint64_t blocks, const char *dir)
{
    uint64_t contexts = blocks / CONTEXT_BLOCKS;
    hx_path catalog;
    must(hx_path_format(&catalog, "%s/" HX_CATALOG_FILE, dir));
    struct stat before = stat_catalog(&catalog);
    require(truncate(catalog.text, before.st_size - HX_ENCODED_SEGMENT_RECORD + 1) == 0, "cannot tear the catalog");
    int64_t start_ns = hx_now_ns();
    open_store(blocks, dir);
    double serving_s = hx_ms_since(start_ns) / 1000;
    uint64_t unloaded = metric("disk_unloaded_blocks");
    begin_phase();
    must(hx_store_await_loaded(store, deadline()));
    end_phase("load", unloaded);
    printf("{\"phase\": \"restart\", \"serving_seconds\": %.2f, \"loaded_seconds\": %.2f}\n", serving_s,
           hx_ms_since(start_ns) / 1000);
    report_memory("memory after a restart", 0);

    uint64_t next = contexts;
    begin_phase(); /* the torn end is cause for a rewrite, which each flush takes further */
    for (; stat_catalog(&catalog).st_ino == before.st_ino; next++)
        put_all(LARGE, next, next + 1);
    end_phase("rewrite the catalog", blocks);

    look_up_at_random(contexts);
    use_long_context(put_and_get(next), false);
    follow_events(HX_MIN(contexts, (uint64_t)MOST_FOLLOWED_CONTEXTS));

    uint64_t on_disk = metric("disk_blocks");
    begin_phase(); /* this drive has none of the old blocks, so it drops each that it reads */
    hx_status status = delete (0, CONTEXT_BLOCKS, true, hx_deadline_in_ms(SCRUB_MS));
    require(status == HX_OK || status == HX_TIMEOUT, hx_last_error());
    end_phase("scrub", on_disk - metric("disk_blocks"));

    on_disk = metric("disk_blocks");
    begin_phase();
    must(hx_store_delete_namespace(store, HX_DEFAULT_TENANT, LARGE, deadline()));
    must(hx_store_create_namespace(store, LARGE, &SPEC, deadline()));
    require(!lookup(LARGE, contexts - 1, CONTEXT_BLOCKS), "a deleted block was found");
    await_sweep();
    end_phase("delete the namespace", on_disk);
    hold_idly(phase.holds);
    close_store();
}

int main(int argc, char **argv)
{
    uint64_t blocks = argc == 4 ? strtoull(argv[2], NULL, 10) : 0;
    require(blocks >= 1000000 && (!strcmp(argv[1], "fill") || !strcmp(argv[1], "restart")),
            "give fill or restart, at least 1000000 blocks, and a directory");
    setvbuf(stdout, NULL, _IOLBF, 0);
    must(hx_simulated_drive_create(&(hx_drive_model){.memory_bytes = DRIVE_MEMORY_BYTES}, &drive));
    (*argv[1] == 'f' ? fill : restart)(blocks, argv[3]);
    hx_simulated_drive_free(drive);
    return 0;
}
