/* Hundreds of calls wait for a drive that has stopped. They hold no threads, and a lookup passes them, even on their
 * own connection. */
#include "base/file.h"
#include "base/size.h"
#include "helixkv/client.h"
#include "server/services.h"
#include "tests/support/check.h"
#include "tiers/simulated/simulated_drive.h"

#include <glob.h>
#include <stdio.h>
#include <unistd.h>

enum { CALLS = 300, BLOCK_BYTES = 8192, FEW_BLOCKS = 16, NEVER_MS = 3600 * 1000, PATIENCE_MS = 120 * 1000 };
typedef enum kind { GET, PUT, DURABLE_PUT, DELETE } kind;

typedef struct caller {
    pthread_t thread;
    uint32_t id;
    kind does;
    hx_status status;
} caller;

static char directory[32];
static hx_drive_backend *drive;
static hx_store *store;
static hx_services *server;
static hx_client *client;
static hx_client_buffer *buffer;
static atomic_bool syncs_stalled;

/* The catalog is a real file, which the simulated drive does not slow. */
int __real_fdatasync(int fd); /* NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
int __wrap_fdatasync(int fd); /* NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
int __wrap_fdatasync(int fd)  /* NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
{
    while (syncs_stalled)
        usleep(1000);
    return __real_fdatasync(fd);
}

static void stall(bool stalled)
{
    syncs_stalled = stalled;
    hx_simulated_drive_change(drive, &(hx_drive_model){.stalled = stalled});
}

static void stop(void)
{
    stall(false);
    hx_client_buffer_free(buffer);
    hx_client_close(client);
    if (server)
        hx_services_stop(server);
    hx_store_close(store);
}

static void start(uint64_t dram_blocks, bool grpc_only)
{
    stop();
    hx_store_options options = {.dram_bytes = dram_blocks * BLOCK_BYTES,
                                .disk_bytes = HX_GIB,
                                .data_dirs = {directory},
                                .drives = &drive,
                                .dirty_bytes = (uint64_t)FEW_BLOCKS * BLOCK_BYTES,
                                .stall_ms = NEVER_MS,
                                .lru = true};
    assert_ok(hx_store_open(&options, &store));
    assert_ok(hx_services_start(store, &(hx_services_options){{.host = "127.0.0.1"}, .stall_ms = NEVER_MS}, &server));
    assert_ok(hx_client_connect(hx_address_format(hx_services_address(server)).text,
                                &(hx_client_options){sizeof(hx_client_options), PATIENCE_MS, .grpc_only = grpc_only},
                                &client));
    assert_ok(hx_client_buffer_create(client, (uint64_t)CALLS * BLOCK_BYTES, &buffer));
    hx_client_namespace spec = {sizeof spec, 1, 1, BLOCK_BYTES / 4, 1, .dtype = "fp16"};
    assert_ok(hx_client_create_namespace(client, "ns", &spec));
}

static int set_up(void **state __attribute__((unused)))
{
    store = NULL, server = NULL, client = NULL, buffer = NULL;
    return !mkdtemp(strcpy(directory, "waiting-XXXXXX")) ||
           hx_simulated_drive_create(&(hx_drive_model){0}, &drive) != HX_OK;
}

static int tear_down(void **state __attribute__((unused)))
{
    stop();
    hx_simulated_drive_free(drive);
    return hx_dir_remove(directory) != HX_OK;
}

/* ---- Callers, each with a chain of one block */

static hx_client_chain chain_of(const uint32_t *id)
{
    return (hx_client_chain){sizeof(hx_client_chain), "ns", id, .token_count = 1};
}

static hx_client_transfer transfer_of(uint32_t id)
{
    return (hx_client_transfer){sizeof(hx_client_transfer), buffer, (uint64_t)(id % CALLS) * BLOCK_BYTES,
                                .size = BLOCK_BYTES};
}

static hx_status call(kind does, uint32_t id)
{
    hx_client_chain chain = chain_of(&id);
    hx_client_transfer transfer = transfer_of(id);
    hx_client_result result = {.struct_size = sizeof result};
    uint32_t expected[BLOCK_BYTES / sizeof id];
    for (size_t i = 0; i < HX_COUNT(expected); i++)
        expected[i] = id * 7919 + (uint32_t)i;
    uint8_t *bytes = (uint8_t *)hx_client_buffer_bytes(buffer) + transfer.offset;
    transfer.durable = does == DURABLE_PUT;
    if (does == DELETE) {
        HX_TRY(hx_client_delete(client, &chain, 0, &result.tokens));
    } else if (does == GET) {
        HX_TRY(hx_client_get_into(client, &chain, &transfer, &result));
    } else {
        memcpy(bytes, expected, BLOCK_BYTES);
        HX_TRY(hx_client_put_from(client, &chain, &transfer, &result));
    }
    return result.tokens == 1 && (does != GET || !memcmp(bytes, expected, BLOCK_BYTES)) ? HX_OK : HX_CORRUPT;
}

static void *run_caller(void *argument)
{
    caller *own = argument;
    if ((own->status = call(own->does, own->id)) != HX_OK)
        print_error("call %u: %s\n", own->id, hx_last_error());
    return NULL;
}

