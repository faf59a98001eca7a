/* The put of a named context that lives in the bucket. Its bytes go straight there, a pack at a time, so it may be
 * larger than the other tiers. Blocks that it does not carry are copied from those. */
#include "kvstore/bucket/names.h"
#include "kvstore/bucket/upload.h"
#include "kvstore/index/lookup.h"
#include "kvstore/object_state.h"
#include "kvstore/private.h"

#include <stdlib.h>

enum { MAX_PUT_PACKS = 2 * HX_OBJECT_WRITERS };

struct hx_object_put {
    hx_object_tier *tier;
    const hx_chain *chain;
    hx_put_options options;
    size_t depth, received; /* of the block that is arriving */
    char *place;            /* of that block; NULL if the bucket has it */
    hx_upload *upload;      /* that is being filled, or NULL */
    hx_key parent;          /* of its first block */
    size_t new_blocks;
    /* The tier's lock guards these. The packs on their way may outlast the put's caller. */
    size_t holders;
    hx_error failure;
};

typedef struct put_pack {
    hx_job job;
    hx_object_put *put;
    hx_upload *upload;
    hx_key parent;
} put_pack;

static const hx_key *keys_from(const hx_chain *chain, size_t block)
{
    return hx_chain_keys(chain) + 1 + block;
}

/* Of the groups' needed blocks, about what no context in the bucket has yet. It keeps those that are there. */
static uint64_t count_unpinned_bytes(hx_bucket *bucket, const hx_chain *chain)
{
    uint64_t bytes = 0;
    for (const hx_chain *group = chain; group; group = group->next_group) {
        size_t first = hx_chain_first_needed(group), count = hx_chain_blocks(group) - first;
        size_t stored = hx_bucket_count(bucket, keys_from(group, first), count, HX_STORED, true);
        if (stored)
            hx_bucket_touch(bucket, keys_from(group, first + stored - 1), hx_bucket_now_us(bucket));
        count -= hx_bucket_find_pinned(bucket, keys_from(group, first), count, 1, true);
        bytes += count * group->space->block_bytes;
    }
    return bytes;
}

hx_status hx_object_put_start(hx_object_tier *tier, const hx_chain *chain, const hx_put_options *options,
                              hx_object_put **put_out)
{
    if (chain == chain->first_group) {
        HX_TRY(hx_bucket_refresh(tier->bucket));
        HX_TRY(
            hx_bucket_check_room(tier->bucket, count_unpinned_bytes(tier->bucket, chain), chain->steps->token_count));
    }
    hx_object_put *put = malloc(sizeof *put);
    if (!put)
        return HX_OUT_OF_MEMORY();
    *put = (hx_object_put){tier, chain, *options, HX_MIN(options->first_block, hx_chain_blocks(chain)), .holders = 1};
    *put_out = put;
    return HX_OK;
}

/* ---- Packs */

static void release(hx_object_put *put)
{
    if (!--put->holders)
        free(put);
}

static void write_pack(hx_job *job)
{
    put_pack *pack = HX_CONTAINER(job, put_pack, job);
    hx_object_tier *tier = pack->put->tier;
    hx_status status = hx_upload_reserve(pack->upload, &pack->parent, hx_bucket_now_us(tier->bucket));
    if (status == HX_OK)
        status = hx_upload_commit(pack->upload);
    hx_upload_free(pack->upload);
    hx_lock_acquire(&tier->lock);
    if (status != HX_OK) /* the bucket's refusal is not about the caller's own token or input */
        hx_error_save(&pack->put->failure, status == HX_NO_SPACE || status == HX_NO_MEMORY ? status : HX_UNAVAILABLE);
    tier->put_packs--;
    release(pack->put);
    hx_wait_queue_wake_all(&tier->put_progress);
    hx_lock_release(&tier->lock);
    free(pack);
}

/* With the tier's lock. */
static hx_status await_progress(hx_object_put *put)
{
    if (!hx_wait_queue_wait(&put->tier->put_progress, &put->tier->lock, put->options.deadline_ns))
        return HX_FAIL(HX_TIMEOUT, "the bucket did not take the context before the deadline");
    return hx_error_restore(&put->failure);
}

static hx_status send_pack(hx_object_put *put)
{
    hx_object_tier *tier = put->tier;
    if (!put->upload)
        return HX_OK;
    put_pack *pack = malloc(sizeof *pack);
    if (!pack)
        return HX_OUT_OF_MEMORY();
    *pack = (put_pack){.job.run = write_pack, .put = put, .upload = put->upload, .parent = put->parent};
    hx_upload_mark_filled(put->upload, (hx_range){0, (uint32_t)hx_upload_blocks(put->upload)});
    hx_lock_acquire(&tier->lock);
    hx_status status = hx_error_restore(&put->failure);
    while (status == HX_OK && tier->put_packs >= MAX_PUT_PACKS)
        status = await_progress(put);
    if (status == HX_OK) {
        tier->put_packs++;
        put->holders++;
        put->upload = NULL;
        hx_worker_post(tier->putters, &pack->job);
    } else {
        free(pack);
    }
    hx_lock_release(&tier->lock);
    return status;
}

