#include "cluster/etcd/mirror.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

/* The key and the value share one allocation, and each ends with a NUL. */
static hx_status fill_entry(hx_etcd_entry *entry, const char *key, size_t key_size, hx_span value)
{
    char *memory = calloc(1, key_size + (value.bytes ? value.size : 0) + 2);
    if (!memory)
        return HX_OUT_OF_MEMORY();
    memcpy(memory, key, key_size);
    if (value.bytes)
        memcpy(memory + key_size + 1, value.bytes, value.size);
    entry->key = memory;
    entry->value = (hx_span){(uint8_t *)memory + key_size + 1, value.size};
    return HX_OK;
}

void hx_etcd_list_free(hx_etcd_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->entries[i].key);
    free(list->entries);
    *list = (hx_etcd_list){0};
}

/* The place of the first key that is not before `key`. */
static size_t place_of(const hx_etcd_list *list, const char *key)
{
    size_t low = 0;
    for (size_t high = list->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(list->entries[middle].key, key) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool is_at(const hx_etcd_list *list, size_t place, const char *key)
{
    return place < list->count && !strcmp(list->entries[place].key, key);
}

const hx_etcd_entry *hx_etcd_list_find(const hx_etcd_list *list, const char *key)
{
    size_t place = place_of(list, key);
    return is_at(list, place, key) ? &list->entries[place] : NULL;
}

hx_etcd_list hx_etcd_list_part(const hx_etcd_list *list, const char *prefix)
{
    size_t first = place_of(list, prefix), end = first, length = strlen(prefix);
    while (end < list->count && !strncmp(list->entries[end].key, prefix, length))
        end++;
    return (hx_etcd_list){end > first ? list->entries + first : NULL, end - first, list->revision};
}

const hx_etcd_entry *hx_mirror_find(const hx_mirror *mirror, const char *root, const Etcd__Pair *pair)
{
    char whole[HX_ETCD_KEY_BYTES];
    if (pair->key.len < strlen(root) || pair->key.len >= sizeof whole)
        return NULL;
    memcpy(whole, pair->key.data, pair->key.len);
    whole[pair->key.len] = '\0';
    return hx_etcd_list_find(&mirror->list, whole + strlen(root));
}

static uint64_t size_of(const hx_etcd_entry *entry)
{
    return strlen(entry->key) + entry->value.size;
}

static hx_status make_room(hx_mirror *mirror)
{
    if (mirror->list.count < mirror->capacity)
        return HX_OK;
    size_t capacity = 2 * mirror->capacity + 4;
    hx_etcd_entry *entries = reallocarray(mirror->list.entries, capacity, sizeof *entries);
    if (!entries)
        return HX_OUT_OF_MEMORY();
    mirror->list.entries = entries;
    mirror->capacity = capacity;
    return HX_OK;
}

hx_status hx_mirror_apply(hx_mirror *mirror, const char *root, const Etcd__Pair *pair, bool removes)
{
    size_t root_size = strlen(root), size = pair->key.len;
    const char *whole = (const char *)pair->key.data;
    if (!size || size < root_size || memcmp(whole, root, root_size) != 0 || memchr(whole, 0, size))
        return HX_OK;
    hx_etcd_entry entry = {.version = pair->version, .revision = pair->mod_revision, .lease = pair->lease};
    HX_TRY(make_room(mirror));
    HX_TRY(fill_entry(&entry, whole + root_size, size - root_size, (hx_span){pair->value.data, pair->value.len}));
    hx_etcd_list *list = &mirror->list;
    size_t place = place_of(list, entry.key), old = is_at(list, place, entry.key), new = !removes;
    hx_etcd_entry *at = &list->entries[place];
    mirror->bytes += (new ? size_of(&entry) : 0) - (old ? size_of(at) : 0);
    if (old)
        free(at->key);
    if (old != new)
        memmove(at + new, at + old, (list->count - place - old) * sizeof *at);
    list->count = list->count - old + new;
    if (removes)
        free(entry.key);
    else
        *at = entry;
    return HX_OK;
}

hx_status hx_etcd_list_put(hx_etcd_list *list, const char *key, hx_span value)
{
    hx_mirror table = {*list, .capacity = list->count};
    Etcd__Pair pair = ETCD__PAIR__INIT;
    pair.key = (ProtobufCBinaryData){strlen(key), (uint8_t *)key};
    pair.value = (ProtobufCBinaryData){value.size, (uint8_t *)value.bytes};
    hx_status status = hx_mirror_apply(&table, "", &pair, false);
    *list = table.list;
    return status;
}

hx_status hx_mirror_select(const hx_mirror *mirror, const hx_etcd_query *query, hx_etcd_list *list_out)
{
    const hx_etcd_list *all = &mirror->list;
    bool resumes = query->is_prefix && query->after && strcmp(query->after, query->key) >= 0;
    size_t first = place_of(all, resumes ? query->after : query->key), count = 0;
    first += resumes && is_at(all, first, query->after);
    size_t compared = strlen(query->key) + !query->is_prefix, most = query->most ? query->most : SIZE_MAX;
    while (count < most && first + count < all->count &&
           !strncmp(all->entries[first + count].key, query->key, compared))
        count++;
    hx_etcd_list list = {.entries = count ? calloc(count, sizeof *list.entries) : NULL, .revision = all->revision};
    if (count && !list.entries)
        return HX_OUT_OF_MEMORY();
    for (; list.count < count; list.count++) {
        hx_etcd_entry entry = all->entries[first + list.count];
        entry.value.bytes = query->only_sizes ? NULL : entry.value.bytes;
        hx_status status = fill_entry(&entry, entry.key, strlen(entry.key), entry.value);
        if (status != HX_OK) {
            hx_etcd_list_free(&list);
            return status;
        }
        list.entries[list.count] = entry;
    }
    *list_out = list;
    return HX_OK;
}
