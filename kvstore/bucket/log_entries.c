/* Reads and writes the entries of a bucket's log. Each is an object that is named by its number and is written only if
 * that name is new, so of two servers that try, one wins and the other reads the winner's entry and tries the next.
 *
 * The entries before a checkpoint are deleted, so a server that has fallen behind may win a number that is long past.
 * But the last entry is never deleted, and each has the checksum of the one before. So an entry counts only once the
 * chain has been followed from it to the last that a listing shows. */
#include "kvstore/bucket/private.h"
#include "kvstore/segment/metadata/format.h"

#include <inttypes.h>
#include <stdlib.h>

#define FORMAT_NAME "FORMAT"
#define FORMAT_LINE "helixkv-bucket 1\n"
static const char MAGIC[8] = {'H', 'X', 'K', 'V', 'L', 'O', 'G', '1'};
enum { NUMBER_DIGITS = 20, MAX_RELOADS = 4 };
#define MAX_ENTRY_BYTES (4 * HX_GIB)

typedef struct entry_list {
    hx_s3_object *items;
    size_t count;
} entry_list;

static hx_s3_object entry_object(uint64_t sequence)
{
    hx_s3_object object = {0};
    snprintf(object.name, sizeof object.name, HX_LOG_FOLDER "%0*" PRIu64, NUMBER_DIGITS, sequence);
    return object;
}

static uint64_t sequence_of(const hx_s3_object *object)
{
    return strtoull(object->name + strlen(HX_LOG_FOLDER), NULL, 10);
}

/* The caller frees the items, after a failure too. */
static hx_status list_entries(const hx_bucket *bucket, uint64_t first, entry_list *list)
{
    hx_buffer objects = {0};
    hx_s3_object before = first ? entry_object(first - 1) : (hx_s3_object){0};
    hx_status status = hx_s3_list(bucket->s3, HX_LOG_FOLDER, before.name, SIZE_MAX, &objects);
    *list = (entry_list){objects.bytes, 0};
    for (size_t i = 0; i < objects.size / sizeof *list->items; i++)
        if (!strcmp(list->items[i].name, entry_object(sequence_of(&list->items[i])).name))
            list->items[list->count++] = list->items[i];
    return status;
}

static hx_status fail_damaged(const hx_bucket *bucket, uint64_t sequence)
{
    return HX_FAIL(HX_CORRUPT, "%s%s is damaged or missing; restore it, or use another prefix", hx_s3_url(bucket->s3),
                   entry_object(sequence).name);
}

/* Refuses a bucket of another format, or one that cannot keep two writers apart. */
static hx_status check_format(hx_bucket *bucket)
{
    hx_status status = hx_s3_put(bucket->s3, FORMAT_NAME, FORMAT_LINE, strlen(FORMAT_LINE), true);
    if (status == HX_OK &&
        (status = hx_s3_put(bucket->s3, FORMAT_NAME, FORMAT_LINE, strlen(FORMAT_LINE), true)) == HX_OK) {
        (void)hx_s3_delete(bucket->s3, FORMAT_NAME);
        return HX_FAIL(HX_UNSUPPORTED, "the server of %s ignores If-None-Match; use one that has conditional writes",
                       hx_s3_url(bucket->s3));
    }
    if (status != HX_EXISTS)
        return status;
    void *line = NULL;
    status = hx_s3_get_bytes(bucket->s3, (hx_s3_read){FORMAT_NAME, .size = strlen(FORMAT_LINE)}, &line);
    if (status == HX_CORRUPT || (status == HX_OK && memcmp(line, FORMAT_LINE, strlen(FORMAT_LINE)) != 0))
        status =
            HX_FAIL(HX_UNSUPPORTED, "%s" FORMAT_NAME " is not that of this release; upgrade, or use another prefix",
                    hx_s3_url(bucket->s3));
    free(line);
    return status;
}

/* ---- Reading */

typedef struct log_reader {
    hx_bucket *bucket;
    hx_bucket_catalog *catalog;
    hx_log_position *position; /* with no sequence, a checkpoint comes next */
    hx_log_attempt *attempt;   /* or NULL */
} log_reader;

static hx_status apply_records(const log_reader *reader, const hx_entry_header *header, size_t size, bool is_own)
{
    hx_log_change **change = is_own ? reader->attempt->changes : NULL;
    for (size_t offset = sizeof *header; offset < size;) {
        const hx_bucket_record *record = hx_records_next(header, size, &offset);
        hx_lock_acquire(&reader->bucket->lock);
        hx_status status = record ? hx_bucket_catalog_apply(reader->catalog, header, record) : HX_CORRUPT;
        if (change)
            hx_error_save(&(*change++)->result, status);
        hx_lock_release(&reader->bucket->lock);
        if (status == HX_CORRUPT || status == HX_NO_MEMORY) {
            reader->position->sequence = 0;
            return status == HX_CORRUPT ? fail_damaged(reader->bucket, header->sequence) : status;
        }
    }
    return HX_OK;
}

