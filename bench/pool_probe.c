/* Times one client's puts or gets for bench/pool.py, and prints the seconds that they took and the CPU time that it and
 * the servers with these process ids spent meanwhile.
 *
 *   pool_probe ADDRESS put|get|sink local|grpc|relay|direct CONTEXTS CONTEXT_MIB tokens|opaque SEED [PID...]
 *
 * Blocks are 1 MiB, or opaque ones 64 KiB. A get that is not whole, exact and by the named path is a failure. Preparing
 * and checking bytes is not timed. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "cli/bench/pattern.h"
#include "helixkv/client.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BLOCK_TOKENS = 16, MAX_BLOCKS = 4096, OPAQUE_BYTES = 64 << 10, MAX_KEYS = MAX_BLOCKS * 16 };
enum { WARMING_BYTES = 64 << 20 };

typedef struct probe {
    hx_client *client;
    hx_client_transfer transfer;
    hx_client_sink sink;
    char *bytes;
    bool puts, is_opaque;
    uint32_t seed; /* the first context's number */
    hx_client_path path;
    char **server_pids; /* up to a NULL */
    double seconds, cpu_seconds;
} probe;

static hx_status copy_bytes(void *user, uint64_t offset, const void *bytes, size_t size)
{
    memcpy((char *)user + offset, bytes, size);
    return HX_OK;
}

static double cpu_seconds(const probe *run)
{
    double seconds = (double)clock() / CLOCKS_PER_SEC;
    for (char **pid = run->server_pids; *pid; pid++) {
        clockid_t id;
        struct timespec spent;
        if (clock_getcpuclockid((pid_t)strtol(*pid, NULL, 10), &id) || clock_gettime(id, &spent))
            abort();
        seconds += (double)spent.tv_sec + (double)spent.tv_nsec / 1e9;
    }
    return seconds;
}

static hx_status move_context(probe *run, uint32_t context, uint64_t size)
{
    static uint32_t tokens[MAX_BLOCKS * BLOCK_TOKENS], names[MAX_KEYS][2];
    static hx_client_key keys[MAX_KEYS];
    context += run->seed;
    run->transfer.size = size;
    hx_client_chain chain = {sizeof chain, "bench", tokens, .token_count = size / HX_MIB * BLOCK_TOKENS};
    if (run->is_opaque)
        chain = (hx_client_chain){sizeof chain, "bench", .keys = keys, .key_count = size / OPAQUE_BYTES};
    for (uint32_t i = 0; i < chain.key_count; i++) {
        memcpy(names[i], (uint32_t[]){context, i}, sizeof *names);
        keys[i] = (hx_client_key){sizeof *names, names[i]};
    }
    hx_client_result result = {.struct_size = sizeof result};
    tokens[0] = context;
    if (run->puts)
        hx_bench_pattern_fill(run->bytes, context, 0, size);
    else
        memset(run->bytes, 0, size);
    double cpu_start = cpu_seconds(run);
    int64_t start_ns = hx_now_ns();
    HX_TRY((run->puts ? hx_client_put_from : hx_client_get_into)(run->client, &chain, &run->transfer, &result));
    run->seconds += hx_ms_since(start_ns) / 1000;
    run->cpu_seconds += cpu_seconds(run) - cpu_start;
    if ((run->puts ? result.new_tokens : result.tokens) != chain.token_count + chain.key_count ||
        result.path != run->path)
        return HX_FAIL(HX_IO, "context %u came short, or took path %d", context, (int)result.path);
    return hx_bench_pattern_check(run->bytes, context, size) == size ? HX_OK : HX_FAIL(HX_CORRUPT, "wrong bytes");
}

static hx_status measure(probe *run, const char *verb, uint32_t contexts)
{
    hx_client_namespace spec = {sizeof spec, .layers = 32, .kv_heads = 8, .head_dim = 64, .dtype = "fp16"}; /* 1 MiB */
    if (run->is_opaque)
        spec = (hx_client_namespace){sizeof spec, .dtype = HX_CLIENT_OPAQUE, .block_bytes = OPAQUE_BYTES};
    uint64_t size = run->transfer.size;
    run->sink = (hx_client_sink){sizeof run->sink, copy_bytes, run->bytes};
    run->puts = !strcmp(verb, "put");
    if (!strcmp(verb, "sink")) {
        run->transfer.buffer = NULL;
        run->transfer.sink = &run->sink;
    }
    if (run->puts)
        HX_TRY(hx_client_create_namespace(run->client, "bench", &spec));
    /* Two untimed calls open the connections and their windows. */
    for (uint32_t call = 0; call < 2; call++)
        HX_TRY(move_context(run, run->puts ? contexts + call : call % contexts, HX_MIN(size, WARMING_BYTES)));
    run->seconds = run->cpu_seconds = 0;
    for (uint32_t context = 0; context < contexts; context++)
        HX_TRY(move_context(run, context, size));
    printf("{\"seconds\": %f, \"cpu_seconds\": %f}\n", run->seconds, run->cpu_seconds);
    return HX_OK;
}

int main(int argc, char **argv)
{
    uint64_t blocks = argc >= 8 ? strtoull(argv[5], NULL, 10) : 0;
    if (!blocks || !strtoul(argv[4], NULL, 10) || blocks > MAX_BLOCKS) {
        fputs("usage: pool_probe ADDRESS put|get|sink local|grpc|relay|direct CONTEXTS CONTEXT_MIB "
              "tokens|opaque SEED [PID...]\n",
              stderr);
        return 2;
    }
    bool local = !strcmp(argv[3], "local"), direct = !strcmp(argv[3], "direct");
    hx_client_options options = {sizeof options, .grpc_only = !local, .relay_only = !strcmp(argv[3], "relay")};
    probe run = {.transfer = {sizeof run.transfer, .size = blocks * HX_MIB},
                 .is_opaque = !strcmp(argv[6], "opaque"),
                 .seed = (uint32_t)strtoul(argv[7], NULL, 10),
                 .server_pids = argv + 8,
                 .path = local    ? HX_PATH_LOCAL
                         : direct ? HX_PATH_DIRECT
                                  : HX_PATH_GRPC};
    hx_client_buffer *buffer = NULL;
    hx_status status = hx_client_connect(argv[1], &options, &run.client);
    if (status == HX_OK)
        status = hx_client_buffer_create(run.client, run.transfer.size, &buffer);
    if (status == HX_OK) {
        run.transfer.buffer = buffer;
        run.bytes = hx_client_buffer_bytes(buffer);
        status = measure(&run, argv[2], (uint32_t)strtoul(argv[4], NULL, 10));
    }
    if (status != HX_OK)
        fprintf(stderr, "%s\n", hx_last_error());
    hx_client_buffer_free(buffer);
    hx_client_close(run.client);
    return status != HX_OK;
}
