/* helixkv context export: writes a named context to a safetensors file. */
#include "base/size.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/common/output_file.h"
#include "cli/common/remote.h"
#include "cli/store/kv_file.h"

#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

static hx_status fetch(const hx_remote *remote, const hx_client_context *context, hx_kv_file *file)
{
    hx_kv_stream *stream;
    HX_TRY(hx_kv_stream_open(file, &stream));
    hx_client_sink sink = {.struct_size = sizeof sink, .write = hx_kv_stream_write, .user = stream};
    uint64_t matched_tokens;
    char checksum[HX_CHECKSUM_DIGITS + 1];
    hx_status status = hx_client_get(remote->client, context->chain, &sink, &matched_tokens);
    status = status == HX_OK ? hx_kv_stream_checksum(stream, checksum) : status;
    hx_kv_stream_close(stream);
    HX_TRY(status);
    HX_TRY(hx_kv_file_write_header(file, checksum));
    /* It may be about to replace the only other copy. */
    return fdatasync(file->fd) == 0 ? HX_OK : hx_file_fail("sync", file->path);
}

static hx_status write_file(const hx_remote *remote, const hx_client_context *context, const char *path)
{
    struct stat existing;
    if (stat(path, &existing) == 0 && !S_ISREG(existing.st_mode))
        return HX_FAIL(HX_INVALID, "an export writes out of order, so --out %s must be a regular file", path);
    hx_output_file out;
    hx_kv_file file;
    HX_TRY(hx_output_file_open(path, &out));
    hx_status status = hx_kv_file_plan(path, fileno(out.stream), context, &file);
    status = status == HX_OK ? fetch(remote, context, &file) : status;
    hx_kv_file_close(&file);
    return hx_output_file_close(&out, status);
}

static hx_status report(const hx_remote *remote, const hx_client_context *context, const char *path)
{
    if (hx_option_number(remote->options, HX_OPT_JSON))
        return hx_output_json(json_pack("{ss sI sI}", "name", context->name, "tokens", (json_int_t)context->tokens,
                                        "bytes", (json_int_t)context->bytes));
    printf("exported %" PRIu64 " tokens and %s to %s\n", context->tokens, hx_size_format(context->bytes).text, path);
    return HX_OK;
}

static hx_status export_context(const hx_remote *remote)
{
    const char *path = hx_option_text(remote->options, HX_OPT_OUT);
    hx_client_context *context;
    HX_TRY(hx_client_get_context(remote->client, remote->options->operand, &context));
    hx_status status = write_file(remote, context, path);
    status = status == HX_OK ? report(remote, context, path) : status;
    hx_client_context_free(context);
    return status;
}

static hx_status run(const hx_options *options)
{
    return hx_remote_run(options, export_context);
}

const hx_command hx_context_export_command = {
    .name = "context export",
    .operand = "CONTEXT",
    .summary = "Write a named context to a safetensors file",
    .example = "context export manual --out manual.safetensors",
    .options = HX_OPTION_LIST(HX_OPT_OUT, HX_OPT_GRPC_ONLY, HX_OPT_RELAY_ONLY, HX_TRANSPORT_OPTIONS, HX_CLIENT_OPTIONS,
                              HX_COMMON_OPTIONS),
    .required = HX_OPTION_LIST(HX_OPT_OUT),
    .check = hx_remote_check,
    .run = run,
};
