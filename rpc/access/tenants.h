/* Who may do what: the tenants file, and the bearer tokens in it. It knows no transport. After loading, any thread. */
#ifndef HX_RPC_ACCESS_TENANTS_H
#define HX_RPC_ACCESS_TENANTS_H

#include "kvstore/store.h"

/* The tenants file's name for HX_DEFAULT_TENANT. */
#define HX_DEFAULT_TENANT_NAME "default"

/* Least privileged first. */
typedef enum hx_rights { HX_MAY_READ, HX_MAY_WRITE, HX_MAY_OPERATE } hx_rights;

/* What one token allows. */
typedef struct hx_grant {
    uint8_t digest[HX_KEY_BYTES]; /* the token's SHA-256 */
    const char *tenant;           /* as the store knows it */
    uint32_t tenant_index;
    hx_rights rights;
    char (*namespaces)[HX_MAX_NAME_BYTES + 1]; /* none for all of the tenant's */
    size_t namespace_count;
    bool is_member; /* of the pool, whose requests name their tenant */
} hx_grant;

/* For one tenant, and for a server that has none. */
enum { HX_MAX_RUNNING_CALLS = 64, HX_MAX_WAITING_CALLS = 1024 };

typedef struct hx_call_quota {
    uint32_t running, waiting;
} hx_call_quota;

typedef struct hx_call_counters {
    hx_counter running, waiting, refused;
} hx_call_counters;

typedef struct hx_tenants {
    uint32_t count;
    hx_quota quotas[HX_MAX_TENANTS];
    hx_call_quota calls[HX_MAX_TENANTS];
    hx_grant *grants;
    size_t grant_count;
} hx_tenants;

/* An error gives the line, and never quotes the file. */
hx_status hx_tenants_load(const char *path, hx_tenants **tenants_out);
/* Takes NULL. */
void hx_tenants_free(hx_tenants *tenants);

/* `authorization` is that header's value, or empty. NULL `tenants` grant everybody everything in the default tenant.
 * The grant lives as long as they do. */
hx_status hx_tenants_authenticate(const hx_tenants *tenants, const char *authorization, size_t size,
                                  const hx_grant **grant_out);
/* The four below fail with HX_DENIED. */
hx_status hx_grant_check_rights(const hx_grant *grant, hx_rights needed);
hx_status hx_grant_check_namespace(const hx_grant *grant, const char *name);
hx_status hx_grant_check_unscoped(const hx_grant *grant);
hx_status hx_grant_check_not_member(const hx_grant *grant);
bool hx_grant_covers(const hx_grant *grant, const char *namespace_name);

#endif
