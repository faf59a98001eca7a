/* Measures a lookup's latency on an idle server, and beside many clients that wait for a slow simulated drive.
 *
 *     waiting_probe DIRECTORY [CLIENTS [KIND]]
 *
 * The server, the waiting clients and the client that looks up are three processes. Each waiting client has its own
 * connection and buffer, and calls again as soon as it is answered. It prints a line of JSON for each kind of wait. */
#include "base/file.h"
#include "base/log.h"
#include "base/thread.h"
#include "helixkv/client.h"
#include "server/services.h"
#include "tiers/simulated/simulated_drive.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BLOCK_BYTES = 256 << 10, STORED_BLOCKS = 3000, LOOKUP_BLOCKS = 64, BLOCK_TOKENS = 16 };
enum { LOOKUPS = 2000, LOOKUP_PAUSE_US = 500, SETTLE_US = 1500 * 1000, NEVER_MS = 3600 * 1000 };
static const hx_drive_model SLOW = {25000000, 25000000, .latency_us = 5000, .sync_us = 1000000};

typedef enum verb { GET, PUT, DURABLE_PUT, PURGE } verb;

static const struct wait_kind {
    const char *name;
    verb verb;
    uint64_t dram_bytes;
} KINDS[] = {{"get, for a read", GET, 256 * HX_MIB},
             {"get, for room", GET, 32 * HX_MIB},
             {"put", PUT, 32 * HX_MIB},
             {"durable put", DURABLE_PUT, 256 * HX_MIB},
             {"purge", PURGE, 32 * HX_MIB}};

/* What the processes of one measurement share. */
static struct {
    const struct wait_kind *kind;
    const char *directory;
    uint32_t clients;
    bool grpc_only;
    pid_t probe, server;
    hx_address_text address;
    atomic_uint listening, loading, connected, next_block, answers;
} * run;

static void check(hx_status status)
{
    if (status != HX_OK) {
        fprintf(stderr, "waiting_probe: %s\n", hx_last_error());
        kill(run->probe, SIGTERM); /* its children end with it */
        _exit(1);
    }
}

static pid_t start_process(void (*body)(void))
{
    pid_t child = fork();
    if (child < 0)
        check(hx_file_fail("start", "a process"));
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        body();
        _exit(0);
    }
    return child;
}

static void fill_tokens(uint32_t *tokens, size_t count, uint32_t id)
{
    for (size_t i = 0; i < count; i++)
        tokens[i] = id;
}

/* ---- The server */

static void store_zeros(hx_store *store, uint32_t id, size_t blocks)
{
    static const char ZEROS[BLOCK_BYTES];
    uint32_t tokens[LOOKUP_BLOCKS * BLOCK_TOKENS];
    fill_tokens(tokens, blocks * BLOCK_TOKENS, id);
    hx_chain *chain;
    hx_put *put;
    check(hx_chain_create_from(store, HX_DEFAULT_TENANT, "ns",
                               &(hx_chain_source){.tokens = tokens, .token_count = blocks * BLOCK_TOKENS}, &chain));
    check(hx_put_start(chain, &(hx_put_options){.deadline_ns = INT64_MAX}, &put));
    for (size_t i = 0; i < blocks; i++)
        check(hx_put_append(put, ZEROS, BLOCK_BYTES));
    check(hx_put_finish(put, &(hx_put_result){0}));
    hx_chain_free(chain);
}

static void serve(void)
{
    hx_drive_backend *drive;
    hx_store *store;
    hx_services *services;
    check(hx_simulated_drive_create(&(hx_drive_model){0}, &drive));
    hx_store_options options = {.dram_bytes = run->kind->dram_bytes,
                                .disk_bytes = 64 * HX_GIB,
                                .data_dirs = {run->directory},
                                .drives = &drive,
                                .stall_ms = NEVER_MS,
                                .lru = true};
    check(hx_store_open(&options, &store));
    hx_namespace_spec spec = {
        .layers = 4, .kv_heads = 8, .head_dim = 128, .block_tokens = BLOCK_TOKENS, .dtype = HX_FP16};
    check(hx_store_create_namespace(store, "ns", &spec, INT64_MAX));
    store_zeros(store, UINT32_MAX, LOOKUP_BLOCKS);
    for (uint32_t id = 0; id < STORED_BLOCKS && (run->kind->verb == GET || run->kind->verb == PURGE); id++)
        store_zeros(store, id, 1);
    hx_store_close(store);
    check(hx_store_open(&options, &store));
    hx_simulated_drive_change(drive, &SLOW);
    check(hx_services_start(store, &(hx_services_options){{.host = "127.0.0.1"}, .stall_ms = NEVER_MS}, &services));
    run->address = hx_address_format(hx_services_address(services));
    run->listening = true;
    pause();
}

/* ---- The clients that wait */

static void *keep_calling(void *unused)
{
    hx_client *client;
    hx_client_transfer transfer = {sizeof transfer, .size = BLOCK_BYTES, .durable = run->kind->verb == DURABLE_PUT};
    hx_client_options options = {sizeof options, NEVER_MS, .grpc_only = run->grpc_only, .relay_only = true};
    check(hx_client_connect(run->address.text, &options, &client));
    check(hx_client_buffer_create(client, BLOCK_BYTES, &transfer.buffer));
    for (run->connected++;; run->answers++) {
        uint32_t tokens[BLOCK_TOKENS], id = run->next_block++;
        fill_tokens(tokens, BLOCK_TOKENS, run->kind->verb == GET ? id % STORED_BLOCKS : id);
        hx_client_chain chain = {sizeof chain, "ns", tokens, .token_count = BLOCK_TOKENS};
        hx_client_result result = {.struct_size = sizeof result};
        check(run->kind->verb == GET     ? hx_client_get_into(client, &chain, &transfer, &result)
              : run->kind->verb == PURGE ? hx_client_purge(client, &chain, 0, &result.tokens)
                                         : hx_client_put_from(client, &chain, &transfer, &result));
    }
    return unused;
}

