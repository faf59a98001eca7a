/* The public client against a real server and store in this process. */
#include "base/arith.h"
#include "helixkv/client.h"
#include "server/services.h"
#include "tests/support/check.h"

#include <netinet/in.h>
#include <pthread.h>
#include <unistd.h>

enum { BLOCK_BYTES = 96 * 1024, BLOCKS = 40, TOKENS = BLOCKS * 16, TOTAL_BYTES = BLOCKS * BLOCK_BYTES };
static const hx_client_namespace spec = {
    .struct_size = sizeof spec, .layers = 3, .kv_heads = 4, .head_dim = 128, .dtype = "bf16"};

static hx_store *store;
static hx_services *server;
static hx_client *client;
static uint32_t tokens[TOKENS];
static uint8_t data[TOTAL_BYTES];
static const hx_client_chain chain = {
    .struct_size = sizeof chain, .namespace_name = "ns", .tokens = tokens, .token_count = TOKENS};

static void start_server(uint16_t port)
{
    hx_services_options options = {.address = {.host = "127.0.0.1", .port = port}, .stall_ms = 60000};
    assert_ok(hx_services_start(store, &options, &server));
}

static int set_up(void **state __attribute__((unused)))
{
    assert_ok(hx_store_open(&(hx_store_options){.dram_bytes = 64 * HX_MIB}, &store));
    start_server(0);
    assert_ok(hx_client_connect(hx_address_format(hx_services_address(server)).text, NULL, &client));
    assert_ok(hx_client_create_namespace(client, "ns", &spec));
    return 0;
}

static int tear_down(void **state __attribute__((unused)))
{
    hx_client_close(client);
    hx_services_stop(server);
    hx_store_close(store);
    return 0;
}

/* Both callbacks fail with HX_NO_SPACE past `limit` bytes. */
typedef struct transfer {
    uint64_t done, limit;
} transfer;

static hx_status advance(transfer *moved, uint64_t offset, size_t size)
{
    if (offset != moved->done)
        return HX_INVALID;
    moved->done += size;
    return moved->done <= moved->limit ? HX_OK : HX_NO_SPACE;
}

static hx_status read_data(void *user, uint64_t offset, void *bytes, size_t size)
{
    HX_TRY(advance(user, offset, size));
    memcpy(bytes, data + offset, size);
    return HX_OK;
}

static hx_status compare_data(void *user, uint64_t offset, const void *bytes, size_t size)
{
    HX_TRY(advance(user, offset, size));
    return memcmp(bytes, data + offset, size) == 0 ? HX_OK : HX_CORRUPT;
}

static hx_status put(const hx_client_chain *to, uint64_t limit, hx_client_stored *stored_out)
{
    hx_client_source source = {
        .struct_size = sizeof source, .total_bytes = TOTAL_BYTES, .read = read_data, .user = &(transfer){0, limit}};
    *stored_out = (hx_client_stored){.struct_size = sizeof *stored_out};
    return hx_client_put(client, to, &source, stored_out);
}

static hx_status get(const hx_client_chain *from, uint64_t limit, uint64_t *matched_tokens_out)
{
    transfer moved = {0, limit};
    hx_client_sink sink = {.struct_size = sizeof sink, .write = compare_data, .user = &moved};
    HX_TRY(hx_client_get(client, from, &sink, matched_tokens_out));
    return moved.done == *matched_tokens_out / 16 * BLOCK_BYTES ? HX_OK : HX_CORRUPT;
}

TEST(put_lookup_get_delete)
{
    uint64_t matched = 1, deleted = 0;
    hx_client_stored stored;
    assert_ok(get(&chain, TOTAL_BYTES, &matched));
    assert_int_equal(matched, 0);
    assert_ok(put(&chain, TOTAL_BYTES, &stored));
    assert_true(stored.stored_tokens == TOKENS && stored.new_tokens == TOKENS);
    assert_ok(get(&chain, TOTAL_BYTES, &matched));
    assert_int_equal(matched, TOKENS);
    assert_ok(hx_client_delete(client, &chain, 7, &deleted));
    assert_int_equal(deleted, BLOCKS - 7);
    hx_client_match match = {.struct_size = sizeof match};
    assert_ok(hx_client_lookup(client, &chain, &match));
    assert_true(match.matched_tokens == 112 && match.dram_tokens == 112 && match.disk_tokens == 0);
}

