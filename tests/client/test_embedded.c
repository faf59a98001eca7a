/* An embedded store, through the public header and the shared library alone. */
#include "helixkv/client.h"
#include "tests/support/check.h"

#include <dirent.h>
#include <ftw.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LAYERS = 4, ROW_BYTES = 2 * 2 * 16 * 512 * 2, BLOCK_BYTES = LAYERS * ROW_BYTES };
enum { BLOCKS = 32, TOKENS = BLOCKS * 16, TOTAL_BYTES = BLOCKS * BLOCK_BYTES, PATIENCE_MS = 120 * 1000 };

static const hx_client_namespace spec = {sizeof spec, LAYERS, 2, 512, .dtype = "fp16"};
static uint32_t tokens[TOKENS];
static uint8_t data[TOTAL_BYTES];
static const hx_client_chain chain = {sizeof chain, "ns", tokens, .token_count = TOKENS};

/* One test's. */
static char directory[32];
static hx_client *client;
static hx_client_result result = {.struct_size = sizeof result};

static hx_status embed(const char *dram, uint32_t timeout_ms, hx_client **client_out)
{
    return hx_client_embed((const char *[]){dram, "--disk=128MiB", "--data-dir", directory, NULL},
                           &(hx_client_options){sizeof(hx_client_options), .timeout_ms = timeout_ms}, client_out);
}

static void close_client(void)
{
    hx_client_close(client);
    client = NULL;
}

static void reopen(const char *dram, uint32_t timeout_ms)
{
    close_client();
    assert_ok(embed(dram, timeout_ms, &client));
    assert_ok(hx_client_create_namespace(client, "ns", &spec));
}

static int set_up(void **state __attribute__((unused)))
{
    return !mkdtemp(strcpy(directory, "embedded-XXXXXX"));
}

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *place)
{
    (void)file, (void)kind, (void)place;
    return remove(path);
}

