/* The named contexts that live in the bucket, as the store's callers see them, and their namespaces. */
#include "base/log.h"
#include "kvstore/bucket/names.h"
#include "kvstore/index/lookup.h"
#include "kvstore/object_state.h"
#include "kvstore/private.h"

#include <stdlib.h>

enum { EXPIRY_MS = 1000, CHANGE_MS = 30000 };

static hx_context_info describe(const hx_naming_record *record, uint64_t bytes)
{
    hx_context_info info = {.pin = HX_OBJECT,
                            .tokens = record->token_count,
                            .bytes = bytes,
                            .created_unix_ms = record->created_unix_ms,
                            .expires_unix_ms = record->expires_unix_ms};
    memcpy(info.name, record->name, sizeof info.name);
    memcpy(info.namespace_name, record->namespace_name, sizeof info.namespace_name);
    return info;
}

/* While the bucket is away, from the catalog as it was. The caller frees the record. */
static hx_status find(hx_object_tier *tier, const char *tenant, const char *name, bool *is_fresh_out,
                      hx_naming_record **record_out)
{
    *is_fresh_out = hx_bucket_refresh(tier->bucket) == HX_OK;
    return hx_bucket_find_context(tier->bucket, tenant, name, record_out);
}

/* Only a bucket that answers can tell that no other server has deleted it. */
static hx_status find_current(hx_object_tier *tier, const char *tenant, const char *name, hx_naming_record **record_out)
{
    hx_error refresh;
    hx_error_save(&refresh, hx_bucket_refresh(tier->bucket));
    HX_TRY(hx_bucket_find_context(tier->bucket, tenant, name, record_out));
    if (refresh.status == HX_OK)
        return HX_OK;
    free(*record_out);
    return HX_FAIL(HX_UNAVAILABLE, "%s", refresh.text);
}

/* ---- Namespaces */

/* HX_EXISTS if the store has the name for another spec. */
static hx_status open_chain(hx_object_tier *tier, const hx_naming_record *record, hx_chain **chain_out)
{
    hx_namespace_spec spec = hx_naming_record_spec(record);
    hx_chain_source source = hx_naming_record_source(record);
    hx_chain *chain;
    HX_TRY(hx_chain_create_from(tier->store, record->tenant, record->namespace_name, &source, &chain));
    hx_key digest = hx_spec_digest(&spec);
    if (hx_key_equal(&digest, &chain->space->digest)) {
        *chain_out = chain;
        return HX_OK;
    }
    hx_chain_free(chain);
    return HX_FAIL(HX_EXISTS,
                   "the context '%s' in the bucket is of another namespace named '%s'; delete one of the two",
                   record->name, record->namespace_name);
}

typedef struct namespace_search {
    const char *least; /* of the names that count */
    bool skips_least, is_found;
    char name[HX_MAX_NAME_BYTES + 1];
    hx_namespace_spec spec;
} namespace_search;

static bool keep_first_namespace(void *context, const hx_naming_record *record, uint64_t bytes)
{
    (void)bytes;
    namespace_search *search = context;
    if (strcmp(record->namespace_name, search->least) >= search->skips_least &&
        (!search->is_found || strcmp(record->namespace_name, search->name) < 0)) {
        search->is_found = true;
        memcpy(search->name, record->namespace_name, sizeof search->name);
        search->spec = hx_naming_record_spec(record);
    }
    return true;
}

static bool has_namespace(hx_store *store, const char *tenant, const char *name)
{
    hx_lock_acquire(&store->lock);
    bool has = hx_namespace_find(&store->names, tenant, name, &(hx_namespace *){NULL}) == HX_OK;
    hx_lock_release(&store->lock);
    return has;
}

