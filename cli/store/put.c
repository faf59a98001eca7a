/* helixkv put and context create: store a context's blocks from a file. */
#include "base/arith.h"
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "cli/common/command.h"
#include "cli/store/context_prefill.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct data_file {
    const char *path;
    int fd;
    uint64_t size_bytes;
    hx_progress progress;
} data_file;

static hx_status read_data(void *user, uint64_t offset, void *bytes, size_t size)
{
    data_file *file = user;
    hx_progress_update(&file->progress, offset / HX_MIB, file->size_bytes / HX_MIB);
    return hx_file_read_at(file->fd, file->path, bytes, size, offset);
}

static hx_status refuse_size(const hx_remote *remote, const data_file *file, const hx_remote_part *part)
{
    const hx_client_layout *layout = &part->layout;
    if (part->space.group_count)
        return HX_FAIL(HX_INVALID,
                       "%s has %" PRIu64 " bytes, but the layer groups need %" PRIu64 " to resume after %" PRIu64
                       " tokens; `helixkv lookup --json` lists each one's blocks",
                       file->path, file->size_bytes, layout->bytes, layout->tokens);
    return HX_FAIL(HX_INVALID,
                   "%s has %" PRIu64 " bytes, but %zu tokens need %" PRIu64 ": %" PRIu64
                   " whole blocks of %u tokens and %" PRIu64 " bytes; check the namespace's geometry",
                   file->path, file->size_bytes, remote->chain.token_count, layout->bytes, part->blocks,
                   part->space.block_tokens, layout->groups->layers * layout->groups->row_bytes);
}

static hx_status check_size(const hx_remote *remote, data_file *file, hx_remote_part *part_out)
{
    struct stat info;
    if (fstat(file->fd, &info) != 0 || !S_ISREG(info.st_mode))
        return HX_FAIL(HX_INVALID, "--data %s is not a regular file, so its size cannot be checked", file->path);
    file->size_bytes = (uint64_t)info.st_size;
    HX_TRY(hx_remote_measure(remote, part_out));
    return file->size_bytes == part_out->layout.bytes ? HX_OK : refuse_size(remote, file, part_out);
}

static const char *context_name(const hx_options *options)
{
    return options->operand ? options->operand : hx_option_text(options, HX_OPT_NAME);
}

static hx_status report(const hx_remote *remote, const hx_client_result *stored, uint64_t whole_tokens)
{
    hx_remote_log_path(stored);
    /* A slice's blocks appear only with the last slice, and a resume point with the last group. */
    if (stored->tokens < whole_tokens && !hx_option_given(remote->options, HX_OPT_WRITE_ID) &&
        !hx_option_given(remote->options, HX_OPT_GROUP_RANGE))
        hx_log(HX_LOG_WARNING,
               "the server kept only %" PRIu64 " of %" PRIu64
               " tokens; %sraise its --dram, --disk or --write-budget to keep them all",
               stored->tokens, whole_tokens,
               remote->part.first_block ? "put the blocks before --block-range first, or " : "");
    return hx_remote_report_put(remote, context_name(remote->options), remote->chain.token_count, stored);
}

static hx_status send_file(const hx_remote *remote, data_file *file)
{
    hx_remote_part part;
    HX_TRY(check_size(remote, file, &part));
    uint64_t whole_tokens = part.blocks ? part.layout.tokens : 0;
    hx_client_source source = {.struct_size = sizeof source,
                               .total_bytes = file->size_bytes,
                               .read = read_data,
                               .user = file,
                               .rereadable = true};
    hx_client_transfer transfer = part.transfer;
    transfer.source = &source;
    transfer.durable = hx_option_number(remote->options, HX_OPT_DURABLE);
    transfer.write_id = hx_option_number(remote->options, HX_OPT_WRITE_ID);
    hx_remote_name_put(remote, context_name(remote->options), &transfer);
    hx_client_chain chain = remote->chain;
    if (transfer.blocks && !transfer.context) /* a put runs to its chain's end */
        chain.token_count = whole_tokens;
    hx_client_result stored = {.struct_size = sizeof stored};
    file->progress = hx_progress_start("sending", "MiB");
    hx_status status = hx_client_put_from(remote->client, &chain, &transfer, &stored);
    hx_progress_end(&file->progress);
    return status == HX_OK ? report(remote, &stored, whole_tokens) : status;
}

static hx_status name_cached_blocks(const hx_remote *remote)
{
    hx_client_transfer transfer = remote->part;
    hx_client_result stored = {.struct_size = sizeof stored};
    hx_remote_name_put(remote, context_name(remote->options), &transfer);
    HX_TRY(hx_client_put_from(remote->client, &remote->chain, &transfer, &stored));
    return report(remote, &stored, 0);
}

