#include "server/access.h"

#include "base/file.h"
#include "base/log.h"
#include "server/served_model.h"

#include <stdlib.h>
#include <sys/stat.h>

void hx_access_warn_if_exposed(const char *path)
{
    struct stat file;
    if (path && stat(path, &file) == 0 && S_ISREG(file.st_mode) && (file.st_mode & (S_IRWXG | S_IRWXO)))
        hx_log(HX_LOG_WARNING, "%s holds secrets and is open to other users; run chmod 600 on it", path);
}

bool hx_access_allows_plaintext(const hx_options *options)
{
    bool guarded = hx_option_given(options, HX_OPT_TENANTS) || hx_option_given(options, HX_OPT_TLS_CLIENT_CA);
    return hx_option_number(options, HX_OPT_ALLOW_PLAINTEXT) ||
           (!guarded && hx_option_number(options, HX_OPT_ALLOW_UNAUTHENTICATED));
}

/* Tokens may be sent to this resolved address, which `option` gave. */
static hx_status check_tokens(const hx_options *options, hx_option option, const hx_address *address)
{
    if (hx_address_is_local(address) || hx_option_given(options, HX_OPT_TLS_CERT) ||
        hx_access_allows_plaintext(options))
        return HX_OK;
    return HX_FAIL(HX_INVALID,
                   "--%s %s would have tenants' tokens and prompts cross the network in the clear; add --tls-cert and "
                   "--tls-key, or on a network that you trust --allow-plaintext",
                   hx_option_table[option].name, hx_option_text(options, option));
}

static hx_status check_listen(const hx_options *options, const hx_address *address)
{
    bool tls = hx_option_given(options, HX_OPT_TLS_CERT), mutual = hx_option_given(options, HX_OPT_TLS_CLIENT_CA);
    if (tls != hx_option_given(options, HX_OPT_TLS_KEY) || (mutual && !tls))
        return HX_FAIL(HX_INVALID, "TLS needs both --tls-cert and --tls-key");
    if (hx_option_given(options, HX_OPT_TENANTS))
        return check_tokens(options, HX_OPT_LISTEN, address);
    if (hx_address_is_local(address) || mutual || hx_option_number(options, HX_OPT_ALLOW_UNAUTHENTICATED))
        return HX_OK;
    return HX_FAIL(HX_INVALID,
                   "--listen %s would let anyone who reaches it read and change every context; listen on 127.0.0.1, "
                   "or add --tenants, --tls-client-ca or --allow-unauthenticated",
                   hx_option_text(options, HX_OPT_LISTEN));
}

unsigned hx_access_socket_mode(const hx_options *options)
{
    static const unsigned modes[] = {0600, 0660, 0666};
    return modes[hx_option_number(options, HX_OPT_SOCKET_ACCESS)];
}

static hx_status check_sockets(const hx_options *options, const hx_address *address)
{
    const char *local = hx_option_text(options, HX_OPT_LOCAL_SOCKET);
    if (local && *local != '/')
        return HX_FAIL(HX_INVALID, "--local-socket %s is told to clients, so give an absolute path", local);
    if (local && address->is_unix && !strcmp(local, address->host))
        return HX_FAIL(HX_INVALID, "--local-socket must be another file than --listen's; leave it out");
    if (hx_option_given(options, HX_OPT_SOCKET_ACCESS) && !address->is_unix)
        return HX_FAIL(HX_INVALID, "--socket-access needs --listen unix:PATH; any user can connect to a TCP port");
    return HX_OK;
}

hx_status hx_access_resolve_listen(const hx_options *options, hx_address *numeric_out)
{
    hx_address address;
    hx_status status = hx_address_parse(hx_option_text(options, HX_OPT_LISTEN), &address);
    if (status == HX_OK)
        status = hx_address_resolve(&address, numeric_out);
    if (status != HX_OK)
        return HX_FAIL(status, "--listen: %s", hx_last_error());
    HX_TRY(check_sockets(options, numeric_out));
    return check_listen(options, numeric_out);
}

/* Otherwise the port has only /metrics and /health, and takes no credentials, whatever gRPC does. */
static bool http_takes_credentials(const hx_options *options)
{
    return hx_serves_model(options) &&
           (hx_option_given(options, HX_OPT_TENANTS) || hx_option_given(options, HX_OPT_TLS_CLIENT_CA));
}

bool hx_access_may_be_open(const hx_options *options, const hx_address *numeric)
{
    return hx_address_is_local(numeric) || hx_option_number(options, HX_OPT_ALLOW_UNAUTHENTICATED);
}

hx_status hx_access_resolve_http(const hx_options *options, hx_address *numeric_out)
{
    hx_address address;
    hx_status status = hx_address_parse(hx_option_text(options, HX_OPT_HTTP), &address);
    if (status == HX_OK)
        status = address.is_unix ? HX_FAIL(HX_INVALID, "give HOST:PORT, not a Unix socket")
                                 : hx_address_resolve(&address, numeric_out);
    if (status != HX_OK)
        return HX_FAIL(status, "--http: %s", hx_last_error());
    if (http_takes_credentials(options))
        return check_tokens(options, HX_OPT_HTTP, numeric_out);
    if (hx_access_may_be_open(options, numeric_out))
        return HX_OK;
    if (hx_serves_model(options))
        return HX_FAIL(HX_INVALID,
                       "--http %s would let anyone who reaches it use the model and its contexts; listen on 127.0.0.1, "
                       "or add --tenants, --tls-client-ca or --allow-unauthenticated",
                       hx_address_format(&address).text);
    return HX_FAIL(HX_INVALID,
                   "--http %s would show the server's metrics and paths to anyone who reaches it; listen on "
                   "127.0.0.1, or add --allow-unauthenticated",
                   hx_address_format(&address).text);
}

hx_status hx_access_load(const hx_options *options, hx_access_rules *rules)
{
    const char *tenants_path = hx_option_text(options, HX_OPT_TENANTS);
    hx_credential_sources sources = {.certificate_path = hx_option_text(options, HX_OPT_TLS_CERT),
                                     .key_path = hx_option_text(options, HX_OPT_TLS_KEY),
                                     .authorities_path = hx_option_text(options, HX_OPT_TLS_CLIENT_CA)};
    if (tenants_path)
        HX_TRY(hx_tenants_load(tenants_path, &rules->tenants));
    HX_TRY(hx_credentials_load(&sources, &rules->credentials));
    hx_access_warn_if_exposed(tenants_path);
    hx_access_warn_if_exposed(sources.key_path);
    return HX_OK;
}

void hx_access_free(hx_access_rules *rules)
{
    hx_tenants_free(rules->tenants);
    hx_credentials_free(&rules->credentials);
}
