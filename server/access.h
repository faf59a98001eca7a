/* The options that say who may use a server, and from where. Main thread only. */
#ifndef HX_SERVER_ACCESS_H
#define HX_SERVER_ACCESS_H

#include "base/options/options.h"
#include "rpc/access/tenants.h"
#include "rpc/transport/address.h"
#include "rpc/transport/credentials.h"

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
/* Whether a resolved address may be open to all who reach it. */
bool hx_access_may_be_open(const hx_options *options, const hx_address *numeric);
/* The permissions of a Unix socket that the server listens on. */
unsigned hx_access_socket_mode(const hx_options *options);
/* Usage checks: these resolve --listen and --http, and refuse options that would make it unsafe to listen there. */
hx_status hx_access_resolve_listen(const hx_options *options, hx_address *numeric_out);
hx_status hx_access_resolve_http(const hx_options *options, hx_address *numeric_out);
/* Reads the files, and warns of exposed secrets. Free the rules even if this fails. */
hx_status hx_access_load(const hx_options *options, hx_access_rules *rules);
void hx_access_free(hx_access_rules *rules);
/* Warns if other users can read this file of secrets. Takes NULL. */
void hx_access_warn_if_exposed(const char *path);

#endif
