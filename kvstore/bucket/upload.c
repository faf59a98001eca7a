#include "kvstore/bucket/upload.h"

#include "base/size.h"
#include "kvstore/bucket/private.h"
#include "tiers/codec/codec.h"

#include <stdlib.h>

/* Other servers may take the room that this one has made. */
enum { MAX_ATTEMPTS = 8 };

static hx_upload *create(hx_bucket *bucket, hx_pack_record record)
{
    hx_upload *upload = calloc(1, sizeof *upload);
    if (!upload)
        return NULL;
    upload->bucket = bucket;
    upload->record = record;
    upload->record.id = upload->commit.id = hx_bucket_random_id();
    upload->record.writer = bucket->state.writer;
    hx_lock_acquire(&bucket->lock);
    hx_list_insert_before(&bucket->uploads, &upload->link);
    hx_lock_release(&bucket->lock);
    return upload;
}

hx_status hx_upload_create(hx_bucket *bucket, const hx_namespace_spec *spec, size_t most_blocks, hx_upload **upload_out)
{
    hx_pack_record record = {
        .digest = hx_spec_digest(spec), .layers = spec->layers, .row_bytes = (uint32_t)hx_spec_layer_bytes(spec)};
    uint64_t fitting = HX_MIN(bucket->limits.pack_bytes / hx_pack_slot_bytes(&record), HX_MAX_PACK_SLOTS);
    hx_upload *upload = create(bucket, record);
    if (!upload)
        return HX_OUT_OF_MEMORY();
    upload->capacity = (uint32_t)HX_MAX(HX_MIN(fitting, most_blocks), 1);
    /* Bytes of an unknown type are most often KV of 16 bits. */
    upload->value_bytes = spec->dtype == HX_FP32 ? 4 : spec->dtype == HX_FP8 ? 1 : 2;
    if (!(upload->blocks = malloc(upload->capacity * hx_spec_block_bytes(spec)))) {
        hx_upload_free(upload);
        return HX_OUT_OF_MEMORY();
    }
    *upload_out = upload;
    return HX_OK;
}

void hx_upload_free(hx_upload *upload)
{
    if (!upload)
        return;
    hx_bucket *bucket = upload->bucket;
    hx_lock_acquire(&bucket->lock);
    hx_list_remove(&upload->link);
    const hx_pack *pack = hx_pack_find(bucket->catalog, upload->record.id);
    if (pack && pack->record.state == HX_PACK_RESERVED) {
        bucket->has_garbage = true;
        hx_wait_queue_wake_one(&bucket->collector_wake);
    }
    hx_lock_release(&bucket->lock);
    free(upload->blocks);
    free(upload);
}

size_t hx_upload_blocks(const hx_upload *upload)
{
    return upload->record.slots;
}

bool hx_upload_is_full(const hx_upload *upload)
{
    return upload->record.slots == upload->capacity;
}

bool hx_upload_has(const hx_upload *upload, const hx_key *key)
{
    for (uint32_t slot = 0; slot < upload->record.slots; slot++)
        if (hx_key_equal(&upload->keys[slot], key))
            return true;
    return false;
}

void hx_upload_add(hx_upload *upload, const hx_key *key)
{
    assert(!hx_upload_is_full(upload));
    upload->keys[upload->record.slots++] = *key;
}

char *hx_upload_place(const hx_upload *upload, size_t slot)
{
    return upload->blocks + slot * upload->record.layers * upload->record.row_bytes;
}

void hx_upload_mark_filled(hx_upload *upload, hx_range slots)
{
    for (uint32_t slot = slots.first; slot < slots.first + slots.count; slot++)
        upload->commit.filled[slot / 64] |= (uint64_t)1 << slot % 64;
}

static bool is_filled(const hx_upload *upload, uint32_t slot)
{
    return upload->commit.filled[slot / 64] >> slot % 64 & 1;
}

static hx_status append_reservation(const hx_upload *upload)
{
    hx_digest_field pieces[] = {{&upload->record, sizeof upload->record},
                                {upload->keys, upload->record.slots * sizeof(hx_key)}};
    return hx_log_append_pieces(upload->bucket, HX_CHANGE_RESERVE, pieces, HX_COUNT(pieces));
}

