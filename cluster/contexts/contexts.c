#include "cluster/contexts/contexts.h"

#include "cluster/contexts/context_commit.h"
#include "cluster/contexts/local_replicas.h"
#include "cluster/deletes/delete_broadcast.h"
#include "cluster/membership/delete_tracker.h"
#include "cluster/membership/members.h"
#include "cluster/records/records.h"

/* Another change may come between the read of a name and its use. */
enum { MAX_ATTEMPTS = 8 };

static hx_status ask_for_manifest(hx_peer *peer, const hx_key *key, bool brief, hx_manifest *manifest_out)
{
    Helixkv__Internal__GetManifestRequest request = HELIXKV__INTERNAL__GET_MANIFEST_REQUEST__INIT;
    request.key = (ProtobufCBinaryData){HX_KEY_BYTES, (uint8_t *)key->bytes};
    request.without_chain = brief;
    Helixkv__Internal__GetManifestResponse *response;
    HX_TRY(hx_peer_ask(peer, HX_PEER_METHOD("GetManifest"), &request.base,
                       &helixkv__internal__get_manifest_response__descriptor, INT64_MAX, (void *)&response));
    hx_span bytes = {response->manifest.data, response->manifest.len};
    hx_status status = bytes.size ? hx_manifest_read(bytes, brief ? NULL : key, manifest_out) : HX_NOT_FOUND;
    hx_message_free(&response->base);
    return status;
}

/* A list asks no suspects, as it would wait for them once for each entry. */
hx_status hx_pool_manifest_find(hx_cluster *cluster, const hx_key *key, bool brief, hx_manifest *manifest_out)
{
    hx_status status = hx_replica_manifest(cluster, key, brief, manifest_out);
    if (status == HX_OK)
        return HX_OK;
    hx_view *view = hx_view_take(cluster);
    uint32_t candidates[HX_MAX_MEMBERS];
    size_t count = hx_view_candidates(view, key, true, candidates);
    for (size_t i = 0; i < count && status != HX_OK; i++)
        if (candidates[i] != view->self && !(brief && view->members[candidates[i]].peer->suspect))
            status = ask_for_manifest(view->members[candidates[i]].peer, key, brief, manifest_out);
    hx_view_release(view);
    return status == HX_OK ? HX_OK : HX_FAIL(HX_UNAVAILABLE, "no member that answers has its tokens");
}

static hx_status find_manifest(hx_cluster *cluster, const hx_etcd_entry *entry, bool brief, hx_manifest *manifest_out)
{
    hx_key key = {{0}};
    memcpy(&key, entry->value.bytes, HX_MIN(entry->value.size, sizeof key));
    if (hx_pool_manifest_find(cluster, &key, brief, manifest_out) == HX_OK)
        return HX_OK;
    return HX_FAIL(HX_UNAVAILABLE, "no member that answers has the context '%s'; see `helixkv cluster status`",
                   strchr(entry->key, HX_NAME_SEPARATOR) + 1);
}

static bool has_expired(const hx_context_info *info)
{
    return info->expires_unix_ms && info->expires_unix_ms <= hx_unix_ms();
}

static hx_status no_such(const char *name)
{
    return HX_FAIL(HX_NOT_FOUND, "there is no context '%s'; see `helixkv context list`", name);
}

/* Without etcd, from the mirror, unless the name may have been deleted since. */
static hx_status read_name(hx_cluster *cluster, const char *tenant, const hx_etcd_key *key, hx_etcd_list *names_out)
{
    if (hx_etcd_is_up(cluster->etcd) &&
        hx_etcd_read(cluster->etcd, &(hx_etcd_query){key->text, .freshness = HX_FRESH}, names_out) == HX_OK)
        return HX_OK;
    HX_TRY(hx_delete_tracker_check_mirror(cluster, tenant));
    return hx_etcd_read(cluster->etcd, &(hx_etcd_query){key->text, .freshness = HX_MIRRORED}, names_out);
}

typedef struct found_context {
    hx_etcd_key key;
    int64_t revision;
    hx_context_info info;
    hx_chain *chain;
} found_context;

static hx_status open_entry(hx_cluster *cluster, const hx_etcd_entry *entry, found_context *found)
{
    hx_manifest manifest;
    HX_TRY(find_manifest(cluster, entry, false, &manifest));
    found->info = manifest.info;
    hx_status status = hx_manifest_open(cluster, &manifest, &found->chain);
    hx_manifest_free(&manifest);
    return status;
}

/* `change` is NULL for a read, which goes on without etcd. A failure with a revision: the name has no usable manifest.
 */
static hx_status find(hx_cluster *cluster, const char *tenant, const char *name, const char *change,
                      found_context *found)
{
    *found = (found_context){.key = hx_etcd_key_of(HX_CONTEXT_KEYS, tenant, name)};
    HX_TRY(hx_name_check("context", name));
    hx_error failure = {0};
    for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
        hx_etcd_list names;
        int64_t tried = found->revision;
        found->revision = 0;
        HX_TRY(change ? hx_record_read(cluster, change, found->key.text, &names)
                      : read_name(cluster, tenant, &found->key, &names));
        found->revision = names.count ? names.entries->revision : 0;
        if (!names.count || found->revision != tried)
            hx_error_save(&failure, names.count ? open_entry(cluster, names.entries, found) : no_such(name));
        hx_etcd_list_free(&names);
        if (failure.status == HX_OK || !found->revision || found->revision == tried)
            break;
    }
    return hx_error_restore(&failure);
}

