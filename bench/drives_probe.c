/* Puts and gets through a store whose drives are simulated, each with the same fixed speed.
 *
 *   drives_probe DIR DRIVES CLIENTS MB_PER_S [full | slow]
 *
 * One client moves one long context, and several move many short ones. With `full`, every write must evict. With
 * `slow`, one drive also has a tenth of the speed. It prints one JSON object: for the puts and the gets, the speed, and
 * each block's time on each kind of thread and under the store's lock. DIR is for the catalog. */
#include "base/clock.h"
#include "base/file.h"
#include "kvstore/read_cursor.h"
#include "kvstore/store.h"
#include "tiers/simulated/simulated_drive.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

enum { BLOCK_TOKENS = HX_DEFAULT_BLOCK_TOKENS, SHORT_BLOCKS = 64, BLOCKS_A_DRIVE = 512, MAX_CLIENTS = 512 };
enum { LATENCY_US = 100, PATIENCE_MS = 600000 };
#define DRAM_BYTES_A_DRIVE (128 * HX_MIB)
static const hx_namespace_spec SPEC = {
    .layers = 32, .kv_heads = 4, .head_dim = 128, .block_tokens = BLOCK_TOKENS, .dtype = HX_FP16};
static const char SPACE[] = "probe";
static const char *const THREADS[] = {"drive owner", "disk placement", "catalog", "write checksum", "read checksum"};

static char zeros[HX_MIB]; /* one block */
static uint32_t tokens[HX_MAX_DRIVES * BLOCKS_A_DRIVE * BLOCK_TOKENS];

/* Clients take its contexts one after another. */
typedef struct phase {
    hx_store *store;
    void (*move)(const hx_chain *chain);
    size_t context_blocks;
    _Atomic uint64_t next;
    uint64_t end;
} phase;

static void must(hx_status status)
{
    if (status != HX_OK) {
        fprintf(stderr, "drives_probe: %s\n", hx_last_error());
        exit(1);
    }
}

static void put(const hx_chain *chain)
{
    hx_put *writing;
    must(hx_put_start(chain, &(hx_put_options){.deadline_ns = hx_deadline_in_ms(PATIENCE_MS)}, &writing));
    for (size_t i = 0; i < hx_chain_blocks(chain); i++)
        must(hx_put_append(writing, zeros, sizeof zeros));
    must(hx_put_finish(writing, &(hx_put_result){0}));
}

/* As the server's get does, but for the copy to the client. */
static void get(const hx_chain *chain)
{
    int64_t deadline_ns = hx_deadline_in_ms(PATIENCE_MS);
    hx_read_cursor cursor;
    hx_read_options options = {chain, {0, (uint32_t)hx_chain_blocks(chain)}, .layers = {0, SPEC.layers}};
    hx_read_cursor_start(&cursor, &options);
    for (size_t done = 0, blocks; done < options.blocks.count; done += blocks) {
        hx_read_window window;
        must(hx_read_cursor_next(&cursor, 0, deadline_ns, &window));
        if (!window.lease)
            must(HX_FAIL(HX_NOT_FOUND, "a get ended at block %zu", done));
        must(hx_read_cursor_wait(&cursor, &window, SPEC.layers - 1, deadline_ns, &blocks));
        hx_lease_release(window.lease);
    }
    hx_read_cursor_end(&cursor);
}

static void *run_client(void *argument)
{
    phase *work = argument;
    for (uint64_t context; (context = work->next++) < work->end;) {
        hx_chain *chain;
        must(hx_chain_create(work->store, HX_DEFAULT_TENANT, SPACE, tokens, work->context_blocks * BLOCK_TOKENS,
                             &context, sizeof context, &chain));
        work->move(chain);
        hx_chain_free(chain);
    }
    return NULL;
}

static void run_clients(phase *work, size_t clients)
{
    pthread_t threads[MAX_CLIENTS];
    for (size_t i = 0; i < clients; i++)
        if (pthread_create(&threads[i], NULL, run_client, work) != 0)
            must(HX_FAIL(HX_NO_MEMORY, "cannot start a thread"));
    for (size_t i = 0; i < clients; i++)
        pthread_join(threads[i], NULL);
}

static void flush(const phase *work)
{
    must(hx_store_flush(work->store, hx_deadline_in_ms(PATIENCE_MS)));
}

static char *read_task_file(const char *task, const char *name)
{
    hx_path path;
    char *text = NULL;
    if (hx_path_format(&path, "%s/%s", task, name) == HX_OK)
        (void)hx_file_read(path.text, HX_KIB, &text, &(size_t){0}); /* the thread may have ended */
    return text;
}