static void start_callers(caller callers[CALLS], kind does, uint32_t first_id)
{
    for (uint32_t i = 0; i < CALLS; i++) {
        callers[i] = (caller){.id = first_id + i, .does = does};
        assert_int_equal(pthread_create(&callers[i].thread, NULL, run_caller, &callers[i]), 0);
    }
}

static void join_callers(caller callers[CALLS])
{
    for (size_t i = 0; i < CALLS; i++)
        pthread_join(callers[i].thread, NULL);
    for (size_t i = 0; i < CALLS; i++)
        assert_int_equal(callers[i].status, HX_OK);
}

static void store_blocks(uint32_t first_id)
{
    static caller callers[CALLS];
    start((uint64_t)4 * CALLS, false);
    start_callers(callers, DURABLE_PUT, first_id);
    join_callers(callers);
}

/* ---- What the server does meanwhile */

typedef struct wanted_metric {
    const char *name;
    uint64_t value;
} wanted_metric;

static hx_status find_metric(void *user, const char *name, uint64_t value)
{
    wanted_metric *wanted = user;
    wanted->value = strcmp(name, wanted->name) ? wanted->value : value;
    return HX_OK;
}

static uint64_t metric(const char *name)
{
    wanted_metric wanted = {name, UINT64_MAX};
    assert_ok(hx_client_stats(client, find_metric, &wanted));
    return wanted.value;
}

/* As the kernel sees them. */
static size_t call_threads(void)
{
    glob_t found;
    size_t count = 0;
    require(glob("/proc/self/task/*/comm", 0, NULL, &found) == 0, "cannot list the threads");
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char name[32] = "";
        FILE *file = fopen(found.gl_pathv[i], "r");
        count += file && fgets(name, sizeof name, file) && !strcmp(name, "call\n");
        if (file)
            fclose(file);
    }
    globfree(&found);
    return count;
}

#define WAIT_UNTIL(condition)                                                                                          \
    for (int64_t until_ns = hx_deadline_in_ms(PATIENCE_MS); !(condition); usleep(2000))                                \
    require(hx_now_ns() < until_ns, "never true: %s", #condition)

static void check_waiting(kind does, uint64_t dram_blocks)
{
    static caller callers[CALLS];
    for (uint32_t grpc_only = 0; grpc_only < 2; grpc_only++) {
        uint32_t first_id = grpc_only * CALLS, unknown = 2 * CALLS;
        if (does == GET || does == DELETE)
            store_blocks(first_id);
        start(dram_blocks, grpc_only);
        stall(true);
        start_callers(callers, does, first_id);
        /* The first puts need not wait, as they fit in the queue for the disk. */
        WAIT_UNTIL(metric("rpc_calls_suspended") >= (does == PUT ? CALLS - 4 * FEW_BLOCKS : CALLS));
        assert_int_equal(metric("rpc_local_calls") > 0, !grpc_only && does != DELETE);
        size_t threads;
        WAIT_UNTIL((threads = call_threads()) <= 2 * hx_host_cores() + 4);
        assert_true(threads > 0);
        hx_client_chain chain = chain_of(&unknown);
        assert_ok(hx_client_lookup(client, &chain, &(hx_client_match){.struct_size = sizeof(hx_client_match)}));
        stall(false);
        join_callers(callers);
    }
}

TEST(gets_that_wait_for_a_read)
{
    check_waiting(GET, (uint64_t)16 * CALLS);
}

TEST(gets_that_wait_for_room)
{
    check_waiting(GET, (uint64_t)4 * FEW_BLOCKS);
}

TEST(puts_that_wait_for_the_disk_to_catch_up)
{
    check_waiting(PUT, (uint64_t)16 * CALLS);
}

TEST(durable_puts_that_wait_for_a_sync)
{
    check_waiting(DURABLE_PUT, (uint64_t)16 * CALLS);
}

TEST(deletes_that_wait_for_a_sync)
{
    check_waiting(DELETE, (uint64_t)16 * CALLS);
}

TEST(a_cancel_ends_a_call_that_waits_for_the_drive)
{
    store_blocks(0);
    for (int way = 0; way < 4; way++) {
        bool is_get = way & 1;
        uint32_t id = is_get ? 0 : CALLS + (uint32_t)way;
        start(CALLS, way & 2);
        stall(true);
        hx_client_chain chain = chain_of(&id);
        hx_client_transfer transfer = transfer_of(id);
        transfer.durable = !is_get;
        hx_client_op *op;
        assert_ok(hx_client_start(client, is_get ? HX_OP_GET : HX_OP_PUT, &chain, &transfer, &op));
        WAIT_UNTIL(metric("rpc_calls_suspended") == 1);
        hx_client_op_cancel(op);
        assert_int_equal(hx_client_op_finish(op, NULL), HX_CANCELLED);
        WAIT_UNTIL(metric("rpc_calls_running") == 1 && metric("rpc_leases") == 0); /* the Stats call itself */
    }
}

int main(void)
{
#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {CASE(gets_that_wait_for_a_read),
                                       CASE(gets_that_wait_for_room),
                                       CASE(puts_that_wait_for_the_disk_to_catch_up),
                                       CASE(durable_puts_that_wait_for_a_sync),
                                       CASE(deletes_that_wait_for_a_sync),
                                       CASE(a_cancel_ends_a_call_that_waits_for_the_drive)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
