#include "rpc/dataplane/part.h"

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

hx_status hx_parts_read(const hx_chain *chain, const Helixkv__V1__Part *given, hx_kv_parts *parts_out)
{
    static const Helixkv__V1__Part whole = HELIXKV__V1__PART__INIT;
    given = given ? given : &whole;
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    uint64_t step_tokens = hx_spec_step_tokens(spec), steps = hx_chain_whole_tokens(chain) / step_tokens;
    uint64_t first = HX_MIN(given->first_block, steps), count = given->blocks ? given->blocks : UINT64_MAX;
    parts_out->selection = (hx_selection){.first_token = (uint32_t)(first * step_tokens)};
    HX_TRY(select_groups(spec, given, &parts_out->selection));
    hx_parts_end_at(chain, (first + HX_MIN(count, steps - first)) * step_tokens, parts_out);
    return HX_OK;
}

void hx_parts_end_at(const hx_chain *chain, size_t end_tokens, hx_kv_parts *parts)
{
    parts->end_tokens = end_tokens;
    parts->total_bytes = parts->selected = 0;
    for (uint32_t group = 0; group < hx_spec_group_count(hx_chain_spec(chain)); group++) {
        const hx_namespace_spec *spec = hx_chain_spec(hx_chain_group(chain, group));
        const hx_selected_group *own = &parts->selection.groups[group];
        hx_kv_part part = {hx_selected_blocks(spec, &parts->selection, group, end_tokens), own->slice,
                           own->slice.heads.count * hx_spec_head_bytes(spec), hx_slice_bytes(spec, &own->slice)};
        parts->groups[group] = own->on ? part : (hx_kv_part){0};
        parts->selected += own->on;
        parts->total_bytes += (uint64_t)part.blocks.count * part.block_bytes;
    }
}

void hx_get_start_init(hx_get_start_message *message, const hx_namespace_spec *spec)
{
    helixkv__v1__get_start__init(&message->whole);
    message->whole.spec = hx_spec_describe(spec, &message->spec);
}

void hx_get_start_list_groups(hx_get_start_message *message, const hx_namespace_spec *spec, const hx_kv_parts *parts)
{
    message->whole.matched_tokens = parts->end_tokens - parts->selection.first_token;
    message->whole.groups = message->list;
    for (uint32_t group = 0; group < spec->groups.count; group++) {
        if (!parts->selection.groups[group].on)
            continue;
        Helixkv__V1__GroupBlocks *listed = message->list[message->whole.n_groups++] = &message->groups[group];
        helixkv__v1__group_blocks__init(listed);
        listed->group = group;
        listed->first_block = parts->groups[group].blocks.first;
        listed->blocks = parts->groups[group].blocks.count;
        listed->layers = parts->groups[group].slice.layers.count;
        listed->row_bytes = parts->groups[group].row_bytes;
    }
}
