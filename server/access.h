/* The options that say who may use a server, for both ends. Main thread only. */
#ifndef HX_SERVER_ACCESS_H
#define HX_SERVER_ACCESS_H

#include "base/options/options.h"
#include "helixkv/client.h"
#include "rpc/server/server.h"

#define HX_ACCESS_OPTIONS                                                                                              \
    HX_OPT_TENANTS, HX_OPT_TLS_CERT, HX_OPT_TLS_KEY, HX_OPT_TLS_CLIENT_CA, HX_OPT_ALLOW_UNAUTHENTICATED,               \
        HX_OPT_ALLOW_PLAINTEXT

/* Zeroed is a server that is open to all who reach it. */
typedef struct hx_access_rules {
    hx_tenants *tenants;
    hx_credentials credentials;
} hx_access_rules;

/* Whether the operator lets secrets and prompts leave this host without TLS, or has opened the server to all anyway. */
bool hx_access_allows_plaintext(const hx_options *options);
/* A usage check: tokens may be sent to this resolved address, which `option` gave. */
hx_status hx_access_check_tokens(const hx_options *options, hx_option option, const hx_address *address);
/* A usage check: the options go together, and make it safe to listen on this resolved address. */
hx_status hx_access_check(const hx_options *options, const hx_address *address);
/* Reads the files, and warns of exposed secrets. Free the rules even if this fails. */
hx_status hx_access_load(const hx_options *options, hx_access_rules *rules);
void hx_access_free(hx_access_rules *rules);
/* Warns if other users can read this file of secrets. Takes NULL. */
void hx_access_warn_if_exposed(const char *path);
/* One line, like a token. The caller frees it, even if this fails. */
hx_status hx_access_read_secret(const char *path, char **secret_out);

/* A client of --server, with its token and certificates. */
hx_status hx_access_connect(const hx_options *options, bool grpc_only, hx_client **client_out);

#endif
