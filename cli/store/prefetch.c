/* helixkv prefetch: asks the server to bring a context from disk into DRAM. */
#include "base/error.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/common/remote.h"

#include <inttypes.h>

static hx_status prefetch(const hx_remote *remote)
{
    hx_client_match match = {.struct_size = sizeof match};
    HX_TRY(hx_client_prefetch(remote->client, &remote->chain, remote->part.first_block, remote->part.blocks, &match));
    if (hx_option_number(remote->options, HX_OPT_JSON))
        return hx_output_json(json_pack("{sI sI sI sI sI}", "tokens", (json_int_t)remote->chain.token_count,
                                        "matched_tokens", (json_int_t)match.matched_tokens, "disk_tokens",
                                        (json_int_t)match.disk_tokens, "pool_tokens", (json_int_t)match.pool_tokens,
                                        "object_tokens", (json_int_t)match.object_tokens));
    printf("matched %" PRIu64 " of %zu tokens; loading %" PRIu64 " from disk", match.matched_tokens,
           remote->chain.token_count, match.disk_tokens);
    if (match.object_tokens)
        printf(" and %" PRIu64 " from the bucket", match.object_tokens);
    if (match.pool_tokens)
        printf("; %" PRIu64 " are elsewhere in the pool", match.pool_tokens);
    putchar('\n');
    return HX_OK;
}

static hx_status run(const hx_options *options)
{
    return hx_remote_run(options, prefetch);
}

const hx_command hx_prefetch_command = {
    .name = "prefetch",
    .summary = "Start loading a token list's blocks from disk into DRAM",
    .example = "prefetch --namespace demo --tokens tokens.json",
    .options = HX_OPTION_LIST(HX_CHAIN_OPTIONS, HX_OPT_BLOCK_RANGE, HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .required = HX_OPTION_LIST(HX_OPT_NAMESPACE, HX_OPT_TOKENS),
    .check = hx_remote_check,
    .run = run,
};