static int tear_down(void **state __attribute__((unused)))
{
    close_client();
    return nftw(directory, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

/* ---- Callbacks */

typedef struct transfer {
    uint64_t done, fail_after;
    const void *first_bytes;
    void (*at_start)(void);
    const char *caller_frame; /* or NULL, in the background */
} transfer;

static hx_status advance(transfer *moved, uint64_t offset, const void *bytes, size_t size)
{
    enum { NEAR_BYTES = 128 << 10 };
    const char *frame = __builtin_frame_address(0);
    bool on_callers_stack = !moved->caller_frame || (uintptr_t)moved->caller_frame - (uintptr_t)frame < NEAR_BYTES;
    if (offset != moved->done || !on_callers_stack)
        return HX_INVALID;
    if (!offset)
        moved->first_bytes = bytes;
    if (!offset && moved->at_start)
        moved->at_start();
    moved->done += size;
    return moved->fail_after && moved->done > moved->fail_after ? HX_NO_SPACE : HX_OK;
}

static hx_status read_data(void *user, uint64_t offset, void *bytes, size_t size)
{
    memcpy(bytes, data + offset, size);
    return advance(user, offset, bytes, size);
}

static hx_status compare_data(void *user, uint64_t offset, const void *bytes, size_t size)
{
    return memcmp(bytes, data + offset, size) == 0 ? advance(user, offset, bytes, size) : HX_CORRUPT;
}

static hx_status put(hx_client *to, const hx_client_chain *blocks, transfer *moved)
{
    hx_client_source source = {sizeof source, TOTAL_BYTES, read_data, .user = moved};
    hx_client_stored stored = {.struct_size = sizeof stored};
    moved->caller_frame = __builtin_frame_address(0);
    HX_TRY(hx_client_put(to, blocks, &source, &stored));
    return stored.stored_tokens == TOKENS && moved->done == TOTAL_BYTES ? HX_OK : HX_NOT_FOUND;
}

static hx_status get(hx_client *from, const hx_client_chain *blocks, transfer *moved)
{
    hx_client_sink sink = {sizeof sink, compare_data, moved};
    uint64_t matched_tokens;
    moved->caller_frame = __builtin_frame_address(0);
    HX_TRY(hx_client_get(from, blocks, &sink, &matched_tokens));
    return matched_tokens == TOKENS && moved->done == TOTAL_BYTES ? HX_OK : HX_NOT_FOUND;
}

static hx_client_chain salted(const char *salt)
{
    return (hx_client_chain){sizeof chain, "ns", tokens, TOKENS, salt, .salt_bytes = strlen(salt)};
}

/* ---- Calls */

TEST(sources_and_sinks_see_the_stores_own_pages)
{
    transfer written = {0}, read = {0};
    reopen("--dram=64MiB", 0);
    assert_int_equal(get(client, &chain, &(transfer){0}), HX_NOT_FOUND);
    assert_ok(put(client, &chain, &written));
    assert_ok(get(client, &chain, &read));
    assert_ptr_equal(written.first_bytes, read.first_bytes);
    assert_ok(put(client, &chain, &(transfer){0})); /* a source is read to its end, even if nothing is new */
}

TEST(failures_keep_their_status_and_text)
{
    reopen("--dram=64MiB", 0);
    assert_fails(put(client, &chain, &(transfer){.fail_after = TOTAL_BYTES / 2}), HX_NO_SPACE, "read callback failed");
    assert_ok(put(client, &chain, &(transfer){0}));
    assert_fails(get(client, &chain, &(transfer){.fail_after = TOTAL_BYTES / 2}), HX_NO_SPACE, "write callback failed");
    assert_ok(get(client, &chain, &(transfer){0}));
    hx_client_chain shorter = chain;
    shorter.token_count--;
    assert_fails(put(client, &shorter, &(transfer){0}), HX_INVALID, "31 blocks");
    assert_ok(hx_client_delete_namespace(client, "ns"));
    assert_fails(get(client, &chain, &(transfer){0}), HX_NOT_FOUND, "'ns'");
}

static hx_status run_op(hx_client_verb verb, const hx_client_chain *blocks, const hx_client_transfer *asked)
{
    hx_client_op *op;
    HX_TRY(hx_client_start(client, verb, blocks, asked, &op));
    return hx_client_op_finish(op, &result);
}

TEST(buffers_and_operations_on_a_context_larger_than_dram)
{
    reopen("--dram=2MiB", 0);
    hx_client_buffer *buffer;
    assert_ok(hx_client_buffer_create(client, 2 * (uint64_t)TOTAL_BYTES, &buffer));
    uint8_t *bytes = memcpy(hx_client_buffer_bytes(buffer), data, TOTAL_BYTES), *fetched = bytes + TOTAL_BYTES;
    hx_client_transfer asked = {sizeof asked, buffer, .size = TOTAL_BYTES, .context = "named"};
    assert_ok(run_op(HX_OP_PUT, &chain, &asked));
    assert_true(result.new_tokens == TOKENS && result.path == HX_PATH_EMBEDDED);

    hx_client_context *context;
    assert_ok(hx_client_get_context(client, "named", &context));
    asked = (hx_client_transfer){sizeof asked, buffer, TOTAL_BYTES, TOTAL_BYTES, .connections = 4};
    assert_ok(hx_client_get_into(client, context->chain, &asked, &result));
    assert_true(result.bytes == TOTAL_BYTES && result.path == HX_PATH_EMBEDDED);
    assert_memory_equal(fetched, data, TOTAL_BYTES);
    hx_client_context_free(context);

    asked.by_layer = true;
    asked.first_layer = 1;
    assert_ok(run_op(HX_OP_GET, &chain, &asked));
    for (size_t row = 0; row < (size_t)(LAYERS - 1) * BLOCKS; row++)
        assert_memory_equal(fetched + row * ROW_BYTES,
                            data + row % BLOCKS * BLOCK_BYTES + (1 + row / BLOCKS) * ROW_BYTES, ROW_BYTES);
    asked.size = BLOCK_BYTES;
    assert_fails(run_op(HX_OP_GET, &chain, &asked), HX_INVALID, "need");
    assert_ok(hx_client_buffer_reclaim(buffer, 0));
    hx_client_buffer_free(buffer);

    uint64_t deleted_blocks;
    assert_ok(run_op(HX_OP_PREFETCH, &chain, NULL));
    assert_ok(hx_client_delete_context(client, "named", true, &deleted_blocks));
    assert_int_equal(deleted_blocks, BLOCKS);
    assert_ok(run_op(HX_OP_LOOKUP, &chain, NULL));
    assert_int_equal(result.tokens, 0);
}

static hx_status waiting_get_status;

static void cancel_a_waiting_get(void)
{
    hx_client_chain other = salted("other");
    hx_client_sink sink = {sizeof sink, compare_data, &(transfer){0}};
    hx_client_op *op;
    if (hx_client_start(client, HX_OP_GET, &other, &(hx_client_transfer){sizeof(hx_client_transfer), .sink = &sink},
                        &op) != HX_OK)
        return;
    (void)hx_client_op_wait(op, 100);
    hx_client_op_cancel(op);
    waiting_get_status = hx_client_op_finish(op, NULL);
}

static void outwait_a_get(void)
{
    hx_client_chain other = salted("other");
    waiting_get_status = get(client, &other, &(transfer){0});
}

/* The first get's sink holds the only room there is, and calls the client itself. */
TEST(a_call_that_waits_ends_on_a_cancel_or_its_timeout)
{
    hx_client_chain other = salted("other");
    reopen("--dram=64MiB", 0);
    assert_ok(put(client, &chain, &(transfer){0}));
    assert_ok(put(client, &other, &(transfer){0}));
    reopen("--dram=256KiB", PATIENCE_MS);
    assert_ok(get(client, &chain, &(transfer){.at_start = cancel_a_waiting_get}));
    assert_int_equal(waiting_get_status, HX_CANCELLED);
    close_client();
    assert_ok(embed("--dram=256KiB", 1000, &client));
    (void)get(client, &chain, &(transfer){.at_start = outwait_a_get, .fail_after = 1});
    assert_int_equal(waiting_get_status, HX_TIMEOUT);
}

static void *put_and_get(void *salt)
{
    hx_client_chain own = salted(salt);
    return put(client, &own, &(transfer){0}) == HX_OK && get(client, &own, &(transfer){0}) == HX_OK ? salt : NULL;
}

TEST(threads_share_a_store)
{
    char salts[][2] = {"a", "b", "c", "d", "e", "f"};
    pthread_t threads[sizeof salts / sizeof *salts];
    reopen("--dram=4MiB", 0);
    for (size_t i = 0; i < sizeof salts / sizeof *salts; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, put_and_get, salts[i]), 0);
    for (size_t i = 0; i < sizeof salts / sizeof *salts; i++) {
        void *succeeded;
        pthread_join(threads[i], &succeeded);
        assert_non_null(succeeded);
    }
}

/* ---- Opening and closing */

static pid_t serve(hx_client **client_out)
{
    int ends[2];
    pid_t server;
    require(pipe(ends) == 0 && (server = fork()) >= 0, "cannot start the server");
    if (server == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(ends[1], STDOUT_FILENO);
        execl(HX_COMMAND, "helixkv", "serve", "--json", "--log-level=error", "--dram=64MiB", "--disk=128MiB",
              "--listen=127.0.0.1:0", "--data-dir", directory, NULL);
        _exit(1);
    }
    close(ends[1]);
    char line[512] = "";
    FILE *output = fdopen(ends[0], "r");
    char *address = fgets(line, sizeof line, output) ? strstr(line, "127.0.0.1:") : NULL;
    fclose(output);
    require(address, "the server did not start");
    address[strcspn(address, "\"")] = '\0';
    assert_ok(hx_client_connect(address, NULL, client_out));
    return server;
}

TEST(a_server_and_an_embedded_store_take_turns_on_a_directory)
{
    hx_client *second;
    hx_client_chain theirs = salted("server");
    reopen("--dram=64MiB", 0);
    assert_fails(embed("--dram=64MiB", 0, &second), HX_BUSY, directory);
    assert_ok(put(client, &chain, &(transfer){0}));
    close_client();

    pid_t server = serve(&client);
    assert_fails(embed("--dram=64MiB", 0, &second), HX_BUSY, directory);
    assert_ok(get(client, &chain, &(transfer){0}));
    assert_ok(put(client, &theirs, &(transfer){0}));
    close_client();
    kill(server, SIGTERM);
    waitpid(server, NULL, 0);

    reopen("--dram=64MiB", 0);
    assert_ok(get(client, &chain, &(transfer){0}));
    assert_ok(get(client, &theirs, &(transfer){0}));
}

TEST(two_stores_share_nothing)
{
    hx_client *second;
    reopen("--dram=64MiB", 0);
    assert_ok(hx_client_embed((const char *[]){"--dram=16MiB", "--disk=0", NULL}, NULL, &second));
    assert_ok(hx_client_create_namespace(second, "ns", &spec));
    assert_ok(put(second, &chain, &(transfer){0}));
    assert_int_equal(get(client, &chain, &(transfer){0}), HX_NOT_FOUND);
    close_client();
    assert_ok(get(second, &chain, &(transfer){0}));
    hx_client_close(second);
}

TEST(bad_settings_are_refused)
{
    const char *const cases[][2] = {{"--dram=lots", "--dram"},
                                    {"--listen=127.0.0.1:0", "--listen"},
                                    {"8GiB", "8GiB"},
                                    {"--help", "not a setting"},
                                    {"--dram=1000TiB", "--dram"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_fails(hx_client_embed((const char *[]){"--disk=0", cases[i][0], NULL}, NULL, &client), HX_INVALID,
                     cases[i][1]);
}

typedef struct process_state {
    size_t sockets, descriptors;
    void (*handlers[NSIG])(int);
    bool blocked[NSIG];
} process_state;

static process_state observe_process(void)
{
    process_state seen = {0};
    struct stat file;
    for (int fd = 0; fd < 1024; fd++) {
        bool is_open = fstat(fd, &file) == 0;
        seen.descriptors += is_open;
        seen.sockets += is_open && S_ISSOCK(file.st_mode);
    }
    sigset_t mask;
    pthread_sigmask(SIG_BLOCK, NULL, &mask);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action = {0};
        sigaction(number, NULL, &action);
        seen.handlers[number] = action.sa_handler;
        seen.blocked[number] = sigismember(&mask, number) == 1;
    }
    return seen;
}

/* It comes first, before any test has started gRPC. */
TEST(it_leaves_the_process_alone)
{
    FILE *output = tmpfile();
    int saved = dup(STDERR_FILENO);
    require(output && saved >= 0 && chmod(directory, 0755) == 0, "cannot prepare the test");
    process_state before = observe_process();
    dup2(fileno(output), STDERR_FILENO);
    hx_status status = embed("--dram=64MiB", 0, &client);
    status = status == HX_OK ? hx_client_create_namespace(client, "ns", &spec) : status;
    status = status == HX_OK ? put(client, &chain, &(transfer){0}) : status;
    process_state during = observe_process();
    close_client();
    dup2(saved, STDERR_FILENO);
    assert_ok(status);
    assert_int_equal(during.sockets, before.sockets);
    assert_memory_equal(during.handlers, before.handlers, sizeof before.handlers);
    assert_memory_equal(during.blocked, before.blocked, sizeof before.blocked);
    assert_int_equal(observe_process().descriptors, before.descriptors);
    assert_int_equal(lseek(fileno(output), 0, SEEK_END), 0);
    fclose(output);
    close(saved);

    DIR *entries = opendir(directory);
    require(entries, "cannot list %s", directory);
    struct stat file;
    for (const struct dirent *entry; (entry = readdir(entries));)
        require(*entry->d_name == '.' ||
                    (fstatat(dirfd(entries), entry->d_name, &file, 0) == 0 && !(file.st_mode & (S_IRWXG | S_IRWXO))),
                "other users can reach %s", entry->d_name);
    closedir(entries);
}

int main(void)
{
    uint64_t seed = 1;
    for (size_t i = 0; i < TOTAL_BYTES; i += sizeof seed)
        memcpy(data + i, &(uint64_t){test_random(&seed)}, sizeof seed);
    umask(022);
#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {CASE(it_leaves_the_process_alone),
                                       CASE(sources_and_sinks_see_the_stores_own_pages),
                                       CASE(failures_keep_their_status_and_text),
                                       CASE(buffers_and_operations_on_a_context_larger_than_dram),
                                       CASE(a_call_that_waits_ends_on_a_cancel_or_its_timeout),
                                       CASE(threads_share_a_store),
                                       CASE(two_stores_share_nothing),
                                       CASE(bad_settings_are_refused),
                                       CASE(a_server_and_an_embedded_store_take_turns_on_a_directory)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
