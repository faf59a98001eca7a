#include "kvstore/context.h"

#include "kvstore/private.h"

/* A pool has the named contexts of a store that is in one. A name that they lack may be in the bucket. */
hx_status hx_context_open_above_bucket(hx_store *store, const char *tenant, const char *name, hx_context_info *info_out,
                                       hx_chain **chain_out)
{
    if (store->remote)
        return store->remote->names.open_context(store->remote->cluster, tenant, name, info_out, chain_out);
    return hx_contexts_open_chain(store->contexts, tenant, name, info_out, chain_out);
}

hx_status hx_context_open(hx_store *store, const char *tenant, const char *name, hx_context_info *info_out,
                          hx_chain **chain_out)
{
    hx_status status = hx_context_open_above_bucket(store, tenant, name, info_out, chain_out);
    return status == HX_NOT_FOUND && store->object
               ? hx_object_context_open(store->object, tenant, name, info_out, chain_out)
               : status;
}

size_t hx_context_list(hx_store *store, const char *tenant, const char *after, size_t most, hx_context_info *infos_out)
{
    size_t count = store->remote
                       ? store->remote->names.list_contexts(store->remote->cluster, tenant, after, most, infos_out)
                       : hx_contexts_list(store->contexts, tenant, after, most, infos_out);
    return store->object ? hx_object_context_list(store->object, tenant, after, most, count, infos_out) : count;
}

hx_status hx_context_update(hx_store *store, const char *tenant, const char *name, const hx_tier *pin,
                            const int64_t *ttl_ms, int64_t deadline_ns)
{
    HX_TRY(hx_context_check_ttl(ttl_ms ? *ttl_ms : 0));
    bool moves_to_bucket = pin && *pin == HX_OBJECT;
    if (moves_to_bucket && !store->object)
        return HX_FAIL(HX_INVALID, "the object tier is off; start the server with --object-url");
    hx_status status = HX_NOT_FOUND;
    if (!moves_to_bucket)
        status = store->remote ? store->remote->names.update_context(store->remote->cluster, tenant, name, pin, ttl_ms,
                                                                     deadline_ns)
                               : hx_contexts_update(store->contexts, tenant, name, pin, ttl_ms, deadline_ns);
    return status == HX_NOT_FOUND && store->object
               ? hx_object_context_update(store->object, tenant, name, pin, ttl_ms, deadline_ns)
               : status;
}

hx_status hx_context_delete_above_bucket(hx_store *store, const char *tenant, const char *name,
                                         const hx_context_info *only, bool purge, int64_t deadline_ns,
                                         size_t *deleted_blocks_out)
{
    if (store->remote)
        return store->remote->names.delete_context(store->remote->cluster, tenant, name, only, purge, deadline_ns,
                                                   deleted_blocks_out);
    return hx_contexts_delete(store->contexts, tenant, name, purge, deadline_ns, deleted_blocks_out);
}

hx_status hx_context_delete(hx_store *store, const char *tenant, const char *name, bool purge, int64_t deadline_ns,
                            size_t *deleted_blocks_out)
{
    if (store->object)
        return hx_object_context_delete(store->object, tenant, name, purge, deadline_ns, deleted_blocks_out);
    return hx_context_delete_above_bucket(store, tenant, name, NULL, purge, deadline_ns, deleted_blocks_out);
}
