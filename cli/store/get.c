/* helixkv get: writes the longest cached prefix of a token list, or a named context, to a file. */
#include "base/arith.h"
#include "base/error.h"
#include "base/log.h"
#include "base/size.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/common/output_file.h"
#include "cli/common/remote.h"
#include "cli/store/context_report.h"
#include "cli/store/group_report.h"

#include <inttypes.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

typedef struct output_sink {
    hx_output_file file;
    bool in_order;
    hx_remote_part part; /* with groups, its layout becomes the match's */
    bool shrank;         /* by layer: `part` now has the fewer blocks that matched */

    pthread_mutex_t mutex; /* guards these */
    uint64_t written_bytes;
    hx_progress progress;
} output_sink;

static hx_status write_data(void *user, uint64_t offset, const void *bytes, size_t size)
{
    output_sink *to = user;
    pthread_mutex_lock(&to->mutex);
    hx_progress_update(&to->progress, to->written_bytes / HX_MIB, to->part.layout.bytes / HX_MIB);
    to->written_bytes += size;
    pthread_mutex_unlock(&to->mutex);
    return to->in_order ? hx_output_file_write(&to->file, bytes, size)
                        : hx_file_write_at(fileno(to->file.stream), to->file.name, bytes, size, offset);
}

/* Each layer has room for every block that was asked for, so a file without gaps must ask for just those that match. */
static hx_status check_layer(void *user, uint32_t layer, uint64_t tokens)
{
    output_sink *to = user;
    pthread_mutex_lock(&to->mutex);
    to->shrank |= tokens < to->part.blocks * to->part.space.block_tokens;
    to->part.blocks = tokens / to->part.space.block_tokens;
    pthread_mutex_unlock(&to->mutex);
    return to->shrank ? HX_FAIL(HX_CANCELLED, "layer %u came short", layer) : HX_OK;
}

/* With groups, what was written for a resume point that has been lost is void. */
static hx_status start_again(output_sink *to)
{
    if (!to->written_bytes)
        return HX_OK;
    if (!*to->file.temporary.text)
        return HX_FAIL(HX_UNAVAILABLE,
                       "the server lost a block of the resume point, so discard what went to %s; get again, for an "
                       "earlier one",
                       to->file.name);
    to->written_bytes = 0;
    if (fseek(to->file.stream, 0, SEEK_SET) != 0 || ftruncate(fileno(to->file.stream), 0) != 0)
        return hx_file_fail("write", to->file.name);
    return HX_OK;
}

static hx_status take_match(void *user, const hx_client_layout *layout)
{
    output_sink *to = user;
    to->part.layout = *layout;
    return start_again(to);
}

static hx_status fetch(const hx_remote *remote, output_sink *to, hx_client_result *result_out)
{
    hx_client_sink sink = {.struct_size = sizeof sink, .write = write_data, .user = to};
    hx_client_transfer transfer = to->part.transfer;
    transfer.sink = &sink;
    transfer.by_layer = hx_option_number(remote->options, HX_OPT_BY_LAYER);
    transfer.connections = (uint32_t)hx_option_number(remote->options, HX_OPT_CONNECTIONS);
    transfer.on_layer = to->part.space.group_count ? NULL : check_layer;
    transfer.on_match = take_match;
    transfer.user = to;
    to->in_order = !transfer.by_layer && transfer.connections == 1;
    if (!to->in_order && lseek(fileno(to->file.stream), 0, SEEK_CUR) < 0)
        return HX_FAIL(HX_INVALID, "--by-layer and --connections write out of order, so --out %s must be a file",
                       to->file.name);
    hx_status status = hx_client_get_into(remote->client, &remote->chain, &transfer, result_out);
    while (to->shrank) {
        to->shrank = false;
        to->written_bytes = 0;
        transfer.blocks = to->part.blocks;
        status = transfer.blocks ? hx_client_get_into(remote->client, &remote->chain, &transfer, result_out) : HX_OK;
    }
    HX_TRY(status);
    if (to->part.space.group_count && !result_out->tokens) { /* perhaps as every try was lost */
        to->part.layout.group_count = 0;
        return start_again(to);
    }
    if (!to->in_order && *to->file.temporary.text && ftruncate(fileno(to->file.stream), (off_t)result_out->bytes) != 0)
        return hx_file_fail("write", to->file.name);
    return HX_OK;
}

