#include "cluster/contexts/context_lookup.h"

#include "cluster/contexts/private.h"
#include "cluster/records/transaction.h"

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
hx_status hx_pool_manifest_find(hx_pool_contexts *contexts, const hx_key *key, bool brief, hx_manifest *manifest_out)
{
    hx_status status = hx_replica_manifest(contexts->replicas, key, brief, manifest_out);
    if (status == HX_OK)
        return HX_OK;
    hx_view *view = hx_view_take(contexts->members);
    uint32_t candidates[HX_MAX_MEMBERS];
    size_t count = hx_view_candidates(view, key, true, candidates);
    for (size_t i = 0; i < count && status != HX_OK; i++)
        if (candidates[i] != view->self && !(brief && view->members[candidates[i]].peer->suspect))
            status = ask_for_manifest(view->members[candidates[i]].peer, key, brief, manifest_out);
    hx_view_release(view);
    return status == HX_OK ? HX_OK : HX_FAIL(HX_UNAVAILABLE, "no member that answers has its tokens");
}

static hx_status find_manifest(hx_pool_contexts *contexts, const hx_etcd_entry *entry, bool brief,
                               hx_manifest *manifest_out)
{
    hx_key key = {{0}};
    memcpy(&key, entry->value.bytes, HX_MIN(entry->value.size, sizeof key));
    if (hx_pool_manifest_find(contexts, &key, brief, manifest_out) == HX_OK)
        return HX_OK;
    return HX_FAIL(HX_UNAVAILABLE, "no member that answers has the context '%s'; see `helixkv cluster status`",
                   strchr(entry->key, HX_NAME_SEPARATOR) + 1);
}

bool hx_pool_context_has_expired(const hx_context_info *info)
{
    return info->expires_unix_ms && info->expires_unix_ms <= hx_unix_ms();
}

hx_status hx_pool_context_fail_missing(const char *name)
{
    return HX_FAIL(HX_NOT_FOUND, "there is no context '%s'; see `helixkv context list`", name);
}

/* Without etcd, from the mirror, unless the name may have been deleted since. */
static hx_status read_name(hx_pool_contexts *contexts, const char *tenant, const hx_etcd_key *key,
                           hx_etcd_list *names_out)
{
    if (hx_etcd_is_up(contexts->node->etcd) &&
        hx_etcd_read(contexts->node->etcd, &(hx_etcd_query){key->text, .freshness = HX_FRESH}, names_out) == HX_OK)
        return HX_OK;
    HX_TRY(hx_delete_tracker_check_mirror(contexts->tracker, tenant));
    return hx_etcd_read(contexts->node->etcd, &(hx_etcd_query){key->text, .freshness = HX_MIRRORED}, names_out);
}

static hx_status open_entry(hx_pool_contexts *contexts, const hx_etcd_entry *entry, hx_found_context *found)
{
    hx_manifest manifest;
    HX_TRY(find_manifest(contexts, entry, false, &manifest));
    found->info = manifest.info;
    hx_status status = hx_manifest_open(contexts->node->store, &manifest, &found->chain);
    hx_manifest_free(&manifest);
    return status;
}

hx_status hx_pool_context_find(hx_pool_contexts *contexts, const char *tenant, const char *name, const char *change,
                               hx_found_context *found)
{
    *found = (hx_found_context){.key = hx_etcd_key_of(HX_CONTEXT_KEYS, tenant, name)};
    HX_TRY(hx_name_check("context", name));
    hx_error failure = {0};
    for (int attempt = 0; attempt < HX_CONTEXT_ATTEMPTS; attempt++) {
        hx_etcd_list names;
        int64_t tried = found->revision;
        found->revision = 0;
        HX_TRY(change ? hx_keys_read(contexts->node, change, found->key.text, &names)
                      : read_name(contexts, tenant, &found->key, &names));
        found->revision = names.count ? names.entries->revision : 0;
        if (!names.count || found->revision != tried)
            hx_error_save(&failure, names.count ? open_entry(contexts, names.entries, found)
                                                : hx_pool_context_fail_missing(name));
        hx_etcd_list_free(&names);
        if (failure.status == HX_OK || !found->revision || found->revision == tried)
            break;
    }
    return hx_error_restore(&failure);
}

hx_status hx_pool_context_find_unexpired(hx_pool_contexts *contexts, const char *tenant, const char *name,
                                         const char *change, hx_found_context *found)
{
    HX_TRY(hx_pool_context_find(contexts, tenant, name, change, found));
    if (!hx_pool_context_has_expired(&found->info))
        return HX_OK;
    hx_chain_free(found->chain);
    return hx_pool_context_fail_missing(name);
}

hx_status hx_pool_context_open(hx_pool_contexts *contexts, const char *tenant, const char *name,
                               hx_context_info *info_out, hx_chain **chain_out)
{
    hx_found_context found;
    HX_TRY(hx_pool_context_find_unexpired(contexts, tenant, name, NULL, &found));
    *info_out = found.info;
    *chain_out = found.chain;
    return HX_OK;
}

hx_status hx_pool_context_check(hx_pool_contexts *contexts, const char *tenant, const char *name)
{
    hx_etcd_list names;
    hx_etcd_key key = hx_etcd_key_of(HX_CONTEXT_KEYS, tenant, name);
    HX_TRY(hx_name_check("context", name));
    HX_TRY(read_name(contexts, tenant, &key, &names));
    bool exists = names.count > 0;
    hx_etcd_list_free(&names);
    return exists ? HX_OK : hx_pool_context_fail_missing(name);
}

static hx_context_info describe(hx_pool_contexts *contexts, const hx_etcd_entry *entry)
{
    hx_manifest manifest = {.info.pin = HX_DISK};
    snprintf(manifest.info.name, sizeof manifest.info.name, "%s", strchr(entry->key, HX_NAME_SEPARATOR) + 1);
    (void)find_manifest(contexts, entry, true, &manifest);
    hx_context_info info = manifest.info;
    hx_manifest_free(&manifest);
    return info;
}

hx_status hx_pool_context_page(hx_pool_contexts *contexts, const char *tenant, const char *after,
                               hx_freshness freshness, size_t most, hx_context_info *infos_out, size_t *count_out)
{
    hx_etcd_key all = hx_etcd_key_of(HX_CONTEXT_KEYS, tenant, ""),
                last = hx_etcd_key_of(HX_CONTEXT_KEYS, tenant, after);
    *count_out = 0;
    for (bool more = true; more && *count_out < most;) {
        hx_etcd_list names;
        hx_etcd_query query = {all.text, freshness, true, last.text, .most = most - *count_out};
        HX_TRY(hx_etcd_read(contexts->node->etcd, &query, &names));
        for (size_t i = 0; i < names.count; i++) {
            hx_context_info *info = &infos_out[*count_out];
            *info = describe(contexts, &names.entries[i]);
            last = hx_etcd_key_of(HX_CONTEXT_KEYS, tenant, info->name);
            *count_out += !hx_pool_context_has_expired(info);
        }
        more = names.count == query.most;
        hx_etcd_list_free(&names);
    }
    return HX_OK;
}

size_t hx_pool_context_list(hx_pool_contexts *contexts, const char *tenant, const char *after, size_t most,
                            hx_context_info *infos_out)
{
    size_t count;
    (void)hx_pool_context_page(contexts, tenant, after, HX_FRESH_OR_MIRRORED, most, infos_out, &count);
    return count;
}

hx_status hx_pool_context_fail_contended(const char *name)
{
    return HX_FAIL(HX_BUSY, "busy: other calls keep changing the context '%s'; try again", name);
}
