#include "kvstore/context.h"

#include "kvstore/private.h"

/* A pool has the named contexts of a store that is in one. */
hx_status hx_context_open(hx_store *store, const char *tenant, const char *name, hx_context_info *info_out,
                          hx_chain **chain_out)
{
    if (store->remote)
        return store->remote->names.open_context(store->remote->cluster, tenant, name, info_out, chain_out);
    return hx_contexts_open_chain(store->contexts, tenant, name, info_out, chain_out);
}

size_t hx_context_list(hx_store *store, const char *tenant, const char *after, size_t most, hx_context_info *infos_out)
{
    if (store->remote)
        return store->remote->names.list_contexts(store->remote->cluster, tenant, after, most, infos_out);
    return hx_contexts_list(store->contexts, tenant, after, most, infos_out);
}

hx_status hx_context_update(hx_store *store, const char *tenant, const char *name, const hx_tier *pin,
                            const int64_t *ttl_ms, int64_t deadline_ns)
{
    HX_TRY(hx_context_check_ttl(ttl_ms ? *ttl_ms : 0));
    if (store->remote)
        return store->remote->names.update_context(store->remote->cluster, tenant, name, pin, ttl_ms, deadline_ns);
    return hx_contexts_update(store->contexts, tenant, name, pin, ttl_ms, deadline_ns);
}

hx_status hx_context_delete(hx_store *store, const char *tenant, const char *name, bool purge, int64_t deadline_ns,
                            size_t *deleted_blocks_out)
{
    if (store->remote)
        return store->remote->names.delete_context(store->remote->cluster, tenant, name, purge, deadline_ns,
                                                   deleted_blocks_out);
    return hx_contexts_delete(store->contexts, tenant, name, purge, deadline_ns, deleted_blocks_out);
}
