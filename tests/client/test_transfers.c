/* Transfers and operations against a server in another process, which the tests freeze, kill and restart. */
#include "base/arith.h"
#include "base/file.h"
#include "helixkv/client.h"
#include "tests/support/check.h"

#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LAYERS = 4, HEADS = 3, CELL_BYTES = 2 * 16 * 500 * 2, BLOCK_BYTES = LAYERS * HEADS * CELL_BYTES };
enum { BLOCKS = 128, CACHED = 120, TOTAL_BYTES = BLOCKS * BLOCK_BYTES, PATIENCE_MS = 120 * 1000 };

static uint32_t tokens[BLOCKS * 16];
static uint8_t data[BLOCKS][LAYERS][HEADS][CELL_BYTES];
static const hx_client_chain chain = {sizeof chain, "ns", tokens, .token_count = HX_COUNT(tokens)};
static char directory[] = "transfers-XXXXXX", address[32] = "127.0.0.1:0";
static pid_t server;

/* One test's. */
static hx_client *client;
static hx_client_buffer *buffer;
static uint8_t *bytes;

static void start_server(void)
{
    int ends[2];
    require(pipe(ends) == 0 && (server = fork()) >= 0, "cannot start the server");
    if (server == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(ends[1], STDOUT_FILENO);
        char *env[2] = {NULL}; /* none of the user's HELIXKV_* options */
        for (char **entry = environ; *entry; entry++)
            if (!strncmp(*entry, "TSAN_OPTIONS=", strlen("TSAN_OPTIONS=")))
                *env = *entry;
        execle(HX_COMMAND, "helixkv", "serve", "--json", "--log-level=error", "--dram=24MiB", "--disk=256MiB",
               "--data-dir", directory, "--listen", address, NULL, env);
        _exit(1);
    }
    close(ends[1]);
    char line[256] = "";
    FILE *output = fdopen(ends[0], "r");
    const char *found = fgets(line, sizeof line, output) ? strstr(line, "127.0.0.1:") : NULL;
    require(found, "the server did not start");
    snprintf(address, sizeof address, "%.*s", (int)strcspn(found, "\""), found);
    fclose(output);
}

/* Returns once the signal has had its effect. */
static void signal_server(int signal_number)
{
    kill(server, signal_number);
    if (signal_number != SIGCONT)
        waitpid(server, NULL, WUNTRACED);
}

static void close_client(void)
{
    hx_client_buffer_free(buffer);
    hx_client_close(client);
    buffer = NULL;
    client = NULL;
}

static hx_client_transfer open_client(bool grpc_only, uint32_t timeout_ms)
{
    close_client();
    hx_client_options options = {sizeof options, .timeout_ms = timeout_ms, .grpc_only = grpc_only};
    assert_ok(hx_client_connect(address, &options, &client));
    assert_ok(hx_client_buffer_create(client, TOTAL_BYTES + 3, &buffer));
    bytes = (uint8_t *)hx_client_buffer_bytes(buffer) + 3;
    return (hx_client_transfer){sizeof(hx_client_transfer), buffer, .offset = 3, .size = TOTAL_BYTES};
}

static int set_up(void **state __attribute__((unused)))
{
    uint64_t seed = 1;
    for (size_t i = 0; i < TOTAL_BYTES; i += sizeof seed)
        memcpy((uint8_t *)data + i, &(uint64_t){test_random(&seed)}, sizeof seed);
    require(mkdtemp(directory), "cannot create a directory");
    start_server();
    hx_client_transfer all = open_client(false, 0);
    hx_client_namespace spec = {sizeof spec, LAYERS, HEADS, 500, .dtype = "fp16"};
    assert_ok(hx_client_create_namespace(client, "ns", &spec));
    memcpy(bytes, data, TOTAL_BYTES);
    hx_client_chain start = chain;
    start.token_count = (size_t)CACHED * 16;
    all.size = (uint64_t)CACHED * BLOCK_BYTES;
    all.durable = true;
    assert_ok(hx_client_put_from(client, &start, &all, &(hx_client_result){.struct_size = sizeof(hx_client_result)}));
    return 0;
}

static int tear_down(void **state __attribute__((unused)))
{
    close_client();
    signal_server(SIGKILL);
    return hx_dir_remove(directory) != HX_OK;
}

