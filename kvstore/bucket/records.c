#include "kvstore/bucket/records.h"

enum { ALIGNMENT = 8 };

hx_status hx_records_add(hx_buffer *records, hx_bucket_record_type type, const hx_digest_field *pieces, size_t count)
{
    hx_bucket_record header = {.type = type};
    for (size_t i = 0; i < count; i++)
        header.size += (uint32_t)pieces[i].size;
    HX_TRY(hx_buffer_append(records, &header, sizeof header));
    for (size_t i = 0; i < count; i++)
        HX_TRY(hx_buffer_append(records, pieces[i].bytes, pieces[i].size));
    return hx_buffer_append(records, NULL, hx_round_up(header.size, ALIGNMENT) - header.size);
}

const hx_bucket_record *hx_records_next(const void *records, size_t size, size_t *offset)
{
    const hx_bucket_record *record = (const void *)((const char *)records + *offset);
    if (size - *offset < sizeof *record || size - *offset - sizeof *record < hx_round_up(record->size, ALIGNMENT))
        return NULL;
    *offset += sizeof *record + hx_round_up(record->size, ALIGNMENT);
    return record;
}

hx_status hx_naming_record_add(hx_buffer *records, hx_naming_record fixed, const hx_namespace_spec *spec,
                               const hx_chain_source *source)
{
    fixed.fingerprint = spec->fingerprint;
    fixed.layers = spec->layers;
    fixed.kv_heads = spec->kv_heads;
    fixed.head_dim = spec->head_dim;
    fixed.block_tokens = spec->block_tokens;
    fixed.dtype = spec->dtype;
    fixed.latent_dim = spec->latent_dim;
    fixed.group_count = spec->groups.count;
    fixed.token_count = (uint32_t)source->token_count;
    fixed.salt_bytes = (uint32_t)source->salt_bytes;
    memcpy(fixed.tenant, spec->tenant, strlen(spec->tenant) + 1);
    hx_digest_field pieces[] = {{&fixed, sizeof fixed},
                                {spec->groups.items, spec->groups.count * sizeof(hx_group)},
                                {source->tokens, source->token_count * sizeof(uint32_t)},
                                {source->salt, source->salt_bytes}};
    return hx_records_add(records, HX_CHANGE_NAME, pieces, HX_COUNT(pieces));
}

hx_status hx_naming_record_check(const hx_naming_record *record, size_t size)
{
    if (size < sizeof *record || record->group_count > HX_MAX_GROUPS || record->token_count > HX_MAX_CONTEXT_TOKENS ||
        record->salt_bytes > HX_MAX_SALT_BYTES ||
        size != sizeof *record + record->group_count * sizeof(hx_group) + record->token_count * sizeof(uint32_t) +
                    record->salt_bytes ||
        record->tenant[HX_MAX_TENANT_BYTES] || record->name[HX_MAX_NAME_BYTES] ||
        record->namespace_name[HX_MAX_NAME_BYTES])
        return HX_CORRUPT;
    hx_namespace_spec spec = hx_naming_record_spec(record);
    return (!record->group_count || hx_groups_check(&spec.groups) == HX_OK) && hx_spec_check(&spec) == HX_OK
               ? HX_OK
               : HX_CORRUPT;
}

hx_namespace_spec hx_naming_record_spec(const hx_naming_record *record)
{
    hx_namespace_spec spec = {.fingerprint = record->fingerprint,
                              .layers = record->layers,
                              .kv_heads = record->kv_heads,
                              .head_dim = record->head_dim,
                              .block_tokens = record->block_tokens,
                              .dtype = (hx_dtype)record->dtype,
                              .latent_dim = record->latent_dim,
                              .groups.count = record->group_count};
    memcpy(spec.tenant, record->tenant, sizeof spec.tenant);
    memcpy(spec.groups.items, record + 1, record->group_count * sizeof(hx_group));
    return spec;
}

hx_chain_source hx_naming_record_source(const hx_naming_record *record)
{
    const uint32_t *tokens = (const void *)((const hx_group *)(record + 1) + record->group_count);
    return (hx_chain_source){tokens, record->token_count, tokens + record->token_count,
                             .salt_bytes = record->salt_bytes};
}