/* HX_NOT_FOUND if it does not follow the position. */
static hx_status apply_entry(const log_reader *reader, const hx_s3_object *object, const void *bytes)
{
    const hx_entry_header *header = bytes;
    hx_log_position *position = reader->position;
    uint64_t checksum, size = object->size - sizeof checksum;
    memcpy(&checksum, (const char *)bytes + size, sizeof checksum);
    if (checksum != hx_checksum(bytes, size) || memcmp(header->magic, MAGIC, sizeof MAGIC) != 0 ||
        header->sequence != sequence_of(object))
        return fail_damaged(reader->bucket, sequence_of(object));
    bool is_checkpoint = header->checkpoint == header->sequence;
    if (position->sequence ? header->sequence != position->sequence + 1 || header->previous != position->checksum
                           : !is_checkpoint) {
        (void)fail_damaged(reader->bucket, position->sequence ? position->sequence + 1 : header->sequence);
        return HX_NOT_FOUND;
    }
    hx_log_attempt *attempt = reader->attempt;
    bool is_own = attempt && attempt->entry.size == object->size && !memcmp(attempt->entry.bytes, bytes, object->size);
    if (!position->sequence)
        reader->catalog->forgotten = header->forgotten;
    if (!position->sequence || !is_checkpoint)
        HX_TRY(apply_records(reader, header, size, is_own));
    if (is_own)
        attempt->was_applied = true;
    *position = (hx_log_position){header->log_id,
                                  header->sequence,
                                  checksum,
                                  header->checkpoint,
                                  is_checkpoint ? object->size : position->checkpoint_bytes,
                                  is_checkpoint ? 0 : position->later_bytes + object->size,
                                  *object};
    return HX_OK;
}

static hx_status read_entry(const log_reader *reader, const hx_s3_object *object)
{
    const hx_log_attempt *attempt = reader->attempt;
    if (object->size < sizeof(hx_entry_header) + sizeof(uint64_t) || object->size > MAX_ENTRY_BYTES)
        return fail_damaged(reader->bucket, sequence_of(object));
    if (attempt && attempt->was_written && attempt->entry.size == object->size &&
        ((const hx_entry_header *)attempt->entry.bytes)->sequence == sequence_of(object))
        return apply_entry(reader, object, attempt->entry.bytes);
    void *bytes;
    HX_TRY(hx_s3_get_bytes(reader->bucket->s3, (hx_s3_read){object->name, .size = object->size, .etag = object->etag},
                           &bytes));
    hx_status status = apply_entry(reader, object, bytes);
    free(bytes);
    return status;
}

static hx_status follow(const log_reader *reader, entry_list list, size_t first)
{
    for (size_t i = first; i < list.count; i++)
        HX_TRY(read_entry(reader, &list.items[i]));
    return HX_OK;
}

/* ---- Writing */

static hx_status seal_and_put(const hx_bucket *bucket, hx_buffer *entry)
{
    uint64_t checksum = hx_checksum(entry->bytes, entry->size);
    HX_TRY(hx_buffer_append(entry, &checksum, sizeof checksum));
    return hx_s3_put(bucket->s3, entry_object(((const hx_entry_header *)entry->bytes)->sequence).name, entry->bytes,
                     entry->size, true);
}

static hx_status add_header(hx_buffer *entry, hx_entry_header header)
{
    memcpy(header.magic, MAGIC, sizeof MAGIC);
    return hx_buffer_append(entry, &header, sizeof header);
}

/* Packs that have no log would be deleted as garbage, though the log may only have yet to be copied here. */
static hx_status start_log(const hx_bucket *bucket, uint64_t sequence)
{
    hx_buffer packs = {0}, entry = {0};
    hx_status status = hx_s3_list(bucket->s3, HX_PACK_FOLDER, "", 1, &packs);
    if (status == HX_OK && packs.size)
        status =
            HX_FAIL(HX_NOT_FOUND, "%s has packs but no whole log; restore " HX_LOG_FOLDER ", or use another prefix",
                    hx_s3_url(bucket->s3));
    if (status == HX_OK)
        status = add_header(&entry, (hx_entry_header){.log_id = hx_bucket_random_id(),
                                                      .sequence = sequence,
                                                      .checkpoint = sequence,
                                                      .writer = bucket->state.writer});
    if (status == HX_OK)
        status = seal_and_put(bucket, &entry);
    free(entry.bytes);
    free(packs.bytes);
    return status == HX_OK || status == HX_EXISTS ? HX_FAIL(HX_NOT_FOUND, "the bucket's log has just been started")
                                                  : status;
}

/* ---- Catching up */

static void install(hx_bucket *bucket, hx_bucket_catalog **catalog, const hx_log_position *position)
{
    hx_bucket_catalog *old = bucket->catalog;
    hx_lock_acquire(&bucket->lock);
    bucket->catalog = *catalog;
    if (position->log_id != bucket->position.log_id)
        bucket->checkpoint = bucket->wanted_checkpoint = bucket->trimmed = 0;
    bucket->confirmed = position->sequence;
    hx_lock_release(&bucket->lock);
    bucket->position = *position;
    *catalog = old;
}

