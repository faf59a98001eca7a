#include "client/layout.h"

#include "base/error.h"
#include "client/namespaces.h"
#include "client/sized_struct.h"
#include "rpc/dataplane/client/get_groups.h"

hx_status hx_transfer_read(const hx_client_transfer *theirs, hx_client_transfer *transfer_out)
{
    *transfer_out = (hx_client_transfer){0};
    if (theirs)
        HX_TRY(hx_sized_struct_read(theirs, transfer_out, sizeof *transfer_out));
    if (transfer_out->group_count > (transfer_out->groups ? HX_MAX_GROUPS : 0))
        return HX_FAIL(HX_INVALID, "the transfer's groups are NULL, or more than %d", HX_MAX_GROUPS);
    return HX_OK;
}

Helixkv__V1__Part *hx_transfer_part(const hx_client_transfer *transfer, hx_part_message *message)
{
    Helixkv__V1__Part *part = &message->whole;
    helixkv__v1__part__init(part);
    part->first_block = transfer->first_block;
    part->blocks = transfer->blocks;
    part->first_layer = transfer->first_layer;
    part->layers = transfer->layers;
    part->first_head = transfer->first_head;
    part->heads = transfer->heads;
    for (size_t i = 0; i < transfer->group_count; i++) {
        const hx_client_group_part *given = &transfer->groups[i];
        Helixkv__V1__GroupPart *listed = hx_part_add_group(message, given->group);
        listed->first_layer = given->first_layer;
        listed->layers = given->layers;
        listed->first_head = given->first_head;
        listed->heads = given->heads;
        listed->first_token = given->first_token;
    }
    return part;
}

/* A chunked window is the only kind that can need more blocks at an earlier position. */
static uint64_t most_blocks(const hx_group *group, const hx_kv_parts *parts, uint32_t number)
{
    if (!group->chunked)
        return parts->groups[number].blocks.count;
    uint64_t first_token = HX_MAX(parts->selection.first_token, parts->selection.groups[number].first_token);
    uint64_t available = parts->end_tokens - HX_MIN(first_token, parts->end_tokens);
    return hx_div_up(HX_MIN(available, group->window_tokens), group->block_tokens);
}

void hx_layout_describe(const hx_namespace_spec *spec, const hx_kv_parts *parts, hx_client_layout *layout_out)
{
    *layout_out = (hx_client_layout){sizeof *layout_out, parts->end_tokens, .group_count = spec->groups.count};
    for (uint32_t group = 0; group < spec->groups.count; group++) {
        const hx_kv_part *part = &parts->groups[group];
        if (!parts->selection.groups[group].on)
            continue;
        layout_out->groups[group] =
            (hx_client_group_layout){.offset = layout_out->bytes,
                                     .bytes = hx_part_bytes(part),
                                     .first_block = part->blocks.first,
                                     .blocks = part->blocks.count,
                                     .row_bytes = part->row_bytes,
                                     .first_layer = hx_groups_first_layer(spec, group) + part->slice.layers.first,
                                     .layers = part->slice.layers.count};
        layout_out->bytes += hx_part_bytes(part);
        layout_out->max_bytes += most_blocks(&spec->groups.items[group], parts, group) * part->block_bytes;
    }
}

hx_status hx_client_layout_of(const hx_client_namespace *space, uint64_t tokens, const hx_client_transfer *part,
                              hx_client_layout *layout_out)
{
    hx_namespace_spec spec;
    hx_client_transfer chosen;
    HX_TRY(hx_sized_struct_check(layout_out));
    HX_TRY(hx_namespace_to_spec(space, &spec));
    HX_TRY(hx_transfer_read(part, &chosen));
    if (tokens > HX_MAX_CONTEXT_TOKENS)
        return HX_FAIL(HX_INVALID, "a chain has at most %zu tokens", HX_MAX_CONTEXT_TOKENS);
    if (!hx_spec_has_groups(&spec))
        spec.groups = (hx_group_list){1, {hx_spec_group(&spec, 0)}};
    hx_part_message message;
    hx_kv_parts parts;
    HX_TRY(hx_parts_select(&spec, tokens, hx_transfer_part(&chosen, &message), &parts));
    hx_client_layout layout;
    hx_layout_describe(&spec, &parts, &layout);
    hx_sized_struct_write(&layout, sizeof layout, layout_out);
    return HX_OK;
}
