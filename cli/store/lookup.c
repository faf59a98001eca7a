/* helixkv lookup: says how much of a token list is cached, and what a put of it takes. */
#include "base/error.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/common/remote.h"
#include "cli/store/group_report.h"

#include <inttypes.h>

static hx_status print_json(const hx_remote *remote, const hx_client_match *match)
{
    hx_remote_part part;
    HX_TRY(hx_remote_measure(remote, &part));
    return hx_output_json(
        json_pack("{sI sI sI s{sI sI sI sI sI} sI so}", "tokens", (json_int_t)remote->chain.token_count,
                  "matched_tokens", (json_int_t)match->matched_tokens, "full_tokens", (json_int_t)match->full_tokens,
                  "cached_by_tier", "device", (json_int_t)match->device_tokens, "dram", (json_int_t)match->dram_tokens,
                  "disk", (json_int_t)match->disk_tokens, "pool", (json_int_t)match->pool_tokens, "object",
                  (json_int_t)match->object_tokens, "put_bytes", (json_int_t)part.layout.bytes, "put_layout",
                  hx_layout_json(&part.layout)));
}

static hx_status lookup(const hx_remote *remote)
{
    hx_client_match match = {.struct_size = sizeof match};
    HX_TRY(hx_client_lookup(remote->client, &remote->chain, &match));
    if (hx_option_number(remote->options, HX_OPT_JSON))
        return print_json(remote, &match);
    printf("matched %" PRIu64 " of %zu tokens", match.matched_tokens, remote->chain.token_count);
    if (match.full_tokens > match.matched_tokens)
        printf("; the full groups reach %" PRIu64, match.full_tokens);
    putchar('\n');
    return HX_OK;
}

static hx_status run(const hx_options *options)
{
    return hx_remote_run(options, lookup);
}

const hx_command hx_lookup_command = {
    .name = "lookup",
    .summary = "Say how much of a token list is cached; with --json, what a put of a part takes too",
    .example = "lookup --namespace demo --tokens tokens.json --json",
    .options = HX_OPTION_LIST(HX_CHAIN_OPTIONS, HX_PART_OPTIONS, HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .required = HX_OPTION_LIST(HX_OPT_NAMESPACE, HX_OPT_TOKENS),
    .check = hx_remote_check,
    .run = run,
};