hx_status hx_upload_reserve(hx_upload *upload, const hx_key *parent, int64_t unix_us)
{
    hx_bucket *bucket = upload->bucket;
    hx_pack_record *record = &upload->record;
    record->used_unix_us = unix_us;
    record->bytes = record->slots * hx_pack_slot_bytes(record); /* until it has been compressed */
    record->most_bytes = bucket->limits.all_packs_bytes - bucket->limits.pack_bytes;
    record->most_record_bytes = bucket->limits.pack_record_bytes;
    if (record->bytes > record->most_bytes)
        return HX_FAIL(HX_NO_SPACE, "a block of %s does not fit the bucket; raise --object-budget",
                       hx_size_format(record->bytes).text);
    hx_lock_acquire(&bucket->lock);
    const hx_pack_slot *before = hx_slot_next(bucket->catalog, parent, NULL);
    record->parent = before ? before->pack->record.id : 0;
    hx_pack_touch(bucket->catalog, before ? before->pack : NULL, unix_us);
    for (uint32_t slot = 0; slot < record->slots; slot++) {
        const hx_pack_slot *stored = hx_slot_find(bucket->catalog, &upload->keys[slot], HX_PACK_STORED);
        record->repairs = record->repairs || (stored && stored->is_damaged);
    }
    hx_lock_release(&bucket->lock);
    hx_status status = HX_NO_SPACE;
    for (int attempt = 0; attempt < MAX_ATTEMPTS && status == HX_NO_SPACE; attempt++) {
        HX_TRY(hx_bucket_make_room(bucket, record->bytes, sizeof *record + record->slots * sizeof(hx_key), unix_us));
        status = append_reservation(upload);
    }
    return status;
}

static hx_status append_commit(const hx_upload *upload)
{
    return hx_log_append_pieces(upload->bucket, HX_CHANGE_COMMIT,
                                &(hx_digest_field){&upload->commit, sizeof upload->commit}, 1);
}

/* An object whose reservation was given up meanwhile may have come after its own delete. */
static hx_status put_and_commit(hx_upload *upload, const void *object, size_t size)
{
    hx_bucket *bucket = upload->bucket;
    hx_pack_name name = hx_pack_name_of(upload->record.id);
    upload->commit.bytes = size;
    hx_status status = hx_s3_put(bucket->s3, name.text, object, size, false);
    bucket->setup.counters->errors += status != HX_OK;
    HX_TRY(status);
    bucket->setup.counters->written_bytes += size;
    status = append_commit(upload);
    if (status != HX_NOT_FOUND)
        return status;
    (void)hx_s3_delete(bucket->s3, name.text);
    return HX_FAIL(HX_UNAVAILABLE, "a write to the bucket took so long that it was given up; try again");
}

/* A NULL codec copies. Returns the object's size. */
static size_t encode(const hx_upload *upload, hx_codec *codec, char *object)
{
    const hx_pack_record *record = &upload->record;
    uint32_t *header = (uint32_t *)(void *)object;
    size_t end = hx_pack_header_bytes(record);
    for (uint32_t layer = 0; layer < record->layers; layer++) {
        for (uint32_t slot = 0; slot < record->slots; slot++, *header++ = (uint32_t)end) {
            if (!is_filled(upload, slot))
                continue;
            const char *from = hx_upload_place(upload, slot) + (size_t)layer * record->row_bytes;
            char *row = object + end, *to = row + HX_ROW_CHECKSUM_BYTES;
            size_t size = record->row_bytes;
            if (codec)
                size = hx_codec_encode(codec, from, size, upload->value_bytes, to);
            else
                memcpy(to, from, size);
            uint64_t checksum = hx_row_checksum_of(&upload->keys[slot], layer, row, size += HX_ROW_CHECKSUM_BYTES);
            memcpy(row, &checksum, sizeof checksum);
            end += size;
        }
    }
    return end;
}

