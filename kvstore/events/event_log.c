#include "kvstore/events/event_log.h"

#include "kvstore/events/private.h"
#include "kvstore/index/block.h"
#include "kvstore/index/index.h"

#include <string.h>

enum { MAX_STEPS = 2 * HX_MAX_CHANGES }; /* for one hold of the lock */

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

/* Depth first, so that a context's blocks stay together and a subtree is finished before anything else. */
static void look_at_children_next(hx_event_log *log, const hx_event_log_entry *entry)
{
    HX_LIST_EACH (link, &entry->children) {
        hx_link *pending = &HX_CONTAINER(link, hx_event_log_entry, sibling)->pending;
        hx_list_remove(pending);
        hx_list_insert_before(log->pending.next, pending);
    }
}

static void step(hx_event_log *log, hx_event_log_entry *entry, hx_changes *out)
{
    const hx_event_log_entry *parent = entry->parent;
    bool is_first = parent == log->root, reachable = is_first || (hx_event_log_told(log, parent) && !parent->leaving);
    uint8_t told = hx_event_log_told(log, entry), now = reachable ? tiers_of(log, entry->block) : 0;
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
    hx_list_remove(&entry->pending);
    if (now && (!told || entry->leaving))
        look_at_children_next(log, entry);
    entry->leaving = false;
    entry->told = now;
    entry->epoch = log->epoch;
    hx_event_log_tidy(log, entry);
}

bool hx_event_log_take(hx_event_log *log, hx_changes *changes_out)
{
    hx_lock_acquire(log->lock);
    uint64_t drives = hx_index_offline_epoch(log->index);
    changes_out->cleared = log->must_restart || drives != log->offline_epoch;
    changes_out->block_tokens = log->space ? log->space->spec.block_tokens : 1;
    changes_out->count = 0;
    log->must_restart = false;
    log->offline_epoch = drives;
    log->epoch += changes_out->cleared;
    if (changes_out->cleared && log->space)
        look_at_children_next(log, log->root);
    size_t most = HX_MIN(HX_MAX_CHANGES, HX_MAX_CHANGE_TOKENS / changes_out->block_tokens);
    for (size_t i = 0; i < MAX_STEPS && changes_out->count < most && !hx_list_empty(&log->pending); i++)
        step(log, HX_CONTAINER(log->pending.next, hx_event_log_entry, pending), changes_out);
    bool more = !hx_list_empty(&log->pending);
    hx_lock_release(log->lock);
    return more;
}

void hx_event_log_restart(hx_event_log *log)
{
    hx_lock_acquire(log->lock);
    log->must_restart = true;
    hx_lock_release(log->lock);
}