/* `context` may be NULL. */
static hx_status print_json(const hx_remote *remote, const hx_client_context *context, const hx_remote_part *part,
                            const hx_client_result *result)
{
    json_t *report =
        context ? hx_context_json(context) : json_pack("{sI}", "tokens", (json_int_t)remote->chain.token_count);
    return hx_output_json(
        hx_json_join(report, json_pack("{sI sI so*}", "matched_tokens", (json_int_t)result->tokens, "bytes",
                                       (json_int_t)result->bytes, "layout",
                                       part->space.group_count ? hx_layout_json(&part->layout) : NULL)));
}

static hx_status save(const hx_remote *remote, const hx_client_context *context)
{
    output_sink to = {.mutex = PTHREAD_MUTEX_INITIALIZER, .progress = hx_progress_start("fetching", "MiB")};
    HX_TRY(hx_remote_measure(remote, &to.part));
    HX_TRY(hx_output_file_open(hx_option_text(remote->options, HX_OPT_OUT), &to.file));
    hx_client_result result = {.struct_size = sizeof result};
    hx_status status = fetch(remote, &to, &result);
    hx_progress_end(&to.progress);
    HX_TRY(hx_output_file_close(&to.file, status));

    hx_remote_log_path(&result);
    if (hx_option_number(remote->options, HX_OPT_JSON))
        return print_json(remote, context, &to.part, &result);
    printf("matched %" PRIu64 " of %zu tokens; wrote %s to %s\n", result.tokens, remote->chain.token_count,
           hx_size_format(result.bytes).text, to.file.name);
    return HX_OK;
}

static hx_status get_by_tokens(const hx_remote *remote)
{
    return save(remote, NULL);
}

/* The name says it all, but flags that say otherwise are a mistake. */
static hx_status check_flags(const hx_remote *remote, const hx_client_chain *own)
{
    const hx_client_chain *given = &remote->chain;
    if (remote->options->values[HX_OPT_NAMESPACE].source == HX_FROM_FLAG &&
        strcmp(given->namespace_name, own->namespace_name) != 0)
        return HX_FAIL(HX_INVALID, "the context '%s' is in the namespace '%s'; leave --namespace out", own->context,
                       own->namespace_name);
    if (remote->options->values[HX_OPT_SALT].source == HX_FROM_FLAG &&
        (given->salt_bytes != own->salt_bytes ||
         (own->salt_bytes && memcmp(given->salt, own->salt, own->salt_bytes) != 0)))
        return HX_FAIL(HX_INVALID, "the context '%s' has another salt; leave --salt out", own->context);
    return HX_OK;
}

static hx_status get_by_name(const hx_remote *remote)
{
    hx_client_context *context;
    HX_TRY(hx_client_get_context(remote->client, hx_option_text(remote->options, HX_OPT_NAME), &context));
    hx_remote resolved = *remote;
    resolved.chain = *context->chain;
    hx_status status = check_flags(remote, context->chain);
    status = status == HX_OK ? save(&resolved, context) : status;
    hx_client_context_free(context);
    return status;
}

static hx_status choose_key(const hx_options *options, hx_option *chosen_out)
{
    return hx_options_one_of(options, HX_OPTION_LIST(HX_OPT_TOKENS, HX_OPT_NAME), chosen_out);
}

static hx_status check(const hx_options *options)
{
    hx_option key;
    HX_TRY(choose_key(options, &key));
    if (key == HX_OPT_TOKENS && !hx_option_given(options, HX_OPT_NAMESPACE))
        return HX_FAIL(HX_INVALID, "get needs --namespace NS with --tokens");
    return hx_remote_check(options);
}

static hx_status run(const hx_options *options)
{
    hx_option key;
    HX_TRY(choose_key(options, &key));
    return hx_remote_run(options, key == HX_OPT_NAME ? get_by_name : get_by_tokens);
}

const hx_command hx_get_command = {
    .name = "get",
    .summary = "Fetch the longest cached prefix of a token list, or a named context",
    .example = "get --namespace demo --tokens tokens.json --out kv.bin",
    .options =
        HX_OPTION_LIST(HX_CHAIN_OPTIONS, HX_OPT_NAME, HX_OPT_OUT, HX_PART_OPTIONS, HX_OPT_BY_LAYER, HX_OPT_CONNECTIONS,
                       HX_OPT_GRPC_ONLY, HX_OPT_RELAY_ONLY, HX_TRANSPORT_OPTIONS, HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .required = HX_OPTION_LIST(HX_OPT_OUT),
    .check = check,
    .run = run,
};