static hx_status flush(hx_object_put *put)
{
    HX_TRY(send_pack(put));
    hx_lock_acquire(&put->tier->lock);
    hx_status status = hx_error_restore(&put->failure);
    while (status == HX_OK && put->holders > 1)
        status = await_progress(put);
    hx_lock_release(&put->tier->lock);
    return status;
}

/* ---- Blocks */

static hx_status begin_block(hx_object_put *put)
{
    size_t blocks = hx_chain_blocks(put->chain);
    const hx_key *key = keys_from(put->chain, put->depth);
    if (put->depth == blocks)
        return HX_FAIL(HX_INVALID, "the data is longer than the %zu whole blocks that the tokens make", blocks);
    put->place = NULL;
    if (hx_bucket_count(put->tier->bucket, key, 1, HX_STORED, true))
        return HX_OK;
    if (!put->upload) {
        HX_TRY(hx_upload_create(put->tier->bucket, hx_chain_spec(put->chain), blocks - put->depth, &put->upload));
        put->parent = key[-1];
    }
    put->place = hx_upload_place(put->upload, hx_upload_blocks(put->upload));
    return HX_OK;
}

static hx_status end_block(hx_object_put *put)
{
    const hx_key *key = keys_from(put->chain, put->depth++);
    put->received = 0;
    if (!put->place)
        return HX_OK;
    put->new_blocks++;
    hx_upload_add(put->upload, key);
    return hx_upload_is_full(put->upload) ? send_pack(put) : HX_OK;
}

hx_status hx_object_put_fill(hx_object_put *put, size_t size, hx_put_filler *fill, void *context)
{
    size_t block_bytes = put->chain->space->block_bytes;
    for (size_t count; size; size -= count) {
        if (!put->received)
            HX_TRY(begin_block(put));
        count = HX_MIN(size, block_bytes - put->received);
        HX_TRY(fill(context, put->place ? put->place + put->received : NULL, count));
        if ((put->received += count) == block_bytes)
            HX_TRY(end_block(put));
    }
    return HX_OK;
}

static hx_status copy_next(void *context, void *to, size_t size)
{
    const char **next = context;
    if (to)
        memcpy(to, *next, size);
    *next += size;
    return HX_OK;
}

static hx_status take_bytes(void *put, const void *bytes, size_t size)
{
    return hx_object_put_fill(put, size, copy_next, (void *)&bytes);
}

static hx_status copy_missing(hx_object_put *put, const hx_chain *from)
{
    hx_bucket *bucket = put->tier->bucket;
    size_t first = hx_chain_first_needed(from), end = hx_chain_blocks(from);
    for (put->depth = first;;) {
        put->depth += hx_bucket_count(bucket, keys_from(from, put->depth), end - put->depth, HX_STORED, true);
        if (put->depth == end)
            return flush(put);
        size_t count = hx_bucket_count(bucket, keys_from(from, put->depth), end - put->depth, HX_STORED, false), copied;
        HX_TRY(hx_chain_copy(from, (hx_range){(uint32_t)put->depth, (uint32_t)count}, (hx_block_sink){take_bytes, put},
                             put->options.deadline_ns, &copied));
        if (copied < count)
            return HX_FAIL(HX_NOT_FOUND, "only %zu of the %zu blocks are cached; put the rest", put->depth - first,
                           end - first);
    }
}

hx_status hx_object_put_finish(hx_object_put *put, hx_put_result *result_out)
{
    const hx_chain *chain = put->chain;
    size_t blocks = hx_chain_blocks(chain), new_blocks = put->new_blocks;
    if (put->depth < blocks)
        return HX_FAIL(HX_INVALID, "the data ends in block %zu, but the tokens make %zu whole blocks", put->depth + 1,
                       blocks);
    HX_TRY(flush(put));
    hx_chain *from;
    HX_TRY(hx_chain_clone_above_bucket(chain, SIZE_MAX, &from));
    from->remote_only = hx_chain_may_be_deleted(from);
    hx_status status = copy_missing(put, from);
    hx_chain_free(from);
    HX_TRY(status);
    if (chain == chain->first_group)
        HX_TRY(hx_object_name_in_bucket(put->tier, chain, &put->options));
    *result_out = (hx_put_result){blocks, new_blocks};
    return HX_OK;
}

void hx_object_put_free(hx_object_put *put)
{
    hx_lock *lock = &put->tier->lock;
    hx_upload_free(put->upload);
    hx_lock_acquire(lock);
    release(put);
    hx_lock_release(lock);
}
