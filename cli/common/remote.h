/* What the commands that talk to a server share. Main thread only. */
#ifndef HX_CLI_COMMON_REMOTE_H
#define HX_CLI_COMMON_REMOTE_H

#include "base/options/options.h"
#include "helixkv/client.h"

#define HX_CHAIN_OPTIONS HX_OPT_NAMESPACE, HX_OPT_TOKENS, HX_OPT_SALT
#define HX_PART_OPTIONS HX_OPT_BLOCK_RANGE, HX_OPT_LAYER_RANGE, HX_OPT_HEAD_RANGE
#define HX_KEEP_OPTIONS HX_OPT_PIN, HX_OPT_TTL

typedef struct hx_remote {
    const hx_options *options;
    hx_client *client;
    hx_client_chain chain;   /* from HX_CHAIN_OPTIONS, for the commands that require them */
    hx_client_transfer part; /* from HX_PART_OPTIONS; all else is zero */
} hx_remote;

/* A command's usage check: --server is an address, and the ranges are ranges. */
hx_status hx_remote_check(const hx_options *options);
/* A client of --server, with its token and certificates. */
hx_status hx_remote_connect(const hx_options *options, bool grpc_only, hx_client **client_out);
/* Calls `work` with a client of --server. */
hx_status hx_remote_run(const hx_options *options, hx_status (*work)(const hx_remote *remote));

/* Makes a put name its context, with HX_KEEP_OPTIONS. `name` may be NULL. */
void hx_remote_name_put(const hx_remote *remote, const char *name, hx_client_transfer *transfer);
hx_status hx_remote_report_put(const hx_remote *remote, const char *name, size_t tokens,
                               const hx_client_result *stored);

/* The size of the part, were all of it cached. Refuses layers and heads that the namespace lacks. */
typedef struct hx_remote_size {
    uint64_t blocks, block_bytes;
    uint32_t block_tokens;
} hx_remote_size;

hx_status hx_remote_measure(const hx_remote *remote, hx_remote_size *size_out);
void hx_remote_log_path(const hx_client_result *result);

#endif
