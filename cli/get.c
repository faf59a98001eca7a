/* helixkv get: writes the longest cached prefix of a context to a file. */
#include "base/arith.h"
#include "base/error.h"
#include "base/log.h"
#include "base/size.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/output_file.h"
#include "cli/remote.h"

#include <inttypes.h>

typedef struct download {
    hx_output_file file;
    uint64_t written_bytes, full_bytes;
    hx_progress progress;
} download;

static hx_status write_data(void *user, uint64_t offset, const void *bytes, size_t size)
{
    download *to = user;
    to->written_bytes = offset + size;
    hx_progress_update(&to->progress, offset / HX_MIB, to->full_bytes / HX_MIB);
    return hx_output_file_write(&to->file, bytes, size);
}

static hx_status get(const hx_remote *remote)
{
    hx_client_namespace space = {.struct_size = sizeof space};
    HX_TRY(hx_client_get_namespace(remote->client, remote->chain.namespace_name, &space));
    download to = {.full_bytes = remote->chain.token_count / space.block_tokens * space.block_bytes,
                   .progress = hx_progress_start("fetching", "MiB")};
    HX_TRY(hx_output_file_open(hx_option_text(remote->options, HX_OPT_OUT), &to.file));
    hx_client_sink sink = {.struct_size = sizeof sink, .write = write_data, .user = &to};
    uint64_t matched_tokens = 0;
    hx_status status = hx_client_get(remote->client, &remote->chain, &sink, &matched_tokens);
    hx_progress_end(&to.progress);
    HX_TRY(hx_output_file_close(&to.file, status));

    if (hx_option_number(remote->options, HX_OPT_JSON))
        return hx_output_json(json_pack("{sI sI sI}", "tokens", (json_int_t)remote->chain.token_count, "matched_tokens",
                                        (json_int_t)matched_tokens, "bytes", (json_int_t)to.written_bytes));
    printf("matched %" PRIu64 " of %zu tokens; wrote %s to %s\n", matched_tokens, remote->chain.token_count,
           hx_size_format(to.written_bytes).text, to.file.name);
    return HX_OK;
}

static hx_status run(const hx_options *options)
{
    return hx_remote_run(options, get);
}

const hx_command hx_get_command = {
    .name = "get",
    .summary = "Fetch the longest cached prefix of a token list",
    .example = "get --namespace demo --tokens tokens.json --out kv.bin",
    .options = HX_OPTION_LIST(HX_CHAIN_OPTIONS, HX_OPT_OUT, HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .required = HX_OPTION_LIST(HX_OPT_NAMESPACE, HX_OPT_TOKENS, HX_OPT_OUT),
    .check = hx_remote_check,
    .run = run,
};
