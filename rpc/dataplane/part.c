#include "rpc/dataplane/part.h"

#include "base/error.h"

/* A call on a pool's shard sees one group, as if it were the only one, and may be about any of its blocks. */
static hx_status read_lone_group(const hx_chain *chain, const Helixkv__V1__Part *given, hx_kv_parts *parts_out)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain), alone = {.groups = {1, {hx_spec_group(spec, spec->group)}}};
    HX_TRY(hx_parts_select(&alone, hx_chain_whole_tokens(chain), given, parts_out));
    hx_selection selection = {.first_token = parts_out->selection.first_token, .ignores_kinds = true};
    selection.groups[spec->group] = parts_out->selection.groups[0];
    parts_out->selection = selection;
    hx_parts_end_at(spec, parts_out->end_tokens, parts_out);
    return HX_OK;
}

hx_status hx_parts_read(const hx_chain *chain, const Helixkv__V1__Part *given, hx_kv_parts *parts_out)
{
    if (hx_spec_has_groups(hx_chain_spec(chain)) && !hx_chain_spans_groups(chain))
        return read_lone_group(chain, given, parts_out);
    return hx_parts_select(hx_chain_spec(chain), hx_chain_whole_tokens(chain), given, parts_out);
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
