#include "kvstore/events/block_tree.h"

#include "base/log.h"
#include "kvstore/events/private.h"

#include <stdlib.h>

enum { BLOCKS_A_BUCKET = 2 }; /* in a full index */

static hx_event_log_entry **place_of(const hx_event_log *log, const hx_key *key)
{
    hx_event_log_entry **place = &log->buckets[hx_key_prefix(key) % log->bucket_count];
    while (*place && !hx_key_equal(&(*place)->key, key))
        place = &(*place)->next_in_bucket;
    return place;
}

/* NULL when out of memory. */
static hx_event_log_entry *find_or_make(hx_event_log *log, const hx_key *key)
{
    hx_event_log_entry **place = place_of(log, key);
    if (!*place && (*place = calloc(1, sizeof **place + log->space->spec.block_tokens * sizeof(uint32_t)))) {
        (*place)->key = *key;
        hx_list_init(&(*place)->sibling);
        hx_list_init(&(*place)->children);
        hx_list_init(&(*place)->pending);
    }
    return *place;
}

static void free_if_unused(hx_event_log *log, hx_event_log_entry *entry)
{
    if (entry->parent || entry == log->root || !hx_list_empty(&entry->children))
        return;
    *place_of(log, &entry->key) = entry->next_in_bucket;
    free(entry);
}

void hx_event_log_tidy(hx_event_log *log, hx_event_log_entry *entry)
{
    if (entry->block || hx_event_log_told(log, entry))
        return;
    hx_event_log_entry *parent = entry->parent;
    hx_list_remove(&entry->pending);
    hx_list_remove(&entry->sibling);
    entry->parent = NULL;
    entry->leaving = false;
    free_if_unused(log, entry);
    if (parent)
        free_if_unused(log, parent);
}

static void look_again(hx_event_log *log, hx_event_log_entry *entry)
{
    if (hx_list_empty(&entry->pending))
        hx_list_insert_before(&log->pending, &entry->pending);
}

/* Short of memory it leaves the block out, until its tokens pass by again. */
static void add(hx_event_log *log, const hx_block *block, const hx_key *parent, const uint32_t *tokens)
{
    hx_event_log_entry *entry = find_or_make(log, &block->key);
    if (!entry || entry->block)
        return;
    if (!entry->parent) {
        if (!(entry->parent = find_or_make(log, parent))) {
            free_if_unused(log, entry);
            return;
        }
        hx_list_insert_before(&entry->parent->children, &entry->sibling);
        memcpy(entry->tokens, tokens, log->space->spec.block_tokens * sizeof *tokens);
    }
    entry->block = block;
    look_again(log, entry);
}

void hx_observers_add(const hx_namespace *space, const hx_block *block, const hx_key *parent, const uint32_t *tokens)
{
    for (hx_event_log *log = space->event_logs; log; log = log->next_of_space)
        add(log, block, parent, tokens);
}

void hx_observers_add_from(const hx_chain *chain, size_t depth, const hx_block *block)
{
    const hx_namespace *space = chain->space;
    if (space->event_logs && !chain->salt_bytes && depth < chain->plain_blocks)
        hx_observers_add(space, block, &chain->keys[depth], chain->tokens + depth * space->spec.block_tokens);
}

void hx_observers_note(const hx_namespace *space, const hx_block *block)
{
    for (hx_event_log *log = space->event_logs; log; log = log->next_of_space) {
        hx_event_log_entry *entry = *place_of(log, &block->key);
        if (entry && entry->block)
            look_again(log, entry);
    }
}

void hx_observers_forget(const hx_namespace *space, const hx_block *block)
{
    for (hx_event_log *log = space->event_logs; log; log = log->next_of_space) {
        hx_event_log_entry *entry = *place_of(log, &block->key);
        if (!entry || !entry->block)
            continue;
        entry->block = NULL;
        look_again(log, entry);
        hx_event_log_tidy(log, entry);
    }
}

/* ---- Following names */

static bool follows(const hx_event_log *log, const hx_name *name)
{
    return !strcmp(log->name.name, name->text) && !strcmp(log->name.tenant, name->space->spec.tenant);
}

static void attach(hx_event_log *log, hx_namespace *space)
{
    hx_key root = hx_key_root(&space->digest, NULL, 0);
    log->space = space;
    log->buckets = calloc(log->bucket_count, sizeof *log->buckets);
    log->root = log->buckets ? find_or_make(log, &root) : NULL;
    if (!log->root) {
        hx_log(HX_LOG_WARNING, "out of memory, so the namespace '%s' will have no events", log->name.name);
        free(log->buckets);
        log->space = NULL;
        return;
    }
    log->next_of_space = space->event_logs;
    space->event_logs = log;
}

static void detach(hx_event_log *log)
{
    hx_event_log **place = &log->space->event_logs;
    while (*place != log)
        place = &(*place)->next_of_space;
    *place = log->next_of_space;
    for (size_t i = 0; i < log->bucket_count; i++) {
        for (hx_event_log_entry *entry = log->buckets[i], *next; entry; entry = next) {
            next = entry->next_in_bucket;
            free(entry);
        }
    }
    free(log->buckets);
    hx_list_init(&log->pending);
    log->space = NULL;
    log->must_restart = true;
}

void hx_event_logs_attach(hx_store *store, const hx_name *name)
{
    for (size_t i = 0; i < store->options.event_log_count; i++) {
        if (!follows(&store->event_logs[i], name))
            continue;
        if (hx_spec_is_opaque(&name->space->spec))
            hx_log(HX_LOG_WARNING, "the namespace '%s' is opaque, so it has no tokens for events", name->text);
        else
            attach(&store->event_logs[i], name->space);
    }
}

void hx_event_logs_detach(hx_store *store, const hx_name *name)
{
    for (size_t i = 0; i < store->options.event_log_count; i++)
        if (store->event_logs[i].space && follows(&store->event_logs[i], name))
            detach(&store->event_logs[i]);
}

hx_status hx_event_logs_open(hx_store *store)
{
    const hx_store_options *options = &store->options;
    store->event_logs = calloc(options->event_log_count + 1, sizeof *store->event_logs);
    if (!store->event_logs)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < options->event_log_count; i++) {
        store->event_logs[i] = (hx_event_log){.store = store,
                                              .name = options->event_logs[i],
                                              .bucket_count = options->max_blocks / BLOCKS_A_BUCKET + 1,
                                              .must_restart = true};
        hx_list_init(&store->event_logs[i].pending);
    }
    return HX_OK;
}

void hx_event_logs_close(hx_store *store)
{
    for (size_t i = 0; store->event_logs && i < store->options.event_log_count; i++)
        if (store->event_logs[i].space)
            detach(&store->event_logs[i]);
    free(store->event_logs);
}
