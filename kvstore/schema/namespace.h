/* Namespaces, and the table of their names. It changes memory only, under the store's lock. */
#ifndef HX_KVSTORE_SCHEMA_NAMESPACE_H
#define HX_KVSTORE_SCHEMA_NAMESPACE_H

#include "base/list.h"
#include "kvstore/schema/tenant.h"

enum { HX_MAX_NAMESPACES = 1024 };

/* One spec. It is listed while it has a name, and freed when its last holder lets go. A namespace's layer groups are an
 * array of these: a name points to the first, and a hold on any keeps them all. */
typedef struct hx_namespace {
    hx_namespace_spec spec;
    hx_key digest;
    size_t layer_bytes, block_bytes; /* as the spec gives them, for what is done for each block under the lock */
    hx_tenant *tenant;
    hx_link observers; /* of its blocks; see kvstore/index/observer.h */
    uint64_t blocks;
    uint64_t pinned_blocks; /* by named contexts, whether they have arrived or not */
    uint32_t names;
    bool holds_shards; /* of a pool, so the rest of a resume point may be on other members */
    size_t holders;    /* names, chains, copies and segments; counted in the first group */
} hx_namespace;

static inline hx_namespace *hx_namespace_group(const hx_namespace *space, uint32_t number)
{
    return (hx_namespace *)space - space->spec.group + number;
}

/* NULL after the last. */
static inline hx_namespace *hx_namespace_next_group(const hx_namespace *space)
{
    return space->spec.group + 1 < space->spec.groups.count ? (hx_namespace *)space + 1 : NULL;
}

typedef struct hx_name {
    hx_link link;
    hx_namespace *space;
    char text[HX_MAX_NAME_BYTES + 1];
} hx_name;

/* Owns its names. Must not move once initialised. */
typedef struct hx_names {
    hx_link list; /* sorted by tenant and then name */
    size_t count;
    const hx_tenant_table *tenants;
} hx_names;

/* `kind` says whose name it is, for the error, which does not quote the name. */
hx_status hx_name_check(const char *kind, const char *name);

void hx_names_init(hx_names *names, const hx_tenant_table *tenants);
void hx_names_destroy(hx_names *names);
hx_status hx_names_find(const hx_names *names, const char *tenant, const char *name, hx_name **entry_out);
/* `*added_out` is NULL if the name has this spec already. HX_EXISTS if it has another. */
hx_status hx_names_add(hx_names *names, const char *name, const hx_namespace_spec *spec, hx_name **added_out);
/* Frees the entry. */
void hx_names_remove(hx_names *names, hx_name *entry);

hx_status hx_namespace_find(const hx_names *names, const char *tenant, const char *name, hx_namespace **space_out);
/* NULL if no name has this spec, as any of its groups. */
hx_namespace *hx_namespace_with_digest(const hx_names *names, const hx_key *digest);
hx_namespace *hx_namespace_hold(hx_namespace *space);
void hx_namespace_release(hx_namespace *space);

/* ---- A member of a pool keeps a namespace's shards in a hidden one, which no user can name. */

typedef struct hx_hidden_name {
    char text[2 * HX_KEY_BYTES + 2];
} hx_hidden_name;

hx_hidden_name hx_name_of_shards(const hx_namespace *space);
bool hx_name_is_hidden(const hx_name *name);
/* NULL if there is none yet. */
hx_namespace *hx_namespace_of_shards(const hx_names *names, const hx_namespace *space);

#endif