void hx_object_adopt_namespaces(hx_object_tier *tier, const char *tenant, const char *name)
{
    char last[HX_MAX_NAME_BYTES + 1] = "";
    do {
        namespace_search search = {name ? name : last, .skips_least = !name};
        hx_bucket_list_contexts(tier->bucket, tenant, "", keep_first_namespace, &search);
        if (!search.is_found || (name && strcmp(name, search.name) != 0))
            return;
        if (!has_namespace(tier->store, tenant, search.name) &&
            hx_store_create_namespace(tier->store, search.name, &search.spec, hx_deadline_in_ms(CHANGE_MS)) != HX_OK)
            hx_log(HX_LOG_WARNING, "cannot take up the bucket's namespace '%s': %s", search.name, hx_last_error());
        memcpy(last, search.name, sizeof last);
    } while (!name);
}

typedef struct user_search {
    const hx_namespace_info *space;
    char context[HX_MAX_NAME_BYTES + 1];
} user_search;

static bool find_user(void *context, const hx_naming_record *record, uint64_t bytes)
{
    (void)bytes;
    user_search *search = context;
    if (strcmp(record->namespace_name, search->space->name) != 0)
        return true;
    hx_namespace_spec spec = hx_naming_record_spec(record);
    hx_key digest = hx_spec_digest(&spec);
    if (hx_key_equal(&digest, &search->space->digest))
        memcpy(search->context, record->name, sizeof search->context);
    return !*search->context;
}

hx_status hx_object_check_unused(hx_object_tier *tier, const char *tenant, const char *name)
{
    hx_namespace_info space;
    (void)hx_bucket_refresh(tier->bucket);
    HX_TRY(hx_store_get_namespace(tier->store, tenant, name, &space));
    user_search search = {.space = &space};
    hx_bucket_list_contexts(tier->bucket, tenant, "", find_user, &search);
    if (*search.context)
        return HX_FAIL(HX_INVALID, "namespace '%s' has named contexts, such as '%s'; delete them first", name,
                       search.context);
    return HX_OK;
}

/* ---- Reading */

hx_status hx_object_context_open(hx_object_tier *tier, const char *tenant, const char *name, hx_context_info *info_out,
                                 hx_chain **chain_out)
{
    hx_naming_record *record;
    HX_TRY(find_current(tier, tenant, name, &record));
    hx_status status = open_chain(tier, record, chain_out);
    if (status == HX_OK) {
        hx_chain_use_remote(*chain_out, true);
        *info_out = describe(record, hx_spec_context_bytes(hx_chain_spec(*chain_out), record->token_count));
    }
    free(record);
    return status;
}

hx_status hx_object_context_check(hx_object_tier *tier, const char *tenant, const char *name)
{
    hx_naming_record *record;
    HX_TRY(find_current(tier, tenant, name, &record));
    free(record);
    return HX_OK;
}

typedef struct context_page {
    hx_context_info *infos;
    size_t count, most, place;
} context_page;

static bool merge_context(void *context, const hx_naming_record *record, uint64_t bytes)
{
    context_page *page = context;
    int order = 1;
    while (page->place < page->count && (order = strcmp(page->infos[page->place].name, record->name)) < 0)
        page->place++;
    if (page->place == page->most)
        return false;
    if (order) {
        page->count = HX_MIN(page->count + 1, page->most);
        hx_context_info *at = &page->infos[page->place];
        memmove(at + 1, at, (page->count - 1 - page->place) * sizeof *at);
        *at = describe(record, bytes);
    }
    return true;
}

size_t hx_object_context_list(hx_object_tier *tier, const char *tenant, const char *after, size_t most, size_t count,
                              hx_context_info *infos)
{
    context_page page = {infos, count, .most = most};
    (void)hx_bucket_refresh(tier->bucket);
    hx_bucket_list_contexts(tier->bucket, tenant, after, merge_context, &page);
    return page.count;
}

/* ---- Changes */

static hx_status lock_name(hx_object_tier *tier, const char *tenant, const char *name, int64_t deadline_ns,
                           hx_long_lock **lock_out)
{
    hx_key digest = hx_context_digest(tenant, name);
    *lock_out = &tier->name_locks[hx_key_prefix(&digest) % HX_NAME_LOCKS];
    return hx_long_lock_acquire(*lock_out, deadline_ns)
               ? HX_OK
               : HX_FAIL(HX_TIMEOUT, "other changes to named contexts did not finish before the deadline");
}

