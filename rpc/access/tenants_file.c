/* Reads the tenants file. A slip can put a token anywhere in it, so no error quotes a key or a value. */
#include "base/file.h"
#include "base/hex.h"
#include "base/options/config_file.h"
#include "base/size.h"
#include "rpc/access/tenants.h"
#include "rpc/transport/credentials.h"

#include <ctype.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>

/* docs/guides/security.md states these. */
enum { MAX_TOKENS = 1024, MIN_TOKEN_BYTES = 16 };
static const hx_call_quota DEFAULT_CALLS = {.running = 16, .waiting = 256};

typedef struct loader {
    hx_tenants *tenants; /* the entries being read lie just past its counts */
    bool has_name, has_secret, has_rights;
} loader;

/* ---- Tokens */

static hx_grant *open_grant(const loader *in)
{
    return &in->tenants->grants[in->tenants->grant_count];
}

static hx_status read_secret(loader *in, bool hashed, const char *value)
{
    hx_grant *grant = open_grant(in);
    if (in->has_secret)
        return HX_FAIL(HX_INVALID, "give 'token' or 'sha256', not both; each token starts with its own dash");
    if (hashed && !hx_hex_parse(value, sizeof grant->digest, grant->digest))
        return HX_FAIL(HX_INVALID, "'sha256' must be 64 hex digits, as from `printf %%s TOKEN | sha256sum`");
    if (!hashed) {
        HX_TRY(hx_token_check(value));
        if (strlen(value) < MIN_TOKEN_BYTES)
            return HX_FAIL(HX_INVALID, "a token needs at least %d characters; make one with `openssl rand -hex 32`",
                           MIN_TOKEN_BYTES);
        SHA256((const uint8_t *)value, strlen(value), grant->digest);
    }
    for (const hx_grant *other = in->tenants->grants; other < grant; other++)
        if (!memcmp(other->digest, grant->digest, sizeof grant->digest))
            return HX_FAIL(HX_INVALID, "this token is in the file twice; give each entry its own");
    in->has_secret = true;
    return HX_OK;
}

static hx_status read_rights(loader *in, const char *value)
{
    static const char *const words[] = {"read", "write", "operator"};
    for (size_t i = 0; i < HX_COUNT(words); i++) {
        if (!strcmp(value, words[i])) {
            open_grant(in)->rights = (hx_rights)i;
            in->has_rights = true;
            return HX_OK;
        }
    }
    return HX_FAIL(HX_INVALID, "'rights' must be read, write or operator");
}

static hx_status add_namespace(hx_grant *grant, const char *name)
{
    HX_TRY(hx_name_check("namespace", name));
    if (grant->namespace_count == HX_MAX_NAMESPACES)
        return HX_FAIL(HX_INVALID, "a token may list at most %d namespaces", HX_MAX_NAMESPACES);
    void *longer = reallocarray(grant->namespaces, grant->namespace_count + 1, sizeof *grant->namespaces);
    if (!longer)
        return HX_OUT_OF_MEMORY();
    grant->namespaces = longer;
    snprintf(grant->namespaces[grant->namespace_count++], sizeof *grant->namespaces, "%s", name);
    return HX_OK;
}

static hx_status refuse_list(const char *key, size_t item)
{
    return item ? HX_FAIL(HX_INVALID, "'%s' must have one plain value, not a list", key) : HX_OK;
}

static hx_status read_token_key(void *context, const char *key, const char *value, size_t item)
{
    if (!strcmp(key, "namespaces"))
        return add_namespace(open_grant(context), value);
    HX_TRY(refuse_list(key, item));
    return !strcmp(key, "rights") ? read_rights(context, value) : read_secret(context, !strcmp(key, "sha256"), value);
}

static hx_status end_token(void *context)
{
    loader *in = context;
    hx_tenants *tenants = in->tenants;
    if (!in->has_secret || !in->has_rights)
        return HX_FAIL(HX_INVALID, "this token's entry lacks %s", in->has_secret ? "'rights'" : "'token' or 'sha256'");
    if (tenants->grant_count == MAX_TOKENS)
        return HX_FAIL(HX_INVALID, "the file may have at most %d tokens", MAX_TOKENS);
    open_grant(in)->tenant_index = tenants->count;
    tenants->grant_count++;
    in->has_secret = in->has_rights = false;
    return HX_OK;
}

/* ---- Tenants */

