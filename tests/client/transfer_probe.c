/* Runs one transfer with layer groups for pytest, and prints what the callbacks saw.
 *
 *   transfer_probe ADDRESS [NAME=NUMBER | part=GROUP,FIRST_LAYER,LAYERS,FIRST_HEAD,HEADS,FIRST_TOKEN]...
 *
 * Its chain is the tokens from 1000 on, in the namespace "ns". A put takes the file "in". A get leaves its bytes in
 * "out" and, as they were when on_layer was called, in "layers". */
#include "base/file.h"
#include "helixkv/client.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct probe {
    char **words;
    hx_client_namespace space;
    hx_client_group_part parts[HX_CLIENT_MAX_GROUPS];
    hx_client_transfer transfer;
    hx_client_layout asked, layout;
    uint8_t *bytes, *layers;
    _Atomic uint64_t written_bytes;
    uint32_t matches;
} probe;

static void check(bool fine)
{
    if (!fine) {
        fprintf(stderr, "transfer_probe: %s\n", hx_last_error());
        abort();
    }
}

static uint64_t number(const probe *own, const char *name)
{
    for (char **word = own->words; *word; word++)
        if (!strncmp(*word, name, strlen(name)) && (*word)[strlen(name)] == '=')
            return strtoull(*word + strlen(name) + 1, NULL, 10);
    return 0;
}

static void read_parts(probe *own)
{
    for (char **word = own->words; *word; word++) {
        if (strncmp(*word, "part=", strlen("part=")) != 0)
            continue;
        uint32_t fields[6];
        char *next = strchr(*word, '=');
        for (size_t i = 0; i < 6; i++)
            fields[i] = (uint32_t)strtoul(next + 1, &next, 10);
        own->parts[own->transfer.group_count++] =
            (hx_client_group_part){fields[0], fields[1], fields[2], fields[3], fields[4], fields[5]};
    }
}

static hx_status give_bytes(void *user, uint64_t offset, void *bytes, size_t size)
{
    memcpy(bytes, ((probe *)user)->bytes + offset, size);
    return HX_OK;
}

static hx_status take_bytes(void *user, uint64_t offset, const void *bytes, size_t size)
{
    probe *own = user;
    check(offset + size <= own->asked.max_bytes && (own->transfer.connections > 1 || offset == own->written_bytes));
    memcpy(own->bytes + offset, bytes, size);
    own->written_bytes += size;
    return HX_OK;
}

static hx_status take_match(void *user, const hx_client_layout *layout)
{
    probe *own = user;
    own->layout = *layout;
    own->written_bytes = 0;
    own->matches++;
    return number(own, "refuse") ? HX_NO_SPACE : HX_OK;
}

static hx_status take_layer(void *user, uint32_t layer, uint64_t tokens)
{
    probe *own = user;
    printf("{\"match\": %u, \"layer\": %u, \"tokens\": %" PRIu64 "}\n", own->matches, layer, tokens);
    for (size_t i = 0; i < own->layout.group_count; i++) {
        const hx_client_group_layout *group = &own->layout.groups[i];
        uint64_t nth = (uint64_t)layer - group->first_layer, size = group->blocks * group->row_bytes;
        if (nth < group->layers)
            memcpy(own->layers + group->offset + nth * size, own->bytes + group->offset + nth * size, size);
    }
    return HX_OK;
}

static void move_file(const char *path, bool reads, uint8_t *bytes, uint64_t size)
{
    FILE *file = fopen(path, reads ? "r" : "w");
    check(file && (reads ? fread(bytes, 1, size, file) : fwrite(bytes, 1, size, file)) == size && fclose(file) == 0);
}

