#include "kvstore/schema/step.h"

hx_step_layout hx_step_layout_of(const hx_namespace_spec *spec)
{
    hx_step_layout layout = {0};
    uint32_t step_tokens = hx_spec_step_tokens(spec);
    for (uint32_t group = 0; group < hx_spec_group_count(spec); group++) {
        layout.groups[group] = (hx_range){layout.blocks, step_tokens / hx_spec_group(spec, group).block_tokens};
        layout.blocks += layout.groups[group].count;
    }
    return layout;
}

hx_key hx_step_block_key(const hx_namespace_spec *spec, const hx_key *step_key, uint32_t later_blocks)
{
    return hx_spec_has_groups(spec) ? hx_key_in_group(step_key, spec->group, later_blocks) : *step_key;
}

hx_tier hx_step_tiers_find(const hx_step_tiers *table, uint32_t group, size_t depth)
{
    hx_range own = table->layout.groups[group];
    size_t step = depth / own.count - table->steps.first;
    assert(step < table->steps.count);
    int found = table->tiers[step * table->layout.blocks + own.first + depth % own.count];
    return found ? (hx_tier)HX_MIN(found - 1, HX_DISK) : HX_TIERS;
}