static hx_status find_unexpired(hx_cluster *cluster, const char *tenant, const char *name, const char *change,
                                found_context *found)
{
    HX_TRY(find(cluster, tenant, name, change, found));
    if (!has_expired(&found->info))
        return HX_OK;
    hx_chain_free(found->chain);
    return no_such(name);
}

hx_status hx_pool_context_open(hx_cluster *cluster, const char *tenant, const char *name, hx_context_info *info_out,
                               hx_chain **chain_out)
{
    found_context found;
    HX_TRY(find_unexpired(cluster, tenant, name, NULL, &found));
    *info_out = found.info;
    *chain_out = found.chain;
    return HX_OK;
}

hx_status hx_pool_context_check(hx_cluster *cluster, const char *tenant, const char *name)
{
    hx_etcd_list names;
    hx_etcd_key key = hx_etcd_key_of(HX_CONTEXT_KEYS, tenant, name);
    HX_TRY(hx_name_check("context", name));
    HX_TRY(read_name(cluster, tenant, &key, &names));
    bool exists = names.count > 0;
    hx_etcd_list_free(&names);
    return exists ? HX_OK : no_such(name);
}

static hx_context_info describe(hx_cluster *cluster, const hx_etcd_entry *entry)
{
    hx_manifest manifest = {.info.pin = HX_DISK};
    snprintf(manifest.info.name, sizeof manifest.info.name, "%s", strchr(entry->key, HX_NAME_SEPARATOR) + 1);
    (void)find_manifest(cluster, entry, true, &manifest);
    hx_context_info info = manifest.info;
    hx_manifest_free(&manifest);
    return info;
}

hx_status hx_pool_context_page(hx_cluster *cluster, const char *tenant, const char *after, hx_freshness freshness,
                               size_t most, hx_context_info *infos_out, size_t *count_out)
{
    hx_etcd_key all = hx_etcd_key_of(HX_CONTEXT_KEYS, tenant, ""),
                last = hx_etcd_key_of(HX_CONTEXT_KEYS, tenant, after);
    *count_out = 0;
    for (bool more = true; more && *count_out < most;) {
        hx_etcd_list names;
        hx_etcd_query query = {all.text, freshness, true, last.text, .most = most - *count_out};
        HX_TRY(hx_etcd_read(cluster->etcd, &query, &names));
        for (size_t i = 0; i < names.count; i++) {
            hx_context_info *info = &infos_out[*count_out];
            *info = describe(cluster, &names.entries[i]);
            last = hx_etcd_key_of(HX_CONTEXT_KEYS, tenant, info->name);
            *count_out += !has_expired(info);
        }
        more = names.count == query.most;
        hx_etcd_list_free(&names);
    }
    return HX_OK;
}

size_t hx_pool_context_list(hx_cluster *cluster, const char *tenant, const char *after, size_t most,
                            hx_context_info *infos_out)
{
    size_t count;
    (void)hx_pool_context_page(cluster, tenant, after, HX_FRESH_OR_MIRRORED, most, infos_out, &count);
    return count;
}

static hx_status give_up(const char *name)
{
    return HX_FAIL(HX_BUSY, "busy: other calls keep changing the context '%s'; try again", name);
}

hx_status hx_pool_context_update(hx_cluster *cluster, const char *tenant, const char *name, const hx_tier *pin,
                                 const int64_t *ttl_ms, int64_t deadline_ns)
{
    for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
        found_context found;
        HX_TRY(find_unexpired(cluster, tenant, name, "change a named context", &found));
        found.info.pin = pin ? *pin : found.info.pin;
        if (ttl_ms)
            found.info.expires_unix_ms = *ttl_ms ? hx_unix_ms() + *ttl_ms : 0;
        hx_status status = hx_context_commit_redo(cluster, found.chain, &found.info, found.revision, deadline_ns);
        hx_chain_free(found.chain);
        if (status != HX_EXISTS)
            return status;
    }
    return give_up(name);
}

/* A context whose manifest is lost can be deleted too, and each member that has the manifest then finds the blocks
 * for itself. */
static hx_status remove_once(hx_cluster *cluster, hx_delete what, bool expired, size_t *deleted_out)
{
    found_context found;
    hx_status status = find(cluster, what.tenant, what.context, what.change, &found);
    if (status != HX_OK && (!found.revision || expired || status == HX_NO_MEMORY))
        return status;
    what.chain = found.chain;
    what.conditions = &(hx_etcd_condition){found.key.text, found.revision};
    what.condition_count = 1;
    status =
        has_expired(&found.info) == expired ? hx_delete_broadcast(cluster, &what, deleted_out) : no_such(what.context);
    hx_chain_free(found.chain);
    return status;
}

hx_status hx_pool_context_delete(hx_cluster *cluster, const char *tenant, const char *name, bool purge,
                                 int64_t deadline_ns, size_t *deleted_out)
{
    hx_delete what = {"delete a named context", tenant, .context = name, .purge = purge, .deadline_ns = deadline_ns};
    for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
        hx_status status = remove_once(cluster, what, false, deleted_out);
        if (status != HX_EXISTS)
            return status;
    }
    return give_up(name);
}

hx_status hx_pool_context_expire(hx_cluster *cluster, const char *tenant, const char *name, int64_t deadline_ns)
{
    hx_delete what = {"delete an expired context", tenant, .context = name, .deadline_ns = deadline_ns};
    return remove_once(cluster, what, true, &(size_t){0});
}