/* HX_NOT_FOUND if it is worth another try. */
static hx_status load(hx_bucket *bucket, entry_list list, bool may_restart)
{
    if (!list.count)
        return start_log(bucket, 1);
    const hx_s3_object *last = &list.items[list.count - 1];
    hx_entry_header *header;
    HX_TRY(hx_s3_get_bytes(bucket->s3, (hx_s3_read){last->name, .size = sizeof *header, .etag = last->etag},
                           (void **)&header));
    size_t first = 0;
    uint64_t checkpoint = header->checkpoint;
    free(header);
    while (first < list.count && sequence_of(&list.items[first]) != checkpoint)
        first++;
    if (first == list.count) { /* the prefix may have been emptied while a server was adding an entry */
        (void)fail_damaged(bucket, checkpoint);
        return may_restart ? start_log(bucket, sequence_of(last) + 1) : HX_NOT_FOUND;
    }
    hx_log_position position = {0};
    hx_bucket_catalog *catalog = hx_bucket_catalog_create();
    hx_status status =
        catalog ? follow(&(log_reader){bucket, catalog, .position = &position}, list, first) : HX_OUT_OF_MEMORY();
    if (status == HX_OK)
        install(bucket, &catalog, &position);
    hx_bucket_catalog_free(catalog);
    return status;
}

static hx_status reload(hx_bucket *bucket)
{
    hx_status status = HX_NOT_FOUND;
    bucket->position.sequence = 0;
    HX_TRY(check_format(bucket));
    for (int attempt = 0; attempt < MAX_RELOADS && status == HX_NOT_FOUND; attempt++) {
        entry_list list;
        status = list_entries(bucket, 0, &list);
        if (status == HX_OK)
            status = load(bucket, list, attempt > 1);
        free(list.items);
    }
    return status == HX_NOT_FOUND ? HX_CORRUPT : status;
}

hx_status hx_log_catch_up(hx_bucket *bucket, hx_log_attempt *attempt)
{
    hx_log_position *position = &bucket->position;
    if (!position->sequence)
        return reload(bucket);
    entry_list list;
    hx_status status = list_entries(bucket, position->sequence, &list);
    if (status == HX_OK)
        status = list.count && !strcmp(list.items->name, position->object.name) &&
                         !strcmp(list.items->etag, position->object.etag)
                     ? follow(&(log_reader){bucket, bucket->catalog, position, attempt}, list, 1)
                     : HX_NOT_FOUND;
    free(list.items);
    if (status != HX_NOT_FOUND)
        return status;
    if (attempt)
        attempt->was_applied = false;
    return reload(bucket);
}

static hx_status make_entry(const hx_bucket *bucket, hx_log_change **changes, size_t count, hx_buffer *entry)
{
    const hx_log_position *position = &bucket->position;
    HX_TRY(add_header(entry, (hx_entry_header){.log_id = position->log_id,
                                               .sequence = position->sequence + 1,
                                               .checkpoint = count ? position->checkpoint : position->sequence + 1,
                                               .previous = position->checksum,
                                               .writer = bucket->state.writer,
                                               .forgotten = count ? 0 : bucket->catalog->forgotten}));
    for (size_t i = 0; i < count; i++)
        HX_TRY(hx_buffer_append(entry, changes[i]->record.bytes, changes[i]->record.size));
    return count ? HX_OK : hx_bucket_catalog_save(bucket->catalog, entry);
}

hx_status hx_log_write(hx_bucket *bucket, hx_log_change **changes, size_t count, bool *was_applied_out)
{
    hx_log_attempt attempt = {.changes = changes};
    hx_status status = make_entry(bucket, changes, count, &attempt.entry);
    if (status == HX_OK)
        status = seal_and_put(bucket, &attempt.entry);
    attempt.was_written = status == HX_OK;
    if (status == HX_OK || status == HX_EXISTS)
        status = hx_log_catch_up(bucket, &attempt);
    free(attempt.entry.bytes);
    *was_applied_out = attempt.was_applied;
    return status;
}

hx_status hx_log_trim(hx_bucket *bucket)
{
    hx_lock_acquire(&bucket->lock);
    uint64_t checkpoint = bucket->checkpoint, trimmed = bucket->trimmed;
    hx_lock_release(&bucket->lock);
    if (trimmed >= checkpoint)
        return HX_OK;
    entry_list list;
    hx_status status = list_entries(bucket, 0, &list);
    bool is_same_log = list.count && sequence_of(&list.items[list.count - 1]) >= checkpoint;
    for (size_t i = 0; status == HX_OK && is_same_log && sequence_of(&list.items[i]) < checkpoint; i++)
        status = hx_s3_delete(bucket->s3, list.items[i].name);
    free(list.items);
    HX_TRY(status);
    hx_lock_acquire(&bucket->lock);
    bucket->trimmed = HX_MAX(bucket->trimmed, HX_MIN(checkpoint, bucket->checkpoint));
    hx_wait_queue_wake_all(&bucket->progress);
    hx_lock_release(&bucket->lock);
    return HX_OK;
}
