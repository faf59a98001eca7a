#include "server/pool.h"

#include "base/file.h"
#include "base/size.h"
#include "cluster/etcd/etcd.h"
#include "server/access.h"

#include <stdlib.h>

enum { MIN_SECRET_BYTES = 16, MAX_PASSWORD_BYTES = 4096, MIN_REPAIR_BYTES_PER_S = 64 << 10 };

static bool is_wildcard(const hx_address *numeric)
{
    return !numeric->is_unix && (!strcmp(numeric->host, "0.0.0.0") || !strcmp(numeric->host, "::"));
}

/* A port of 0 is the one that the server listens on. */
static hx_status advertised(const hx_options *options, const hx_address *listen, hx_address *address_out)
{
    const char *text = hx_option_text(options, HX_OPT_ADVERTISE);
    *address_out = *listen;
    if (text && hx_address_parse(text, address_out) != HX_OK)
        return HX_FAIL(HX_INVALID, "--advertise: %s", hx_last_error());
    address_out->port = address_out->port ? address_out->port : listen->port;
    if (is_wildcard(address_out))
        return HX_FAIL(HX_INVALID, "other members cannot dial %s; add --advertise HOST:PORT", address_out->host);
    return HX_OK;
}

/* Whether the pool's secret, which members prove on every call, must not leave this host. */
static bool stays_local(const hx_options *options)
{
    return hx_option_given(options, HX_OPT_POOL_SECRET_FILE) && !hx_option_given(options, HX_OPT_TLS_CERT) &&
           !hx_access_allows_plaintext(options);
}

static hx_status check_secret(const hx_options *options, const hx_address *listen)
{
    hx_address address, numeric;
    HX_TRY(advertised(options, listen, &address));
    bool is_local = hx_address_is_local(listen);
    if (!stays_local(options) ||
        (is_local && hx_address_resolve(&address, &numeric) == HX_OK && hx_address_is_local(&numeric)))
        return HX_OK;
    return HX_FAIL(
        HX_INVALID,
        "with %s %s the pool's secret would cross the network in the clear; add --tls-cert and --tls-key, or "
        "--allow-plaintext",
        is_local ? "--advertise" : "--listen", hx_address_format(is_local ? &address : listen).text);
}

static hx_status check_etcd(const hx_options *options)
{
    const char *endpoints = hx_option_text(options, HX_OPT_ETCD);
    bool has_user = hx_option_given(options, HX_OPT_ETCD_USER);
    if (hx_etcd_check_endpoints(endpoints) != HX_OK)
        return HX_FAIL(HX_INVALID, "--etcd: %s", hx_last_error());
    if (hx_option_given(options, HX_OPT_ETCD_CERT) != hx_option_given(options, HX_OPT_ETCD_KEY))
        return HX_FAIL(HX_INVALID, "give both --etcd-cert and --etcd-key, or neither");
    if (has_user != hx_option_given(options, HX_OPT_ETCD_PASSWORD_FILE))
        return HX_FAIL(HX_INVALID, "give both --etcd-user and --etcd-password-file, or neither");
    bool has_tls = hx_option_given(options, HX_OPT_ETCD_CA) || hx_option_given(options, HX_OPT_ETCD_CERT);
    if (has_user && !has_tls && !hx_access_allows_plaintext(options) && hx_etcd_is_exposed(endpoints))
        return HX_FAIL(HX_INVALID, "etcd's password would cross the network in the clear; write https:// in --etcd, or "
                                   "add --allow-plaintext");
    return HX_OK;
}

hx_status hx_server_pool_check(const hx_options *options, const hx_address *listen)
{
    if (!hx_option_given(options, HX_OPT_ETCD)) {
        bool any = hx_option_given(options, HX_OPT_REPLICAS) || hx_option_given(options, HX_OPT_ADVERTISE) ||
                   hx_option_given(options, HX_OPT_POOL_SECRET_FILE) || hx_option_given(options, HX_OPT_ETCD_USER) ||
                   hx_option_given(options, HX_OPT_ETCD_PASSWORD_FILE);
        return any ? HX_FAIL(HX_INVALID,
                             "--replicas, --advertise, --pool-secret-file and etcd's user are for a pool; add --etcd")
                   : HX_OK;
    }
    HX_TRY(check_etcd(options));
    uint64_t bandwidth = hx_option_number(options, HX_OPT_REPAIR_BANDWIDTH);
    if (bandwidth && bandwidth < MIN_REPAIR_BYTES_PER_S)
        return HX_FAIL(HX_INVALID, "--repair-bandwidth is in bytes a second, and at least 64KiB; give a size such as "
                                   "200MiB, or 0 for no limit");
    bool open = hx_address_is_local(listen) || hx_option_number(options, HX_OPT_ALLOW_UNAUTHENTICATED);
    if (!hx_option_given(options, HX_OPT_POOL_SECRET_FILE) && (!open || hx_option_given(options, HX_OPT_TENANTS)))
        return HX_FAIL(HX_INVALID,
                       "members must prove themselves to each other; give all of them the same --pool-secret-file, "
                       "such as one from `openssl rand -hex 32`");
    return check_secret(options, listen);
}