static void run_clients(void)
{
    for (uint32_t i = 0; i < run->clients; i++)
        check(hx_thread_start_detached("client", keep_calling, NULL, 0));
    pause();
}

/* ---- The client that looks up */

typedef struct sample {
    double p50_us, p99_us, answers_per_s;
    uint64_t threads, suspended; /* the most threads and the fewest waiting calls that it saw */
} sample;

static hx_status note_suspended(void *user, const char *name, uint64_t value)
{
    sample *seen = user;
    if (!strcmp(name, "rpc_calls_suspended"))
        seen->suspended = HX_MIN(seen->suspended, value);
    return HX_OK;
}

static uint64_t server_threads(void)
{
    hx_path tasks;
    struct stat directory;
    check(hx_path_format(&tasks, "/proc/%d/task", run->server));
    return stat(tasks.text, &directory) == 0 ? directory.st_nlink - 2 : 0;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static sample look_up(hx_client *client)
{
    static double times_us[LOOKUPS];
    uint32_t tokens[LOOKUP_BLOCKS * BLOCK_TOKENS];
    fill_tokens(tokens, HX_COUNT(tokens), UINT32_MAX);
    hx_client_chain chain = {sizeof chain, "ns", tokens, .token_count = HX_COUNT(tokens)};
    hx_client_match match = {.struct_size = sizeof match};
    sample seen = {.suspended = UINT64_MAX};
    int64_t first_ns = hx_now_ns();
    unsigned answers = run->answers;
    for (size_t i = 0; i < LOOKUPS; i++) {
        if (i % 100 == 0)
            check(hx_client_stats(client, note_suspended, &seen));
        uint64_t threads = server_threads();
        seen.threads = HX_MAX(seen.threads, threads);
        usleep(LOOKUP_PAUSE_US);
        int64_t start_ns = hx_now_ns();
        check(hx_client_lookup(client, &chain, &match));
        times_us[i] = hx_ms_since(start_ns) * 1000;
        check(match.matched_tokens == HX_COUNT(tokens) ? HX_OK : HX_FAIL(HX_NOT_FOUND, "the lookup missed"));
    }
    seen.answers_per_s = (run->answers - answers) * 1000 / hx_ms_since(first_ns);
    qsort(times_us, LOOKUPS, sizeof *times_us, compare);
    seen.p50_us = times_us[LOOKUPS / 2];
    seen.p99_us = times_us[LOOKUPS * 99 / 100];
    return seen;
}

static void measure(void)
{
    hx_client *client;
    check(hx_client_connect(run->address.text, NULL, &client));
    sample idle = look_up(client);
    run->loading = true;
    while (run->connected < run->clients)
        usleep(LOOKUP_PAUSE_US);
    usleep(SETTLE_US);
    sample busy = look_up(client);
    printf("{\"wait\": \"%s\", \"path\": \"%s\", \"idle_p50_us\": %.0f, \"idle_p99_us\": %.0f, \"p50_us\": %.0f, "
           "\"p99_us\": %.0f, \"ratio\": %.2f, \"idle_threads\": %" PRIu64 ", \"threads\": %" PRIu64
           ", \"fewest_waiting\": %" PRIu64 ", \"answers_per_s\": %.0f}\n",
           run->kind->name, run->grpc_only ? "grpc" : "local", idle.p50_us, idle.p99_us, busy.p50_us, busy.p99_us,
           busy.p99_us / idle.p99_us, idle.threads, busy.threads, busy.suspended, busy.answers_per_s);
    fflush(stdout);
}

/* This process never starts gRPC, so it can fork. */
static void run_case(void)
{
    run->listening = run->loading = run->connected = run->next_block = 0;
    run->server = start_process(serve);
    while (!run->listening)
        usleep(LOOKUP_PAUSE_US);
    pid_t measurer = start_process(measure);
    while (!run->loading)
        usleep(SETTLE_US / 20);
    pid_t clients = start_process(run_clients);
    waitpid(measurer, NULL, 0);
    kill(clients, SIGKILL);
    waitpid(clients, NULL, 0);
    kill(run->server, SIGKILL);
    waitpid(run->server, NULL, 0);
    check(hx_dir_remove(run->directory));
}

int main(int count, char **arguments)
{
    if (count < 2 || count > 4) {
        fputs("usage: waiting_probe DIRECTORY [CLIENTS [KIND]]\n", stderr);
        return 2;
    }
    struct rlimit descriptors;
    getrlimit(RLIMIT_NOFILE, &descriptors);
    descriptors.rlim_cur = descriptors.rlim_max;
    setrlimit(RLIMIT_NOFILE, &descriptors);
    hx_log_set_level(HX_LOG_ERROR);
    run = mmap(NULL, sizeof *run, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (run == MAP_FAILED)
        return 1;
    run->probe = getpid();
    hx_path directory;
    check(hx_path_format(&directory, "%s/waiting-%d", arguments[1], getpid()));
    run->directory = directory.text;
    run->clients = count > 2 ? (uint32_t)strtoul(arguments[2], NULL, 10) : 500;
    for (size_t i = 0; i < 2 * HX_COUNT(KINDS); i++) {
        run->kind = &KINDS[i / 2];
        run->grpc_only = i % 2;
        if ((count < 4 || !strcmp(arguments[3], run->kind->name)) && (run->grpc_only || run->kind->verb != PURGE))
            run_case();
    }
    return 0;
}
