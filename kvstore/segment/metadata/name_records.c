#include "kvstore/segment/metadata/name_records.h"

#include <string.h>

size_t hx_name_records(const hx_name *name, bool exists, hx_record records_out[HX_MAX_NAME_RECORDS])
{
    const hx_namespace_spec *spec = &name->space->spec;
    size_t count = 0;
    for (; exists && count < spec->groups.count; count++)
        records_out[count] = (hx_record){.type = HX_RECORD_GROUP, .group = spec->groups.items[count]};
    hx_name_record own = {spec->fingerprint,
                          spec->layers,
                          spec->kv_heads,
                          spec->head_dim,
                          spec->block_tokens,
                          spec->dtype,
                          spec->latent_dim,
                          "",
                          ""};
    if (hx_spec_has_groups(spec))
        own = (hx_name_record){spec->fingerprint, .layers = spec->groups.count};
    memcpy(own.tenant, spec->tenant, strlen(spec->tenant));
    memcpy(own.name, name->text, strlen(name->text));
    records_out[count] = (hx_record){.type = exists ? HX_RECORD_NAME : HX_RECORD_NAME_DELETED, .name = own};
    return count + 1;
}

hx_name *hx_name_of_record(const hx_names *names, const hx_name_record *record)
{
    hx_name_record own = *record;
    own.name[HX_MAX_NAME_BYTES] = own.tenant[HX_MAX_TENANT_BYTES] = '\0';
    hx_name *entry;
    return hx_names_find(names, own.tenant, own.name, &entry) == HX_OK ? entry : NULL;
}

static hx_status apply_name(const hx_group_list *groups, const hx_record *record, hx_names *names)
{
    hx_name_record own = record->name;
    hx_namespace_spec spec = {.fingerprint = own.fingerprint,
                              .layers = own.layers,
                              .kv_heads = own.kv_heads,
                              .head_dim = own.head_dim,
                              .block_tokens = own.block_tokens,
                              .dtype = (hx_dtype)own.dtype,
                              .latent_dim = own.latent_dim};
    memcpy(spec.tenant, own.tenant, HX_MAX_TENANT_BYTES);
    own.name[HX_MAX_NAME_BYTES] = '\0';
    hx_name *entry = hx_name_of_record(names, &own);
    if (entry) /* the last record wins */
        hx_names_remove(names, entry);
    if (record->type != HX_RECORD_NAME ||
        (!own.dtype && (own.layers != groups->count || hx_spec_set_groups(&spec, groups) != HX_OK)))
        return HX_OK;
    hx_status status = hx_names_add(names, own.name, &spec, &entry);
    return status == HX_NO_MEMORY ? status : HX_OK;
}

hx_status hx_name_reader_apply(hx_name_reader *reader, const hx_record *record, hx_names *names)
{
    hx_group_list *groups = &reader->groups;
    if (record->sequence != reader->last_sequence + 1)
        groups->count = 0;
    reader->last_sequence = record->sequence;
    if (record->type == HX_RECORD_GROUP) {
        if (groups->count < HX_MAX_GROUPS)
            groups->items[groups->count++] = record->group;
        return HX_OK;
    }
    hx_status status = apply_name(groups, record, names);
    groups->count = 0;
    return status;
}
