#include "kvstore/bucket/read.h"

#include "base/log.h"
#include "kvstore/bucket/private.h"
#include "tiers/codec/codec.h"

#include <stdlib.h>
#include <sys/mman.h>

#define PART_BYTES (8 * HX_MIB)
/* Fewer unwanted bytes than this cost less than another request. */
#define MAX_GAP_BYTES (256 * HX_KIB)
#define MAX_BUFFER_BYTES (512 * HX_MIB)
#define MAX_HEADER_BYTES (64 * HX_MIB)
/* Large buffers have one size and are kept, since new pages would cost as much as the copy into them. */
#define SPARE_BUFFER_BYTES (16 * HX_MIB)
#define HUGE_PAGE_BYTES (2 * HX_MIB)
/* The second finds a pack that has been rewritten meanwhile, and tells damage from a passing fault. */
enum { MAX_ATTEMPTS = 2 };

struct hx_bucket_read {
    hx_job job;
    hx_bucket *bucket;
    hx_read_request request; /* its keys, target and count are the read's own */
    char *buffer;            /* NULL if the caller gave the target */
    uint64_t buffer_bytes;
    int64_t give_up_ns; /* 0 until it is awaited */
    atomic_bool cancelled;
    pthread_rwlock_t writing; /* shared while a row goes to the target */

    /* The present attempt's. */
    int attempts;
    uint64_t round;
    hx_pack_record pack;
    uint32_t first_slot;
    hx_range *rows; /* [layer][block] */

    /* The bucket's lock guards these. */
    size_t holders, open_parts;
    size_t blocks;     /* leading ones of which no row has failed */
    hx_status failure; /* of the next */
    bool is_done;
    hx_wait_queue waiter;
    hx_key keys[];
};

/* One range of the object, which has these rows. */
typedef struct read_part {
    hx_job job;
    hx_bucket_read *read;
    size_t row, end_row;
    uint64_t offset; /* of the next byte */
    hx_codec *codec;
    char *stored, *decoded; /* the row that is arriving */
} read_part;

/* ---- Memory. With the lock. */

static hx_status take_buffer(hx_bucket_read *read, uint64_t bytes)
{
    hx_bucket *bucket = read->bucket;
    bool is_spare = bytes > SPARE_BUFFER_BYTES / 4 && bytes <= SPARE_BUFFER_BYTES;
    bytes = is_spare ? SPARE_BUFFER_BYTES : bytes;
    /* A tenant always gets one, so that another's stalled readers cannot keep it out. */
    if (bucket->buffer_bytes + bytes > MAX_BUFFER_BYTES && bucket->tenant_buffer_bytes[read->request.tenant])
        return HX_FAIL(HX_BUSY, "busy: too many bytes are on their way from the bucket; try again");
    if (is_spare && bucket->spare_count)
        read->buffer = bucket->spare_buffers[--bucket->spare_count];
    else if (!(read->buffer = is_spare ? aligned_alloc(HUGE_PAGE_BYTES, bytes) : malloc(bytes)))
        return HX_OUT_OF_MEMORY();
    else if (is_spare)
        madvise(read->buffer, bytes, MADV_HUGEPAGE);
    bucket->buffer_bytes += read->buffer_bytes = bytes;
    bucket->tenant_buffer_bytes[read->request.tenant] += bytes;
    return HX_OK;
}

static void drop(hx_bucket_read *read)
{
    hx_bucket *bucket = read->bucket;
    if (--read->holders)
        return;
    bucket->buffer_bytes -= read->buffer_bytes;
    bucket->tenant_buffer_bytes[read->request.tenant] -= read->buffer_bytes;
    if (read->buffer_bytes == SPARE_BUFFER_BYTES && bucket->spare_count < HX_SPARE_BUFFERS)
        bucket->spare_buffers[bucket->spare_count++] = read->buffer;
    else
        free(read->buffer);
    free(read->rows);
    free(read);
}

/* ---- Finding the blocks. With the lock. */