/* ---- What a get must have put in `bytes` */

static hx_client_transfer filled_in(hx_client_transfer part)
{
    part.blocks = part.blocks ? part.blocks : BLOCKS - part.first_block;
    part.layers = part.layers ? part.layers : LAYERS - part.first_layer;
    part.heads = part.heads ? part.heads : HEADS - part.first_head;
    return part;
}

static uint64_t cached_tokens(const hx_client_transfer *asked)
{
    return 16 * HX_MIN(filled_in(*asked).blocks, CACHED - asked->first_block);
}

static bool has_layer(const hx_client_transfer *asked, uint32_t layer)
{
    hx_client_transfer part = filled_in(*asked);
    size_t row_bytes = (size_t)part.heads * CELL_BYTES, nth = layer - part.first_layer;
    bool same = true;
    for (size_t block = 0; block < cached_tokens(asked) / 16; block++) {
        size_t row = part.by_layer ? nth * part.blocks + block : block * part.layers + nth;
        same &= !memcmp(bytes + row * row_bytes, data[part.first_block + block][layer][part.first_head], row_bytes);
    }
    return same;
}

static void check_result(const hx_client_transfer *asked, const hx_client_result *result, hx_client_path path)
{
    hx_client_transfer part = filled_in(*asked);
    assert_int_equal(result->path, path);
    assert_int_equal(result->tokens, cached_tokens(asked));
    assert_int_equal(result->bytes, result->tokens / 16 * part.layers * part.heads * CELL_BYTES);
    for (uint32_t layer = part.first_layer; layer < part.first_layer + part.layers; layer++)
        assert_true(has_layer(asked, layer));
}

typedef struct watcher {
    const hx_client_transfer *asked;
    uint32_t layers_seen;
    _Atomic uint64_t written_bytes;
    uint64_t restart_at; /* a count of bytes, or 0 */
} watcher;

static hx_status watch_layer(void *user, uint32_t layer, uint64_t layer_tokens)
{
    watcher *seen = user;
    bool in_turn = layer == seen->asked->first_layer + seen->layers_seen++;
    return in_turn && layer_tokens == cached_tokens(seen->asked) && has_layer(seen->asked, layer) ? HX_OK : HX_CORRUPT;
}

static hx_status watch_bytes(void *user, uint64_t offset, const void *next, size_t size)
{
    watcher *seen = user;
    memcpy(bytes + offset, next, size);
    if (atomic_fetch_add(&seen->written_bytes, size) > seen->restart_at && seen->restart_at) {
        seen->restart_at = 0;
        signal_server(SIGKILL);
        start_server();
    }
    return HX_OK;
}

static void check_get(hx_client_transfer asked, bool to_sink, uint64_t restart_at, hx_client_path path)
{
    watcher seen = {.asked = &asked, .restart_at = restart_at};
    hx_client_sink sink = {sizeof sink, watch_bytes, &seen};
    asked.buffer = to_sink ? NULL : asked.buffer;
    asked.sink = to_sink ? &sink : NULL;
    asked.on_layer = watch_layer;
    asked.user = &seen;
    memset(bytes, 0, TOTAL_BYTES);
    hx_client_result result = {.struct_size = sizeof result};
    assert_ok(hx_client_get_into(client, &chain, &asked, &result));
    check_result(&asked, &result, path);
    assert_int_equal(seen.layers_seen, asked.by_layer ? filled_in(asked).layers : 0);
    assert_int_equal(seen.written_bytes, to_sink ? result.bytes : 0); /* each once */
}

/* ---- Transfers */

TEST(every_part_by_every_path)
{
    for (int way = 0; way < 3; way++) {
        hx_client_transfer all = open_client(way > 0, 0), some = all;
        some.first_block = 100;
        some.first_layer = some.first_head = some.heads = 1;
        for (int kind = 0; kind < 8; kind++) {
            hx_client_transfer asked = kind & 1 ? some : all;
            asked.by_layer = kind & 2;
            asked.connections = way == 2 ? 3 : 0;
            check_get(asked, kind & 4, 0, way ? HX_PATH_GRPC : HX_PATH_LOCAL);
        }
    }
}

