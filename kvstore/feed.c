#include "kvstore/feed.h"

#include "kvstore/disk.h"
#include "kvstore/drive_health.h"
#include "kvstore/feed_state.h"

enum { MAX_STEPS = 2 * HX_MAX_CHANGES }; /* for one hold of the lock */

/* The tiers that could serve it now. The buffer that stands in for a DRAM tier that is off is not one. */
static uint8_t levels_of(const hx_store *store, const hx_block *block)
{
    if (!block)
        return 0;
    unsigned levels = block->run && !hx_block_is_out_of_reach(store, block) ? 1U << HX_DISK : 0;
    for (hx_level level = HX_DEVICE; level < HX_DISK; level++)
        if (block->in[level] && !block->in[level]->load && (level == HX_DEVICE || store->options.dram_bytes))
            levels |= 1U << level;
    return (uint8_t)levels;
}

/* Depth first, so that a context's blocks stay together and a subtree is finished before anything else. */
static void look_at_children_next(hx_feed *feed, const hx_feed_entry *entry)
{
    HX_LIST_EACH (link, &entry->children) {
        hx_link *pending = &HX_CONTAINER(link, hx_feed_entry, sibling)->pending;
        hx_list_remove(pending);
        hx_list_insert_before(feed->pending.next, pending);
    }
}

static void step(hx_feed *feed, hx_feed_entry *entry, hx_changes *out)
{
    const hx_feed_entry *parent = entry->parent;
    bool is_first = parent == feed->root, reachable = is_first || (hx_feed_told(feed, parent) && !parent->leaving);
    uint8_t told = hx_feed_told(feed, entry), now = reachable ? levels_of(feed->store, entry->block) : 0;
    if (told && !now && !entry->leaving) {
        entry->leaving = true;
        look_at_children_next(feed, entry);
        return;
    }
    if (now != told) {
        memcpy(out->tokens + out->count * out->block_tokens, entry->tokens, out->block_tokens * sizeof(uint32_t));
        out->items[out->count++] =
            (hx_change){hx_key_prefix(&entry->key), hx_key_prefix(&parent->key), is_first, now & ~told, told & ~now};
    }
    hx_list_remove(&entry->pending);
    if (now && (!told || entry->leaving))
        look_at_children_next(feed, entry);
    entry->leaving = false;
    entry->told = now;
    entry->epoch = feed->epoch;
    hx_feed_tidy(feed, entry);
}

/* A drive that is set aside, or comes back, changes the state of its blocks without touching them. */
static uint64_t drive_states(const hx_disk *disk)
{
    uint64_t states = 0;
    for (uint32_t i = 0; disk && i < disk->drive_count; i++)
        if (hx_is_ailing(&disk->drives[i].ailment))
            states |= (uint64_t)(1 + disk->drives[i].reads_stalled) << 2 * i;
    return states;
}

bool hx_feed_take(hx_feed *feed, hx_changes *changes_out)
{
    hx_store_lock(feed->store);
    uint64_t drives = drive_states(feed->store->disk);
    changes_out->cleared = feed->must_restart || drives != feed->drive_states;
    changes_out->block_tokens = feed->space ? feed->space->spec.block_tokens : 1;
    changes_out->count = 0;
    feed->must_restart = false;
    feed->drive_states = drives;
    feed->epoch += changes_out->cleared;
    if (changes_out->cleared && feed->space)
        look_at_children_next(feed, feed->root);
    size_t most = HX_MIN(HX_MAX_CHANGES, HX_MAX_CHANGE_TOKENS / changes_out->block_tokens);
    for (size_t i = 0; i < MAX_STEPS && changes_out->count < most && !hx_list_empty(&feed->pending); i++)
        step(feed, HX_CONTAINER(feed->pending.next, hx_feed_entry, pending), changes_out);
    bool more = !hx_list_empty(&feed->pending);
    hx_store_unlock(feed->store);
    return more;
}

void hx_feed_restart(hx_feed *feed)
{
    hx_store_lock(feed->store);
    feed->must_restart = true;
    hx_store_unlock(feed->store);
}

hx_feed *hx_store_feed(hx_store *store, size_t index)
{
    return &store->feeds[index];
}
