#include "kvstore/events/event_log.h"

#include "kvstore/events/private.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/drive_health.h"

enum { MAX_STEPS = 2 * HX_MAX_CHANGES }; /* for one hold of the lock */

/* The tiers that could serve it now. The buffer that stands in for a DRAM tier that is off is not one. */
static uint8_t tiers_of(const hx_store *store, const hx_block *block)
{
    if (!block)
        return 0;
    unsigned tiers = block->segment && !hx_block_is_offline(store, block) ? 1U << HX_DISK : 0;
    for (hx_tier tier = HX_DEVICE; tier < HX_DISK; tier++)
        if (block->in[tier] && !block->in[tier]->load && (tier == HX_DEVICE || store->options.dram_bytes))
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
    uint8_t told = hx_event_log_told(log, entry), now = reachable ? tiers_of(log->store, entry->block) : 0;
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

/* A drive that is quarantined, or comes back, changes the state of its blocks without touching them. */
static uint64_t drive_states(const hx_disk *disk)
{
    uint64_t states = 0;
    for (uint32_t i = 0; disk && i < disk->drive_count; i++)
        if (hx_is_quarantined(&disk->drives[i].fault))
            states |= (uint64_t)(1 + disk->drives[i].reads_stalled) << 2 * i;
    return states;
}

bool hx_event_log_take(hx_event_log *log, hx_changes *changes_out)
{
    hx_store_lock(log->store);
    uint64_t drives = drive_states(log->store->disk);
    changes_out->cleared = log->must_restart || drives != log->drive_states;
    changes_out->block_tokens = log->space ? log->space->spec.block_tokens : 1;
    changes_out->count = 0;
    log->must_restart = false;
    log->drive_states = drives;
    log->epoch += changes_out->cleared;
    if (changes_out->cleared && log->space)
        look_at_children_next(log, log->root);
    size_t most = HX_MIN(HX_MAX_CHANGES, HX_MAX_CHANGE_TOKENS / changes_out->block_tokens);
    for (size_t i = 0; i < MAX_STEPS && changes_out->count < most && !hx_list_empty(&log->pending); i++)
        step(log, HX_CONTAINER(log->pending.next, hx_event_log_entry, pending), changes_out);
    bool more = !hx_list_empty(&log->pending);
    hx_store_unlock(log->store);
    return more;
}

void hx_event_log_restart(hx_event_log *log)
{
    hx_store_lock(log->store);
    log->must_restart = true;
    hx_store_unlock(log->store);
}

hx_event_log *hx_store_event_log(hx_store *store, size_t index)
{
    return &store->event_logs[index];
}