static int count_tcp_connections(void)
{
    int count = 0;
    for (int fd = 0; fd < 1024; fd++) {
        struct sockaddr_storage peer = {0};
        count += getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) == 0 &&
                 (peer.ss_family == AF_INET || peer.ss_family == AF_INET6);
    }
    return count;
}

TEST(only_grpc_is_spread_over_connections)
{
    for (int grpc_only = 0; grpc_only < 2; grpc_only++) {
        hx_client_transfer all = open_client(grpc_only, 0);
        all.connections = 5;
        check_get(all, false, 0, grpc_only ? HX_PATH_GRPC : HX_PATH_LOCAL);
        assert_int_equal(count_tcp_connections(), grpc_only ? 5 : 1);
    }
}

TEST(slices_from_a_buffer_join)
{
    for (int grpc_only = 0; grpc_only < 2; grpc_only++) {
        hx_client_transfer slice = open_client(grpc_only, 0), all = slice;
        hx_client_chain own = {sizeof own, "ns", tokens, (size_t)8 * 16, &grpc_only, .salt_bytes = sizeof grpc_only};
        hx_client_result result = {.struct_size = sizeof result};
        slice.size = 8 * sizeof data[0][0];
        slice.write_id = slice.layers = 1;
        for (; slice.first_layer < LAYERS; slice.first_layer++) {
            assert_int_equal(result.tokens, 0);
            for (size_t block = 0; block < 8; block++)
                memcpy(bytes + block * sizeof data[0][0], data[block][slice.first_layer], sizeof data[0][0]);
            assert_ok(hx_client_put_from(client, &own, &slice, &result));
        }
        assert_int_equal(result.path, grpc_only ? HX_PATH_GRPC : HX_PATH_LOCAL);
        assert_ok(hx_client_get_into(client, &own, &all, &result));
        all.blocks = 8;
        check_result(&all, &result, result.path);
    }
}

TEST(bad_transfers_are_refused)
{
    hx_client_result result = {.struct_size = sizeof result};
    for (int grpc_only = 0; grpc_only < 2; grpc_only++) {
        hx_client_transfer all = open_client(grpc_only, 0), bad[] = {all, all, all, all, all, all};
        const char *words[] = {"outside", "need", "need", "either a buffer", "4 layers", "16 connections"};
        bad[0].offset = UINT64_MAX;
        bad[1].size = --bad[2].size;
        bad[2].connections = 2;
        bad[3].buffer = NULL;
        bad[4].layers = LAYERS + 1;
        bad[5].connections = 17;
        for (size_t i = 0; i < HX_COUNT(bad); i++)
            assert_fails(hx_client_get_into(client, &chain, &bad[i], &result), HX_INVALID, words[i]);
        assert_fails(hx_client_put_from(client, &chain, &bad[1], &result), HX_INVALID, "total_bytes");
        assert_ok(hx_client_get_into(client, &chain, &all, &result));
    }
    hx_client_buffer *none;
    assert_fails(hx_client_buffer_create(client, 0, &none), HX_INVALID, "1 byte");
    assert_fails(hx_client_buffer_create(client, UINT64_MAX, &none), HX_INVALID, "this host");
}

TEST(another_user_shares_memory_too)
{
    if (seteuid(getuid() + 1) != 0)
        skip();
    check_get(open_client(false, 0), false, 0, HX_PATH_LOCAL);
    assert_int_equal(seteuid(getuid()), 0);
}

/* ---- Servers that die or freeze */

TEST(a_get_resumes_after_a_restart)
{
    for (int kind = 0; kind < 4; kind++) {
        hx_client_transfer all = open_client(kind & 1, 0);
        all.by_layer = kind & 2;
        check_get(all, true, 13 * HX_MIB, kind & 1 ? HX_PATH_GRPC : HX_PATH_LOCAL);
    }
}

TEST(a_get_into_a_shared_buffer_resumes_too)
{
    for (int by_layer = 0; by_layer < 2; by_layer++) {
        hx_client_transfer all = open_client(false, 0);
        all.by_layer = by_layer;
        hx_client_op *op;
        assert_ok(hx_client_start(client, HX_OP_GET, &chain, &all, &op));
        while (!((volatile uint8_t *)bytes)[14 * HX_MIB] && !hx_client_op_wait(op, 0))
            continue;
        signal_server(SIGKILL);
        start_server();
        hx_client_result result = {.struct_size = sizeof result};
        assert_ok(hx_client_op_finish(op, &result));
        check_result(&all, &result, HX_PATH_LOCAL);
        check_get(all, false, 0, HX_PATH_LOCAL);
    }
}

