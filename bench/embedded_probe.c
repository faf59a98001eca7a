/* Measures an embedded store beside a server on this host, through the same client calls.
 *
 *     embedded_probe ADDRESS
 *
 * The server must have at least --dram=1GiB, and no disk. The two take turns, and each figure is a median. It prints
 * one line of JSON for each. */
#include "base/arith.h"
#include "base/clock.h"
#include "helixkv/client.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK_BYTES = 2 << 20, BLOCKS = 128, TOKENS = 16 * BLOCKS, ROUNDS = 9, LOOKUPS = 200 };
static const uint64_t TOTAL_BYTES = (uint64_t)BLOCKS * BLOCK_BYTES;
enum { PUT_BUFFER, GET_BUFFER, PUT_SOURCE, GET_SINK, LOOKUP, MEASURES };
static const char *const NAMES[MEASURES] = {"put_buffer_gb_s", "get_buffer_gb_s", "put_source_gb_s", "get_sink_gb_s",
                                            "lookup_us"};

typedef struct target {
    const char *name;
    hx_client_path path;
    hx_client *client;
    hx_client_buffer *buffer;
    double figures[MEASURES][ROUNDS];
} target;

static void check(bool passed, const char *otherwise)
{
    if (!passed) {
        fprintf(stderr, "embedded_probe: %s\n", otherwise);
        exit(1);
    }
}

#define CHECK(call) check((call) == HX_OK, hx_last_error())

static hx_status read_bytes(void *user, uint64_t offset, void *bytes, size_t size)
{
    memcpy(bytes, (char *)user + offset, size);
    return HX_OK;
}

static hx_status write_bytes(void *user, uint64_t offset, const void *bytes, size_t size)
{
    memcpy((char *)user + offset, bytes, size);
    return HX_OK;
}

static double measure(const target *own, int what, const hx_client_chain *chain)
{
    void *bytes = hx_client_buffer_bytes(own->buffer);
    hx_client_source source = {sizeof source, TOTAL_BYTES, read_bytes, .user = bytes};
    hx_client_sink sink = {sizeof sink, write_bytes, bytes};
    hx_client_transfer transfer = {sizeof transfer, what <= GET_BUFFER ? own->buffer : NULL, .size = TOTAL_BYTES,
                                   .source = what == PUT_SOURCE ? &source : NULL,
                                   .sink = what == GET_SINK ? &sink : NULL};
    hx_client_result result = {.struct_size = sizeof result};
    bool is_put = what == PUT_BUFFER || what == PUT_SOURCE;
    if (is_put)
        CHECK(hx_client_delete(own->client, chain, 0, &result.tokens));
    int64_t start_ns = hx_now_ns();
    if (what == LOOKUP) {
        for (size_t i = 0; i < LOOKUPS; i++)
            CHECK(hx_client_lookup(own->client, chain, &(hx_client_match){.struct_size = sizeof(hx_client_match)}));
        return hx_ms_since(start_ns) * 1000 / LOOKUPS;
    }
    CHECK((is_put ? hx_client_put_from : hx_client_get_into)(own->client, chain, &transfer, &result));
    double gb_per_s = (double)TOTAL_BYTES / hx_ms_since(start_ns) / 1e6;
    check((is_put ? result.new_tokens : result.tokens) == TOKENS && result.path == own->path,
          "the blocks did not all take the path that is measured");
    return gb_per_s;
}

static int ascending(const void *a, const void *b)
{
    double difference = *(const double *)a - *(const double *)b;
    return (difference > 0) - (difference < 0);
}

int main(int count, char **arguments)
{
    check(count == 2, "give the address of a server on this host");
    static target targets[] = {{"same_host", .path = HX_PATH_LOCAL}, {"embedded", .path = HX_PATH_EMBEDDED}};
    static uint32_t tokens[TOKENS];
    hx_client_namespace spec = {sizeof spec, 32, 8, 128, .dtype = "fp16"};
    hx_client_chain chain = {sizeof chain, "embedded-probe", tokens, .token_count = TOKENS};
    CHECK(hx_client_connect(arguments[1], NULL, &targets[0].client));
    CHECK(hx_client_embed((const char *[]){"--dram=1GiB", "--disk=0", NULL}, NULL, &targets[1].client));
    for (target *own = targets; own < targets + HX_COUNT(targets); own++) {
        CHECK(hx_client_create_namespace(own->client, chain.namespace_name, &spec));
        CHECK(hx_client_buffer_create(own->client, TOTAL_BYTES, &own->buffer));
        memset(hx_client_buffer_bytes(own->buffer), 1, TOTAL_BYTES);
    }
    for (size_t round = 0; round < ROUNDS; round++)
        for (int what = 0; what < MEASURES; what++)
            for (target *own = targets; own < targets + HX_COUNT(targets); own++)
                own->figures[what][round] = measure(own, what, &chain);
    for (target *own = targets; own < targets + HX_COUNT(targets); own++) {
        printf("{\"path\": \"%s\"", own->name);
        for (int what = 0; what < MEASURES; what++) {
            qsort(own->figures[what], ROUNDS, sizeof(double), ascending);
            printf(", \"%s\": %.2f", NAMES[what], own->figures[what][ROUNDS / 2]);
        }
        puts("}");
        CHECK(hx_client_delete_namespace(own->client, chain.namespace_name));
        hx_client_buffer_free(own->buffer);
        hx_client_close(own->client);
    }
    return 0;
}
