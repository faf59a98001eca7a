#include "rpc/dataplane/client/get_groups.h"

#include "base/error.h"

hx_status hx_get_groups_settle(hx_get_groups *groups, const Helixkv__V1__Part *asked, uint64_t matched_tokens)
{
    HX_TRY(hx_parts_select(&groups->spec, HX_MAX_CONTEXT_TOKENS, asked, &groups->parts));
    if (matched_tokens > hx_get_groups_matched_tokens(groups) || matched_tokens % hx_spec_step_tokens(&groups->spec))
        return HX_FAIL(HX_IO, "the server's match is no resume point within the get");
    hx_parts_end_at(&groups->spec, groups->parts.selection.first_token + matched_tokens, &groups->parts);
    return HX_OK;
}

uint64_t hx_get_groups_matched_tokens(const hx_get_groups *groups)
{
    return groups->parts.end_tokens - groups->parts.selection.first_token;
}

uint32_t hx_groups_first_layer(const hx_namespace_spec *spec, uint32_t group)
{
    uint32_t layers = 0;
    for (uint32_t i = 0; i < group; i++)
        layers += spec->groups.items[i].layers;
    return layers;
}

hx_group_layer hx_get_groups_layer(const hx_get_groups *groups, uint64_t nth)
{
    uint64_t offset = 0;
    for (uint32_t group = 0; group < groups->spec.groups.count; group++) {
        const hx_kv_part *part = &groups->parts.groups[group];
        uint64_t layer_bytes = (uint64_t)part->blocks.count * part->row_bytes;
        if (nth < part->slice.layers.count)
            return (hx_group_layer){group, part->slice.layers.first + (uint32_t)nth, offset + nth * layer_bytes,
                                    offset + (nth + 1) * layer_bytes};
        nth -= part->slice.layers.count;
        offset += hx_part_bytes(part);
    }
    return (hx_group_layer){groups->spec.groups.count, 0, offset, offset};
}

uint64_t hx_get_groups_from_layer(const hx_get_groups *groups, uint64_t nth, hx_kv_parts *rest_out)
{
    hx_group_layer next = hx_get_groups_layer(groups, nth);
    *rest_out = groups->parts;
    for (uint32_t group = 0; group < next.group; group++)
        rest_out->selection.groups[group].on = false;
    if (next.group < groups->spec.groups.count) {
        hx_range *layers = &rest_out->selection.groups[next.group].slice.layers;
        *layers = (hx_range){next.layer, layers->first + layers->count - next.layer};
    }
    hx_parts_end_at(&groups->spec, rest_out->end_tokens, rest_out);
    return next.start;
}

uint64_t hx_get_groups_from_byte(const hx_get_groups *groups, uint64_t offset, hx_kv_parts *rest_out)
{
    *rest_out = groups->parts;
    for (uint32_t group = 0; group < groups->spec.groups.count; group++) {
        const hx_kv_part *part = &groups->parts.groups[group];
        if (offset < hx_part_bytes(part)) {
            uint32_t block = part->blocks.first + (uint32_t)(offset / part->block_bytes);
            rest_out->selection.groups[group].first_token = block * groups->spec.groups.items[group].block_tokens;
            break;
        }
        offset -= hx_part_bytes(part);
        rest_out->selection.groups[group].on = false;
    }
    hx_parts_end_at(&groups->spec, rest_out->end_tokens, rest_out);
    return groups->parts.total_bytes - rest_out->total_bytes;
}