/* How many leading blocks follow each other from the slot that it gives. */
static size_t find_run(const hx_bucket *bucket, const hx_read_request *request, hx_pack_slot **first_out)
{
    hx_pack_slot *first = *first_out = hx_slot_find(bucket->catalog, request->keys, HX_PACK_STORED);
    const hx_pack_record *pack = first ? &first->pack->record : NULL;
    if (!pack || pack->row_bytes != request->row_bytes || pack->layers < request->layers.first + request->layers.count)
        return 0;
    size_t count = 0, most = HX_MIN(request->count, (size_t)(first->pack->slots + pack->slots - first));
    while (count < most && first[count].is_live && hx_key_equal(&first[count].key, &request->keys[count]) &&
           (!first[count].is_damaged || request->is_named))
        count++;
    return count;
}

static void locate_rows(hx_bucket_read *read, const uint32_t *header)
{
    hx_range layers = read->request.layers, *row = read->rows;
    for (uint32_t layer = layers.first; layer < layers.first + layers.count; layer++)
        for (uint32_t block = 0; block < read->blocks; block++)
            *row++ = hx_pack_row(&read->pack, header, layer, read->first_slot + block);
}

/* Takes it over. A get by layer would otherwise read it again for every layer. */
static void keep_header(hx_bucket_catalog *catalog, uint64_t id, uint32_t *header)
{
    if (catalog->header_bytes > MAX_HEADER_BYTES) {
        HX_LIST_EACH (link, &catalog->packs) {
            free(hx_pack_at(link)->header);
            hx_pack_at(link)->header = NULL;
        }
        catalog->header_bytes = 0;
    }
    hx_pack *pack = hx_pack_find(catalog, id);
    free(pack ? pack->header : header);
    if (pack) {
        pack->header = header;
        catalog->header_bytes += hx_pack_header_bytes(&pack->record);
    }
}

/* Lets go of the lock meanwhile. */
static hx_status find_rows(hx_bucket_read *read)
{
    hx_bucket *bucket = read->bucket;
    hx_pack_slot *first;
    read->blocks = 0;
    HX_TRY(hx_log_await_round(bucket, read->round, INT64_MAX));
    if (!(read->blocks = find_run(bucket, &read->request, &first)))
        return HX_OK;
    read->pack = first->pack->record;
    read->first_slot = (uint32_t)(first - first->pack->slots);
    if (first->pack->header && read->attempts == 1) {
        locate_rows(read, first->pack->header);
        return HX_OK;
    }
    hx_pack_name name = hx_pack_name_of(read->pack.id);
    hx_s3_read range = {name.text, .size = hx_pack_header_bytes(&read->pack), .cancelled = &read->cancelled};
    void *header;
    hx_lock_release(&bucket->lock);
    hx_status status = hx_s3_get_bytes(bucket->s3, range, &header);
    hx_lock_acquire(&bucket->lock);
    HX_TRY(status);
    locate_rows(read, header);
    keep_header(bucket->catalog, read->pack.id, header);
    return HX_OK;
}

/* ---- The end of an attempt. With the lock. */

static void run_attempt(hx_job *job);

static void note_failure(hx_bucket_read *read, size_t block, hx_status status)
{
    if (block > read->blocks || (block == read->blocks && read->failure != HX_OK))
        return;
    read->blocks = block;
    read->failure = status;
    hx_log(HX_LOG_DEBUG, "a read of the bucket failed: %s", hx_last_error());
}

/* Until a put writes it again. */
static void mark_damaged(hx_bucket_read *read, size_t block)
{
    hx_pack_slot *slot = hx_slot_find(read->bucket->catalog, &read->keys[block], HX_PACK_STORED);
    if (!slot || slot->pack->record.id != read->pack.id || slot->is_damaged)
        return;
    slot->is_damaged = true;
    read->bucket->setup.counters->corrupt_blocks++;
}

static void end_part(hx_bucket_read *read)
{
    hx_bucket *bucket = read->bucket;
    if (--read->open_parts)
        return;
    bool is_damage = read->failure == HX_CORRUPT || read->failure == HX_NOT_FOUND;
    if (is_damage && !read->cancelled && read->attempts < MAX_ATTEMPTS) {
        read->round = hx_log_request_round(bucket);
        hx_worker_post(bucket->readers, &read->job);
        return;
    }
    if (!is_damage && read->failure != HX_OK && !read->cancelled)
        hx_bucket_note_slowness(bucket);
    read->is_done = true;
    hx_wait_queue_wake_all(&read->waiter);
    drop(read);
}