static hx_status describe_above(hx_object_tier *tier, const char *tenant, const char *name, hx_context_info *info_out)
{
    hx_chain *chain;
    HX_TRY(hx_context_open_above_bucket(tier->store, tenant, name, info_out, &chain));
    hx_chain_free(chain);
    return HX_OK;
}

/* A move takes a while, and must not undo a put or a delete that came meanwhile. */
static hx_status check_move(hx_object_tier *tier, const char *tenant, const hx_context_options *options)
{
    hx_context_info present;
    hx_chain *chain;
    if (!options->moves)
        return HX_OK;
    HX_TRY(hx_context_open(tier->store, tenant, options->name, &present, &chain));
    hx_chain_free(chain);
    return hx_context_is_same_version(&present, options->moves)
               ? HX_OK
               : HX_FAIL(HX_BUSY, "busy: another call changed the context '%s' meanwhile; try again", options->name);
}

/* A reader gets the other tiers' version until that has gone. One that cannot be opened is replaced too. */
static hx_status name_in_bucket(hx_object_tier *tier, const hx_chain *chain, const hx_put_options *put)
{
    const hx_context_options *options = put->context;
    const char *tenant = hx_chain_spec(chain)->tenant;
    HX_TRY(check_move(tier, tenant, options));
    hx_context_info before;
    hx_status found = describe_above(tier, tenant, options->name, &before);
    hx_naming_record fixed = {.created_unix_ms = hx_unix_ms()};
    fixed.expires_unix_ms = options->ttl_ms ? fixed.created_unix_ms + options->ttl_ms : 0;
    snprintf(fixed.name, sizeof fixed.name, "%s", options->name);
    snprintf(fixed.namespace_name, sizeof fixed.namespace_name, "%s", hx_chain_namespace(chain));
    hx_chain_source source = {chain->steps->tokens, chain->steps->token_count, chain->steps->salt,
                              .salt_bytes = chain->steps->salt_bytes};
    HX_TRY(hx_bucket_name(tier->bucket, fixed, hx_chain_spec(chain), &source, put->deadline_ns));
    if (found == HX_NOT_FOUND)
        return HX_OK;
    hx_status status = hx_context_delete_above_bucket(
        tier->store, tenant, options->name, found == HX_OK ? &before : NULL, false, put->deadline_ns, &(size_t){0});
    return status == HX_NOT_FOUND ? HX_OK : status;
}

hx_status hx_object_name_in_bucket(hx_object_tier *tier, const hx_chain *chain, const hx_put_options *options)
{
    hx_long_lock *lock;
    HX_TRY(lock_name(tier, hx_chain_spec(chain)->tenant, options->context->name, options->deadline_ns, &lock));
    hx_status status = name_in_bucket(tier, chain, options);
    hx_long_lock_release(lock);
    return status;
}

hx_status hx_object_name_above(hx_object_tier *tier, const hx_chain *chain, const hx_put_options *options,
                               hx_put_finisher *finish, hx_put *put, hx_put_result *result_out)
{
    const char *tenant = hx_chain_spec(chain)->tenant, *name = options->context->name;
    hx_long_lock *lock;
    HX_TRY(lock_name(tier, tenant, name, options->deadline_ns, &lock));
    hx_naming_record *old = NULL;
    bool is_fresh;
    hx_status status = find(tier, tenant, name, &is_fresh, &old);
    if (status != HX_NO_MEMORY)
        status = check_move(tier, tenant, options->context);
    if (status == HX_OK)
        status = finish(put, result_out);
    if (status == HX_OK && (old || !is_fresh))
        status = hx_bucket_unname(tier->bucket, tenant, name, is_fresh ? old->id : 0, false);
    hx_long_lock_release(lock);
    free(old);
    return status;
}

