#include "cluster/deletes/delete_names.h"

#include "cluster/contexts/context_lookup.h"
#include "cluster/deletes/delete_broadcast.h"
#include "cluster/deletes/private.h"
#include "cluster/records/transaction.h"

enum { PAGE = 64, EXPIRY_MS = 60 * 1000 };

/* ---- Contexts */

/* A context whose manifest is lost can be deleted too, and each member that has the manifest then finds the blocks
 * for itself. */
static hx_status remove_once(hx_pool_deletes *deletes, hx_delete what, const hx_context_info *only, bool expired,
                             size_t *deleted_out)
{
    hx_found_context found;
    hx_status status = hx_pool_context_find(deletes->contexts, what.tenant, what.context, what.change, &found);
    if (status != HX_OK && (!found.revision || expired || status == HX_NO_MEMORY))
        return status;
    what.chain = found.chain;
    what.conditions = &(hx_etcd_condition){found.key.text, found.revision};
    what.condition_count = 1;
    bool is_meant =
        hx_pool_context_has_expired(&found.info) == expired && (!only || hx_context_is_same_version(&found.info, only));
    status = is_meant ? hx_delete_broadcast(deletes, &what, deleted_out) : hx_pool_context_fail_missing(what.context);
    hx_chain_free(found.chain);
    return status;
}

hx_status hx_pool_context_delete(hx_pool_deletes *deletes, const char *tenant, const char *name,
                                 const hx_context_info *only, bool purge, int64_t deadline_ns, size_t *deleted_out)
{
    hx_delete what = {"delete a named context", tenant, .context = name, .purge = purge, .deadline_ns = deadline_ns};
    for (int attempt = 0; attempt < HX_CONTEXT_ATTEMPTS; attempt++) {
        hx_status status = remove_once(deletes, what, only, false, deleted_out);
        if (status != HX_EXISTS)
            return status;
    }
    return hx_pool_context_fail_contended(name);
}

static bool is_due(const hx_replica_state *state, const void *now_unix_ms)
{
    return state->info.expires_unix_ms && state->info.expires_unix_ms <= *(const int64_t *)now_unix_ms;
}

/* Every holder tries, and etcd lets one of them win. */
hx_status hx_pool_contexts_expire(hx_pool_deletes *deletes, hx_local_replicas *replicas)
{
    hx_replica_state *states;
    size_t count;
    int64_t now_unix_ms = hx_unix_ms();
    if (!hx_local_replicas_count(replicas, is_due, &now_unix_ms) || !hx_etcd_is_up(deletes->node->etcd))
        return HX_OK;
    now_unix_ms = hx_members_agreed_unix_ms(deletes->members); /* one clock that is ahead deletes nothing */
    HX_TRY(hx_local_replicas_list(replicas, is_due, &now_unix_ms, &states, &count));
    for (size_t i = 0; i < count && hx_node_check_running(deletes->node) == HX_OK; i++) {
        hx_delete what = {"delete an expired context", states[i].tenant, .context = states[i].info.name,
                          .deadline_ns = hx_deadline_in_ms(EXPIRY_MS)};
        (void)remove_once(deletes, what, NULL, true, &(size_t){0});
    }
    free(states);
    return HX_OK;
}

/* ---- Namespaces */

/* Blocks go with the last name of their spec. `*is_last_out` says whether this is that, and if so the digest is set. */
static hx_status find_digest(hx_pool_deletes *deletes, const char *tenant, const char *key, bool *is_last_out,
                             hx_key *digest_out)
{
    hx_etcd_list names;
    hx_etcd_key all = hx_etcd_key_of(HX_NAMESPACE_KEYS, tenant, "");
    HX_TRY(hx_etcd_read(deletes->node->etcd, &(hx_etcd_query){all.text, HX_FRESH, .is_prefix = true}, &names));
    const hx_etcd_entry *own = hx_etcd_list_find(&names, key);
    hx_namespace_spec spec;
    if ((*is_last_out = own && hx_namespace_entry_read(own, &spec) == HX_OK))
        *digest_out = hx_spec_digest(&spec);
    for (size_t i = 0; *is_last_out && i < names.count; i++)
        if (&names.entries[i] != own && hx_namespace_entry_read(&names.entries[i], &spec) == HX_OK)
            *is_last_out = memcmp(hx_spec_digest(&spec).bytes, digest_out->bytes, HX_KEY_BYTES) != 0;
    hx_etcd_list_free(&names);
    return HX_OK;
}

static hx_status check_unused(hx_pool_deletes *deletes, const char *tenant, const char *name)
{
    hx_context_info page[PAGE], last = {0};
    for (size_t count = PAGE; count == PAGE;) {
        HX_TRY(hx_pool_context_page(deletes->contexts, tenant, last.name, HX_FRESH, PAGE, page, &count));
        for (size_t i = 0; i < count; i++) {
            last = page[i];
            if (!*last.namespace_name)
                return HX_FAIL(HX_UNAVAILABLE, "the context '%s' is out of reach, and may be in this namespace",
                               last.name);
            if (!strcmp(last.namespace_name, name))
                return HX_FAIL(HX_INVALID, "namespace '%s' has named contexts, such as '%s'; delete them first", name,
                               last.name);
        }
    }
    return HX_OK;
}

hx_status hx_pool_namespace_delete(hx_pool_deletes *deletes, const char *tenant, const char *name, int64_t deadline_ns)
{
    hx_etcd_key keys[] = {hx_etcd_key_of(HX_NAMESPACE_KEYS, tenant, name), hx_etcd_key_of(HX_NAMING_KEYS, tenant, "")};
    hx_etcd_condition conditions[HX_COUNT(keys)];
    hx_delete what = {"delete a namespace", tenant, .conditions = conditions, .condition_count = HX_COUNT(keys),
                      .deadline_ns = deadline_ns};
    for (size_t i = 0; i < HX_COUNT(keys); i++) {
        hx_etcd_list found;
        HX_TRY(hx_keys_read(deletes->node, what.change, keys[i].text, &found));
        conditions[i] = (hx_etcd_condition){keys[i].text, found.count ? found.entries->revision : 0};
        hx_etcd_list_free(&found);
    }
    if (!conditions->revision)
        return HX_FAIL(HX_NOT_FOUND, "there is no namespace '%s'; see `helixkv namespace list`", name);
    HX_TRY(check_unused(deletes, tenant, name));
    hx_key digest;
    bool is_last;
    HX_TRY(find_digest(deletes, tenant, keys->text, &is_last, &digest));
    what.namespace_digest = is_last ? &digest : NULL;
    hx_status status = hx_delete_broadcast(deletes, &what, &(size_t){0});
    return status == HX_EXISTS ? HX_FAIL(HX_BUSY, "busy: a context or namespace was named meanwhile; try again")
                               : status;
}
