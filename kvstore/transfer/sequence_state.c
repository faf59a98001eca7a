/* What loading and spilling both need: giving blocks up, handing them to lower tiers, and whether a sequence fits. */
#include "kvstore/transfer/sequence_state.h"

#include "base/size.h"
#include "kvstore/index/allocator.h"
#include "kvstore/index/block_copy.h"
#include "kvstore/index/lookup.h"
#include "kvstore/transfer/load.h"
#include "kvstore/transfer/load_start.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/writer.h"

void hx_sequence_keep_first(hx_sequence *sequence, size_t blocks)
{
    hx_load *unwanted = blocks < sequence->loading ? sequence->unstarted : NULL;
    if (unwanted) {
        for (size_t i = 0; i < unwanted->count; i++)
            hx_load_fail(unwanted, &unwanted->moves[i]);
        sequence->unstarted = NULL;
        hx_load_start(unwanted);
    }
    for (; sequence->count > blocks; hx_lock_yield(transfers_of(sequence->chain)->lock)) {
        hx_block_copy *last = sequence->copies[--sequence->count];
        sequence->placement = 0;
        if (!last) {
            sequence->away--;
            continue;
        }
        const hx_block_copy *next = sequence->count > blocks ? sequence->copies[sequence->count - 1] : NULL;
        hx_load *load = last->load;
        hx_block_copy_unpin(sequence->chain->index, last);
        if (load && (!next || next->load != load))
            hx_load_cancel(load);
    }
    sequence->loading = HX_MIN(sequence->loading, blocks);
    sequence->first_scattered = sequence->first_scattered < blocks ? sequence->first_scattered : SIZE_MAX;
    sequence->keyed = HX_MIN(sequence->keyed, blocks);
    if (sequence->shedding.end > blocks)
        sequence->shedding.end = 0;
    sequence->known_tokens = HX_MIN(sequence->known_tokens, blocks * sequence->chain->space->spec.block_tokens);
    for (hx_tier tier = HX_DRAM; tier < HX_TIERS; tier++)
        sequence->written[tier] = HX_MIN(sequence->written[tier], blocks);
}

void hx_sequence_write_behind(hx_sequence *sequence)
{
    const hx_chain *chain = sequence->chain;
    size_t *in_dram = &sequence->written[HX_DRAM], *on_disk = &sequence->written[HX_DISK];
    hx_lock *lock = transfers_of(chain)->lock;
    for (; *on_disk < sequence->keyed && hx_writer_add(chain, *on_disk, false); hx_lock_yield(lock))
        ++*on_disk;
    hx_load *load = NULL;
    for (; transfers_of(chain)->options->dram_bytes && *in_dram < sequence->keyed; ++*in_dram, hx_lock_yield(lock)) {
        const hx_block *block = hx_chain_block(chain, *in_dram);
        if (block && !hx_block_in(block, HX_DRAM) && hx_block_tier(block) == HX_DEVICE &&
            hx_load_add(&load, &(hx_alloc_request){chain, *in_dram, .tier = HX_DRAM}, HX_DEVICE) != HX_OK)
            break;
    }
    hx_load_start(load);
}

void hx_sequence_drop_late(hx_sequence *sequence)
{
    if (sequence->late)
        hx_lease_release(sequence->late);
    sequence->late = NULL;
}

uint64_t hx_sequence_device_bytes(const hx_namespace_spec *spec, hx_layout layout, size_t global_tokens)
{
    /* The first rank has the most blocks and the most heads. */
    uint64_t local_blocks = hx_div_up(hx_div_up(global_tokens, spec->block_tokens), layout.kvp);
    return local_blocks * spec->layers * hx_split(spec->kv_heads, layout.tpa, 0).count * hx_spec_head_bytes(spec);
}

size_t hx_sequence_device_blocks(const hx_namespace_spec *spec, const hx_store_options *budgets)
{
    return budgets->device_bytes / hx_sequence_device_bytes(spec, budgets->layout, 1) * budgets->layout.kvp;
}

hx_status hx_sequence_check_fit(const hx_namespace_spec *spec, const hx_store_options *budgets, size_t global_tokens)
{
    size_t blocks = hx_div_up(global_tokens, spec->block_tokens), room = hx_sequence_device_blocks(spec, budgets);
    uint64_t bytes = blocks * hx_spec_block_bytes(spec);
    if (!room)
        return HX_FAIL(HX_NO_SPACE, "one block needs %s on a device, but --device-mem is %s; raise it",
                       hx_size_format(hx_sequence_device_bytes(spec, budgets->layout, 1)).text,
                       hx_size_format(budgets->device_bytes).text);
    if (blocks <= room || bytes <= HX_MAX(budgets->dram_bytes, budgets->disk_bytes))
        return HX_OK;
    return HX_FAIL(HX_NO_SPACE,
                   "%zu tokens need %s on each device, but --device-mem is %s; raise it or --kvp, or give --dram or "
                   "--disk %s to stream them from",
                   global_tokens, hx_size_format(hx_sequence_device_bytes(spec, budgets->layout, global_tokens)).text,
                   hx_size_format(budgets->device_bytes).text, hx_size_format(bytes).text);
}

hx_status hx_sequence_check_own_fit(const hx_sequence *sequence)
{
    const hx_chain *chain = sequence->chain;
    const hx_namespace_spec *spec = &chain->space->spec;
    const hx_store_options *budgets = transfers_of(chain)->options;
    const hx_tenant_usage *own = chain->space->tenant->in;
    HX_TRY(hx_sequence_check_fit(spec, budgets, chain->prefix.token_count));
    uint64_t bytes = hx_div_up(chain->prefix.token_count, spec->block_tokens) * hx_spec_block_bytes(spec);
    uint64_t most = HX_MAX(HX_MIN(own[HX_DRAM].holdable_bytes, budgets->dram_bytes),
                           HX_MIN(own[HX_DISK].quota_bytes, budgets->disk_bytes));
    if (bytes > most && bytes > own[HX_DEVICE].quota_bytes)
        return HX_FAIL(HX_NO_SPACE, "%zu tokens need %s, which is more than this tenant's quota of any tier; raise one",
                       chain->prefix.token_count, hx_size_format(bytes).text);
    return HX_OK;
}