static hx_status read_name(loader *in, const char *value)
{
    hx_tenants *tenants = in->tenants;
    if (strlen(value) > HX_MAX_TENANT_BYTES || hx_name_check("tenant", value) != HX_OK)
        return HX_FAIL(HX_INVALID, "a tenant's name is 1 to %d of the characters A-Z a-z 0-9 . _ - : / @",
                       HX_MAX_TENANT_BYTES);
    const char *name = strcmp(value, HX_DEFAULT_TENANT_NAME) != 0 ? value : HX_DEFAULT_TENANT;
    for (uint32_t i = 0; i < tenants->count; i++)
        if (!strcmp(tenants->quotas[i].tenant, name))
            return HX_FAIL(HX_INVALID, "an earlier tenant has this name; join their entries");
    snprintf(tenants->quotas[tenants->count].tenant, sizeof tenants->quotas->tenant, "%s", name);
    in->has_name = true;
    return HX_OK;
}

static hx_status read_count(const char *key, const char *value, uint32_t most, uint32_t *count_out)
{
    char *end;
    unsigned long long count = strtoull(value, &end, 10);
    if (!isdigit((unsigned char)*value) || *end || count < 1 || count > most)
        return HX_FAIL(HX_INVALID, "'%s' must be a whole number from 1 to %u", key, most);
    *count_out = (uint32_t)count;
    return HX_OK;
}

static hx_status read_size(const char *key, const char *value, uint64_t *bytes_out)
{
    if (hx_size_parse(value, bytes_out) != HX_OK || !*bytes_out)
        return HX_FAIL(HX_INVALID, "'%s' must be a size above 0, like 512MiB or 2TB", key);
    return HX_OK;
}

static hx_status check_room(const hx_tenants *tenants)
{
    if (tenants->count == HX_MAX_TENANTS)
        return HX_FAIL(HX_INVALID, "the file may have at most %d tenants", HX_MAX_TENANTS);
    return HX_OK;
}

static hx_status read_tenant_key(void *context, const char *key, const char *value, size_t item)
{
    loader *in = context;
    HX_TRY(refuse_list(key, item));
    HX_TRY(check_room(in->tenants));
    hx_quota *quota = &in->tenants->quotas[in->tenants->count];
    hx_call_quota *calls = &in->tenants->calls[in->tenants->count];
    if (!strcmp(key, "name"))
        return read_name(in, value);
    if (!strcmp(key, "running-calls"))
        return read_count(key, value, HX_MAX_RUNNING_CALLS, &calls->running);
    if (!strcmp(key, "waiting-calls"))
        return read_count(key, value, HX_MAX_WAITING_CALLS, &calls->waiting);
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
        if (!strcmp(key, hx_tier_flag(tier) + strlen("--")))
            return read_size(key, value, &quota->bytes[tier]);
    return read_size(key, value, &quota->pinned_bytes);
}

static hx_status end_tenant(void *context)
{
    loader *in = context;
    if (!in->has_name)
        return HX_FAIL(HX_INVALID, "this tenant lacks a 'name'");
    in->has_name = false;
    in->tenants->count++;
    return HX_OK;
}

static const hx_config_map token_map = {
    .keys = "token, sha256, rights, namespaces", .visit = read_token_key, .end = end_token};
static const hx_config_map tenant_map = {
    .keys = "name, device-mem, dram, disk, pinned, running-calls, waiting-calls, tokens",
    .visit = read_tenant_key,
    .end = end_tenant,
    .list_key = "tokens",
    .listed = &token_map};
static const hx_config_map file_map = {.keys = "tenants", .list_key = "tenants", .listed = &tenant_map};

static hx_status fill(const char *path, hx_tenants *tenants)
{
    for (size_t i = 0; i < HX_MAX_TENANTS; i++)
        tenants->calls[i] = DEFAULT_CALLS;
    if (!(tenants->grants = calloc(MAX_TOKENS + 1, sizeof *tenants->grants)))
        return HX_OUT_OF_MEMORY();
    HX_TRY(hx_config_file_read_map(path, &file_map, &(loader){.tenants = tenants}));
    if (!tenants->grant_count)
        return HX_FAIL(HX_INVALID, "%s has no tokens, so nobody could use the server; see docs/guides/security.md",
                       path);
    for (hx_grant *grant = tenants->grants; grant < tenants->grants + tenants->grant_count; grant++)
        grant->tenant = tenants->quotas[grant->tenant_index].tenant;
    return HX_OK;
}

hx_status hx_tenants_load(const char *path, hx_tenants **tenants_out)
{
    hx_tenants *tenants = calloc(1, sizeof *tenants);
    hx_status status = tenants ? fill(path, tenants) : HX_OUT_OF_MEMORY();
    if (status == HX_OK)
        *tenants_out = tenants;
    else
        hx_tenants_free(tenants);
    return status;
}

void hx_tenants_free(hx_tenants *tenants)
{
    if (!tenants)
        return;
    for (size_t i = 0; tenants->grants && i <= tenants->grant_count; i++) /* one may be half read */
        free(tenants->grants[i].namespaces);
    free(tenants->grants);
    free(tenants);
}
