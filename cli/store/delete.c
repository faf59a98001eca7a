/* helixkv delete: removes a context's blocks. */
#include "base/error.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/common/remote.h"

#include <inttypes.h>

static hx_status delete_blocks(const hx_remote *remote)
{
    uint64_t first_block = hx_option_number(remote->options, HX_OPT_FIRST_BLOCK), deleted_blocks;
    bool purge = hx_option_number(remote->options, HX_OPT_PURGE);
    HX_TRY((purge ? hx_client_purge : hx_client_delete)(remote->client, &remote->chain, first_block, &deleted_blocks));
    if (hx_option_number(remote->options, HX_OPT_JSON))
        return hx_output_json(json_pack("{sI}", "deleted_blocks", (json_int_t)deleted_blocks));
    printf("deleted %" PRIu64 " block%s\n", deleted_blocks, deleted_blocks == 1 ? "" : "s");
    return HX_OK;
}

static hx_status run(const hx_options *options)
{
    return hx_remote_run(options, delete_blocks);
}

const hx_command hx_delete_command = {
    .name = "delete",
    .summary = "Remove the KV blocks of a token list from every tier",
    .example = "delete --namespace demo --tokens tokens.json --first-block 2",
    .options = HX_OPTION_LIST(HX_CHAIN_OPTIONS, HX_OPT_FIRST_BLOCK, HX_OPT_PURGE, HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .required = HX_OPTION_LIST(HX_OPT_NAMESPACE, HX_OPT_TOKENS),
    .check = hx_remote_check,
    .run = run,
};
