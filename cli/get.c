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
#include <pthread.h>
#include <unistd.h>

typedef struct download {
    hx_output_file file;
    bool in_order;
    hx_remote_size size;
    bool shrank; /* by layer: `size` now has the fewer blocks that matched */

    pthread_mutex_t mutex; /* guards these */
    uint64_t written_bytes;
    hx_progress progress;
} download;

static hx_status write_data(void *user, uint64_t offset, const void *bytes, size_t size)
{
    download *to = user;
    pthread_mutex_lock(&to->mutex);
    hx_progress_update(&to->progress, to->written_bytes / HX_MIB, to->size.blocks * to->size.block_bytes / HX_MIB);
    to->written_bytes += size;
    pthread_mutex_unlock(&to->mutex);
    return to->in_order ? hx_output_file_write(&to->file, bytes, size)
                        : hx_file_write_at(fileno(to->file.stream), to->file.name, bytes, size, offset);
}

/* Each layer has room for every block that was asked for, so a file without gaps must ask for just those that match. */
static hx_status check_layer(void *user, uint32_t layer, uint64_t tokens)
{
    download *to = user;
    pthread_mutex_lock(&to->mutex);
    to->shrank |= tokens < to->size.blocks * to->size.block_tokens;
    to->size.blocks = tokens / to->size.block_tokens;
    pthread_mutex_unlock(&to->mutex);
    return to->shrank ? HX_FAIL(HX_CANCELLED, "layer %u came short", layer) : HX_OK;
}

static hx_status fetch(const hx_remote *remote, download *to, hx_client_result *result_out)
{
    hx_client_sink sink = {.struct_size = sizeof sink, .write = write_data, .user = to};
    hx_client_transfer transfer = remote->part;
    transfer.sink = &sink;
    transfer.by_layer = hx_option_number(remote->options, HX_OPT_BY_LAYER);
    transfer.connections = (uint32_t)hx_option_number(remote->options, HX_OPT_CONNECTIONS);
    transfer.on_layer = check_layer;
    transfer.user = to;
    to->in_order = !transfer.by_layer && transfer.connections == 1;
    if (!to->in_order && lseek(fileno(to->file.stream), 0, SEEK_CUR) < 0)
        return HX_FAIL(HX_INVALID, "--by-layer and --connections write out of order, so --out %s must be a file",
                       to->file.name);
    hx_status status = hx_client_get_into(remote->client, &remote->chain, &transfer, result_out);
    while (to->shrank) {
        to->shrank = false;
        to->written_bytes = 0;
        transfer.blocks = to->size.blocks;
        status = transfer.blocks ? hx_client_get_into(remote->client, &remote->chain, &transfer, result_out) : HX_OK;
    }
    if (status == HX_OK && !to->in_order && *to->file.draft.text &&
        ftruncate(fileno(to->file.stream), (off_t)result_out->bytes) != 0)
        return hx_file_fail("write", to->file.name);
    return status;
}

static hx_status get(const hx_remote *remote)
{
    download to = {.mutex = PTHREAD_MUTEX_INITIALIZER, .progress = hx_progress_start("fetching", "MiB")};
    HX_TRY(hx_remote_measure(remote, &to.size));
    HX_TRY(hx_output_file_open(hx_option_text(remote->options, HX_OPT_OUT), &to.file));
    hx_client_result result = {.struct_size = sizeof result};
    hx_status status = fetch(remote, &to, &result);
    hx_progress_end(&to.progress);
    HX_TRY(hx_output_file_close(&to.file, status));

    hx_remote_log_path(&result);
    if (hx_option_number(remote->options, HX_OPT_JSON))
        return hx_output_json(json_pack("{sI sI sI}", "tokens", (json_int_t)remote->chain.token_count, "matched_tokens",
                                        (json_int_t)result.tokens, "bytes", (json_int_t)result.bytes));
    printf("matched %" PRIu64 " of %zu tokens; wrote %s to %s\n", result.tokens, remote->chain.token_count,
           hx_size_format(result.bytes).text, to.file.name);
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
    .options = HX_OPTION_LIST(HX_CHAIN_OPTIONS, HX_OPT_OUT, HX_PART_OPTIONS, HX_OPT_BY_LAYER, HX_OPT_CONNECTIONS,
                              HX_OPT_GRPC_ONLY, HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .required = HX_OPTION_LIST(HX_OPT_NAMESPACE, HX_OPT_TOKENS, HX_OPT_OUT),
    .check = hx_remote_check,
    .run = run,
};