static hx_status run(hx_client *client, probe *own, const hx_client_chain *chain, hx_client_result *result_out)
{
    bool is_put = number(own, "put");
    if (!number(own, "background"))
        return (is_put ? hx_client_put_from : hx_client_get_into)(client, chain, &own->transfer, result_out);
    hx_client_op *op;
    check(hx_client_start(client, is_put ? HX_OP_PUT : HX_OP_GET, chain, &own->transfer, &op) == HX_OK);
    memset(own->parts, 0xff, sizeof own->parts); /* which it must have copied */
    return hx_client_op_finish(op, result_out);
}

static void transfer(hx_client *client, probe *own, const hx_client_chain *chain)
{
    bool is_put = number(own, "put"), callback = number(own, "callback");
    hx_client_buffer *buffer;
    check(hx_client_layout_of(&own->space, chain->token_count, &own->transfer, &own->asked) == HX_OK);
    check(hx_client_buffer_create(client, own->asked.max_bytes + 1, &buffer) == HX_OK);
    check((own->layers = calloc(1, own->asked.max_bytes + 1)) != NULL);
    own->bytes = hx_client_buffer_bytes(buffer);
    own->layout = own->asked;
    if (is_put)
        move_file("in", true, own->bytes, own->asked.bytes);
    hx_client_source source = {sizeof source, own->asked.bytes, give_bytes, .user = own};
    hx_client_sink sink = {sizeof sink, take_bytes, own};
    own->transfer.buffer = callback ? NULL : buffer;
    own->transfer.source = callback && is_put ? &source : NULL;
    own->transfer.sink = callback && !is_put ? &sink : NULL;
    own->transfer.size = is_put ? own->asked.bytes : own->asked.max_bytes;
    hx_client_result result = {.struct_size = sizeof result};
    hx_status status = run(client, own, chain, &result);
    move_file("out", false, own->bytes, result.bytes);
    move_file("layers", false, own->layers, result.bytes);
    printf("{\"status\": %d, \"tokens\": %" PRIu64 ", \"path\": %d, \"matches\": %u, \"position\": %" PRIu64
           ", \"written\": %" PRIu64 ", \"max_bytes\": %" PRIu64 "}\n%s\n",
           (int)status, result.tokens, (int)result.path, own->matches, own->layout.tokens, (uint64_t)own->written_bytes,
           own->asked.max_bytes, status == HX_OK ? "" : hx_last_error());
    own->transfer = (hx_client_transfer){0};
    hx_client_buffer_free(buffer);
    free(own->layers);
}

int main(int argc, char **argv)
{
    check(argc >= 2);
    static probe own = {.space.struct_size = sizeof own.space, .asked.struct_size = sizeof own.asked};
    own.words = argv + 2;
    own.transfer = (hx_client_transfer){sizeof own.transfer,
                                        .first_block = number(&own, "first_block"),
                                        .blocks = number(&own, "blocks"),
                                        .write_id = number(&own, "write_id"),
                                        .durable = number(&own, "durable"),
                                        .by_layer = number(&own, "by_layer"),
                                        .connections = (uint32_t)number(&own, "connections"),
                                        .on_layer = take_layer,
                                        .user = &own,
                                        .groups = own.parts,
                                        .on_match = number(&own, "no_on_match") ? NULL : take_match};
    read_parts(&own);
    static uint32_t tokens[4096];
    for (uint32_t i = 0; i < 4096; i++)
        tokens[i] = 1000 + i;
    hx_client_chain chain = {sizeof chain, "ns", tokens, number(&own, "tokens"),
                             .context = number(&own, "named") ? "name" : NULL};
    hx_client_options options = {sizeof options, .grpc_only = !number(&own, "local")};
    hx_client *client;
    /* An address that is a flag opens an embedded store. */
    const char *settings[] = {argv[1], "--dram=64MiB", "--disk=64MiB", NULL};
    check((*argv[1] == '-' ? hx_client_embed(settings, NULL, &client)
                           : hx_client_connect(argv[1], &options, &client)) == HX_OK);
    check(hx_client_get_namespace(client, "ns", &own.space) == HX_OK);
    transfer(client, &own, &chain);
    hx_client_close(client);
    return 0;
}
