/* Runs gets on one client for pytest, and reports what the callbacks saw.
 *
 *   get_probe ADDRESS OPTIONS     OPTIONS are words such as "timeout_ms=500 grpc_only=1"
 *
 * Each line of input is a get in the namespace "ns", in words of the same kind. It takes its tokens from the file
 * "tokens", and leaves its bytes in "out" and, as they were when on_layer was called, in "layers". */
#include "base/file.h"
#include "helixkv/client.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_LAYERS = 64, MAX_FILE_BYTES = 1 << 24 };

typedef struct watcher {
    pthread_t caller;
    pthread_mutex_t mutex;
    uint8_t *bytes, *layers;
    uint64_t size, layer_bytes, fail_at;
    uint64_t written_bytes, next_offset;
    bool out_of_order, other_thread;
    uint32_t first_layer, layer_count;
    uint64_t layer_tokens[MAX_LAYERS];
} watcher;

static uint64_t number(const char *words, const char *name)
{
    size_t length = strlen(name);
    for (const char *at = words; (at = strstr(at, name)); at += length)
        if ((at == words || at[-1] == ' ') && at[length] == '=')
            return strtoull(at + length + 1, NULL, 10);
    return 0;
}

static void check(bool fine)
{
    if (!fine) {
        fprintf(stderr, "get_probe: %s\n", hx_last_error());
        abort();
    }
}

static hx_status take_bytes(void *user, uint64_t offset, const void *bytes, size_t size)
{
    watcher *seen = user;
    check(offset + size <= seen->size);
    pthread_mutex_lock(&seen->mutex);
    memcpy(seen->bytes + offset, bytes, size);
    seen->out_of_order |= offset < seen->next_offset;
    seen->other_thread |= !pthread_equal(pthread_self(), seen->caller);
    seen->next_offset = offset + size;
    seen->written_bytes += size;
    pthread_mutex_unlock(&seen->mutex);
    return seen->fail_at && offset + size > seen->fail_at ? HX_NO_SPACE : HX_OK;
}

static hx_status take_layer(void *user, uint32_t layer, uint64_t tokens)
{
    watcher *seen = user;
    uint64_t offset = seen->layer_count * seen->layer_bytes;
    check(layer == seen->first_layer + seen->layer_count && seen->layer_count < MAX_LAYERS);
    pthread_mutex_lock(&seen->mutex);
    memcpy(seen->layers + offset, seen->bytes + offset, seen->layer_bytes);
    seen->other_thread |= !pthread_equal(pthread_self(), seen->caller);
    seen->layer_tokens[seen->layer_count++] = tokens;
    pthread_mutex_unlock(&seen->mutex);
    return HX_OK;
}

static void save(const char *path, const uint8_t *bytes, uint64_t size)
{
    FILE *file = fopen(path, "w");
    check(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
}

static void report(hx_status status, const hx_client_result *result, const watcher *seen)
{
    save("out", seen->bytes, seen->size);
    save("layers", seen->layers, seen->size);
    printf("{\"status\": %d, \"tokens\": %" PRIu64 ", \"bytes\": %" PRIu64 ", \"path\": %d, \"written\": %" PRIu64
           ", \"out_of_order\": %d, \"other_thread\": %d, \"layers\": [",
           (int)status, result->tokens, result->bytes, (int)result->path, seen->written_bytes, seen->out_of_order,
           seen->other_thread);
    for (uint32_t i = 0; i < seen->layer_count; i++)
        printf("%s%" PRIu64, i ? ", " : "", seen->layer_tokens[i]);
    printf("]}\n%s\n", status == HX_OK ? "" : hx_last_error());
    fflush(stdout);
}

/* With "cancel=1" it runs in the background, until the next line of input. */
static hx_status run(hx_client *client, const char *words, const hx_client_chain *chain,
                     const hx_client_transfer *transfer, hx_client_result *result_out)
{
    if (!number(words, "cancel"))
        return hx_client_get_into(client, chain, transfer, result_out);
    hx_client_op *op;
    check(hx_client_start(client, HX_OP_GET, chain, transfer, &op) == HX_OK && getchar() == '\n');
    hx_client_op_cancel(op);
    return hx_client_op_finish(op, result_out);
}

static void get(hx_client *client, const char *words)
{
    char *tokens;
    size_t token_bytes;
    hx_client_buffer *buffer;
    watcher seen = {.caller = pthread_self(),
                    .mutex = PTHREAD_MUTEX_INITIALIZER,
                    .size = number(words, "size"),
                    .layer_bytes = number(words, "layer_bytes"),
                    .fail_at = number(words, "fail_at"),
                    .first_layer = (uint32_t)number(words, "first_layer")};
    check(hx_file_read("tokens", MAX_FILE_BYTES, &tokens, &token_bytes) == HX_OK);
    check(hx_client_buffer_create(client, seen.size + 1, &buffer) == HX_OK && (seen.layers = calloc(1, seen.size + 1)));
    seen.bytes = hx_client_buffer_bytes(buffer);
    hx_client_chain chain = {sizeof chain,
                             "ns",
                             (const uint32_t *)tokens,
                             token_bytes / sizeof(uint32_t),
                             "pepper",
                             number(words, "salted") ? 6 : 0,
                             .context = number(words, "named") ? "name" : NULL};
    hx_client_sink sink = {sizeof sink, take_bytes, &seen};
    hx_client_transfer transfer = {sizeof transfer,
                                   .buffer = number(words, "sink") ? NULL : buffer,
                                   .sink = number(words, "sink") ? &sink : NULL,
                                   .size = seen.size,
                                   .first_block = number(words, "first_block"),
                                   .blocks = number(words, "blocks"),
                                   .first_layer = seen.first_layer,
                                   .layers = (uint32_t)number(words, "layers"),
                                   .first_head = (uint32_t)number(words, "first_head"),
                                   .heads = (uint32_t)number(words, "heads"),
                                   .by_layer = number(words, "by_layer"),
                                   .connections = (uint32_t)number(words, "connections"),
                                   .on_layer = take_layer,
                                   .user = &seen};
    hx_client_result result = {.struct_size = sizeof result};
    report(run(client, words, &chain, &transfer, &result), &result, &seen);
    hx_client_buffer_free(buffer);
    free(seen.layers);
    free(tokens);
}

int main(int argc, char **argv)
{
    check(argc == 3);
    hx_client_options options = {sizeof options, .timeout_ms = (uint32_t)number(argv[2], "timeout_ms"),
                                 .deadline_ms = (uint32_t)number(argv[2], "deadline_ms"),
                                 .grpc_only = number(argv[2], "grpc_only"),
                                 .relay_only = number(argv[2], "relay_only")};
    hx_client *client;
    check(hx_client_connect(argv[1], &options, &client) == HX_OK);
    for (char words[512]; fgets(words, sizeof words, stdin);)
        get(client, words);
    hx_client_close(client);
    return 0;
}
