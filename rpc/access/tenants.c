#include "rpc/access/tenants.h"

#include "base/error.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <strings.h>

static const char SCHEME[] = "Bearer ";

hx_status hx_tenants_authenticate(const hx_tenants *tenants, const char *authorization, size_t size,
                                  const hx_grant **grant_out)
{
    static const hx_grant everything = {.tenant = HX_DEFAULT_TENANT, .rights = HX_MAY_OPERATE};
    if (!tenants) {
        *grant_out = &everything;
        return HX_OK;
    }
    size_t skipped = strlen(SCHEME);
    if (size <= skipped || strncasecmp(authorization, SCHEME, skipped) != 0)
        return HX_FAIL(HX_UNAUTHENTICATED,
                       "this server needs a token; give --token-file, or send 'authorization: Bearer TOKEN'");
    /* Digests have one length, and all are compared in full, so the time taken says nothing of any token. */
    uint8_t digest[SHA256_DIGEST_LENGTH];
    SHA256((const uint8_t *)authorization + skipped, size - skipped, digest);
    const hx_grant *found = NULL;
    for (size_t i = 0; i < tenants->grant_count; i++)
        if (CRYPTO_memcmp(digest, tenants->grants[i].digest, sizeof digest) == 0)
            found = &tenants->grants[i];
    if (!found)
        return HX_FAIL(HX_UNAUTHENTICATED, "this server does not know the token; ask its operator for one");
    *grant_out = found;
    return HX_OK;
}

hx_status hx_grant_check_rights(const hx_grant *grant, hx_rights needed)
{
    if (grant->rights >= needed)
        return HX_OK;
    return HX_FAIL(HX_DENIED, "this token may not %s; use one that has that right",
                   needed == HX_MAY_WRITE ? "write" : "operate the server");
}

bool hx_grant_covers(const hx_grant *grant, const char *namespace_name)
{
    for (size_t i = 0; i < grant->namespace_count; i++)
        if (!strcmp(grant->namespaces[i], namespace_name))
            return true;
    return !grant->namespace_count;
}

hx_status hx_grant_check_namespace(const hx_grant *grant, const char *name)
{
    if (hx_grant_covers(grant, name))
        return HX_OK;
    return HX_FAIL(HX_DENIED, "this token is for other namespaces; see `helixkv namespace list`");
}

hx_status hx_grant_check_unscoped(const hx_grant *grant)
{
    if (grant->namespace_count)
        return HX_FAIL(HX_DENIED, "this token is for some namespaces only; use one that is for all of the tenant's");
    return HX_OK;
}

hx_status hx_grant_check_not_member(const hx_grant *grant)
{
    return grant->is_member ? HX_FAIL(HX_DENIED, "a member of the pool may only read and write runs") : HX_OK;
}