TEST(a_frozen_server_keeps_the_buffer_until_it_wakes_or_dies)
{
    hx_client_transfer all = open_client(false, 500);
    hx_client_result result = {.struct_size = sizeof result};
    for (int dies = 0; dies < 2; dies++) {
        signal_server(SIGSTOP);
        assert_fails(hx_client_get_into(client, &chain, &all, &result), HX_TIMEOUT, "no progress");
        assert_fails(hx_client_buffer_reclaim(buffer, 10), HX_BUSY, "not confirmed");
        if (dies)
            assert_fails(hx_client_put_from(client, &chain, &all, &result), HX_BUSY, "not confirmed");
        signal_server(dies ? SIGKILL : SIGCONT);
        assert_ok(hx_client_buffer_reclaim(buffer, PATIENCE_MS));
        memset(bytes, 0, TOTAL_BYTES);
        usleep(100 * 1000);
        assert_true(!bytes[0] && !memcmp(bytes, bytes + 1, TOTAL_BYTES - 1));
    }
    start_server();
}

/* ---- Operations */

TEST(an_operation_reports_each_layer_and_its_end)
{
    hx_client_transfer all = open_client(false, 0);
    all.by_layer = true;
    uint32_t *copy = memcpy(test_alloc(sizeof tokens), tokens, sizeof tokens);
    hx_client_op *op;
    struct pollfd ended = {.events = POLLIN};
    uint64_t layer_tokens = 0;
    signal_server(SIGSTOP);
    assert_ok(hx_client_start(
        client, HX_OP_GET, &(hx_client_chain){sizeof chain, "ns", copy, .token_count = HX_COUNT(tokens)}, &all, &op));
    free(copy);
    assert_ok(hx_client_op_fd(op, &ended.fd));
    assert_false(poll(&ended, 1, 0) || hx_client_op_wait(op, 1) || hx_client_op_wait_layer(op, 0, 1, &layer_tokens));
    signal_server(SIGCONT);
    for (uint32_t layer = 0; layer < LAYERS; layer++) {
        assert_true(hx_client_op_wait_layer(op, layer, PATIENCE_MS, &layer_tokens) && has_layer(&all, layer));
        assert_int_equal(layer_tokens, CACHED * 16);
    }
    assert_true(poll(&ended, 1, PATIENCE_MS) == 1 && hx_client_op_wait(op, 0));
    assert_ok(hx_client_op_finish(op, NULL));

    hx_client_result result = {.struct_size = sizeof result};
    assert_ok(hx_client_start(client, HX_OP_PREFETCH, &chain, &(hx_client_transfer){sizeof all, .blocks = 3}, &op));
    assert_ok(hx_client_op_finish(op, &result));
    assert_true(result.tokens == 48 && result.dram_tokens + result.disk_tokens == 48);
    assert_ok(
        hx_client_start(client, HX_OP_GET, &(hx_client_chain){sizeof chain, .namespace_name = "absent"}, &all, &op));
    assert_fails(hx_client_op_finish(op, &result), HX_NOT_FOUND, "'absent'");
}

