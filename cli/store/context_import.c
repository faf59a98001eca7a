/* helixkv context import: makes a named context from a safetensors file, once all of the file has been checked. */
#include "base/error.h"
#include "cli/common/command.h"
#include "cli/common/remote.h"
#include "cli/store/kv_file.h"
#include "client/namespaces.h"

#include <inttypes.h>

typedef struct import {
    const hx_remote *remote;
    hx_kv_file file;
    const char *name, *namespace_name;
    bool has_namespace;
} import;

static hx_status choose_name(const import *job, hx_option option, const char *kind, const char *in_file,
                             const char **name_out)
{
    const hx_options *options = job->remote->options;
    *name_out = hx_option_given(options, option) ? hx_option_text(options, option) : in_file;
    if (!**name_out)
        return HX_FAIL(HX_INVALID, "%s names no %s; give --%s", job->file.path, kind, hx_option_table[option].name);
    return hx_name_check(kind, *name_out);
}

/* What differs, or NULL. What the file leaves out matches anything. */
static const char *find_mismatch(const hx_namespace_spec *spec, const hx_namespace_spec *space)
{
    if (memcmp(&spec->groups, &space->groups, sizeof spec->groups) != 0)
        return "list of layer groups";
    if (spec->layers != space->layers)
        return "number of layers";
    if (spec->kv_heads != space->kv_heads)
        return "number of KV heads";
    if (spec->head_dim != space->head_dim)
        return "head dim";
    if (spec->latent_dim != space->latent_dim)
        return "latent dim";
    if (spec->dtype != space->dtype)
        return "dtype";
    if (spec->block_tokens && spec->block_tokens != space->block_tokens)
        return "block size";
    bool same_model =
        hx_key_equal(&spec->fingerprint, &(hx_key){0}) || hx_key_equal(&spec->fingerprint, &space->fingerprint);
    return same_model ? NULL : "model fingerprint";
}

/* Also settles the block size. */
static hx_status check_namespace(import *job)
{
    hx_namespace_spec *spec = &job->file.spec;
    hx_client_namespace space = {.struct_size = sizeof space, .block_tokens = HX_DEFAULT_BLOCK_TOKENS};
    hx_status status = hx_client_get_namespace(job->remote->client, job->namespace_name, &space);
    if (status != HX_OK && status != HX_NOT_FOUND)
        return status;
    job->has_namespace = status == HX_OK;
    hx_namespace_spec existing;
    if (job->has_namespace)
        HX_TRY(hx_namespace_to_spec(&space, &existing));
    const char *mismatch = job->has_namespace ? find_mismatch(spec, &existing) : NULL;
    if (mismatch)
        return HX_FAIL(HX_INVALID, "%s does not match the namespace '%s', which has another %s; give a new --namespace",
                       job->file.path, job->namespace_name, mismatch);
    spec->block_tokens = spec->block_tokens ? spec->block_tokens : space.block_tokens;
    return hx_spec_check(spec) == HX_OK ? HX_OK : HX_FAIL(HX_INVALID, "%s: %s", job->file.path, hx_last_error());
}

static hx_status check_length(const hx_kv_file *file)
{
    size_t whole_tokens = file->token_count - file->token_count % file->spec.block_tokens;
    if (file->tensor_tokens < whole_tokens || file->tensor_tokens > file->token_count)
        return HX_FAIL(HX_INVALID,
                       "%s has %zu token ids, but keys and values for %" PRIu64
                       "; they must cover the %zu in whole blocks, and no more than all",
                       file->path, file->token_count, file->tensor_tokens, whole_tokens);
    return HX_OK;
}

/* A pass of its own: the first write of a block wins, so a damaged one could not be taken back. */
static hx_status verify(const hx_kv_file *file)
{
    if (!file->checksum)
        return HX_OK;
    hx_kv_stream *stream;
    char found[HX_CHECKSUM_DIGITS + 1];
    HX_TRY(hx_kv_stream_open(file, &stream));
    hx_status status = hx_kv_stream_checksum(stream, found);
    hx_kv_stream_close(stream);
    if (status == HX_OK && strcmp(found, file->checksum) != 0)
        return HX_FAIL(HX_CORRUPT,
                       "%s is damaged: it does not match its checksum; copy or export it again, or if you "
                       "edited it, drop xxh3_128 from its metadata",
                       file->path);
    return status;
}

static hx_status create_namespace(const import *job)
{
    hx_client_namespace wanted;
    hx_namespace_from_spec(&job->file.spec, &wanted);
    return hx_client_create_namespace(job->remote->client, job->namespace_name, &wanted);
}

static hx_status send_blocks(const import *job, hx_client_result *stored_out)
{
    const hx_kv_file *file = &job->file;
    hx_kv_stream *stream;
    HX_TRY(hx_kv_stream_open(file, &stream));
    hx_client_chain chain = {sizeof chain,      job->namespace_name, file->tokens,
                             file->token_count, file->salt,          .salt_bytes = file->salt_bytes};
    hx_client_source source = {sizeof source, hx_kv_file_bytes(file), hx_kv_stream_read, .user = stream};
    hx_client_transfer transfer = {sizeof transfer, .source = &source};
    hx_remote_name_put(job->remote, job->name, &transfer);
    hx_status status = hx_client_put_from(job->remote->client, &chain, &transfer, stored_out);
    hx_kv_stream_close(stream);
    return status;
}

static hx_status import_file(import *job)
{
    HX_TRY(choose_name(job, HX_OPT_NAME, "context", job->file.name, &job->name));
    HX_TRY(choose_name(job, HX_OPT_NAMESPACE, "namespace", job->file.namespace_name, &job->namespace_name));
    HX_TRY(check_namespace(job));
    if (!hx_spec_has_groups(&job->file.spec)) /* whose tensors have exact lengths */
        HX_TRY(check_length(&job->file));
    HX_TRY(verify(&job->file));
    if (!job->has_namespace)
        HX_TRY(create_namespace(job));
    hx_client_result stored = {.struct_size = sizeof stored};
    HX_TRY(send_blocks(job, &stored));
    return hx_remote_report_put(job->remote, job->name, job->file.token_count, &stored);
}

static hx_status import_context(const hx_remote *remote)
{
import job = {.remote = remote };
    hx_status status = hx_kv_file_open(remote->options->operand, &job.file);
    status = status == HX_OK ? import_file(&job) : status;
    hx_kv_file_close(&job.file);
    return status;
}

static hx_status run(const hx_options *options)
{
    return hx_remote_run(options, import_context);
}

const hx_command hx_context_import_command = {
    .name = "context import",
    .operand = "FILE",
    .summary = "Make a named context from a safetensors file, by default under the file's own names",
    .example = "context import manual.safetensors --name manual --namespace demo",
    .options = HX_OPTION_LIST(HX_OPT_NAME, HX_OPT_NAMESPACE, HX_KEEP_OPTIONS, HX_OPT_GRPC_ONLY, HX_TRANSPORT_OPTIONS,
                              HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .check = hx_remote_check,
    .run = run,
};