/* Only the last attempt's verdict counts. */
static void fail_blocks(hx_bucket_read *read, hx_range blocks, hx_status status)
{
    note_failure(read, blocks.first, status);
    bool is_damage = read->attempts == MAX_ATTEMPTS && (status == HX_CORRUPT || status == HX_NOT_FOUND);
    for (uint32_t block = blocks.first; is_damage && block < blocks.first + blocks.count; block++)
        mark_damaged(read, block);
}

/* ---- Parts, on the readers' threads */

static hx_status place_row(read_part *part, size_t width)
{
    hx_bucket_read *read = part->read;
    const hx_read_request *request = &read->request;
    size_t block = part->row % width, layer = part->row / width, size = read->rows[part->row].count;
    if (!hx_row_is_intact(&read->keys[block], request->layers.first + (uint32_t)layer, part->stored, size))
        return HX_FAIL(HX_CORRUPT, "a block in %s fails its checksum", hx_pack_name_of(read->pack.id).text);
    char *place = request->target + block * request->block_stride + layer * request->layer_stride;
    bool is_whole = request->row_part.count == request->row_bytes;
    hx_status status = HX_CANCELLED;
    pthread_rwlock_rdlock(&read->writing);
    if (!read->cancelled)
        status = hx_codec_decode(part->codec, part->stored + HX_ROW_CHECKSUM_BYTES, size - HX_ROW_CHECKSUM_BYTES,
                                 is_whole ? place : part->decoded, request->row_bytes);
    if (status == HX_OK && !is_whole)
        memcpy(place, part->decoded + request->row_part.first, request->row_part.count);
    pthread_rwlock_unlock(&read->writing);
    return status;
}

static hx_status take_bytes(void *context, const char *bytes, size_t size)
{
    read_part *part = context;
    hx_bucket_read *read = part->read;
    while (size) {
        hx_range row = read->rows[part->row];
        bool is_gap = part->offset < row.first;
        size_t count = HX_MIN(size, row.first + (is_gap ? 0 : row.count) - part->offset);
        if (!is_gap)
            memcpy(part->stored + (part->offset - row.first), bytes, count);
        part->offset += count;
        bytes += count;
        size -= count;
        if (part->offset < row.first + row.count)
            continue;
        hx_status status = place_row(part, read->request.count);
        if (status == HX_CANCELLED)
            return HX_FAIL(status, "nobody wants the bytes any more");
        if (status != HX_OK) { /* the blocks before it are still of use */
            hx_lock_acquire(&read->bucket->lock);
            fail_blocks(read, (hx_range){(uint32_t)(part->row % read->request.count), 1}, status);
            hx_lock_release(&read->bucket->lock);
        }
        part->row++;
    }
    return HX_OK;
}

static hx_status fetch_part(read_part *part)
{
    hx_bucket_read *read = part->read;
    size_t row_bytes = read->request.row_bytes;
    HX_TRY(hx_codec_open(&part->codec));
    if (!(part->stored = malloc(HX_ROW_CHECKSUM_BYTES + row_bytes)) ||
        (read->request.row_part.count < row_bytes && !(part->decoded = malloc(row_bytes))))
        return HX_OUT_OF_MEMORY();
    hx_pack_name name = hx_pack_name_of(read->pack.id);
    hx_range last = read->rows[part->end_row - 1];
    part->offset = read->rows[part->row].first;
    uint64_t size = last.first + last.count - part->offset;
    HX_TRY(hx_s3_get(read->bucket->s3,
                     &(hx_s3_read){name.text, part->offset, size, NULL, &read->cancelled, take_bytes, part}));
    read->bucket->setup.counters->read_bytes += size;
    return HX_OK;
}

