#include "rpc/dataplane/schema/parts.h"

#include "base/error.h"

static hx_status read_range(const char *what, uint32_t first, uint32_t count, uint32_t total, hx_range *range_out)
{
    if (first >= total || count > total - first)
        return HX_FAIL(HX_INVALID, "the part goes past the namespace's %u %s, which count from 0", total, what);
    *range_out = (hx_range){first, count ? count : total - first};
    return HX_OK;
}

static hx_status select_group(const hx_namespace_spec *spec, const Helixkv__V1__GroupPart *given,
                              hx_selection *selection)
{
    if (given->group >= hx_spec_group_count(spec))
        return HX_FAIL(HX_INVALID, "the part names group %u, but the namespace has %u, which count from 0",
                       given->group, hx_spec_group_count(spec));
    hx_group group = hx_spec_group(spec, given->group);
    if (given->first_token % group.block_tokens)
        return HX_FAIL(HX_INVALID, "the part's first_token in group %u must be a multiple of its block of %u tokens",
                       given->group, group.block_tokens);
    hx_selected_group *own = &selection->groups[given->group];
    *own = (hx_selected_group){.on = true, .first_token = (uint32_t)HX_MIN(given->first_token, UINT32_MAX)};
    hx_status status = read_range("layers", given->first_layer, given->layers, group.layers, &own->slice.layers);
    if (status == HX_OK)
        status = read_range("KV heads", given->first_head, given->heads, group.kv_heads, &own->slice.heads);
    return status == HX_OK || !hx_spec_has_groups(spec)
               ? status
               : HX_FAIL(status, "group %u: %s", given->group, hx_last_error());
}

static hx_status select_groups(const hx_namespace_spec *spec, const Helixkv__V1__Part *given, hx_selection *selection)
{
    bool sliced = given->first_layer || given->layers || given->first_head || given->heads;
    if (given->n_groups && !hx_spec_has_groups(spec) && given->groups[0]->first_token)
        return HX_FAIL(HX_INVALID, "the namespace has one geometry; set the part's first_block, and no first_token");
    if (sliced && (given->n_groups || hx_spec_group_count(spec) > 1))
        return HX_FAIL(HX_INVALID, "with layer groups, choose layers and heads only in the part's groups");
    Helixkv__V1__GroupPart each = HELIXKV__V1__GROUP_PART__INIT;
    each.first_layer = given->first_layer;
    each.layers = given->layers;
    each.first_head = given->first_head;
    each.heads = given->heads;
    for (; !given->n_groups && each.group < hx_spec_group_count(spec); each.group++)
        HX_TRY(select_group(spec, &each, selection));
    for (size_t i = 0; i < given->n_groups; i++) {
        if (i && given->groups[i]->group <= given->groups[i - 1]->group)
            return HX_FAIL(HX_INVALID, "a part's groups must be in rising order, and each at most once");
        HX_TRY(select_group(spec, given->groups[i], selection));
    }
    return HX_OK;
}

hx_status hx_parts_select(const hx_namespace_spec *spec, uint64_t tokens, const Helixkv__V1__Part *given,
                          hx_kv_parts *parts_out)
{
    static const Helixkv__V1__Part whole = HELIXKV__V1__PART__INIT;
    given = given ? given : &whole;
    uint64_t step_tokens = hx_spec_step_tokens(spec), steps = tokens / step_tokens;
    uint64_t first = HX_MIN(given->first_block, steps), count = given->blocks ? given->blocks : UINT64_MAX;
    parts_out->selection = (hx_selection){.first_token = (uint32_t)(first * step_tokens)};
    HX_TRY(select_groups(spec, given, &parts_out->selection));
    hx_parts_end_at(spec, (first + HX_MIN(count, steps - first)) * step_tokens, parts_out);
    return HX_OK;
}

void hx_parts_end_at(const hx_namespace_spec *spec, size_t end_tokens, hx_kv_parts *parts)
{
    parts->end_tokens = end_tokens;
    parts->total_bytes = parts->selected = 0;
    for (uint32_t group = 0; group < hx_spec_group_count(spec); group++) {
        const hx_selected_group *own = &parts->selection.groups[group];
        hx_group shape = hx_spec_group(spec, group);
        size_t row_bytes = own->slice.heads.count * hx_group_head_bytes(&shape);
        hx_kv_part part = {hx_selected_blocks(spec, &parts->selection, group, end_tokens), own->slice, row_bytes,
                           own->slice.layers.count * row_bytes};
        parts->groups[group] = own->on ? part : (hx_kv_part){0};
        parts->selected += own->on;
        parts->total_bytes += hx_part_bytes(&parts->groups[group]);
    }
}

Helixkv__V1__GroupPart *hx_part_add_group(hx_part_message *message, uint32_t group)
{
    size_t nth = message->whole.n_groups++;
    message->whole.groups = message->list;
    helixkv__v1__group_part__init(message->list[nth] = &message->groups[nth]);
    message->groups[nth].group = group;
    return &message->groups[nth];
}

Helixkv__V1__Part *hx_parts_describe(const hx_namespace_spec *spec, const hx_kv_parts *parts, hx_part_message *message)
{
    const hx_selection *selection = &parts->selection;
    Helixkv__V1__Part *part = &message->whole;
    helixkv__v1__part__init(part);
    part->blocks = (parts->end_tokens - selection->first_token) / hx_spec_step_tokens(spec);
    /* A count of 0 would be all of them. */
    part->first_block = part->blocks ? selection->first_token / hx_spec_step_tokens(spec) : UINT64_MAX;
    for (uint32_t group = 0; group < spec->groups.count; group++) {
        const hx_selected_group *own = &selection->groups[group];
        if (!own->on)
            continue;
        Helixkv__V1__GroupPart *listed = hx_part_add_group(message, group);
        listed->first_layer = own->slice.layers.first;
        listed->layers = own->slice.layers.count;
        listed->first_head = own->slice.heads.first;
        listed->heads = own->slice.heads.count;
        listed->first_token = own->first_token;
    }
    return part;
}
