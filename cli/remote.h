/* What the commands that talk to a server share. Main thread only. */
#ifndef HX_CLI_REMOTE_H
#define HX_CLI_REMOTE_H

#include "base/options.h"
#include "helixkv/client.h"

#define HX_CHAIN_OPTIONS HX_OPT_NAMESPACE, HX_OPT_TOKENS, HX_OPT_SALT

typedef struct hx_remote {
    const hx_options *options;
    hx_client *client;
    hx_client_chain chain; /* from HX_CHAIN_OPTIONS, for the commands that require them */
} hx_remote;

/* A command's usage check: --server is an address. */
hx_status hx_remote_check(const hx_options *options);
/* Calls `work` with a client of --server. */
hx_status hx_remote_run(const hx_options *options, hx_status (*work)(const hx_remote *remote));

#endif