static void run_part(hx_job *job)
{
    read_part *part = HX_CONTAINER(job, read_part, job);
    hx_bucket_read *read = part->read;
    hx_bucket *bucket = read->bucket;
    hx_status status = fetch_part(part);
    hx_codec_close(part->codec);
    free(part->stored);
    free(part->decoded);
    hx_lock_acquire(&bucket->lock);
    for (size_t row = part->row; status != HX_OK && row < part->end_row; row++)
        fail_blocks(read, (hx_range){(uint32_t)(row % read->request.count), 1}, status);
    end_part(read);
    hx_lock_release(&bucket->lock);
    free(part);
}

/* With the lock. A row whose place makes no sense is in no part. */
static void start_parts(hx_bucket_read *read)
{
    size_t width = read->request.count, count = width * read->request.layers.count;
    for (size_t first = 0, end; first < count; first = end) {
        const hx_range *rows = read->rows;
        for (end = first + 1; end < count && rows[first].count && rows[end].count; end++) {
            uint64_t reached = rows[end - 1].first + rows[end - 1].count;
            if (rows[end].first < reached || rows[end].first - reached > MAX_GAP_BYTES ||
                reached - rows[first].first >= PART_BYTES)
                break;
        }
        read_part *part = rows[first].count ? malloc(sizeof *part) : NULL;
        if (part) {
            *part = (read_part){.job.run = run_part, .read = read, .row = first, .end_row = end};
            read->open_parts++;
            hx_worker_post(read->bucket->readers, &part->job);
        } else if (rows[first].count) {
            note_failure(read, 0, HX_OUT_OF_MEMORY());
        } else {
            fail_blocks(read, (hx_range){(uint32_t)(first % width), 1}, HX_FAIL(HX_CORRUPT, "a header is damaged"));
        }
    }
}

static void run_attempt(hx_job *job)
{
    hx_bucket_read *read = HX_CONTAINER(job, hx_bucket_read, job);
    hx_bucket *bucket = read->bucket;
    hx_lock_acquire(&bucket->lock);
    read->attempts++;
    read->open_parts = 1;
    read->failure = HX_OK;
    hx_status status = read->cancelled ? HX_FAIL(HX_CANCELLED, "nobody wants it any more") : find_rows(read);
    if (status != HX_OK) {
        fail_blocks(read, (hx_range){0, (uint32_t)read->blocks}, status);
    } else if (read->blocks) {
        read->request.count = read->blocks;
        start_parts(read);
    }
    end_part(read);
    hx_lock_release(&bucket->lock);
}

/* ---- The caller's side */

static hx_status start(hx_bucket *bucket, const hx_read_request *request, size_t count, hx_bucket_read **read_out)
{
    hx_bucket_read *read = malloc(sizeof *read + count * sizeof(hx_key));
    if (!read)
        return HX_OUT_OF_MEMORY();
    *read = (hx_bucket_read){.job.run = run_attempt,
                             .bucket = bucket,
                             .request = *request,
                             .writing = PTHREAD_RWLOCK_INITIALIZER,
                             .rows = malloc(count * request->layers.count * sizeof(hx_range)),
                             .holders = 1};
    read->request.keys = memcpy(read->keys, request->keys, count * sizeof(hx_key));
    read->request.count = count;
    size_t block_bytes = (size_t)request->layers.count * request->row_bytes;
    hx_status status = !read->rows       ? HX_OUT_OF_MEMORY()
                       : request->target ? HX_OK
                                         : take_buffer(read, count * block_bytes);
    if (status != HX_OK) {
        drop(read);
        return status;
    }
    if (!request->target) {
        read->request.target = read->buffer;
        read->request.row_part = (hx_range){0, request->row_bytes};
        read->request.block_stride = block_bytes;
        read->request.layer_stride = request->row_bytes;
    }
    if (!request->session->round)
        request->session->round = hx_log_request_round(bucket);
    read->round = request->session->round;
    read->holders++;
    hx_worker_post(bucket->readers, &read->job);
    *read_out = read;
    return HX_OK;
}

