#include "cli/common/remote.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/log.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/common/token_file.h"
#include "rpc/transport/address.h"
#include "rpc/transport/credentials.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Reads digits, if there are any. False past 32 bits. */
static bool read_bound(const char **text, uint64_t *bound)
{
    char *end = (char *)*text;
    if (isdigit((unsigned char)**text))
        *bound = strtoull(*text, &end, 10);
    *text = end;
    return *bound <= UINT32_MAX;
}

/* A count of 0 is all from the first on. */
static hx_status read_range(const hx_options *options, hx_option option, hx_range *range_out)
{
    const char *text = hx_option_given(options, option) ? hx_option_text(options, option) : ":", *next = text;
    uint64_t first = 0, end = UINT32_MAX;
    if (!read_bound(&next, &first) || *next++ != ':' || !read_bound(&next, &end) || *next || end <= first)
        return HX_FAIL(HX_INVALID,
                       "--%s: '%s' is not a range; write FIRST:END, where 2:4 is 2 and 3, and 2: is all from 2 on",
                       hx_option_table[option].name, text);
    *range_out = (hx_range){(uint32_t)first, end == UINT32_MAX ? 0 : (uint32_t)(end - first)};
    return HX_OK;
}

static hx_status read_part(const hx_options *options, hx_client_transfer *part_out)
{
    hx_range blocks, groups, layers, heads;
    HX_TRY(read_range(options, HX_OPT_GROUP_RANGE, &groups));
    HX_TRY(read_range(options, HX_OPT_BLOCK_RANGE, &blocks));
    HX_TRY(read_range(options, HX_OPT_LAYER_RANGE, &layers));
    HX_TRY(read_range(options, HX_OPT_HEAD_RANGE, &heads));
    *part_out = (hx_client_transfer){.struct_size = sizeof *part_out,
                                     .first_block = blocks.first,
                                     .blocks = blocks.count,
                                     .first_layer = layers.first,
                                     .layers = layers.count,
                                     .first_head = heads.first,
                                     .heads = heads.count};
    return HX_OK;
}

hx_status hx_remote_check(const hx_options *options)
{
    hx_address address;
    hx_client_transfer part;
    hx_status status = hx_address_parse(hx_option_text(options, HX_OPT_SERVER), &address);
    return status == HX_OK ? read_part(options, &part) : HX_FAIL(status, "--server: %s", hx_last_error());
}

static bool lies_within(uint64_t first, uint64_t count, uint64_t total)
{
    return first < total && count <= total - first;
}

/* The ranges of layers and heads count within each group. */
static hx_status choose_groups(const hx_remote *remote, hx_remote_part *part)
{
    const hx_client_transfer *given = &remote->part;
    size_t count = HX_MAX(part->space.group_count, 1);
    hx_range groups;
    HX_TRY(read_range(remote->options, HX_OPT_GROUP_RANGE, &groups));
    if (!lies_within(groups.first, groups.count, count))
        return HX_FAIL(HX_INVALID, "--group-range must lie within the namespace's 0:%zu", count);
    part->transfer = *given;
    if (!part->space.group_count) {
        if (!lies_within(given->first_layer, given->layers, part->space.layers) ||
            !lies_within(given->first_head, given->heads, part->space.kv_heads))
            return HX_FAIL(HX_INVALID, "--layer-range and --head-range must lie within the namespace's 0:%u and 0:%u",
                           part->space.layers, part->space.kv_heads);
        return HX_OK;
    }
    part->transfer = (hx_client_transfer){sizeof part->transfer, .first_block = given->first_block,
                                          .blocks = given->blocks, .groups = part->groups};
    for (uint32_t number = groups.first; number < (groups.count ? groups.first + groups.count : count); number++) {
        const hx_client_group *group = &part->space.groups[number];
        if (!lies_within(given->first_layer, given->layers, group->layers) ||
            !lies_within(given->first_head, given->heads, group->kv_heads))
            return HX_FAIL(HX_INVALID,
                           "--layer-range and --head-range must lie within group %u's 0:%u and 0:%u; --group-range "
                           "chooses the groups",
                           number, group->layers, group->kv_heads);
        part->groups[part->transfer.group_count++] =
            (hx_client_group_part){number, given->first_layer, given->layers, given->first_head, given->heads, 0};
    }
    return HX_OK;
}

hx_status hx_remote_measure(const hx_remote *remote, hx_remote_part *part_out)
{
    hx_remote_part *part = part_out;
    *part = (hx_remote_part){.space.struct_size = sizeof part->space, .layout.struct_size = sizeof part->layout};
    HX_TRY(hx_client_get_namespace(remote->client, remote->chain.namespace_name, &part->space));
    HX_TRY(choose_groups(remote, part));
    HX_TRY(hx_client_layout_of(&part->space, remote->chain.token_count, &part->transfer, &part->layout));
    uint64_t end = part->layout.tokens / part->space.block_tokens;
    part->blocks = end - HX_MIN(part->transfer.first_block, end);
    return HX_OK;
}