TEST(a_get_by_name_keeps_to_its_context_through_a_replace_and_a_restart)
{
    hx_client_transfer all = open_client(true, 0);
    hx_client_result result = {.struct_size = sizeof result};
    hx_client_chain named = {sizeof named, "ns", tokens, .token_count = CACHED * 16 + 5};
    char name[] = "doc";
    hx_client_transfer naming = {sizeof naming, .context = name};
    hx_client_op *op;
    assert_ok(hx_client_start(client, HX_OP_PUT, &named, &naming, &op));
    name[0] = 'x';
    assert_ok(hx_client_op_finish(op, NULL));
    hx_client_context *context;
    assert_ok(hx_client_get_context(client, "doc", &context));
    assert_true(context->chain->token_count == named.token_count && context->space->kv_heads == HEADS);

    naming.context = "doc";
    assert_fails(hx_client_get_into(client, &chain, &naming, &result), HX_INVALID, "hx_client_get_context");
    named.token_count = 0;
    assert_ok(hx_client_put_from(client, &named, &naming, &result));
    watcher seen = {.asked = &all, .restart_at = BLOCK_BYTES};
    assert_ok(hx_client_get(client, context->chain, &(hx_client_sink){sizeof(hx_client_sink), watch_bytes, &seen},
                            &result.tokens));
    assert_true(!seen.restart_at && result.tokens == (uint64_t)CACHED * 16 &&
                !memcmp(bytes, data, (size_t)CACHED * BLOCK_BYTES));

    /* The last blocks of this one are not cached, as if they had gone since the replace. */
    hx_client_chain lost = chain;
    lost.context = context->name;
    assert_ok(hx_client_start(client, HX_OP_GET, &lost, &all, &op));
    hx_client_context_free(context);
    assert_fails(hx_client_op_finish(op, NULL), HX_NOT_FOUND, "replaced");
}

TEST(the_queue_is_bounded_and_a_cancel_needs_no_server)
{
    open_client(false, 0);
    signal_server(SIGSTOP);
    static hx_client_op *ops[2000];
    size_t count = 0;
    hx_status status = HX_OK;
    while (count < HX_COUNT(ops) &&
           (status = hx_client_start(client, HX_OP_LOOKUP, &chain, NULL, &ops[count])) == HX_OK)
        count++;
    assert_fails(status, HX_BUSY, "1024 operations");
    assert_in_range(count, 1024, 1024 + 8);
    while (count > 1) {
        hx_client_op_cancel(ops[--count]);
        assert_fails(hx_client_op_finish(ops[count], NULL), HX_CANCELLED, "cancelled");
    }
    signal_server(SIGCONT);
    hx_client_result result = {.struct_size = sizeof result};
    assert_ok(hx_client_op_finish(ops[0], &result));
    assert_int_equal(result.tokens, CACHED * 16);
}

TEST(a_cancel_leaves_the_buffers_other_calls_alone)
{
    hx_client_transfer kept = open_client(false, 0), dropped = kept;
    kept.blocks = dropped.blocks = BLOCKS / 2;
    kept.size = dropped.size = TOTAL_BYTES / 2;
    dropped.offset += kept.size;
    for (useconds_t delay_us = 1; delay_us < 20000; delay_us *= 3) {
        hx_client_op *keeping, *dropping;
        memset(bytes, 0, TOTAL_BYTES / 2);
        assert_ok(hx_client_start(client, HX_OP_GET, &chain, &dropped, &dropping));
        assert_ok(hx_client_start(client, HX_OP_GET, &chain, &kept, &keeping));
        usleep(delay_us);
        hx_client_op_cancel(dropping);
        hx_status status = hx_client_op_finish(dropping, NULL);
        assert_true(status == HX_CANCELLED || status == HX_OK);
        assert_ok(hx_client_buffer_reclaim(buffer, PATIENCE_MS));
        uint8_t *mine = memset(bytes + kept.size, 0, dropped.size);
        hx_client_result result = {.struct_size = sizeof result};
        assert_ok(hx_client_op_finish(keeping, &result));
        check_result(&kept, &result, result.path);
        assert_true(!mine[0] && !memcmp(mine, mine + 1, dropped.size - 1));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_part_by_every_path),
        cmocka_unit_test(only_grpc_is_spread_over_connections),
        cmocka_unit_test(slices_from_a_buffer_join),
        cmocka_unit_test(bad_transfers_are_refused),
        cmocka_unit_test(another_user_shares_memory_too),
        cmocka_unit_test(a_get_resumes_after_a_restart),
        cmocka_unit_test(a_get_into_a_shared_buffer_resumes_too),
        cmocka_unit_test(a_frozen_server_keeps_the_buffer_until_it_wakes_or_dies),
        cmocka_unit_test(an_operation_reports_each_layer_and_its_end),
        cmocka_unit_test(a_get_by_name_keeps_to_its_context_through_a_replace_and_a_restart),
        cmocka_unit_test(the_queue_is_bounded_and_a_cancel_needs_no_server),
        cmocka_unit_test(a_cancel_leaves_the_buffers_other_calls_alone)};
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