hx_status hx_server_pool_check_store(const hx_options *options, const hx_store_options *budgets)
{
    const char *dir = budgets->data_dirs[0];
    if (!dir || !hx_cluster_has_replicas(dir))
        return HX_OK;
    if (!hx_option_given(options, HX_OPT_ETCD))
        return HX_FAIL(HX_INVALID, "%s has parts of a pool's named contexts; serve it with --etcd, or drain it first",
                       dir);
    uint64_t before = hx_store_default_disk_bytes(budgets->data_dirs);
    uint64_t rounding = HX_MAX(hx_option_number(options, HX_OPT_DATA_DIR), 1) * HX_MIB;
    if (budgets->disk_bytes + rounding <= before)
        return HX_FAIL(HX_INVALID, "%s has parts of named contexts; drain it before lowering --disk from %s", dir,
                       hx_size_format(before).text);
    return HX_OK;
}

/* Unlike a token, a password may hold any character but a line's end. */
static hx_status read_password(const char *path, char **password_out)
{
    size_t size;
    hx_access_warn_if_exposed(path);
    HX_TRY(hx_file_read(path, MAX_PASSWORD_BYTES, password_out, &size));
    char *text = *password_out;
    while (size && (text[size - 1] == '\n' || text[size - 1] == '\r'))
        text[--size] = '\0';
    if (!size || strcspn(text, "\n") != size)
        return HX_FAIL(HX_INVALID, "%s must hold etcd's password, on one line", path);
    return HX_OK;
}

static hx_status load_secrets(const hx_options *options, hx_server_pool *own)
{
    const char *path = hx_option_text(options, HX_OPT_POOL_SECRET_FILE);
    hx_access_warn_if_exposed(path);
    if (path)
        HX_TRY(hx_token_read(path, &own->secret));
    if (path && strlen(own->secret) < MIN_SECRET_BYTES)
        return HX_FAIL(HX_INVALID, "%s: a pool's secret has at least %d characters", path, MIN_SECRET_BYTES);
    if (hx_option_given(options, HX_OPT_ETCD_USER))
        HX_TRY(read_password(hx_option_text(options, HX_OPT_ETCD_PASSWORD_FILE), &own->etcd_password));
    hx_credential_sources etcd = {.certificate_path = hx_option_text(options, HX_OPT_ETCD_CERT),
                                  .key_path = hx_option_text(options, HX_OPT_ETCD_KEY),
                                  .authorities_path = hx_option_text(options, HX_OPT_ETCD_CA)};
    HX_TRY(hx_credentials_load(&etcd, &own->etcd_credentials));
    if (!hx_option_given(options, HX_OPT_TLS_CERT))
        return HX_OK;
    hx_option authorities = hx_option_given(options, HX_OPT_TLS_CA) ? HX_OPT_TLS_CA : HX_OPT_TLS_CLIENT_CA;
    hx_credential_sources peers = {.certificate_path = hx_option_text(options, HX_OPT_TLS_CERT),
                                   .key_path = hx_option_text(options, HX_OPT_TLS_KEY),
                                   .authorities_path = hx_option_text(options, authorities)};
    return hx_credentials_load(&peers, &own->peer_credentials);
}

hx_status hx_server_pool_open(const hx_options *options, const hx_store_options *budgets, hx_store *store,
                              hx_server_pool *own)
{
    if (!hx_option_given(options, HX_OPT_ETCD))
        return HX_OK;
    HX_TRY(load_secrets(options, own));
    hx_cluster_options pool = {.etcd = hx_option_text(options, HX_OPT_ETCD),
                               .etcd_credentials = &own->etcd_credentials,
                               .etcd_user = hx_option_text(options, HX_OPT_ETCD_USER),
                               .etcd_password = own->etcd_password,
                               .stays_local = stays_local(options),
                               .peer_credentials = &own->peer_credentials,
                               .secret = own->secret ? own->secret : "",
                               .replicas = (uint32_t)hx_option_number(options, HX_OPT_REPLICAS),
                               .insists_on_replicas = hx_option_given(options, HX_OPT_REPLICAS),
                               .timeout_ms = (int64_t)hx_option_number(options, HX_OPT_PEER_TIMEOUT) * 1000,
                               .transports = own->transports,
                               .data_dir = budgets->data_dirs[0],
                               .disk_bytes = budgets->disk_bytes,
                               .repair_bytes_per_s = hx_option_number(options, HX_OPT_REPAIR_BANDWIDTH),
                               .tenant_count = HX_MAX(budgets->quota_count, 1)};
    hx_address given, listen;
    HX_TRY(hx_address_parse(hx_option_text(options, HX_OPT_LISTEN), &given));
    HX_TRY(hx_address_resolve(&given, &listen));
    HX_TRY(advertised(options, &listen, &pool.address));
    return hx_cluster_open(store, &pool, &own->cluster);
}

hx_status hx_server_pool_join(const hx_options *options, const hx_server_pool *own, const hx_address *listening)
{
    hx_address address;
    if (!own->cluster)
        return HX_OK;
    HX_TRY(advertised(options, listening, &address));
    return hx_cluster_join(own->cluster, &address);
}

void hx_server_pool_close(hx_server_pool *own)
{
    hx_cluster_close(own->cluster);
    hx_credentials_free(&own->etcd_credentials);
    hx_credentials_free(&own->peer_credentials);
    free(own->secret);
    free(own->etcd_password);
}