hx_status hx_upload_commit(hx_upload *upload)
{
    const hx_pack_record *record = &upload->record;
    uint64_t blocks = 0;
    for (uint32_t slot = 0; slot < record->slots; slot++)
        blocks += is_filled(upload, slot);
    if (!blocks)
        return append_commit(upload);
    hx_codec *codec = NULL;
    if (upload->bucket->setup.options->object.compresses)
        HX_TRY(hx_codec_open(&codec));
    char *object = malloc(record->bytes);
    hx_status status = object ? put_and_commit(upload, object, encode(upload, codec, object)) : HX_OUT_OF_MEMORY();
    if (status == HX_OK)
        upload->bucket->setup.counters->admitted_bytes += blocks * record->layers * record->row_bytes;
    free(object);
    hx_codec_close(codec);
    return status;
}

/* ---- Rewrites */

/* Slot i of the upload is `slots[i]` of the old pack. Its rows are verified, and copied as they are. */
static hx_status copy_rows(const hx_upload *upload, const hx_pack_record *old, const uint32_t *slots, const char *from,
                           hx_buffer *object)
{
    HX_TRY(hx_buffer_append(object, NULL, hx_pack_header_bytes(&upload->record)));
    for (uint32_t layer = 0, count = 0; layer < old->layers; layer++) {
        for (uint32_t slot = 0; slot < upload->record.slots; slot++) {
            hx_range row = hx_pack_row(old, (const uint32_t *)(const void *)from, layer, slots[slot]);
            if (!row.count || !hx_row_is_intact(&upload->keys[slot], layer, from + row.first, row.count))
                return HX_FAIL(HX_CORRUPT, "%s is damaged", hx_pack_name_of(old->id).text);
            HX_TRY(hx_buffer_append(object, from + row.first, row.count));
            ((uint32_t *)object->bytes)[count++] = (uint32_t)object->size;
        }
    }
    return object->size <= old->bytes ? HX_OK : HX_FAIL(HX_CORRUPT, "%s is damaged", hx_pack_name_of(old->id).text);
}

static hx_status rewrite(hx_upload *upload, const hx_pack_record *old, const uint32_t *slots)
{
    hx_bucket *bucket = upload->bucket;
    hx_pack_name name = hx_pack_name_of(old->id);
    if (old->bytes < hx_pack_header_bytes(old))
        return HX_FAIL(HX_CORRUPT, "%s is damaged", name.text);
    HX_TRY(append_reservation(upload));
    void *from;
    HX_TRY(hx_s3_get_bytes(bucket->s3, (hx_s3_read){name.text, .size = old->bytes}, &from));
    hx_buffer object = {0};
    hx_status status = copy_rows(upload, old, slots, from, &object);
    free(from);
    hx_upload_mark_filled(upload, (hx_range){0, upload->record.slots});
    if (status == HX_OK)
        status = put_and_commit(upload, object.bytes, object.size);
    free(object.bytes);
    return status;
}

hx_status hx_pack_rewrite(hx_bucket *bucket, uint64_t id)
{
    hx_upload *upload = create(bucket, (hx_pack_record){.replaces = id, .most_record_bytes = UINT64_MAX});
    if (!upload)
        return HX_OUT_OF_MEMORY();
    hx_pack_record *record = &upload->record, old = {0};
    uint32_t slots[HX_MAX_PACK_SLOTS] = {0};
    hx_lock_acquire(&bucket->lock);
    const hx_pack *pack = hx_pack_find(bucket->catalog, id);
    if (pack) {
        old = pack->record;
        record->used_unix_us = pack->used_unix_us;
    }
    for (uint32_t slot = 0; slot < old.slots; slot++) {
        if (pack->slots[slot].is_live) {
            slots[record->slots] = slot;
            upload->keys[record->slots++] = pack->slots[slot].key;
        }
    }
    uint64_t used_bytes = bucket->catalog->pack_bytes;
    hx_lock_release(&bucket->lock);
    record->parent = old.parent;
    record->digest = old.digest;
    record->layers = old.layers;
    record->row_bytes = old.row_bytes;
    record->bytes = old.bytes;
    /* Over a budget that has been lowered, only rewrites may be left to meet it. */
    record->most_bytes = used_bytes > bucket->limits.all_packs_bytes || old.bytes > bucket->limits.pack_bytes
                             ? used_bytes + old.bytes
                             : bucket->limits.all_packs_bytes;
    hx_status status = record->slots ? rewrite(upload, &old, slots) : HX_OK;
    hx_upload_free(upload);
    return status;
}
