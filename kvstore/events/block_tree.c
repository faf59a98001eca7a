#include "kvstore/events/block_tree.h"

#include "base/log.h"
#include "kvstore/events/private.h"
#include "kvstore/index/observer.h"

#include <stdlib.h>
#include <string.h>

static hx_event_log_entry *entry_of(const hx_event_log *log, const hx_block *block)
{
    hx_key key = hx_block_key(block);
    return hx_key_table_find(&log->tree->entries, &key);
}

/* NULL when out of memory. */
static hx_event_log_entry *find_or_make(hx_event_log *log, const hx_key *key)
{
    hx_event_log_entry *entry = hx_key_table_find(&log->tree->entries, key);
    if (!entry && (entry = hx_key_table_add(&log->tree->entries, key))) {
        hx_list_init(&entry->sibling);
        hx_list_init(&entry->children);
        hx_list_init(&entry->pending);
    }
    return entry;
}

static void free_if_unused(hx_event_log *log, hx_event_log_entry *entry)
{
    if (!entry->parent && entry != log->root && !entry->child_count)
        hx_key_table_remove(&log->tree->entries, entry);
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
    entry->unvisited = 0;
    free_if_unused(log, entry);
    if (parent) {
        parent->child_count--;
        free_if_unused(log, parent);
    }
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
        entry->parent->child_count++;
        memcpy(entry->tokens, tokens, log->space->spec.block_tokens * sizeof *tokens);
    }
    entry->block = block;
    look_again(log, entry);
}

static void note_change(hx_block_observer *self, const hx_block *block)
{
    hx_event_log *log = HX_CONTAINER(self, hx_event_log, observer);
    hx_event_log_entry *entry = entry_of(log, block);
    if (entry && entry->block)
        look_again(log, entry);
}

static void forget(hx_block_observer *self, const hx_block *block)
{
    hx_event_log *log = HX_CONTAINER(self, hx_event_log, observer);
    hx_event_log_entry *entry = entry_of(log, block);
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

static void retire_tree(hx_event_log *log)
{
    if (log->tree) {
        log->tree->older = log->retired;
        log->retired = log->tree;
    }
    log->tree = NULL;
}

void hx_event_trees_free(hx_event_tree *tree)
{
    for (hx_event_tree *older; tree; tree = older) {
        older = tree->older;
        hx_key_table_destroy(&tree->entries);
        free(tree);
    }
}

static void attach(hx_event_log *log, hx_namespace *space)
{
    hx_key root = hx_key_root(&space->digest, NULL, 0);
    size_t entry_bytes = sizeof(hx_event_log_entry) + space->spec.block_tokens * sizeof(uint32_t);
    log->tree = calloc(1, sizeof *log->tree);
    if (!log->tree || hx_key_table_init(&log->tree->entries, entry_bytes, log->options->max_blocks) != HX_OK ||
        !(log->root = find_or_make(log, &root))) {
        hx_log(HX_LOG_WARNING, "out of memory, so the namespace '%s' will have no events", log->name.name);
        retire_tree(log);
        return;
    }
    log->space = space;
    hx_list_insert_before(&space->observers, &log->observer.link);
}

static void detach(hx_event_log *log)
{
    hx_list_remove(&log->observer.link);
    retire_tree(log);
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
    for (size_t i = 0; logs && i < logs->count; i++) {
        if (logs->items[i].space)
            detach(&logs->items[i]);
        hx_event_trees_free(logs->items[i].retired);
    }
    free(logs);
}
