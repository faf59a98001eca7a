#include "kvstore/feed_source.h"

#include "base/log.h"
#include "kvstore/feed_state.h"

#include <stdlib.h>

enum { BLOCKS_A_BUCKET = 2 }; /* in a full index */

static hx_feed_entry **place_of(const hx_feed *feed, const hx_key *key)
{
    hx_feed_entry **place = &feed->buckets[hx_key_prefix(key) % feed->bucket_count];
    while (*place && !hx_key_equal(&(*place)->key, key))
        place = &(*place)->next_in_bucket;
    return place;
}

/* NULL when out of memory. */
static hx_feed_entry *find_or_make(hx_feed *feed, const hx_key *key)
{
    hx_feed_entry **place = place_of(feed, key);
    if (!*place && (*place = calloc(1, sizeof **place + feed->space->spec.block_tokens * sizeof(uint32_t)))) {
        (*place)->key = *key;
        hx_list_init(&(*place)->sibling);
        hx_list_init(&(*place)->children);
        hx_list_init(&(*place)->pending);
    }
    return *place;
}

static void free_if_unused(hx_feed *feed, hx_feed_entry *entry)
{
    if (entry->parent || entry == feed->root || !hx_list_empty(&entry->children))
        return;
    *place_of(feed, &entry->key) = entry->next_in_bucket;
    free(entry);
}

void hx_feed_tidy(hx_feed *feed, hx_feed_entry *entry)
{
    if (entry->block || hx_feed_told(feed, entry))
        return;
    hx_feed_entry *parent = entry->parent;
    hx_list_remove(&entry->pending);
    hx_list_remove(&entry->sibling);
    entry->parent = NULL;
    entry->leaving = false;
    free_if_unused(feed, entry);
    if (parent)
        free_if_unused(feed, parent);
}

static void look_again(hx_feed *feed, hx_feed_entry *entry)
{
    if (hx_list_empty(&entry->pending))
        hx_list_insert_before(&feed->pending, &entry->pending);
}

/* Short of memory it leaves the block out, until its tokens pass by again. */
static void add(hx_feed *feed, const hx_block *block, const hx_key *parent, const uint32_t *tokens)
{
    hx_feed_entry *entry = find_or_make(feed, &block->key);
    if (!entry || entry->block)
        return;
    if (!entry->parent) {
        if (!(entry->parent = find_or_make(feed, parent))) {
            free_if_unused(feed, entry);
            return;
        }
        hx_list_insert_before(&entry->parent->children, &entry->sibling);
        memcpy(entry->tokens, tokens, feed->space->spec.block_tokens * sizeof *tokens);
    }
    entry->block = block;
    look_again(feed, entry);
}

void hx_feeds_add(const hx_namespace *space, const hx_block *block, const hx_key *parent, const uint32_t *tokens)
{
    for (hx_feed *feed = space->feeds; feed; feed = feed->next_of_space)
        add(feed, block, parent, tokens);
}

void hx_feeds_add_from(const hx_chain *chain, size_t depth, const hx_block *block)
{
    const hx_namespace *space = chain->space;
    if (space->feeds && !chain->salt_bytes && depth < chain->plain_blocks)
        hx_feeds_add(space, block, &chain->keys[depth], chain->tokens + depth * space->spec.block_tokens);
}

void hx_feeds_note(const hx_namespace *space, const hx_block *block)
{
    for (hx_feed *feed = space->feeds; feed; feed = feed->next_of_space) {
        hx_feed_entry *entry = *place_of(feed, &block->key);
        if (entry && entry->block)
            look_again(feed, entry);
    }
}

void hx_feeds_forget(const hx_namespace *space, const hx_block *block)
{
    for (hx_feed *feed = space->feeds; feed; feed = feed->next_of_space) {
        hx_feed_entry *entry = *place_of(feed, &block->key);
        if (!entry || !entry->block)
            continue;
        entry->block = NULL;
        look_again(feed, entry);
        hx_feed_tidy(feed, entry);
    }
}

/* ---- Following names */

static bool follows(const hx_feed *feed, const hx_name *name)
{
    return !strcmp(feed->name.name, name->text) && !strcmp(feed->name.tenant, name->space->spec.tenant);
}

static void attach(hx_feed *feed, hx_namespace *space)
{
    hx_key root = hx_key_root(&space->digest, NULL, 0);
    feed->space = space;
    feed->buckets = calloc(feed->bucket_count, sizeof *feed->buckets);
    feed->root = feed->buckets ? find_or_make(feed, &root) : NULL;
    if (!feed->root) {
        hx_log(HX_LOG_WARNING, "out of memory, so the namespace '%s' will have no events", feed->name.name);
        free(feed->buckets);
        feed->space = NULL;
        return;
    }
    feed->next_of_space = space->feeds;
    space->feeds = feed;
}

static void detach(hx_feed *feed)
{
    hx_feed **place = &feed->space->feeds;
    while (*place != feed)
        place = &(*place)->next_of_space;
    *place = feed->next_of_space;
    for (size_t i = 0; i < feed->bucket_count; i++) {
        for (hx_feed_entry *entry = feed->buckets[i], *next; entry; entry = next) {
            next = entry->next_in_bucket;
            free(entry);
        }
    }
    free(feed->buckets);
    hx_list_init(&feed->pending);
    feed->space = NULL;
    feed->must_restart = true;
}

void hx_feeds_attach(hx_store *store, const hx_name *name)
{
    for (size_t i = 0; i < store->options.feed_count; i++) {
        if (!follows(&store->feeds[i], name))
            continue;
        if (hx_spec_is_opaque(&name->space->spec))
            hx_log(HX_LOG_WARNING, "the namespace '%s' is opaque, so it has no tokens for events", name->text);
        else
            attach(&store->feeds[i], name->space);
    }
}

void hx_feeds_detach(hx_store *store, const hx_name *name)
{
    for (size_t i = 0; i < store->options.feed_count; i++)
        if (store->feeds[i].space && follows(&store->feeds[i], name))
            detach(&store->feeds[i]);
}

hx_status hx_feeds_open(hx_store *store)
{
    const hx_store_options *options = &store->options;
    store->feeds = calloc(options->feed_count + 1, sizeof *store->feeds);
    if (!store->feeds)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < options->feed_count; i++) {
        store->feeds[i] = (hx_feed){.store = store,
                                    .name = options->feeds[i],
                                    .bucket_count = options->max_blocks / BLOCKS_A_BUCKET + 1,
                                    .must_restart = true};
        hx_list_init(&store->feeds[i].pending);
    }
    return HX_OK;
}

void hx_feeds_close(hx_store *store)
{
    for (size_t i = 0; store->feeds && i < store->options.feed_count; i++)
        if (store->feeds[i].space)
            detach(&store->feeds[i]);
    free(store->feeds);
}
