/* What the commands that talk to a server share. Main thread only. */
#ifndef HX_CLI_COMMON_REMOTE_H
#define HX_CLI_COMMON_REMOTE_H

#include "base/options/options.h"
#include "helixkv/client.h"

#define HX_CHAIN_OPTIONS HX_OPT_NAMESPACE, HX_OPT_TOKENS, HX_OPT_SALT
#define HX_PART_OPTIONS HX_OPT_BLOCK_RANGE, HX_OPT_GROUP_RANGE, HX_OPT_LAYER_RANGE, HX_OPT_HEAD_RANGE
#define HX_KEEP_OPTIONS HX_OPT_PIN, HX_OPT_TTL

typedef struct hx_remote {
    const hx_options *options;
    hx_client *client;
    hx_client_chain chain;   /* from HX_CHAIN_OPTIONS, for the commands that require them */
    hx_client_transfer part; /* from HX_PART_OPTIONS, as if there were no groups; all else is zero */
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

/* The part in its namespace, were all of it cached. It points into itself, so it must not move. */
typedef struct hx_remote_part {
    hx_client_transfer transfer; /* only its part is set */
    hx_client_group_part groups[HX_CLIENT_MAX_GROUPS];
    hx_client_namespace space;
    hx_client_layout layout;
    uint64_t blocks; /* with groups, steps */
} hx_remote_part;

/* Refuses groups, layers and heads that the namespace lacks. */
hx_status hx_remote_measure(const hx_remote *remote, hx_remote_part *part_out);
void hx_remote_log_path(const hx_client_result *result);

#endif