static hx_status put(const hx_remote *remote)
{
    if (!hx_option_given(remote->options, HX_OPT_DATA))
        return name_cached_blocks(remote);
    data_file file = {.path = hx_option_text(remote->options, HX_OPT_DATA)};
    file.fd = open(file.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* or a FIFO would block before it is refused */
    if (file.fd < 0)
        return hx_file_fail("open", file.path);
    hx_status status = send_file(remote, &file);
    close(file.fd);
    return status;
}

static hx_status check_put(const hx_options *options)
{
    if (!context_name(options) &&
        (options->values[HX_OPT_PIN].source == HX_FROM_FLAG || options->values[HX_OPT_TTL].source == HX_FROM_FLAG))
        return HX_FAIL(HX_INVALID, "--pin and --ttl are for a named context; add --name CONTEXT");
    return hx_remote_check(options);
}

static hx_status run(const hx_options *options)
{
    return hx_remote_run(options, put);
}

const hx_command hx_put_command = {
    .name = "put",
    .summary = "Store the KV blocks of a token list",
    .example = "put --namespace demo --tokens tokens.json --data kv.bin --durable",
    .options =
        HX_OPTION_LIST(HX_CHAIN_OPTIONS, HX_OPT_DATA, HX_OPT_DURABLE, HX_OPT_NAME, HX_KEEP_OPTIONS, HX_PART_OPTIONS,
                       HX_OPT_WRITE_ID, HX_OPT_GRPC_ONLY, HX_TRANSPORT_OPTIONS, HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .required = HX_OPTION_LIST(HX_OPT_NAMESPACE, HX_OPT_TOKENS, HX_OPT_DATA),
    .check = check_put,
    .run = run,
};

/* Of a context's tokens. A config file may hold `prompt` for other commands, so only a flag beats --tokens. */
static hx_status choose_source(const hx_options *options, hx_option *source_out)
{
    const hx_option_value *values = options->values;
    *source_out = HX_OPT_TOKENS;
    if (hx_option_given(options, HX_OPT_TOKENS) && values[HX_OPT_PROMPT].source < HX_FROM_FLAG &&
        values[HX_OPT_PROMPT_FILE].source < HX_FROM_FLAG)
        return HX_OK;
    return hx_options_one_of(options, HX_OPTION_LIST(HX_OPT_PROMPT_FILE, HX_OPT_PROMPT, HX_OPT_TOKENS), source_out);
}

static hx_status check_create(const hx_options *options)
{
    static const hx_option for_tokens[] = {HX_OPT_NAMESPACE, HX_OPT_DATA, HX_OPT_BLOCK_RANGE};
    hx_option source;
    HX_TRY(choose_source(options, &source));
    if (source == HX_OPT_TOKENS && !hx_option_given(options, HX_OPT_NAMESPACE))
        return HX_FAIL(HX_INVALID, "context create needs --namespace NS");
    if (source == HX_OPT_TOKENS && options->values[HX_OPT_CHAT].source == HX_FROM_FLAG)
        return HX_FAIL(HX_INVALID, "--chat is for a prompt; give --prompt-file instead of --tokens");
    for (size_t i = 0; source != HX_OPT_TOKENS && i < HX_COUNT(for_tokens); i++)
        if (options->values[for_tokens[i]].source == HX_FROM_FLAG)
            return HX_FAIL(HX_INVALID,
                           "--%s goes with --tokens, and the server's model computes a prompt; leave it out",
                           hx_option_table[for_tokens[i]].name);
    return hx_remote_check(options);
}

static hx_status create(const hx_remote *remote)
{
    hx_option source;
    HX_TRY(choose_source(remote->options, &source));
    return source == HX_OPT_TOKENS ? put(remote) : hx_context_prefill(remote, source);
}

static hx_status run_create(const hx_options *options)
{
    return hx_remote_run(options, create);
}

const hx_command hx_context_create_command = {
    .name = "context create",
    .operand = "CONTEXT",
    .summary = "Keep a prompt's KV under a name, or that of a token list from --data or the cache",
    .example = "context create manual --prompt-file manual.txt --chat --ttl 7d",
    .options = HX_OPTION_LIST(HX_OPT_PROMPT_FILE, HX_OPT_PROMPT, HX_OPT_CHAT, HX_CHAIN_OPTIONS, HX_OPT_DATA,
                              HX_KEEP_OPTIONS, HX_OPT_BLOCK_RANGE, HX_OPT_GRPC_ONLY, HX_TRANSPORT_OPTIONS,
                              HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .check = check_create,
    .run = run_create,
};
