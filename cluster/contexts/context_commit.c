#include "cluster/contexts/context_commit.h"

#include "cluster/contexts/context_lookup.h"
#include "cluster/contexts/private.h"
#include "cluster/contexts/replicate.h"
#include "cluster/records/transaction.h"

enum { MAX_ATTEMPTS = 4 };
static const char CHANGE[] = "change a named context";

struct hx_pending_context {
    hx_pool_contexts *contexts;
    const hx_chain *chain;
    hx_manifest manifest;
    int64_t deadline_ns;
    bool pending;
};

/* Each failure makes a suspect, so the next attempt goes to others. */
static hx_status replicate(hx_pending_context *commit, bool fill)
{
    hx_status status = HX_UNAVAILABLE;
    for (int attempt = 0; attempt < MAX_ATTEMPTS && status == HX_UNAVAILABLE; attempt++) {
        if (attempt && hx_now_ns() >= commit->deadline_ns)
            break;
        if (attempt == 1) /* a member may just have joined */
            (void)hx_members_refresh(commit->contexts->members, HX_FRESH);
        if (attempt == 2) /* or come back */
            hx_members_probe(commit->contexts->members);
        hx_view *taken = hx_view_take(commit->contexts->members);
        const hx_view *view = hx_view_for(taken, hx_spec_has_groups(hx_chain_spec(commit->chain)));
        status = hx_replicate(commit->contexts->tracker,
                              &(hx_replication){&commit->manifest, commit->chain, view, .fill = fill, .verify = true,
                                                .deadline_ns = commit->deadline_ns});
        hx_view_release(taken);
    }
    return status;
}

static hx_status reserve(hx_pending_context *commit, const hx_context_info *info)
{
    if (info->pin == HX_DEVICE)
        return HX_FAIL(HX_INVALID, "in a pool a context is pinned on its owners, to the disk or dram tier");
    HX_TRY(hx_manifest_make(commit->chain, *info, &commit->manifest));
    hx_etcd_key key = hx_pending_key(&commit->manifest.key);
    hx_etcd_change pending = {key.text, .leased = true};
    HX_TRY(hx_keys_commit(commit->contexts->node, CHANGE, &(hx_etcd_condition){HX_POOL_KEY, HX_ETCD_PRESENT}, 1,
                          &pending, 1));
    commit->pending = true;
    return replicate(commit, false);
}

static hx_status commit_name(hx_pending_context *commit, int64_t revision)
{
    const hx_manifest *manifest = &commit->manifest;
    HX_TRY(replicate(commit, true));
    hx_etcd_key pending = hx_pending_key(&manifest->key);
    hx_etcd_key name = hx_etcd_key_of(HX_CONTEXT_KEYS, manifest->tenant, manifest->info.name);
    hx_etcd_key space = hx_etcd_key_of(HX_NAMESPACE_KEYS, manifest->tenant, manifest->info.namespace_name);
    hx_etcd_key namings = hx_etcd_key_of(HX_NAMING_KEYS, manifest->tenant, "");
    hx_etcd_condition conditions[] = {
        {pending.text, HX_ETCD_PRESENT}, {space.text, HX_ETCD_PRESENT}, {name.text, revision}};
    hx_etcd_change changes[] = {{name.text, .value = {manifest->key.bytes, HX_KEY_BYTES}},
                                {pending.text, .removes = true},
                                {.key = namings.text}};
    HX_TRY(hx_keys_commit(commit->contexts->node, CHANGE, conditions, revision ? 3 : 2, changes, HX_COUNT(changes)));
    commit->pending = false;
    return HX_OK;
}

static void release(hx_pending_context *commit)
{
    hx_error failure;
    hx_error_save(&failure, HX_IO);
    hx_etcd_key key = hx_pending_key(&commit->manifest.key);
    if (commit->pending)
        hx_manifest_gc_abandon(commit->contexts->gc, &key);
    hx_manifest_free(&commit->manifest);
    (void)hx_error_restore(&failure);
}

hx_status hx_context_commit_start(hx_pool_contexts *contexts, const hx_chain *chain, const hx_context_options *options,
                                  int64_t deadline_ns, hx_pending_context **commit_out)
{
    hx_context_info info = {.bytes = hx_spec_context_bytes(hx_chain_spec(chain), hx_chain_whole_tokens(chain)),
                            .pin = options->pin,
                            .created_unix_ms = hx_unix_ms()};
    size_t tokens;
    hx_chain_tokens(chain, &tokens);
    info.tokens = tokens;
    info.expires_unix_ms = options->ttl_ms ? info.created_unix_ms + options->ttl_ms : 0;
    snprintf(info.name, sizeof info.name, "%s", options->name);
    snprintf(info.namespace_name, sizeof info.namespace_name, "%s", hx_chain_namespace(chain));
    hx_pending_context *commit = malloc(sizeof *commit);
    if (!commit)
        return HX_OUT_OF_MEMORY();
    *commit = (hx_pending_context){contexts, chain, .deadline_ns = deadline_ns};
    hx_status status = reserve(commit, &info);
    if (status == HX_OK)
        *commit_out = commit;
    else
        hx_context_commit_free(commit);
    return status == HX_EXISTS ? HX_FAIL(HX_IO, HX_POOL_LOST) : status;
}

hx_status hx_context_commit_finish(hx_pending_context *commit)
{
    hx_status status = commit_name(commit, 0);
    if (status == HX_EXISTS)
        return HX_FAIL(HX_UNAVAILABLE,
                       "this server lost touch with etcd, or the namespace was deleted, during the put; try again");
    return status;
}

void hx_context_commit_free(hx_pending_context *commit)
{
    if (commit)
        release(commit);
    free(commit);
}

/* HX_EXISTS unless the name is still at `revision`. */
static hx_status recommit(hx_pool_contexts *contexts, const hx_chain *chain, const hx_context_info *info,
                          int64_t revision, int64_t deadline_ns)
{
    hx_pending_context commit = {contexts, chain, .deadline_ns = deadline_ns};
    hx_status status = reserve(&commit, info);
    if (status == HX_OK)
        status = commit_name(&commit, revision);
    release(&commit);
    return status;
}

hx_status hx_pool_context_update(hx_pool_contexts *contexts, const char *tenant, const char *name, const hx_tier *pin,
                                 const int64_t *ttl_ms, int64_t deadline_ns)
{
    for (int attempt = 0; attempt < HX_CONTEXT_ATTEMPTS; attempt++) {
        hx_found_context found;
        HX_TRY(hx_pool_context_find_unexpired(contexts, tenant, name, CHANGE, &found));
        found.info.pin = pin ? *pin : found.info.pin;
        if (ttl_ms)
            found.info.expires_unix_ms = *ttl_ms ? hx_unix_ms() + *ttl_ms : 0;
        hx_status status = recommit(contexts, found.chain, &found.info, found.revision, deadline_ns);
        hx_chain_free(found.chain);
        if (status != HX_EXISTS)
            return status;
    }
    return hx_pool_context_fail_contended(name);
}
