/* helixkv put: stores a context's blocks from a file. */
#include "base/arith.h"
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/remote.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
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

/* Gives the tokens in whole blocks, if the file is the size of those blocks. */
static hx_status check_size(const hx_remote *remote, data_file *file, uint64_t *whole_tokens_out)
{
    struct stat info;
    if (fstat(file->fd, &info) != 0 || !S_ISREG(info.st_mode))
        return HX_FAIL(HX_INVALID, "--data %s is not a regular file, so its size cannot be checked", file->path);
    file->size_bytes = (uint64_t)info.st_size;
    hx_client_namespace space = {.struct_size = sizeof space};
    HX_TRY(hx_client_get_namespace(remote->client, remote->chain.namespace_name, &space));
    uint64_t blocks = remote->chain.token_count / space.block_tokens;
    if (file->size_bytes != blocks * space.block_bytes)
        return HX_FAIL(HX_INVALID,
                       "%s has %" PRIu64 " bytes, but %zu tokens need %" PRIu64 ": %" PRIu64
                       " whole blocks of %u tokens and %" PRIu64 " bytes; check the namespace's geometry",
                       file->path, file->size_bytes, remote->chain.token_count, blocks * space.block_bytes, blocks,
                       space.block_tokens, space.block_bytes);
    *whole_tokens_out = blocks * space.block_tokens;
    return HX_OK;
}

static hx_status report(const hx_remote *remote, const hx_client_stored *stored, uint64_t whole_tokens)
{
    if (stored->stored_tokens < whole_tokens)
        hx_log(HX_LOG_WARNING,
               "the server kept only %" PRIu64 " of %" PRIu64 " tokens; raise its --dram or --disk to keep them all",
               stored->stored_tokens, whole_tokens);
    if (hx_option_number(remote->options, HX_OPT_JSON))
        return hx_output_json(json_pack("{sI sI sI}", "tokens", (json_int_t)remote->chain.token_count, "stored_tokens",
                                        (json_int_t)stored->stored_tokens, "new_tokens",
                                        (json_int_t)stored->new_tokens));
    printf("stored %" PRIu64 " of %zu tokens (%" PRIu64 " new)\n", stored->stored_tokens, remote->chain.token_count,
           stored->new_tokens);
    return HX_OK;
}

static hx_status send_file(const hx_remote *remote, data_file *file)
{
    uint64_t whole_tokens;
    HX_TRY(check_size(remote, file, &whole_tokens));
    hx_client_source source = {.struct_size = sizeof source,
                               .total_bytes = file->size_bytes,
                               .read = read_data,
                               .user = file,
                               .durable = hx_option_number(remote->options, HX_OPT_DURABLE)};
    hx_client_stored stored = {.struct_size = sizeof stored};
    file->progress = hx_progress_start("sending", "MiB");
    hx_status status = hx_client_put(remote->client, &remote->chain, &source, &stored);
    hx_progress_end(&file->progress);
    return status == HX_OK ? report(remote, &stored, whole_tokens) : status;
}

static hx_status put(const hx_remote *remote)
{
    data_file file = {.path = hx_option_text(remote->options, HX_OPT_DATA)};
    file.fd = open(file.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* or a FIFO would block before it is refused */
    if (file.fd < 0)
        return hx_file_fail("open", file.path);
    hx_status status = send_file(remote, &file);
    close(file.fd);
    return status;
}

static hx_status run(const hx_options *options)
{
    return hx_remote_run(options, put);
}

const hx_command hx_put_command = {
    .name = "put",
    .summary = "Store the KV blocks of a token list",
    .example = "put --namespace demo --tokens tokens.json --data kv.bin --durable",
    .options = HX_OPTION_LIST(HX_CHAIN_OPTIONS, HX_OPT_DATA, HX_OPT_DURABLE, HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .required = HX_OPTION_LIST(HX_OPT_NAMESPACE, HX_OPT_TOKENS, HX_OPT_DATA),
    .check = hx_remote_check,
    .run = run,
};
