#include "cluster/records/keys.h"

#include "base/hex.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { NUMBER_DIGITS = 16 };

hx_etcd_key hx_etcd_key_of(const char *kind, const char *tenant, const char *name)
{
    hx_etcd_key key;
    snprintf(key.text, sizeof key.text, "%.16s%.*s%c%.*s", kind, HX_MAX_TENANT_BYTES, tenant, HX_NAME_SEPARATOR,
             HX_MAX_NAME_BYTES, name);
    return key;
}

hx_etcd_key hx_etcd_key_of_member(const char *kind, uint64_t id)
{
    hx_etcd_key key;
    snprintf(key.text, sizeof key.text, "%.16s%016" PRIx64, kind, id);
    return key;
}

bool hx_etcd_key_is(const char *kind, const char *key)
{
    return !strncmp(key, kind, strlen(kind));
}

hx_etcd_key hx_etcd_tenant_of(const char *kind, const char *key)
{
    hx_etcd_key tenant = {{0}};
    const char *start = key + strlen(kind);
    size_t length = (size_t)(strchrnul(start, HX_NAME_SEPARATOR) - start);
    memcpy(tenant.text, start, HX_MIN(length, HX_MAX_TENANT_BYTES));
    return tenant;
}

hx_etcd_key hx_pending_key(const hx_key *manifest_key)
{
    hx_etcd_key key = {HX_PENDING_KEYS};
    hx_hex_format(manifest_key->bytes, HX_KEY_BYTES, key.text + strlen(HX_PENDING_KEYS));
    return key;
}

hx_etcd_key hx_delete_count_key(const char *tenant, bool purges)
{
    return hx_etcd_key_of(purges ? HX_PURGE_KEYS : HX_DELETE_KEYS, tenant, "");
}

bool hx_is_delete_count_key(const char *key)
{
    return hx_etcd_key_is(HX_DELETE_KEYS, key) || hx_etcd_key_is(HX_PURGE_KEYS, key);
}

hx_etcd_key hx_delete_log_key(const char *count_key, uint64_t number)
{
    hx_etcd_key key;
    int length = snprintf(key.text, sizeof key.text, HX_LOG_KEYS "%.*s", 32 + HX_MAX_TENANT_BYTES, count_key);
    if (number)
        snprintf(key.text + length, NUMBER_DIGITS + 1, "%0*" PRIx64, NUMBER_DIGITS, number);
    return key;
}

uint64_t hx_delete_log_number(const hx_etcd_entry *entry)
{
    const char *separator = strrchr(entry->key, HX_NAME_SEPARATOR);
    return separator ? strtoull(separator + 1, NULL, 16) : 0;
}

bool hx_is_progress_key(const char *key)
{
    return hx_etcd_key_is(HX_NAMING_KEYS, key) || hx_etcd_key_is(HX_DELETE_KEYS, key);
}