/* A put that carries no bytes names what is cached, and replaces the context wherever that is. */
static hx_status move(hx_chain *chain, const hx_context_info *info, hx_tier pin, const int64_t *ttl_ms,
                      int64_t deadline_ns)
{
    int64_t left_ms = info->expires_unix_ms ? HX_MAX(info->expires_unix_ms - hx_unix_ms(), 1) : 0;
    hx_context_options context = {info->name, pin, ttl_ms ? *ttl_ms : left_ms, info};
    hx_selection selection = hx_select_all(hx_chain_spec(chain), hx_chain_whole_tokens(chain));
    hx_group_put *put;
    hx_chain_use_remote(chain, true);
    HX_TRY(hx_group_put_start(chain, &selection, &(hx_put_options){.deadline_ns = deadline_ns, .context = &context},
                              &put));
    return hx_group_put_finish(put, &(hx_group_put_result){0});
}

static hx_status set_ttl(hx_object_tier *tier, const char *tenant, const char *name, const int64_t *ttl_ms,
                         int64_t deadline_ns)
{
    hx_naming_record *record;
    HX_TRY(find_current(tier, tenant, name, &record));
    hx_naming_record fixed = *record;
    fixed.replaces = record->id;
    fixed.expires_unix_ms = ttl_ms && *ttl_ms ? hx_unix_ms() + *ttl_ms : 0;
    hx_namespace_spec spec = hx_naming_record_spec(record);
    hx_chain_source source = hx_naming_record_source(record);
    hx_status status = ttl_ms ? hx_bucket_name(tier->bucket, fixed, &spec, &source, deadline_ns) : HX_OK;
    free(record);
    return status;
}

hx_status hx_object_context_update(hx_object_tier *tier, const char *tenant, const char *name, const hx_tier *pin,
                                   const int64_t *ttl_ms, int64_t deadline_ns)
{
    hx_context_info info;
    hx_chain *chain;
    HX_TRY(hx_context_open(tier->store, tenant, name, &info, &chain));
    hx_status status = pin && *pin != info.pin ? move(chain, &info, *pin, ttl_ms, deadline_ns)
                                               : set_ttl(tier, tenant, name, ttl_ms, deadline_ns);
    hx_chain_free(chain);
    return status;
}

/* The steps that another context in the bucket has too, which only a full group's pins tell. */
static size_t count_shared_steps(hx_bucket *bucket, const hx_chain *chain)
{
    const hx_chain *full = chain;
    while (full && hx_spec_is_sparse(hx_chain_spec(full)))
        full = full->next_group;
    return full ? hx_bucket_find_pinned(bucket, hx_chain_keys(full) + 1, hx_chain_blocks(full), 2, true) /
                      hx_chain_step_blocks(full)
                : 0;
}

/* The other tiers refuse a delete that would take a block of their own named contexts, and change nothing then. So
 * bisection finds where those end. */
static hx_status delete_copies(const hx_chain *chain, size_t first_step, bool purge, int64_t deadline_ns)
{
    size_t deleted_from = hx_prefix_blocks(chain->steps);
    for (size_t step = first_step; first_step < deleted_from; step = (first_step + deleted_from) / 2) {
        hx_status status = hx_chain_delete(chain, step, purge, deadline_ns, &(size_t){0});
        if (status == HX_INVALID)
            first_step = step + 1;
        else if (status == HX_OK)
            deleted_from = step;
        else
            return status;
    }
    return HX_OK;
}

static size_t count_unshared_blocks(hx_bucket *bucket, const hx_chain *chain)
{
    size_t count = 0;
    for (const hx_chain *group = chain; group; group = group->next_group) {
        size_t first = hx_chain_first_needed(group), needed = hx_chain_blocks(group) - first;
        count += needed - hx_bucket_find_pinned(bucket, hx_chain_keys(group) + 1 + first, needed, 2, true);
    }
    return count;
}