TEST(a_buffer_round_trip)
{
    hx_client_buffer *buffer;
    assert_ok(hx_client_buffer_create(client, 2 * (uint64_t)TOTAL_BYTES, &buffer));
    uint8_t *bytes = memcpy(hx_client_buffer_bytes(buffer), data, TOTAL_BYTES);
    hx_client_transfer half = {sizeof half, .buffer = buffer, .size = TOTAL_BYTES};
    hx_client_result result = {.struct_size = sizeof result};
    assert_ok(hx_client_put_from(client, &chain, &half, &result));
    half.offset = TOTAL_BYTES;
    assert_ok(hx_client_get_into(client, &chain, &half, &result));
    assert_true(result.tokens == TOKENS && result.bytes == TOTAL_BYTES);
    assert_memory_equal(bytes + TOTAL_BYTES, data, TOTAL_BYTES);
    hx_client_buffer_free(buffer);
}

static hx_status count_and_stop(void *count, const char *name, const hx_client_namespace *info)
{
    assert_string_equal(name, "a");
    assert_int_equal(info->block_bytes, BLOCK_BYTES);
    ++*(int *)count;
    return HX_BUSY;
}

TEST(the_servers_failures_keep_their_status_and_text)
{
    hx_client_namespace info = {.struct_size = sizeof info};
    assert_ok(hx_client_get_namespace(client, "ns", &info));
    assert_string_equal(info.dtype, "bf16");
    assert_ok(hx_client_create_namespace(client, "a", &info));
    info.layers++;
    assert_fails(hx_client_create_namespace(client, "a", &info), HX_EXISTS, "'a'");
    int visits = 0;
    assert_int_equal(hx_client_list_namespaces(client, count_and_stop, &visits), HX_BUSY);
    assert_int_equal(visits, 1);

    hx_client_stored stored;
    hx_client_chain shorter = chain;
    shorter.token_count -= 1;
    assert_fails(put(&shorter, TOTAL_BYTES, &stored), HX_INVALID, "39 blocks");
    assert_ok(hx_client_delete_namespace(client, "ns"));
    uint64_t matched;
    assert_fails(put(&chain, TOTAL_BYTES, &stored), HX_NOT_FOUND, "'ns'");
    assert_fails(get(&chain, TOTAL_BYTES, &matched), HX_NOT_FOUND, "'ns'");
}

TEST(a_failing_callback_ends_only_its_call)
{
    hx_client_stored stored;
    uint64_t matched = 0;
    assert_fails(put(&chain, HX_MIB, &stored), HX_NO_SPACE, "read callback failed");
    assert_ok(put(&chain, TOTAL_BYTES, &stored));
    assert_fails(get(&chain, HX_MIB, &matched), HX_NO_SPACE, "write callback failed");
    assert_ok(get(&chain, TOTAL_BYTES, &matched));
    assert_int_equal(matched, TOKENS);
}

TEST(structs_of_older_and_newer_headers)
{
    hx_client_stored stored;
    assert_ok(put(&chain, TOTAL_BYTES, &stored));
    hx_client_chain older = chain;
    older.struct_size = offsetof(hx_client_chain, salt);
    older.salt_bytes = 99; /* past its end, so never read */
    hx_client_match small = {.struct_size = offsetof(hx_client_match, device_tokens), .dram_tokens = 5};
    assert_ok(hx_client_lookup(client, &older, &small));
    assert_true(small.matched_tokens == TOKENS && small.dram_tokens == 5);

    struct {
        hx_client_chain known;
        uint64_t added;
    } newer = {chain, 0};
    newer.known.struct_size = sizeof newer;
    assert_ok(hx_client_lookup(client, &newer.known, &small));
    newer.added = 1;
    assert_fails(hx_client_lookup(client, &newer.known, &small), HX_UNSUPPORTED, "upgrade");
    assert_fails(hx_client_lookup(client, &chain, &(hx_client_match){0}), HX_INVALID, "struct_size");
}