void hx_remote_name_put(const hx_remote *remote, const char *name, hx_client_transfer *transfer)
{
    transfer->context = name;
    transfer->pin = name ? (hx_client_tier)(HX_TIER_DISK + hx_option_number(remote->options, HX_OPT_PIN)) : 0;
    transfer->ttl_ms = name ? hx_option_number(remote->options, HX_OPT_TTL) : 0;
}

hx_status hx_remote_report_put(const hx_remote *remote, const char *name, size_t tokens, const hx_client_result *stored)
{
    if (hx_option_number(remote->options, HX_OPT_JSON))
        return hx_output_json(json_pack("{ss* sI sI sI}", "name", name, "tokens", (json_int_t)tokens, "stored_tokens",
                                        (json_int_t)stored->tokens, "new_tokens", (json_int_t)stored->new_tokens));
    printf("stored %" PRIu64 " of %zu tokens (%" PRIu64 " new)%s%s\n", stored->tokens, tokens, stored->new_tokens,
           name ? " as the context " : "", name ? name : "");
    return HX_OK;
}

void hx_remote_log_path(const hx_client_result *result)
{
    static const char *const names[] = {[HX_PATH_GRPC] = "gRPC",
                                        [HX_PATH_LOCAL] = "shared memory",
                                        [HX_PATH_DIRECT] = "the network, from their owners",
                                        [HX_PATH_UCX] = "UCX"};
    hx_log(HX_LOG_DEBUG, "the bytes went through %s", names[result->path]);
}

/* The caller frees the token. It is NULL without one. */
static hx_status read_token(const hx_options *options, char **token_out)
{
    hx_option chosen;
    *token_out = NULL;
    if (!hx_option_given(options, HX_OPT_TOKEN) && !hx_option_given(options, HX_OPT_TOKEN_FILE))
        return HX_OK;
    HX_TRY(hx_options_one_of(options, HX_OPTION_LIST(HX_OPT_TOKEN, HX_OPT_TOKEN_FILE), &chosen));
    const char *text = hx_option_text(options, chosen);
    if (chosen == HX_OPT_TOKEN)
        return (*token_out = strdup(text)) ? HX_OK : HX_OUT_OF_MEMORY();
    return hx_token_read(text, token_out);
}

hx_status hx_remote_connect(const hx_options *options, bool grpc_only, hx_client **client_out)
{
    char *token;
    hx_status status = read_token(options, &token);
    hx_client_options connection = {.struct_size = sizeof connection,
                                    .timeout_ms = (uint32_t)hx_option_number(options, HX_OPT_TIMEOUT) * 1000,
                                    .grpc_only = grpc_only,
                                    .token = token,
                                    .tls_ca_file = hx_option_text(options, HX_OPT_TLS_CA),
                                    .tls_cert_file = hx_option_text(options, HX_OPT_TLS_CLIENT_CERT),
                                    .tls_key_file = hx_option_text(options, HX_OPT_TLS_CLIENT_KEY),
                                    .tls = hx_option_number(options, HX_OPT_TLS),
                                    .relay_only = hx_option_number(options, HX_OPT_RELAY_ONLY),
                                    .stripes = hx_option_number(options, HX_OPT_STRIPES),
                                    .ucx = hx_option_text(options, HX_OPT_UCX)};
    if (status == HX_OK)
        status = hx_client_connect(hx_option_text(options, HX_OPT_SERVER), &connection, client_out);
    free(token);
    return status;
}

hx_status hx_remote_run(const hx_options *options, hx_status (*work)(const hx_remote *remote))
{
    const char *salt = hx_option_text(options, HX_OPT_SALT);
    hx_remote remote = {.options = options,
                        .chain = {.struct_size = sizeof remote.chain,
                                  .namespace_name = hx_option_text(options, HX_OPT_NAMESPACE),
                                  .salt = salt,
                                  .salt_bytes = salt ? strlen(salt) : 0}};
    HX_TRY(read_part(options, &remote.part));
    uint32_t *tokens = NULL;
    if (hx_option_given(options, HX_OPT_TOKENS))
        HX_TRY(hx_token_file_read(hx_option_text(options, HX_OPT_TOKENS), &tokens, &remote.chain.token_count));
    remote.chain.tokens = tokens;
    hx_status status = hx_remote_connect(options, hx_option_number(options, HX_OPT_GRPC_ONLY), &remote.client);
    if (status == HX_OK)
        status = work(&remote);
    hx_client_close(remote.client);
    free(tokens);
    return status;
}