/* Of all the threads of that name, so far. */
static double cpu_ns(const char *thread)
{
    glob_t tasks = {0};
    double sum = 0;
    glob("/proc/self/task/*", 0, NULL, &tasks);
    for (size_t i = 0; i < tasks.gl_pathc; i++) {
        char *name = read_task_file(tasks.gl_pathv[i], "comm"), *times = read_task_file(tasks.gl_pathv[i], "schedstat");
        if (name && times && strncmp(name, thread, strlen(thread)) == 0)
            sum += strtod(times, NULL);
        free(name);
        free(times);
    }
    globfree(&tasks);
    return sum;
}

static double metric(const phase *work, const char *name)
{
    return (double)hx_metrics_get(hx_store_metrics(work->store), name);
}

/* `counter` has the bytes that the drives really moved, so that DRAM's hits and dropped writes do not count. */
static void measure(const char *name, phase *work, size_t clients, const char *counter)
{
    double before[HX_COUNT(THREADS)], blocks = (double)((work->end - work->next) * work->context_blocks);
    for (size_t i = 0; i < HX_COUNT(THREADS); i++)
        before[i] = cpu_ns(THREADS[i]);
    double bytes = metric(work, counter), held_ns = metric(work, "lock_held_ns");
    int64_t start_ns = hx_now_ns();
    run_clients(work, clients);
    double unflushed_gb_per_s = (metric(work, counter) - bytes) / hx_ms_since(start_ns) / 1e6;
    flush(work);
    double ms = hx_ms_since(start_ns);
    bytes = HX_MIN(metric(work, counter) - bytes, blocks * sizeof zeros);
    printf("\"%s\": {\"gb_per_s\": %.4f, \"before_flush_gb_per_s\": %.4f, \"ns_a_block\": {\"lock\": %.0f", name,
           bytes / ms / 1e6, unflushed_gb_per_s, (metric(work, "lock_held_ns") - held_ns) / blocks);
    for (size_t i = 0; i < HX_COUNT(THREADS); i++)
        printf(", \"%s\": %.0f", THREADS[i], (cpu_ns(THREADS[i]) - before[i]) / blocks);
    printf("}}");
}

static void set_speeds(hx_drive_backend *const *drives, size_t count, uint64_t bytes_per_second, bool one_is_slow)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t speed = one_is_slow && i + 1 == count ? bytes_per_second / 10 : bytes_per_second;
        hx_simulated_drive_change(drives[i], &(hx_drive_model){speed, speed, .latency_us = LATENCY_US});
    }
}

int main(int argc, char **argv)
{
    size_t count = argc >= 5 ? strtoul(argv[2], NULL, 10) : 0, clients = count ? strtoul(argv[3], NULL, 10) : 0;
    bool slow = argc == 6 && !strcmp(argv[5], "slow"), full = slow || (argc == 6 && !strcmp(argv[5], "full"));
    if (count > HX_MAX_DRIVES || !clients || clients > MAX_CLIENTS || argc != 5 + full)
        must(HX_FAIL(HX_INVALID, "give DIR DRIVES CLIENTS MB_PER_S [full | slow], with up to %d drives and %d clients",
                     HX_MAX_DRIVES, MAX_CLIENTS));
    static hx_path dirs[HX_MAX_DRIVES];
    hx_drive_backend *drives[HX_MAX_DRIVES];
    size_t blocks = count * BLOCKS_A_DRIVE;
    hx_store_options options = {.dram_bytes = count * DRAM_BYTES_A_DRIVE,
                                .disk_bytes = blocks * sizeof zeros * (full ? 2 : 1000),
                                .drives = drives,
                                .lru = true}; /* so that the timed contexts are the ones that stay */
    for (size_t i = 0; i < count; i++) {
        must(hx_path_format(&dirs[i], "%s/%zu", argv[1], i));
        must(hx_simulated_drive_create(&(hx_drive_model){0}, &drives[i]));
        options.data_dirs[i] = dirs[i].text;
    }
    phase work = {.move = put, .context_blocks = SHORT_BLOCKS};
    must(hx_store_open(&options, &work.store));
    must(hx_store_create_namespace(work.store, SPACE, &SPEC, hx_deadline_in_ms(PATIENCE_MS)));
    /* Untimed: every page of DRAM is touched. */
    work.end = (full ? options.disk_bytes : options.dram_bytes) / sizeof zeros / SHORT_BLOCKS;
    run_clients(&work, 1);
    flush(&work);
    set_speeds(drives, count, strtoull(argv[4], NULL, 10) * 1000000, slow);

    uint64_t first = work.end;
    work.next = first;
    work.context_blocks = clients == 1 ? blocks : SHORT_BLOCKS;
    work.end += blocks / work.context_blocks;
    printf("{");
    measure("put", &work, clients, "disk_admitted_bytes");
    hx_store_evict_all(work.store, HX_DRAM);
    work.move = get;
    work.next = first;
    printf(", ");
    measure("get", &work, clients, "disk_read_bytes");
    printf("}\n");
    hx_store_close(work.store);
    for (size_t i = 0; i < count; i++)
        hx_simulated_drive_free(drives[i]);
    return 0;
}