TEST(too_many_tokens_are_refused_before_they_are_sent)
{
    hx_client_chain huge = chain;
    huge.token_count = (size_t)1 << 22;
    huge.tokens = test_alloc(huge.token_count * sizeof *huge.tokens);
    hx_client_match match = {.struct_size = sizeof match};
    assert_fails(hx_client_lookup(client, &huge, &match), HX_INVALID, "4 million tokens");
    huge.token_count = 4000000;
    assert_ok(hx_client_lookup(client, &huge, &match));
    free((void *)huge.tokens);
}

static void *put_and_get(void *succeeded_out)
{
    hx_client_chain own = chain;
    own.salt = (const void *)&succeeded_out;
    own.salt_bytes = sizeof succeeded_out;
    hx_client_stored stored;
    uint64_t matched = 0;
    hx_status status = put(&own, TOTAL_BYTES, &stored);
    if (status == HX_OK)
        status = get(&own, TOTAL_BYTES, &matched);
    *(bool *)succeeded_out = status == HX_OK && stored.new_tokens == TOKENS && matched == TOKENS;
    return NULL;
}

TEST(threads_share_a_client)
{
    pthread_t threads[8];
    bool succeeded[HX_COUNT(threads)] = {0};
    for (size_t i = 0; i < HX_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, put_and_get, &succeeded[i]), 0);
    for (size_t i = 0; i < HX_COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    for (size_t i = 0; i < HX_COUNT(threads); i++)
        assert_true(succeeded[i]);
}

TEST(the_first_call_after_a_restart_works)
{
    uint16_t port = hx_services_address(server)->port;
    hx_services_stop(server);
    for (int i = 0; i < 3; i++)
        assert_fails(hx_client_create_namespace(client, "ns", &spec), HX_UNAVAILABLE, "cannot reach the server at");
    start_server(port);
    assert_ok(hx_client_create_namespace(client, "ns", &spec));
}

TEST(a_server_that_never_answers_times_out)
{
    struct sockaddr_in bound = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof bound;
    int mute = socket(AF_INET, SOCK_STREAM, 0);
    hx_address address;
    require(bind(mute, (struct sockaddr *)&bound, size) == 0 && listen(mute, 4) == 0 &&
                getsockname(mute, (struct sockaddr *)&bound, &size) == 0 &&
                hx_address_of_socket((struct sockaddr *)&bound, size, &address),
            "cannot listen");
    const hx_client_options limits[] = {{sizeof *limits, .timeout_ms = 100}, {sizeof *limits, .deadline_ms = 100}};
    for (size_t i = 0; i < HX_COUNT(limits); i++) {
        hx_client *impatient;
        assert_ok(hx_client_connect(hx_address_format(&address).text, &limits[i], &impatient));
        assert_int_equal(hx_client_delete_namespace(impatient, "ns"), HX_TIMEOUT);
        hx_client_close(impatient);
    }
    close(mute);
}

int main(void)
{
    uint64_t seed = 1;
    for (size_t i = 0; i < TOKENS; i++)
        tokens[i] = (uint32_t)test_random(&seed);
    for (size_t i = 0; i < TOTAL_BYTES; i++)
        data[i] = (uint8_t)test_random(&seed);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(put_lookup_get_delete, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_buffer_round_trip, set_up, tear_down),
        cmocka_unit_test_setup_teardown(the_servers_failures_keep_their_status_and_text, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_failing_callback_ends_only_its_call, set_up, tear_down),
        cmocka_unit_test_setup_teardown(structs_of_older_and_newer_headers, set_up, tear_down),
        cmocka_unit_test_setup_teardown(too_many_tokens_are_refused_before_they_are_sent, set_up, tear_down),
        cmocka_unit_test_setup_teardown(threads_share_a_client, set_up, tear_down),
        cmocka_unit_test_setup_teardown(the_first_call_after_a_restart_works, set_up, tear_down),
        cmocka_unit_test(a_server_that_never_answers_times_out)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
