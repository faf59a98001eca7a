/* The conformance suite: every case runs over every transport, through the public client. All but the embedded store
 * have a server in another process, which the cases freeze and kill. */
#include "base/arith.h"
#include "helixkv/client.h"
#include "tests/support/check.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

typedef struct transport_under_test {
    const char *name;
    hx_client_path path;
    uint32_t stripes;
    const char *ucx;
    const char *counter; /* the server's, which rises with the bytes that take it */
} transport_under_test;

static const transport_under_test TRANSPORTS[] = {
    {"in process", .path = HX_PATH_EMBEDDED},
    {"shared memory", .path = HX_PATH_LOCAL},
    {"UCX over shared memory", HX_PATH_UCX, .ucx = "shm", .counter = "rpc_ucx_bytes"},
    {"UCX over loopback", HX_PATH_UCX, .ucx = "loopback", .counter = "rpc_ucx_bytes"},
    {"stripes", HX_PATH_GRPC, .stripes = 3, .counter = "rpc_striped_bytes"},
    {"gRPC", .path = HX_PATH_GRPC},
};

enum { LAYERS = 4, HEADS = 3, TOKENS = 16, ROOM = 12 << 20, PATIENCE_MS = 120 * 1000, SHORT_MS = 300 };
enum { USUAL_DIM = 500, USUAL_BLOCKS = 32, USUAL_BYTES = USUAL_BLOCKS * LAYERS * HEADS * 4 * TOKENS * USUAL_DIM };

static const transport_under_test *transport;
static uint8_t data[ROOM];
static uint32_t tokens[4096 * TOKENS];
static char address[32], faults_path[] = "faults-XXXXXX";
static pid_t server;
static hx_client *client;
static hx_client_buffer *buffer;
static uint8_t *bytes;
static uint64_t salt;

static bool has_server(void)
{
    return transport->path != HX_PATH_EMBEDDED;
}

