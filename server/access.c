#include "server/access.h"

#include "base/file.h"
#include "base/log.h"
#include "cli/common/command.h"

#include <ctype.h>
#include <stdlib.h>
#include <sys/stat.h>

enum { MAX_TOKEN_FILE_BYTES = 4096 };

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

hx_status hx_access_check_tokens(const hx_options *options, hx_option option, const hx_address *address)
{
    if (hx_address_is_local(address) || hx_option_given(options, HX_OPT_TLS_CERT) ||
        hx_access_allows_plaintext(options))
        return HX_OK;
    return HX_FAIL(HX_INVALID,
                   "--%s %s would have tenants' tokens and prompts cross the network in the clear; add --tls-cert and "
                   "--tls-key, or on a network that you trust --allow-plaintext",
                   hx_option_table[option].name, hx_option_text(options, option));
}

hx_status hx_access_check(const hx_options *options, const hx_address *address)
{
    bool tls = hx_option_given(options, HX_OPT_TLS_CERT), mutual = hx_option_given(options, HX_OPT_TLS_CLIENT_CA);
    if (tls != hx_option_given(options, HX_OPT_TLS_KEY) || (mutual && !tls))
        return HX_FAIL(HX_INVALID, "TLS needs both --tls-cert and --tls-key");
    if (hx_option_given(options, HX_OPT_TENANTS))
        return hx_access_check_tokens(options, HX_OPT_LISTEN, address);
    if (hx_address_is_local(address) || mutual || hx_option_number(options, HX_OPT_ALLOW_UNAUTHENTICATED))
        return HX_OK;
    return HX_FAIL(HX_INVALID,
                   "--listen %s would let anyone who reaches it read and change every context; listen on 127.0.0.1, "
                   "or add --tenants, --tls-client-ca or --allow-unauthenticated",
                   hx_option_text(options, HX_OPT_LISTEN));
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

static hx_status read_line(const char *path, char **text_out)
{
    size_t size;
    HX_TRY(hx_file_read(path, MAX_TOKEN_FILE_BYTES, text_out, &size));
    while (size && isspace((unsigned char)(*text_out)[size - 1]))
        (*text_out)[--size] = '\0';
    return hx_token_check(*text_out) == HX_OK ? HX_OK : HX_FAIL(HX_INVALID, "%s: %s", path, hx_last_error());
}

hx_status hx_access_read_secret(const char *path, char **secret_out)
{
    hx_access_warn_if_exposed(path);
    return read_line(path, secret_out);
}

/* The caller frees the token. It is NULL without one. */
static hx_status read_token(const hx_options *options, char **token_out)
{
    hx_option chosen;
    *token_out = NULL;
    if (!hx_option_given(options, HX_OPT_TOKEN) && !hx_option_given(options, HX_OPT_TOKEN_FILE))
        return HX_OK;
    HX_TRY(hx_options_one_of(options, HX_OPTION_LIST(HX_OPT_TOKEN, HX_OPT_TOKEN_FILE), &chosen));
    const char *text = hx_option_text(options, chosen);
    if (chosen == HX_OPT_TOKEN)
        return (*token_out = strdup(text)) ? HX_OK : HX_OUT_OF_MEMORY();
    return read_line(text, token_out);
}

hx_status hx_access_connect(const hx_options *options, bool grpc_only, hx_client **client_out)
{
    char *token;
    hx_status status = read_token(options, &token);
    hx_client_options connection = {.struct_size = sizeof connection,
                                    .timeout_ms = (uint32_t)hx_option_number(options, HX_OPT_TIMEOUT) * 1000,
                                    .grpc_only = grpc_only,
                                    .token = token,
                                    .tls_ca_file = hx_option_text(options, HX_OPT_TLS_CA),
                                    .tls_cert_file = hx_option_text(options, HX_OPT_TLS_CLIENT_CERT),
                                    .tls_key_file = hx_option_text(options, HX_OPT_TLS_CLIENT_KEY),
                                    .tls = hx_option_number(options, HX_OPT_TLS),
                                    .relay_only = hx_option_number(options, HX_OPT_RELAY_ONLY)};
    if (status == HX_OK)
        status = hx_client_connect(hx_option_text(options, HX_OPT_SERVER), &connection, client_out);
    free(token);
    return status;
}
