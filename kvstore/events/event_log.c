#include "kvstore/events/event_log.h"

#include "kvstore/events/private.h"
#include "kvstore/events/resume_points.h"
#include "kvstore/index/block.h"
#include "kvstore/index/index.h"

#include <assert.h>
#include <string.h>

enum { MAX_STEPS = 2 * HX_MAX_CHANGES, CHILDREN_A_STEP = 4 };

/* The tiers that could serve it now. The buffer that stands in for a DRAM tier that is off is not one. */
static uint8_t tiers_of(const hx_event_log *log, const hx_block *block)
{
    if (!block)
        return 0;
    unsigned tiers = hx_block_segment(block) && !hx_block_is_offline(log->index, block) ? 1U << HX_DISK : 0;
    for (hx_tier tier = HX_DEVICE; tier < HX_DISK; tier++)
        if (hx_block_in(block, tier) && !hx_block_in(block, tier)->load &&
            (tier == HX_DEVICE || log->options->dram_bytes))
            tiers |= 1U << tier;
    return (uint8_t)tiers;
}

static void look_at_next(hx_event_log *log, hx_event_log_entry *entry)
{
    hx_list_remove(&entry->pending);
    hx_list_insert_before(log->pending.next, &entry->pending);
}

/* Depth first, so that a context's blocks stay together and a subtree is finished before anything else. A block may
 * have millions of children, so they go a few at a time. Each goes to the back of the list, and so none is missed,
 * whichever come and go meanwhile. */
static void visit_some_children(hx_event_log *log, hx_event_log_entry *entry)
{
    entry->unvisited = HX_MIN(entry->unvisited, entry->child_count);
    for (int i = 0; i < CHILDREN_A_STEP && entry->unvisited; i++, entry->unvisited--) {
        hx_event_log_entry *child = HX_CONTAINER(entry->children.next, hx_event_log_entry, sibling);
        hx_list_remove(&child->sibling);
        hx_list_insert_before(&entry->children, &child->sibling);
        look_at_next(log, child);
        hx_event_log_look_again(log, child, entry->window_blocks_below);
    }
    entry->window_blocks_below = entry->unvisited ? entry->window_blocks_below : 0;
}

/* The entry is the first that is pending. */
static void look_at_children_next(hx_event_log *log, hx_event_log_entry *entry)
{
    entry->unvisited = entry->child_count;
    visit_some_children(log, entry);
}

static void step(hx_event_log *log, hx_event_log_entry *entry, hx_changes *out)
{
    if (entry->unvisited) {
        visit_some_children(log, entry);
        return;
    }
    if (entry == log->root) {
        hx_list_remove(&entry->pending);
        return;
    }
    if (entry->window_blocks) { /* the children first, as their resume points decide whether it leads to one */
        entry->window_blocks_below = entry->window_blocks - 1;
        entry->window_blocks = 0;
        look_at_children_next(log, entry);
        return;
    }
    hx_event_log_entry *parent = entry->parent;
    assert(log->space); /* nothing is pending without one */
    bool has_groups = hx_spec_has_groups(&log->space->spec);
    if (has_groups && hx_event_log_set_leads(entry, entry->block && hx_event_log_finds_resume_point(log, entry)) &&
        entry->leads) { /* the parent first, since that may be told of only now */
        look_at_next(log, parent);
        return;
    }
    if (has_groups && !entry->leads && parent->leads && !parent->leading_children)
        hx_event_log_look_again(log, parent, 0);
    bool is_first = parent == log->root, reachable = is_first || (hx_event_log_told(log, parent) && !parent->leaving);
    uint8_t told = hx_event_log_told(log, entry);
    uint8_t now = reachable && (entry->leads || !has_groups) ? tiers_of(log, entry->block) : 0;
    if (told && !now && !entry->leaving) {
        entry->leaving = true;
        look_at_children_next(log, entry);
        return;
    }
    if (now != told) {
        memcpy(out->tokens + out->count * out->block_tokens, entry->tokens, out->block_tokens * sizeof(uint32_t));
        out->items[out->count++] =
            (hx_change){hx_key_prefix(&entry->key), hx_key_prefix(&parent->key), is_first, now & ~told, told & ~now};
    }
    if (now && (!told || entry->leaving))
        look_at_children_next(log, entry);
    if (!entry->unvisited)
        hx_list_remove(&entry->pending);
    entry->leaving = false;
    entry->told = now;
    entry->epoch = log->epoch;
    hx_event_log_tidy(log, entry);
}

bool hx_event_log_take(hx_event_log *log, hx_changes *changes_out)
{
    hx_lock_acquire(log->lock);
    if (log->tree) /* which only this thread frees */
        hx_key_table_back(&log->tree->entries, log->lock);
    uint64_t drives = hx_index_offline_epoch(log->index);
    changes_out->cleared = log->must_restart || drives != log->offline_epoch;
    changes_out->block_tokens = log->space ? log->space->spec.block_tokens : 1;
    changes_out->count = 0;
    log->must_restart = false;
    log->offline_epoch = drives;
    log->epoch += changes_out->cleared;
    if (changes_out->cleared && log->space) {
        look_at_next(log, log->root);
        look_at_children_next(log, log->root);
    }
    size_t most = HX_MIN(HX_MAX_CHANGES, HX_MAX_CHANGE_TOKENS / changes_out->block_tokens);
    for (size_t i = 0;
         i < MAX_STEPS && changes_out->count < most && !log->must_restart && !hx_list_empty(&log->pending); i++) {
        step(log, HX_CONTAINER(log->pending.next, hx_event_log_entry, pending), changes_out);
        hx_lock_yield(log->lock);
    }
    bool more = log->must_restart || !hx_list_empty(&log->pending);
    hx_event_tree *retired = log->retired;
    log->retired = NULL;
    hx_lock_release(log->lock);
    hx_event_trees_free(retired);
    return more;
}

void hx_event_log_restart(hx_event_log *log)
{
    hx_lock_acquire(log->lock);
    log->must_restart = true;
    hx_lock_release(log->lock);
}
