#include "kvstore/bucket/names.h"

#include "base/size.h"
#include "kvstore/bucket/private.h"

#include <stdlib.h>

static bool has_expired(const hx_naming_record *record)
{
    return record->expires_unix_ms && record->expires_unix_ms <= hx_unix_ms();
}

static bool is_being_deleted(const hx_bucket *bucket, const hx_naming_record *context)
{
    HX_LIST_EACH (link, &bucket->changes) {
        const hx_bucket_record *record = HX_CONTAINER(link, hx_log_change, link)->record.bytes;
        if (record->type == HX_CHANGE_UNNAME && hx_unnaming_matches((const void *)record->payload, context))
            return true;
    }
    return false;
}

void hx_bucket_list_contexts(hx_bucket *bucket, const char *tenant, const char *after, hx_context_visitor *visit,
                             void *context)
{
    hx_lock_acquire(&bucket->lock);
    const hx_bucket_catalog *catalog = bucket->catalog;
    for (size_t i = hx_bucket_context_place(catalog, tenant, after); i < hx_bucket_context_count(catalog); i++) {
        const hx_bucket_context *found = hx_bucket_context_at(catalog, i);
        if (strcmp(found->record->tenant, tenant) != 0)
            break;
        if (strcmp(found->record->name, after) != 0 && !has_expired(found->record) &&
            !is_being_deleted(bucket, found->record) && !visit(context, found->record, found->bytes))
            break;
    }
    hx_lock_release(&bucket->lock);
}

static hx_status copy_record(const hx_bucket_context *found, hx_naming_record **record_out)
{
    if (!(*record_out = malloc(found->record_bytes)))
        return HX_OUT_OF_MEMORY();
    memcpy(*record_out, found->record, found->record_bytes);
    return HX_OK;
}

hx_status hx_bucket_find_context(hx_bucket *bucket, const char *tenant, const char *name, hx_naming_record **record_out)
{
    hx_lock_acquire(&bucket->lock);
    const hx_bucket_context *found = hx_bucket_context_find(bucket->catalog, tenant, name);
    hx_status status = !bucket->confirmed ? hx_bucket_fail_away(bucket)
                       : !found || has_expired(found->record) || is_being_deleted(bucket, found->record)
                           ? HX_FAIL(HX_NOT_FOUND, "there is no context '%s'; see `helixkv context list`", name)
                           : copy_record(found, record_out);
    hx_lock_release(&bucket->lock);
    return status;
}

hx_status hx_bucket_find_expired(hx_bucket *bucket, hx_naming_record **record_out)
{
    hx_status status = HX_NOT_FOUND;
    hx_lock_acquire(&bucket->lock);
    for (size_t i = 0; status == HX_NOT_FOUND && i < hx_bucket_context_count(bucket->catalog); i++) {
        const hx_bucket_context *found = hx_bucket_context_at(bucket->catalog, i);
        if (has_expired(found->record) && !is_being_deleted(bucket, found->record))
            status = copy_record(found, record_out);
    }
    hx_lock_release(&bucket->lock);
    return status;
}

/* 0 is no limit of its own. */
static uint64_t tenant_limit(const hx_bucket *bucket)
{
    uint32_t tenants = bucket->setup.options->quota_count;
    return tenants > 1 ? bucket->limits.pinned_bytes / tenants : 0;
}

hx_status hx_bucket_check_room(hx_bucket *bucket, uint64_t added_bytes, size_t token_count)
{
    const hx_bucket_limits *limits = &bucket->limits;
    hx_lock_acquire(&bucket->lock);
    uint64_t room = limits->pinned_bytes - HX_MIN(bucket->catalog->pinned_bytes, limits->pinned_bytes);
    hx_lock_release(&bucket->lock);
    if (added_bytes > room || (tenant_limit(bucket) && added_bytes > tenant_limit(bucket)))
        return HX_FAIL(HX_NO_SPACE,
                       "the bucket has no room for %s more of named contexts; raise --object-budget, or "
                       "delete one",
                       hx_size_format(added_bytes).text);
    if (token_count * sizeof(uint32_t) > limits->context_record_bytes)
        return HX_FAIL(HX_NO_SPACE, "named contexts' tokens may take %s of the bucket; raise --object-budget",
                       hx_size_format(limits->context_record_bytes).text);
    return HX_OK;
}

hx_status hx_bucket_name(hx_bucket *bucket, hx_naming_record fixed, const hx_namespace_spec *spec,
                         const hx_chain_source *source, int64_t deadline_ns)
{
    fixed.id = hx_bucket_random_id();
    fixed.most_bytes = bucket->limits.pinned_bytes;
    fixed.most_tenant_bytes = tenant_limit(bucket);
    fixed.most_record_bytes = bucket->limits.context_record_bytes;
    hx_buffer record = {0};
    hx_status status = hx_naming_record_add(&record, fixed, spec, source);
    if (status == HX_OK)
        return hx_log_append(bucket, record, deadline_ns);
    free(record.bytes);
    return status;
}

hx_status hx_bucket_unname(hx_bucket *bucket, const char *tenant, const char *name, uint64_t id, bool deletes_blocks)
{
    hx_unnaming_record fixed = {.id = id, .before_unix_ms = hx_unix_ms(), .deletes_blocks = deletes_blocks};
    snprintf(fixed.tenant, sizeof fixed.tenant, "%s", tenant);
    snprintf(fixed.name, sizeof fixed.name, "%s", name);
    hx_buffer record = {0};
    hx_status status = hx_records_add(&record, HX_CHANGE_UNNAME, &(hx_digest_field){&fixed, sizeof fixed}, 1);
    if (status == HX_OK)
        return hx_log_append_delete(bucket, record);
    free(record.bytes);
    return status;
}
