#include "kvstore/events/block_tree.h"

#include "base/log.h"
#include "kvstore/events/private.h"
#include "kvstore/index/observer.h"

#include <stdlib.h>
#include <string.h>

enum { BLOCKS_A_BUCKET = 2 }; /* in a full index */

static hx_event_log_entry **place_of(const hx_event_log *log, const hx_key *key)
{
    hx_event_log_entry **place = &log->buckets[hx_key_prefix(key) % log->bucket_count];
    while (*place && memcmp(&(*place)->key, key, HX_INDEXED_KEY_BYTES) != 0)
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
static void add(hx_block_observer *self, const hx_block *block, const hx_key *parent, const uint32_t *tokens)
{
    hx_event_log *log = HX_CONTAINER(self, hx_event_log, observer);
    hx_key key = hx_block_key(block);
    hx_event_log_entry *entry = find_or_make(log, &key);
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

static void note_change(hx_block_observer *self, const hx_block *block)
{
    hx_event_log *log = HX_CONTAINER(self, hx_event_log, observer);
    hx_key key = hx_block_key(block);
    hx_event_log_entry *entry = *place_of(log, &key);
    if (entry && entry->block)
        look_again(log, entry);
}

static void forget(hx_block_observer *self, const hx_block *block)
{
    hx_event_log *log = HX_CONTAINER(self, hx_event_log, observer);
    hx_key key = hx_block_key(block);
    hx_event_log_entry *entry = *place_of(log, &key);
    if (!entry || !entry->block)
        return;
    entry->block = NULL;
    look_again(log, entry);
    hx_event_log_tidy(log, entry);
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
    hx_list_insert_before(&space->observers, &log->observer.link);
}

static void detach(hx_event_log *log)
{
    hx_list_remove(&log->observer.link);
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

void hx_event_logs_attach(hx_event_logs *logs, const hx_name *name)
{
    for (size_t i = 0; i < logs->count; i++) {
        if (!follows(&logs->items[i], name))
            continue;
        if (!hx_spec_has_tokens(&name->space->spec))
            hx_log(HX_LOG_WARNING, "the namespace '%s' is opaque, so it has no tokens for events", name->text);
        else if (!hx_spec_has_groups(&name->space->spec))
            attach(&logs->items[i], name->space);
    }
}

void hx_event_logs_detach(hx_event_logs *logs, const hx_name *name)
{
    for (size_t i = 0; i < logs->count; i++)
        if (logs->items[i].space && follows(&logs->items[i], name))
            detach(&logs->items[i]);
}

hx_status hx_event_logs_open(const hx_store_options *options, hx_lock *lock, const hx_index *index,
                             hx_event_logs **logs_out)
{
    hx_event_logs *logs = malloc(sizeof *logs + options->event_log_count * sizeof(hx_event_log));
    if (!logs)
        return HX_OUT_OF_MEMORY();
    logs->count = options->event_log_count;
    for (size_t i = 0; i < logs->count; i++) {
        logs->items[i] = (hx_event_log){.observer = {.add = add, .note = note_change, .forget = forget},
                                        .options = options,
                                        .lock = lock,
                                        .index = index,
                                        .name = options->event_logs[i],
                                        .bucket_count = options->max_blocks / BLOCKS_A_BUCKET + 1,
                                        .must_restart = true};
        hx_list_init(&logs->items[i].pending);
    }
    *logs_out = logs;
    return HX_OK;
}

hx_event_log *hx_event_logs_at(hx_event_logs *logs, size_t number)
{
    return &logs->items[number];
}

void hx_event_logs_close(hx_event_logs *logs)
{
    for (size_t i = 0; logs && i < logs->count; i++)
        if (logs->items[i].space)
            detach(&logs->items[i]);
    free(logs);
}
