#include "kvstore/events/block_tree.h"

#include "base/log.h"
#include "kvstore/events/private.h"
#include "kvstore/events/resume_points.h"
#include "kvstore/index/observer.h"

#include <stdlib.h>
#include <string.h>

/* Changes run up or down a context, and its links are cheaper to follow than the table's. */
static hx_event_log_entry *entry_of(hx_event_log *log, const hx_block *block)
{
    hx_event_log_entry *last = log->last_changed, *entry = last ? last->parent : NULL;
    if (last && (!entry || entry->block != block))
        entry = last->child_count ? HX_CONTAINER(last->children.next, hx_event_log_entry, sibling) : NULL;
    if (!entry || entry->block != block) {
        hx_key key = hx_block_key(block);
        entry = hx_key_table_find(&log->tree->entries, &key);
    }
    log->last_changed = entry ? entry : last;
    return entry;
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
    if (entry->parent || entry == log->root || entry->child_count)
        return;
    if (entry == log->last_changed)
        log->last_changed = NULL;
    hx_key_table_remove(&log->tree->entries, entry);
}

void hx_event_log_look_again(hx_event_log *log, hx_event_log_entry *entry, uint32_t window_blocks)
{
    entry->window_blocks = HX_MAX(entry->window_blocks, window_blocks);
    if (hx_list_empty(&entry->pending))
        hx_list_insert_before(&log->pending, &entry->pending);
}

bool hx_event_log_set_leads(hx_event_log_entry *entry, bool leads)
{
    if (entry->leads == leads)
        return false;
    entry->leads = leads;
    entry->parent->leading_children += leads ? 1 : -1;
    return entry->parent->leading_children == leads && entry->parent->parent;
}

void hx_event_log_tidy(hx_event_log *log, hx_event_log_entry *entry)
{
    if (entry->block || hx_event_log_told(log, entry))
        return;
    hx_event_log_entry *parent = entry->parent;
    if (hx_event_log_set_leads(entry, false))
        hx_event_log_look_again(log, parent, 0);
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

static hx_event_log *log_of(hx_block_observer *self)
{
    return HX_CONTAINER(self, hx_group_observer, observer)->log;
}

static void note_other_group(hx_block_observer *self, const hx_block *block)
{
    hx_event_log *log = log_of(self);
    const hx_namespace_spec *spec = &HX_CONTAINER(self, hx_group_observer, observer)->space->spec;
    hx_key key = hx_event_log_step_key(log, spec, block);
    hx_event_log_entry *entry = hx_key_table_find(&log->tree->entries, &key);
    uint32_t window_tokens = spec->groups.items[spec->group].window_tokens;
    if (entry && entry->block)
        hx_event_log_look_again(log, entry, (uint32_t)hx_div_up(window_tokens, log->space->spec.block_tokens));
}

/* Short of memory it leaves the block out, until its tokens pass by again. */
static void add(hx_block_observer *self, const hx_block *block, const hx_key *parent, const uint32_t *tokens)
{
    hx_event_log *log = log_of(self);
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
    hx_event_log_look_again(log, entry, hx_event_log_window_blocks(log));
}

static void expect(hx_block_observer *self, const hx_key *keys, size_t count)
{
    hx_key_table_expect(&log_of(self)->tree->entries, keys, count);
}

static void note_change(hx_block_observer *self, const hx_block *block)
{
    hx_event_log *log = log_of(self);
    hx_event_log_entry *entry = entry_of(log, block);
    if (entry && entry->block)
        hx_event_log_look_again(log, entry, 0);
}

static void forget(hx_block_observer *self, const hx_block *block)
{
    hx_event_log *log = log_of(self);
    hx_event_log_entry *entry = entry_of(log, block);
    if (!entry || !entry->block)
        return;
    entry->block = NULL;
    hx_event_log_look_again(log, entry, 0);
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
    log->last_changed = NULL;
}

void hx_event_trees_free(hx_event_tree *tree)
{
    for (hx_event_tree *older; tree; tree = older) {
        older = tree->older;
        hx_key_table_destroy(&tree->entries);
        free(tree);
    }
}

static void attach(hx_event_log *log, hx_namespace *first)
{
    hx_namespace *space = first;
    while (space && hx_spec_is_sparse(&space->spec))
        space = hx_namespace_next_group(space);
    if (!space) {
        hx_log(HX_LOG_WARNING, "the namespace '%s' has no full group, so it has no prefixes for events",
               log->name.name);
        return;
    }
    hx_key first_step = hx_key_root(&first->digest, NULL, 0), root = hx_key_in_group(&first_step, space->spec.group, 0);
    size_t entry_bytes = sizeof(hx_event_log_entry) + space->spec.block_tokens * sizeof(uint32_t);
    log->tree = calloc(1, sizeof *log->tree);
    if (!log->tree || hx_key_table_init(&log->tree->entries, entry_bytes, log->options->max_blocks) != HX_OK ||
        !(log->root = find_or_make(log, &root))) {
        hx_log(HX_LOG_WARNING, "out of memory, so the namespace '%s' will have no events", log->name.name);
        retire_tree(log);
        return;
    }
    log->space = space;
    for (hx_namespace *group = first; group; group = hx_namespace_next_group(group)) {
        hx_group_observer *own = &log->groups[group->spec.group];
        *own = (hx_group_observer){{.note = note_other_group, .forget = note_other_group}, log, group};
        if (group == space)
            own->observer = (hx_block_observer){.add = add, .note = note_change, .forget = forget, .expect = expect};
        hx_list_insert_before(&group->observers, &own->observer.link);
    }
}

static void detach(hx_event_log *log)
{
    for (uint32_t i = 0; i < hx_spec_group_count(&log->space->spec); i++)
        hx_list_remove(&log->groups[i].observer.link);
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
        else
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
        logs->items[i] = (hx_event_log){
            .options = options, .lock = lock, .index = index, .name = options->event_logs[i], .must_restart = true};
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
