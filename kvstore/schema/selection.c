#include "kvstore/schema/selection.h"

hx_selection hx_select_all(const hx_namespace_spec *spec, size_t first_token)
{
    hx_selection selection = {.first_token = (uint32_t)first_token};
    for (uint32_t i = 0; i < hx_spec_group_count(spec); i++) {
        hx_group group = hx_spec_group(spec, i);
        selection.groups[i] = (hx_selected_group){.on = true, .slice = {{0, group.layers}, {0, group.kv_heads}}};
    }
    return selection;
}

hx_range hx_selected_blocks(const hx_namespace_spec *spec, const hx_selection *selection, uint32_t group, size_t tokens)
{
    hx_group shape = hx_spec_group(spec, group);
    shape.kind = selection->ignores_kinds ? HX_GROUP_FULL : shape.kind;
    const hx_selected_group *own = &selection->groups[group];
    hx_range needed = hx_group_needs(&shape, tokens);
    uint32_t end = needed.first + needed.count;
    uint32_t left_out = own->on ? HX_MAX(selection->first_token, own->first_token) / shape.block_tokens : end;
    uint32_t first = HX_MIN(HX_MAX(needed.first, left_out), end);
    return (hx_range){first, end - first};
}

typedef struct resume_search {
    const hx_namespace_spec *spec;
    const hx_selection *selection;
    hx_has_block *has;
    void *context;
    size_t step_tokens;
    /* The search moves down, and each group's blocks from here up to its position are known to be there. */
    size_t checked[HX_MAX_GROUPS];
} resume_search;

/* `tokens`, or the end of the group's last whole step before a block that it lacks. */
static size_t reach_of_full(const resume_search *search, uint32_t group, size_t tokens)
{
    hx_range blocks = hx_selected_blocks(search->spec, search->selection, group, tokens);
    for (size_t depth = blocks.first; depth < blocks.first + blocks.count; depth++)
        if (!search->has(search->context, group, depth))
            return hx_round_down(depth * hx_spec_group(search->spec, group).block_tokens, search->step_tokens);
    return tokens;
}

/* The same from the last block back. Every position between that block and `tokens` needs it too. */
static size_t reach_of_sparse(resume_search *search, uint32_t group, size_t tokens)
{
    hx_range blocks = hx_selected_blocks(search->spec, search->selection, group, tokens);
    size_t *depth = &search->checked[group];
    for (*depth = HX_MIN(*depth, blocks.first + blocks.count); *depth > blocks.first;)
        if (!search->has(search->context, group, --*depth))
            return *depth * hx_spec_group(search->spec, group).block_tokens;
    return tokens;
}

hx_resume_point hx_find_resume_point(const hx_namespace_spec *spec, const hx_selection *selection, size_t limit_tokens,
                                     hx_has_block *has, void *context)
{
    resume_search search = {spec, selection, has, context, .step_tokens = hx_spec_step_tokens(spec)};
    size_t tokens = hx_round_down(limit_tokens, search.step_tokens);
    uint32_t count = hx_spec_group_count(spec);
    bool has_full = false;
    for (uint32_t group = 0; group < count; group++) {
        search.checked[group] = SIZE_MAX;
        if (selection->groups[group].on && hx_spec_group(spec, group).kind == HX_GROUP_FULL) {
            tokens = reach_of_full(&search, group, tokens);
            has_full = true;
        }
    }
    size_t full_tokens = tokens;
    for (uint32_t group = 0, agreed = 0; agreed < count; group = (group + 1) % count) {
        size_t reach =
            hx_spec_group(spec, group).kind == HX_GROUP_FULL ? tokens : reach_of_sparse(&search, group, tokens);
        agreed = reach == tokens ? agreed + 1 : 0;
        tokens = hx_round_down(reach, search.step_tokens);
    }
    return (hx_resume_point){tokens, has_full ? full_tokens : tokens};
}
