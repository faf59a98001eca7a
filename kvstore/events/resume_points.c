#include "kvstore/events/resume_points.h"

#include "kvstore/index/block_table.h"

uint32_t hx_event_log_window_blocks(const hx_event_log *log)
{
    const hx_namespace_spec *spec = &log->space->spec;
    uint32_t tokens = 0;
    for (uint32_t i = 0; i < spec->groups.count; i++)
        tokens = HX_MAX(tokens, spec->groups.items[i].window_tokens);
    return (uint32_t)hx_div_up(tokens, spec->block_tokens);
}

hx_key hx_event_log_step_key(const hx_event_log *log, const hx_namespace_spec *group, const hx_block *block)
{
    uint32_t step_blocks = hx_spec_step_tokens(group) / group->block_tokens;
    hx_key own = hx_block_key(block);
    hx_key step = hx_key_in_group(&own, group->group, step_blocks - 1 - block->depth % step_blocks);
    return hx_key_in_group(&step, log->space->spec.group, 0);
}

/* Whether a group has its last `count` blocks up to an entry that ends a step. */
static bool has_last_blocks(const hx_event_log *log, const hx_event_log_entry *entry, uint32_t group, uint32_t count)
{
    const hx_namespace_spec *spec = &log->space->spec;
    uint32_t step_tokens = hx_spec_step_tokens(spec),
             step_blocks = step_tokens / spec->groups.items[group].block_tokens;
    for (uint32_t back = 0; back < count; back++) {
        for (uint32_t up = back && back % step_blocks == 0 ? step_tokens / spec->block_tokens : 0; entry && up; up--)
            entry = entry->parent;
        if (!entry)
            return false;
        hx_key step = hx_key_in_group(&entry->key, spec->group, 0);
        hx_key key = hx_key_in_group(&step, group, back % step_blocks);
        if (!hx_index_find(log->index, &key))
            return false;
    }
    return true;
}

bool hx_event_log_finds_resume_point(const hx_event_log *log, const hx_event_log_entry *entry)
{
    const hx_namespace_spec *spec = &log->space->spec;
    size_t tokens = ((size_t)entry->block->depth + 1) * spec->block_tokens, step_tokens = hx_spec_step_tokens(spec);
    if (tokens % step_tokens)
        return entry->leading_children > 0;
    for (uint32_t i = 0; i < spec->groups.count; i++) {
        const hx_group *group = &spec->groups.items[i];
        uint32_t count = entry->leading_children ? 0 : hx_group_needs(group, tokens).count;
        if (!has_last_blocks(log, entry, i, group->kind == HX_GROUP_FULL ? step_tokens / group->block_tokens : count))
            return false;
    }
    return true;
}