/* The copies go before the name, so that after a crash the delete can be repeated. */
static hx_status destroy(hx_object_tier *tier, const hx_naming_record *record, bool purge, int64_t deadline_ns,
                         size_t *deleted_blocks)
{
    hx_chain *chain = NULL;
    hx_status status = open_chain(tier, record, &chain);
    if (status != HX_OK && status != HX_EXISTS && status != HX_NOT_FOUND)
        return status;
    hx_bucket_begin_delete(tier->bucket);
    status = HX_OK;
    if (chain) {
        for (hx_chain *group = chain; group; group = group->next_group)
            group->uses_remote = hx_store_has_source(tier->store);
        *deleted_blocks += count_unshared_blocks(tier->bucket, chain);
        status = delete_copies(chain, count_shared_steps(tier->bucket, chain), purge, deadline_ns);
    }
    if (status == HX_OK)
        status = hx_bucket_unname(tier->bucket, record->tenant, record->name, record->id, true);
    hx_bucket_end_delete(tier->bucket);
    hx_chain_free(chain);
    return status;
}

static hx_status delete_in_both(hx_object_tier *tier, const char *tenant, const char *name, bool purge,
                                int64_t deadline_ns, size_t *deleted_blocks)
{
    hx_status above =
        hx_context_delete_above_bucket(tier->store, tenant, name, NULL, purge, deadline_ns, deleted_blocks);
    if (above != HX_OK && above != HX_NOT_FOUND)
        return above;
    hx_naming_record *record = NULL;
    bool is_fresh;
    hx_status status = find(tier, tenant, name, &is_fresh, &record);
    if (status == HX_OK)
        status = destroy(tier, record, purge, deadline_ns, deleted_blocks);
    else if (above == HX_OK && status != HX_NO_MEMORY)
        status = is_fresh ? HX_OK : hx_bucket_unname(tier->bucket, tenant, name, 0, true);
    free(record);
    return status;
}

hx_status hx_object_context_delete(hx_object_tier *tier, const char *tenant, const char *name, bool purge,
                                   int64_t deadline_ns, size_t *deleted_blocks_out)
{
    hx_long_lock *lock;
    size_t deleted = 0;
    HX_TRY(lock_name(tier, tenant, name, deadline_ns, &lock));
    hx_status status = delete_in_both(tier, tenant, name, purge, deadline_ns, &deleted);
    hx_long_lock_release(lock);
    HX_TRY(status);
    if (purge)
        HX_TRY(hx_bucket_purge(tier->bucket, NULL, deadline_ns));
    *deleted_blocks_out = deleted;
    return HX_OK;
}

/* The bucket refuses requests from a clock that is 15 minutes out, so one that it answers is about right. */
static bool expire_one(hx_object_tier *tier)
{
    hx_naming_record *record;
    if (hx_bucket_find_expired(tier->bucket, &record) != HX_OK)
        return false;
    free(record);
    if (hx_bucket_refresh(tier->bucket) != HX_OK || hx_bucket_find_expired(tier->bucket, &record) != HX_OK)
        return false;
    hx_status status = destroy(tier, record, false, hx_deadline_in_ms(CHANGE_MS), &(size_t){0});
    if (status != HX_OK)
        hx_log(HX_LOG_DEBUG, "an expired context is still in the bucket: %s", hx_last_error());
    free(record);
    return status == HX_OK;
}

void *hx_object_expirer_serve(void *argument)
{
    hx_object_tier *tier = argument;
    hx_lock_acquire(&tier->lock);
    while (tier->is_running) {
        hx_lock_release(&tier->lock);
        bool has_more = expire_one(tier);
        hx_lock_acquire(&tier->lock);
        if (!has_more && tier->is_running)
            hx_wait_queue_wait(&tier->expirer_wake, &tier->lock, hx_deadline_in_ms(EXPIRY_MS));
    }
    hx_lock_release(&tier->lock);
    return NULL;
}