static void start_server(void)
{
    int ends[2];
    require(pipe(ends) == 0 && (server = fork()) >= 0, "cannot start the server");
    if (server == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(ends[1], STDOUT_FILENO);
        char *env[5] = {NULL}, **next = env; /* none of the user's HELIXKV_* options */
        for (char **entry = environ; *entry && next < env + 4; entry++)
            if (strstr(*entry, "SAN_OPTIONS=") || strstr(*entry, "LD_LIBRARY_PATH=") == *entry)
                *next++ = *entry;
        const char *arguments[] = {"helixkv",
                                   "serve",
                                   "--json",
                                   "--log-level=error",
                                   "--dram=64MiB",
                                   "--disk=0",
                                   "--listen",
                                   address,
                                   transport->ucx ? "--ucx" : NULL,
                                   transport->ucx,
                                   NULL};
        execve(HX_COMMAND, (char **)arguments, env);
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

/* Returns its status once the signal has had its effect. */
static int signal_server(int signal_number)
{
    int status = 0;
    kill(server, signal_number);
    if (signal_number != SIGCONT)
        waitpid(server, &status, WUNTRACED);
    return status;
}

static void close_client(void)
{
    hx_client_buffer_free(buffer);
    hx_client_close(client);
    buffer = NULL;
    client = NULL;
}

static void create_plain(const char *name, uint32_t head_dim)
{
    hx_client_namespace spec = {sizeof spec, LAYERS, HEADS, head_dim, .dtype = "fp16"};
    assert_ok(hx_client_create_namespace(client, name, &spec));
}

static void open_client(uint32_t timeout_ms)
{
    close_client();
    hx_client_options options = {sizeof options, .timeout_ms = timeout_ms,
                                 .grpc_only = transport->path != HX_PATH_LOCAL, .stripes = transport->stripes,
                                 .ucx = transport->ucx};
    assert_ok(has_server() ? hx_client_connect(address, &options, &client)
                           : hx_client_embed((const char *[]){"--dram=64MiB", "--disk=0", NULL}, &options, &client));
    assert_ok(hx_client_buffer_create(client, ROOM, &buffer));
    bytes = hx_client_buffer_bytes(buffer);
}

static int set_up(void **state __attribute__((unused)))
{
    snprintf(address, sizeof address, "127.0.0.1:0");
    if (has_server())
        start_server();
    open_client(PATIENCE_MS);
    create_plain("ns", USUAL_DIM);
    return 0;
}

/* In a sanitized build, a clean exit includes having leaked nothing. */
static int tear_down(void)
{
    int status = has_server() ? signal_server(SIGTERM) : 0;
    close_client();
    return status;
}

/* ---- Steps */

static hx_client_chain new_chain(const char *name, size_t blocks)
{
    salt++;
    return (hx_client_chain){sizeof(hx_client_chain), name, tokens, blocks * TOKENS, &salt, .salt_bytes = sizeof salt};
}

static hx_status read_data(void *user __attribute__((unused)), uint64_t offset, void *to, size_t size)
{
    memcpy(to, data + offset, size);
    return HX_OK;
}

static hx_status write_bytes(void *user __attribute__((unused)), uint64_t offset, const void *from, size_t size)
{
    memcpy(bytes + offset, from, size);
    return HX_OK;
}

static hx_client_result result;

static hx_status put(const hx_client_chain *chain, uint64_t size, bool by_callback)
{
    hx_client_source source = {sizeof source, size, .read = read_data};
    hx_client_transfer transfer = {sizeof transfer, by_callback ? NULL : buffer, .size = size,
                                   .source = by_callback ? &source : NULL};
    memcpy(bytes, data, size);
    result = (hx_client_result){.struct_size = sizeof result};
    return hx_client_put_from(client, chain, &transfer, &result);
}

static hx_status get(const hx_client_chain *chain, hx_client_transfer part, bool by_callback)
{
    hx_client_sink sink = {sizeof sink, .write = write_bytes};
    part.struct_size = sizeof part;
    part.buffer = by_callback ? NULL : buffer;
    part.sink = by_callback ? &sink : NULL;
    part.size = ROOM;
    memset(bytes, 0, ROOM);
    result = (hx_client_result){.struct_size = sizeof result};
    return hx_client_get_into(client, chain, &part, &result);
}

/* Returns how many bytes matched, having compared them. */
static uint64_t get_exactly(const hx_client_chain *chain, bool by_callback)
{
    assert_ok(get(chain, (hx_client_transfer){0}, by_callback));
    assert_true(memcmp(bytes, data, result.bytes) == 0);
    return result.bytes;
}

static void round_trip(const hx_client_chain *chain, uint64_t size, bool by_callback)
{
    assert_ok(put(chain, size, by_callback));
    assert_int_equal(result.path, transport->path);
    assert_int_equal(get_exactly(chain, by_callback), size);
    assert_int_equal(result.path, transport->path);
}

typedef struct wanted_metric {
    const char *name;
    uint64_t value;
} wanted_metric;

static hx_status keep_metric(void *user, const char *name, uint64_t value)
{
    wanted_metric *wanted = user;
    wanted->value = strcmp(name, wanted->name) ? wanted->value : value;
    return HX_OK;
}

static uint64_t metric(const char *name)
{
    wanted_metric wanted = {name, UINT64_MAX};
    assert_ok(hx_client_stats(client, keep_metric, &wanted));
    assert_true(wanted.value != UINT64_MAX);
    return wanted.value;
}

static void await_idle_server(void)
{
    for (time_t deadline = time(NULL) + PATIENCE_MS / 1000;
         metric("rpc_leases") || (has_server() && metric("rpc_calls_running") > 1); usleep(1000))
        assert_true(time(NULL) < deadline);
}

static void set_faults(const char *lines)
{
    FILE *file = fopen(faults_path, "w"); /* no call is running */
    require(file && fputs(lines, file) >= 0 && fclose(file) == 0, "cannot write the faults");
}

/* ---- Cases */

TEST(blocks_of_any_size_come_back_exactly)
{
    static const uint32_t head_dims[] = {7, USUAL_DIM, 3001};
    for (size_t i = 0; i < HX_COUNT(head_dims); i++) {
        char name[] = {(char)('a' + i), '\0'};
        uint64_t block_bytes = (uint64_t)LAYERS * HEADS * 4 * TOKENS * head_dims[i],
                 blocks = (ROOM / 2 + ROOM / 8) / block_bytes;
        create_plain(name, head_dims[i]);
        for (int by_callback = 0; by_callback < 2; by_callback++) {
            hx_client_chain chain = new_chain(name, blocks);
            round_trip(&chain, blocks * block_bytes, by_callback);
        }
    }
}

TEST(the_bytes_take_the_transport)
{
    if (!transport->counter)
        skip();
    /* Stripes are used as they come up, which on a busy host may take several calls. */
    for (time_t deadline = time(NULL) + PATIENCE_MS / 1000, puts = 0, gets = 0; !puts || !gets;) {
        assert_true(time(NULL) < deadline);
        hx_client_chain chain = new_chain("ns", USUAL_BLOCKS);
        uint64_t before = metric(transport->counter), copied = transport->ucx ? metric("rpc_ucx_copied_bytes") : 0;
        assert_ok(put(&chain, USUAL_BYTES, false));
        uint64_t between = metric(transport->counter);
        puts += between - before == USUAL_BYTES &&
                (!transport->ucx || metric("rpc_ucx_copied_bytes") - copied < USUAL_BYTES / 4);
        assert_int_equal(get_exactly(&chain, false), USUAL_BYTES);
        gets += metric(transport->counter) > between;
    }
}

TEST(a_part_has_its_layers_and_heads)
{
    enum { CELL_BYTES = 4 * TOKENS * USUAL_DIM, STORED = USUAL_BLOCKS - 2, FIRST = 1 };
    hx_client_chain chain = new_chain("ns", STORED);
    assert_ok(put(&chain, (uint64_t)STORED * LAYERS * HEADS * CELL_BYTES, false));
    chain.token_count = (size_t)USUAL_BLOCKS * TOKENS;
    for (uint32_t variant = 0; variant < 8; variant++) {
        hx_client_transfer part = {.first_block = FIRST,
                                   .first_layer = 1,
                                   .first_head = variant & 1,
                                   .by_layer = variant >> 1 & 1,
                                   .connections = variant & 4};
        assert_ok(get(&chain, part, false));
        assert_int_equal(result.tokens, (STORED - FIRST) * TOKENS);
        assert_int_equal(result.path, transport->path);
        size_t row_bytes = (size_t)(HEADS - part.first_head) * CELL_BYTES;
        for (size_t block = 0; block < STORED - FIRST; block++) {
            for (size_t layer = 0; layer < LAYERS - 1; layer++) {
                size_t row = part.by_layer ? layer * (USUAL_BLOCKS - FIRST) + block : block * (LAYERS - 1) + layer;
                size_t cell = ((block + FIRST) * LAYERS + layer + 1) * HEADS + part.first_head;
                assert_true(memcmp(bytes + row * row_bytes, data + cell * CELL_BYTES, row_bytes) == 0);
            }
        }
    }
}

TEST(short_rows_come_back_exactly)
{
    enum { DIM = 16, BLOCKS = 900, ROW_BYTES = HEADS * 4 * TOKENS * DIM };
    create_plain("short", DIM);
    hx_client_chain chain = new_chain("short", BLOCKS);
    assert_ok(put(&chain, (uint64_t)BLOCKS * LAYERS * ROW_BYTES, false));
    assert_ok(get(&chain, (hx_client_transfer){.by_layer = true}, false));
    for (size_t row = 0; row < (size_t)BLOCKS * LAYERS; row++)
        assert_true(
            memcmp(bytes + (row % LAYERS * BLOCKS + row / LAYERS) * ROW_BYTES, data + row * ROW_BYTES, ROW_BYTES) == 0);
}

TEST(a_put_passes_over_the_blocks_that_are_stored)
{
    hx_client_chain chain = new_chain("ns", USUAL_BLOCKS / 2);
    assert_ok(put(&chain, USUAL_BYTES / 2, false));
    chain.token_count *= 2;
    assert_ok(put(&chain, USUAL_BYTES, false));
    assert_int_equal(result.new_tokens, chain.token_count / 2);
    assert_int_equal(get_exactly(&chain, false), USUAL_BYTES);
}

TEST(layer_groups_come_back_exactly)
{
    hx_client_namespace space = {sizeof space, .dtype = HX_CLIENT_GROUPS, .group_count = 3,
                                 .groups = {{"window", "fp16", 1, 1, 40, .window_tokens = 64},
                                            {"full", "fp16", 3, 2, .head_dim = 700},
                                            {"state", "fp32", 2, 3, .head_dim = 70001}}};
    hx_client_layout layout = {.struct_size = sizeof layout};
    hx_client_chain chain = new_chain("groups", 24);
    assert_ok(hx_client_create_namespace(client, "groups", &space));
    assert_ok(hx_client_layout_of(&space, chain.token_count, NULL, &layout));
    round_trip(&chain, layout.bytes, false);
    assert_ok(get(&chain, (hx_client_transfer){.connections = 3}, false));
    assert_true(result.path == transport->path && memcmp(bytes, data, layout.bytes) == 0);
}

TEST(opaque_blocks_come_back_by_their_keys)
{
    enum { BLOCK_BYTES = 64 << 10, BLOCKS = 96, FIRST = 5 };
    hx_client_key keys[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++)
        keys[i] = (hx_client_key){sizeof *tokens * (1 + i % 3), &tokens[i]};
    hx_client_namespace space = {sizeof space, .dtype = HX_CLIENT_OPAQUE, .block_bytes = BLOCK_BYTES};
    hx_client_chain chain = {sizeof chain, "opaque", .keys = keys, .key_count = BLOCKS};
    assert_ok(hx_client_create_namespace(client, "opaque", &space));
    round_trip(&chain, (uint64_t)BLOCKS * BLOCK_BYTES, false);
    chain.keys += FIRST;
    chain.key_count -= FIRST;
    hx_client_op *op;
    assert_ok(hx_client_start(client, HX_OP_GET, &chain,
                              &(hx_client_transfer){sizeof(hx_client_transfer), buffer, .size = ROOM}, &op));
    memset(keys, 0, sizeof keys); /* which it must have copied */
    assert_ok(hx_client_op_finish(op, &result));
    assert_int_equal(result.tokens, BLOCKS - FIRST);
    assert_true(memcmp(bytes, data + (size_t)FIRST * BLOCK_BYTES, result.bytes) == 0);
    assert_int_equal(put(&chain, BLOCK_BYTES, false), HX_INVALID);
}

TEST(a_refusal_has_the_servers_reason)
{
    hx_client_chain chain = new_chain("absent", USUAL_BLOCKS);
    assert_int_equal(put(&chain, USUAL_BYTES, false), HX_NOT_FOUND);
    assert_non_null(strstr(hx_last_error(), "absent"));
    assert_int_equal(get(&chain, (hx_client_transfer){0}, false), HX_NOT_FOUND);
    chain = new_chain("ns", USUAL_BLOCKS);
    assert_int_equal(put(&chain, USUAL_BYTES - 1, false), HX_INVALID);
    assert_non_null(strstr(hx_last_error(), "total_bytes"));
    assert_int_equal(get_exactly(&chain, false), 0);
    round_trip(&chain, USUAL_BYTES, false);
}

static hx_status read_half(void *user, uint64_t offset, void *to, size_t size)
{
    return offset > USUAL_BYTES / 2 ? HX_NO_SPACE : read_data(user, offset, to, size);
}

static hx_status refuse_layer(void *user __attribute__((unused)), uint32_t layer,
                              uint64_t matched __attribute__((unused)))
{
    return layer == 1 ? HX_NO_SPACE : HX_OK;
}

TEST(a_transfer_that_is_given_up_holds_nothing)
{
    hx_client_chain chain = new_chain("ns", USUAL_BLOCKS);
    hx_client_source source = {sizeof source, USUAL_BYTES, .read = read_half};
    assert_int_equal(
        hx_client_put(client, &chain, &source, &(hx_client_stored){.struct_size = sizeof(hx_client_stored)}),
        HX_NO_SPACE);
    await_idle_server();
    assert_true(get_exactly(&chain, false) < USUAL_BYTES);
    round_trip(&chain, USUAL_BYTES, false);
    assert_int_equal(get(&chain, (hx_client_transfer){.by_layer = true, .on_layer = refuse_layer}, false), HX_NO_SPACE);
    assert_ok(hx_client_buffer_reclaim(buffer, PATIENCE_MS));
    await_idle_server();
    assert_int_equal(get_exactly(&chain, false), USUAL_BYTES);
}

static void *get_again_and_again(void *chain)
{
    hx_client_buffer *own;
    bool exact = hx_client_buffer_create(client, USUAL_BYTES, &own) == HX_OK;
    for (int i = 0; i < 2 && exact; i++) {
        hx_client_result got = {.struct_size = sizeof got};
        hx_client_transfer transfer = {sizeof transfer, own, .size = USUAL_BYTES};
        memset(hx_client_buffer_bytes(own), 0, USUAL_BYTES);
        exact = hx_client_get_into(client, chain, &transfer, &got) == HX_OK &&
                !memcmp(hx_client_buffer_bytes(own), data, USUAL_BYTES);
    }
    hx_client_buffer_free(own);
    return exact ? chain : NULL;
}

TEST(threads_share_a_client)
{
    hx_client_chain chain = new_chain("ns", USUAL_BLOCKS);
    assert_ok(put(&chain, USUAL_BYTES, false));
    pthread_t threads[3];
    for (size_t i = 0; i < HX_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, get_again_and_again, &chain), 0);
    for (size_t i = 0; i < HX_COUNT(threads); i++) {
        void *exact;
        pthread_join(threads[i], &exact);
        assert_non_null(exact);
    }
}

/* Runs it with the server frozen once it has begun, cancels it, and fills the buffer with other bytes. */
static void abandon(hx_client_verb verb, const hx_client_chain *chain)
{
    hx_client_op *op;
    hx_client_transfer transfer = {sizeof transfer, buffer, .size = USUAL_BYTES};
    uint64_t started = metric("rpc_calls_started");
    assert_ok(hx_client_start(client, verb, chain, &transfer, &op));
    while (metric("rpc_calls_started") == ++started)
        continue;
    signal_server(SIGSTOP);
    hx_client_op_cancel(op);
    hx_client_op_finish(op, NULL);
    /* Only shared memory may still be the server's. */
    if (transport->path == HX_PATH_LOCAL)
        signal_server(SIGCONT);
    assert_ok(hx_client_buffer_reclaim(buffer, PATIENCE_MS));
    memset(bytes, 0xee, ROOM);
    signal_server(SIGCONT);
    await_idle_server();
}

TEST(a_cancelled_transfer_no_longer_reaches_the_buffer)
{
    if (!has_server())
        skip();
    hx_client_chain chain = new_chain("ns", USUAL_BLOCKS);
    memcpy(bytes, data, USUAL_BYTES);
    abandon(HX_OP_PUT, &chain);
    get_exactly(&chain, false);
    round_trip(&chain, USUAL_BYTES, false);
    abandon(HX_OP_GET, &chain);
    assert_true(bytes[0] == 0xee && memcmp(bytes, bytes + 1, ROOM - 1) == 0);
}

TEST(a_restarted_server_is_reached_in_the_same_way)
{
    if (!has_server())
        skip();
    signal_server(SIGKILL);
    hx_client_chain chain = new_chain("ns", USUAL_BLOCKS);
    assert_int_equal(put(&chain, USUAL_BYTES, false), HX_UNAVAILABLE);
    start_server();
    create_plain("ns", USUAL_DIM);
    round_trip(&chain, USUAL_BYTES, false);
}

TEST(flipped_bits_are_never_stored_or_returned)
{
    if (transport->path == HX_PATH_EMBEDDED || transport->path == HX_PATH_LOCAL)
        skip();
    enum { DIM = 4096, BLOCKS = 2, SIZE = BLOCKS * LAYERS * HEADS * 4 * TOKENS * DIM }; /* whole messages */
    create_plain("large", DIM);
    hx_client_chain chain = new_chain("large", BLOCKS);
    set_faults("* flip");
    assert_int_equal(put(&chain, SIZE, false), HX_CORRUPT);
    set_faults("* flip 0.2");
    hx_status status = put(&chain, SIZE, false);
    assert_true(status == HX_OK || status == HX_CORRUPT);
    set_faults("");
    get_exactly(&chain, false);
    assert_ok(put(&chain, SIZE, false));
    set_faults("* flip");
    assert_int_equal(get(&chain, (hx_client_transfer){0}, false), HX_CORRUPT);
    set_faults("* flip 0.1\n* delay 0.1");
    status = get(&chain, (hx_client_transfer){0}, false);
    set_faults("");
    assert_true(status == HX_CORRUPT || (status == HX_OK && memcmp(bytes, data, SIZE) == 0));
}

TEST(a_half_open_partition_ends_at_the_timeout)
{
    if (!has_server())
        skip();
    hx_client_chain chain = new_chain("ns", USUAL_BLOCKS);
    char line[64];
    open_client(SHORT_MS);
    snprintf(line, sizeof line, "%s drop-requests", address);
    set_faults(line);
    assert_int_equal(put(&chain, USUAL_BYTES, false), HX_TIMEOUT);
    assert_ok(hx_client_buffer_reclaim(buffer, PATIENCE_MS));
    set_faults("* drop-responses");
    assert_int_equal(put(&chain, USUAL_BYTES, false), HX_TIMEOUT);
    set_faults("");
    open_client(PATIENCE_MS);
    set_faults("* break");
    assert_int_equal(put(&chain, USUAL_BYTES, false), HX_UNAVAILABLE);
    set_faults("127.0.0.1:1 break");
    assert_ok(hx_client_buffer_reclaim(buffer, PATIENCE_MS));
    await_idle_server();
    get_exactly(&chain, false);
    round_trip(&chain, USUAL_BYTES, false);
}

int main(void)
{
    const struct CMUnitTest cases[] = {
        cmocka_unit_test(blocks_of_any_size_come_back_exactly),
        cmocka_unit_test(the_bytes_take_the_transport),
        cmocka_unit_test(a_part_has_its_layers_and_heads),
        cmocka_unit_test(short_rows_come_back_exactly),
        cmocka_unit_test(a_put_passes_over_the_blocks_that_are_stored),
        cmocka_unit_test(layer_groups_come_back_exactly),
        cmocka_unit_test(opaque_blocks_come_back_by_their_keys),
        cmocka_unit_test(a_refusal_has_the_servers_reason),
        cmocka_unit_test(a_transfer_that_is_given_up_holds_nothing),
        cmocka_unit_test(threads_share_a_client),
        cmocka_unit_test(a_cancelled_transfer_no_longer_reaches_the_buffer),
        cmocka_unit_test(a_restarted_server_is_reached_in_the_same_way),
        cmocka_unit_test(flipped_bits_are_never_stored_or_returned),
        cmocka_unit_test(a_half_open_partition_ends_at_the_timeout),
    };
    uint64_t seed = 1;
    for (size_t i = 0; i < ROOM; i += sizeof seed)
        memcpy(data + i, &(uint64_t){test_random(&seed)}, sizeof seed);
    for (uint32_t i = 0; i < HX_COUNT(tokens); i++)
        tokens[i] = i;
    require(close(mkstemp(faults_path)) == 0 && setenv("HX_FAULTS", faults_path, 1) == 0, "cannot create a file");
    int failures = 0;
    for (transport = TRANSPORTS; transport < TRANSPORTS + HX_COUNT(TRANSPORTS); transport++) {
        printf("%s\n", transport->name);
        set_faults("");
        failures += cmocka_run_group_tests_name(transport->name, cases, set_up, NULL);
        failures += tear_down() != 0;
    }
    unlink(faults_path);
    return failures > 0;
}
