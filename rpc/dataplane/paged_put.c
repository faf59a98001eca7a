#include "rpc/dataplane/paged_put.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

enum { BATCHES_IN_SHARE = 4, POOL_BATCHES = 2 };

/* They finish in order. */
typedef struct batch_in_flight {
    hx_row_job *job;
    uint32_t blocks;
    char *buffer; /* for a pool, whose blocks have no place here */
} batch_in_flight;

typedef struct save {
    hx_paged_put put;
    hx_imported *pages;
    bool is_for_pool;
    size_t next_block;               /* of the part; the unsent batch has those just before it */
    size_t open_blocks, most_blocks; /* that have been begun, and not yet given to the put */
    uint32_t batch_blocks, most_batch_blocks;
    char *buffer;
    size_t first, end; /* these only grow */
    batch_in_flight batches[HX_STAGING_SLOTS];
    hx_scatter rows[HX_MAX_BATCH_BLOCKS];
} save;

static hx_status finish_batch(save *own)
{
    const batch_in_flight *oldest = &own->batches[own->first++ % HX_STAGING_SLOTS];
    size_t bytes = oldest->blocks * own->put.part->block_bytes;
    hx_status status = hx_imported_finish(own->pages, oldest->job, INT64_MAX);
    if (status == HX_OK)
        status = hx_region_check(own->put.region);
    if (status == HX_OK)
        status = own->is_for_pool ? hx_put_append(own->put.put, oldest->buffer, bytes)
                                  : hx_put_commit(own->put.put, oldest->blocks);
    free(oldest->buffer);
    own->open_blocks -= oldest->blocks;
    HX_TRY(status);
    return own->put.report(own->put.context, bytes);
}

static bool must_finish(const save *own)
{
    const hx_row_job *job = own->batches[own->first % HX_STAGING_SLOTS].job;
    return !job || hx_row_job_is_done(job) || own->end - own->first == HX_STAGING_SLOTS ||
           own->open_blocks + own->most_batch_blocks > own->most_blocks;
}

static hx_status send_batch(save *own)
{
    const hx_kv_part *part = own->put.part;
    const hx_namespace_spec *spec = hx_chain_spec(own->put.chain);
    hx_row_batch batch = {false,
                          {0, part->slice.layers.count},
                          own->put.region->blocks + own->next_block - own->batch_blocks,
                          own->batch_blocks,
                          own->rows,
                          own->is_for_pool ? part->row_bytes : hx_spec_layer_bytes(spec)};
    if (!batch.block_count)
        return HX_OK;
    batch_in_flight added = {NULL, batch.block_count, own->buffer};
    HX_TRY(hx_region_check(own->put.region));
    HX_TRY(hx_imported_start(own->pages, &batch, hx_call_step_deadline(own->put.call), &added.job));
    own->batches[own->end++ % HX_STAGING_SLOTS] = added;
    own->batch_blocks = 0;
    own->buffer = NULL;
    hx_call_note_dram(own->put.call, own->open_blocks * hx_spec_block_bytes(spec));
    while (own->first < own->end && must_finish(own))
        HX_TRY(finish_batch(own));
    return HX_OK;
}

static hx_status finish_all(save *own)
{
    HX_TRY(send_batch(own));
    while (own->first < own->end)
        HX_TRY(finish_batch(own));
    return HX_OK;
}

/* Where the next block's rows go. Empty if it is not wanted. */
static hx_status find_place(save *own, hx_scatter *rows_out)
{
    size_t block_bytes = own->put.part->block_bytes;
    if (own->is_for_pool) {
        if (!own->buffer && !(own->buffer = malloc(own->most_batch_blocks * block_bytes)))
            return HX_OUT_OF_MEMORY();
        *rows_out = hx_scatter_of(own->buffer + own->batch_blocks * block_bytes, block_bytes);
        return HX_OK;
    }
    hx_status status = hx_put_reserve(own->put.put, rows_out);
    if (status != HX_BUSY || !own->open_blocks)
        return status;
    HX_TRY(finish_all(own));
    return hx_put_reserve(own->put.put, rows_out);
}

static hx_status run(save *own)
{
    while (own->next_block < own->put.part->blocks.count) {
        hx_scatter rows;
        HX_TRY(find_place(own, &rows));
        own->next_block++;
        if (!rows.size) { /* only while no other is open */
            HX_TRY(own->put.report(own->put.context, own->put.part->block_bytes));
            continue;
        }
        own->open_blocks++;
        own->rows[own->batch_blocks++] = rows;
        if (own->batch_blocks == own->most_batch_blocks)
            HX_TRY(send_batch(own));
    }
    return finish_all(own);
}

static void choose_sizes(save *own)
{
    size_t fitting = hx_imported_batch_bytes(own->pages) / own->put.part->block_bytes;
    size_t share = hx_chain_in_flight_bytes(own->put.chain) / hx_spec_block_bytes(hx_chain_spec(own->put.chain));
    fitting = HX_MIN(own->is_for_pool ? fitting : HX_MIN(fitting, share / BATCHES_IN_SHARE), HX_MAX_BATCH_BLOCKS);
    own->most_batch_blocks = (uint32_t)HX_MAX(fitting, 1);
    own->most_blocks = own->is_for_pool ? (size_t)POOL_BATCHES * own->most_batch_blocks : share;
}

hx_status hx_paged_put_run(const hx_paged_put *put)
{
    save *own = malloc(sizeof *own);
    if (!own)
        return HX_OUT_OF_MEMORY();
    memset(own, 0, offsetof(save, batches));
    own->put = *put;
    own->pages = put->region->pages;
    own->is_for_pool = !hx_put_is_local(put->put);
    choose_sizes(own);
    hx_error outcome;
    hx_error_save(&outcome, run(own));
    for (; own->first < own->end; own->first++) {
        (void)hx_imported_finish(own->pages, own->batches[own->first % HX_STAGING_SLOTS].job, INT64_MAX);
        free(own->batches[own->first % HX_STAGING_SLOTS].buffer);
    }
    if (hx_imported_has_hung(own->pages))
        hx_put_leak_reserved(put->put);
    free(own->buffer);
    free(own);
    return hx_error_restore(&outcome);
}
