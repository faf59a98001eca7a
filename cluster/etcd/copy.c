#include "cluster/etcd/copy.h"

#include "base/arith.h"
#include "base/file.h"
#include "base/log.h"
#include "rpc/transport/message.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_FILE_BYTES (4096 * HX_MIB)
enum { ENCODING_BYTES = 32 }; /* about what a listing adds to each key and value */

/* A WatchReply follows. In the first, keys lack the root. */
typedef struct copy_frame {
    uint64_t size, checksum;
} copy_frame;

/* HX_CORRUPT at the end of what is sound. */
static hx_status replay(hx_span *rest, const char *root, hx_mirror *mirror)
{
    copy_frame head;
    if (rest->size < sizeof head)
        return HX_CORRUPT;
    memcpy(&head, rest->bytes, sizeof head);
    const uint8_t *body = rest->bytes + sizeof head;
    if (head.size > rest->size - sizeof head || hx_spans_checksum(&(hx_span){body, head.size}, 1) != head.checksum)
        return HX_CORRUPT;
    *rest = (hx_span){body + head.size, rest->size - sizeof head - head.size};
    Etcd__WatchReply *changes = etcd__watch_reply__unpack(NULL, head.size, body);
    if (!changes)
        return HX_CORRUPT;
    hx_status status = HX_OK;
    for (size_t i = 0; status == HX_OK && i < changes->n_events; i++) {
        const Etcd__Event *event = changes->events[i];
        status = hx_mirror_apply(mirror, root, event->pair, event->is_removal || event->pair->lease);
        mirror->list.revision = event->pair->mod_revision;
    }
    if (!*root) /* the listing */
        mirror->list.revision = changes->header->revision;
    etcd__watch_reply__free_unpacked(changes, NULL);
    return status;
}

hx_status hx_etcd_copy_load(const hx_etcd_copy *copy, const char *root, hx_mirror *mirror)
{
    char *bytes;
    size_t size;
    hx_status status = copy->path ? hx_file_read(copy->path, MAX_FILE_BYTES, &bytes, &size) : HX_NOT_FOUND;
    if (status != HX_OK)
        return status == HX_NOT_FOUND ? HX_OK : status;
    hx_span rest = {(uint8_t *)bytes, size};
    if ((status = replay(&rest, "", mirror)) == HX_CORRUPT)
        hx_log(HX_LOG_WARNING, "%s is damaged, and will be written anew", copy->path);
    while (status == HX_OK)
        status = replay(&rest, root, mirror);
    free(bytes);
    return status == HX_CORRUPT ? HX_OK : status;
}

static hx_status append(const hx_etcd_copy *copy, const void *bytes, size_t size)
{
    int file = open(copy->path, O_WRONLY | O_CLOEXEC);
    if (file < 0)
        return hx_file_fail("open", copy->path);
    hx_status status = hx_file_write_at(file, copy->path, bytes, size, copy->size_bytes);
    if (status == HX_OK && fdatasync(file) != 0)
        status = hx_file_fail("sync", copy->path);
    close(file);
    return status;
}

/* It starts the file anew if that has no size. */
static hx_status write_frame(hx_etcd_copy *copy, const Etcd__WatchReply *changes)
{
    copy_frame head = {etcd__watch_reply__get_packed_size(changes), 0};
    size_t size = sizeof head + head.size;
    uint8_t *bytes = malloc(size);
    if (!bytes)
        return HX_OUT_OF_MEMORY();
    etcd__watch_reply__pack(changes, bytes + sizeof head);
    head.checksum = hx_spans_checksum(&(hx_span){bytes + sizeof head, head.size}, 1);
    memcpy(bytes, &head, sizeof head);
    hx_status status = copy->size_bytes ? append(copy, bytes, size) : hx_file_replace(copy->path, bytes, size);
    free(bytes);
    copy->size_bytes = status == HX_OK ? copy->size_bytes + size : 0;
    return status;
}

typedef struct listed_key {
    Etcd__Event event;
    Etcd__Pair pair;
} listed_key;

static Etcd__Event *describe(const hx_etcd_entry *entry, listed_key *key)
{
    *key = (listed_key){ETCD__EVENT__INIT, ETCD__PAIR__INIT};
    Etcd__Pair *pair = key->event.pair = &key->pair;
    pair->has_key = pair->has_value = pair->has_version = pair->has_mod_revision = true;
    pair->key = (ProtobufCBinaryData){strlen(entry->key), (uint8_t *)entry->key};
    pair->value = (ProtobufCBinaryData){entry->value.size, (uint8_t *)entry->value.bytes};
    pair->version = entry->version;
    pair->mod_revision = entry->revision;
    return &key->event;
}

static hx_status write_listing(hx_etcd_copy *copy, const hx_etcd_list *list)
{
    Etcd__Header header = ETCD__HEADER__INIT;
    header.has_revision = true;
    header.revision = list->revision;
    Etcd__WatchReply listing = ETCD__WATCH_REPLY__INIT;
    listing.header = &header;
    listing.events = (Etcd__Event **)calloc(list->count + 1, sizeof(void *));
    listed_key *keys = calloc(list->count + 1, sizeof *keys);
    for (size_t i = 0; keys && listing.events && i < list->count; i++)
        if (!list->entries[i].lease)
            listing.events[listing.n_events++] = describe(&list->entries[i], &keys[i]);
    copy->size_bytes = 0;
    hx_status status = keys && listing.events ? write_frame(copy, &listing) : HX_OUT_OF_MEMORY();
    free((void *)listing.events);
    free(keys);
    return status;
}

void hx_etcd_copy_save(hx_etcd_copy *copy, const hx_mirror *mirror, const Etcd__WatchReply *changes)
{
    if (!copy->path)
        return;
    uint64_t listing_bytes = mirror->bytes + mirror->list.count * ENCODING_BYTES;
    bool appends = changes && copy->size_bytes && copy->size_bytes < 2 * listing_bytes + HX_MIB;
    bool fails = (appends ? write_frame(copy, changes) : write_listing(copy, &mirror->list)) != HX_OK;
    if (fails && !copy->has_failed)
        hx_log(HX_LOG_WARNING, "this node's copy of etcd's keys is falling behind: %s", hx_last_error());
    copy->has_failed = fails;
}