hx_status hx_bucket_read_start(hx_bucket *bucket, const hx_read_request *request, hx_bucket_read **read_out,
                               size_t *taken_out, bool *was_read_out)
{
    if (!request->session->unix_us)
        request->session->unix_us = hx_bucket_now_us(bucket);
    hx_pack_slot *first = NULL;
    hx_lock_acquire(&bucket->lock);
    size_t count = hx_bucket_is_readable(bucket, request->is_named) ? find_run(bucket, request, &first) : 0;
    hx_status status = count ? start(bucket, request, count, read_out) : HX_NOT_FOUND;
    if (status == HX_OK) {
        hx_pack_touch(bucket->catalog, first->pack, request->session->unix_us);
        *taken_out = count;
        *was_read_out = first->was_read;
        for (size_t i = 0; i < count && request->is_hit; i++)
            first[i].was_read = true;
    }
    hx_lock_release(&bucket->lock);
    return status;
}

static void cancel(hx_bucket_read *read)
{
    read->cancelled = true;
    pthread_rwlock_wrlock(&read->writing);
    pthread_rwlock_unlock(&read->writing);
}

hx_status hx_bucket_read_await(hx_bucket_read *read, int64_t deadline_ns, const char **bytes_out, size_t *blocks_out)
{
    hx_bucket *bucket = read->bucket;
    int64_t now_ns = hx_now_ns(), timeout_ns = bucket->timeout_ms * 1000000;
    if (!read->give_up_ns && deadline_ns > now_ns)
        read->give_up_ns = read->request.is_named ? INT64_MAX : now_ns + HX_MIN(timeout_ns, (deadline_ns - now_ns) / 2);
    int64_t end_ns = read->give_up_ns ? HX_MIN(deadline_ns, read->give_up_ns) : deadline_ns;
    hx_lock_acquire(&bucket->lock);
    while (!read->is_done && hx_wait_queue_wait(&read->waiter, &bucket->lock, end_ns))
        continue;
    bool is_done = read->is_done, gives_up = !is_done && read->give_up_ns && hx_now_ns() >= read->give_up_ns;
    size_t blocks = is_done ? read->blocks : 0;
    if (gives_up && read->give_up_ns - now_ns == timeout_ns) /* or only this caller is in a hurry */
        hx_bucket_note_slowness(bucket);
    hx_lock_release(&bucket->lock);
    if (!is_done && !gives_up)
        return HX_FAIL(HX_TIMEOUT, "the blocks did not come from the bucket before the deadline");
    if (gives_up)
        cancel(read);
    bucket->setup.counters->hit_blocks += read->request.is_hit ? blocks : 0;
    bucket->setup.counters->hit_bytes += blocks * read->request.layers.count * read->request.row_bytes;
    *bytes_out = read->buffer;
    *blocks_out = blocks;
    return HX_OK;
}

void hx_bucket_read_release(hx_bucket_read *read)
{
    hx_bucket *bucket = read->bucket;
    cancel(read);
    hx_lock_acquire(&bucket->lock);
    drop(read);
    hx_lock_release(&bucket->lock);
}

static bool is_current(const hx_bucket_read *read)
{
    for (size_t block = 0; block < read->blocks; block++) {
        const hx_pack_slot *slot = hx_slot_find(read->bucket->catalog, &read->keys[block], HX_PACK_STORED);
        if (!slot || (slot->pack->record.id != read->pack.id && slot->pack->record.replaces != read->pack.id))
            return false;
    }
    return true;
}

hx_status hx_bucket_read_begin_copy(hx_bucket_read *read, int64_t deadline_ns)
{
    hx_bucket *bucket = read->bucket;
    hx_lock_acquire(&bucket->lock);
    while (bucket->running_deletes && hx_wait_queue_wait(&bucket->gate, &bucket->lock, deadline_ns))
        continue;
    bool may_copy = !bucket->running_deletes && !bucket->overdue_changes && is_current(read);
    bucket->running_copies += may_copy;
    hx_lock_release(&bucket->lock);
    return may_copy ? HX_OK : HX_FAIL(HX_BUSY, "busy: the blocks may have been deleted meanwhile");
}

void hx_bucket_read_end_copy(hx_bucket_read *read)
{
    hx_bucket *bucket = read->bucket;
    hx_lock_acquire(&bucket->lock);
    if (!--bucket->running_copies)
        hx_wait_queue_wake_all(&bucket->gate);
    hx_lock_release(&bucket->lock);
}
