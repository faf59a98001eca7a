#include "kvstore/group_put.h"

#include "base/error.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/remote.h"

#include <stdlib.h>

struct hx_group_put {
    const hx_chain *chain;
    uint32_t count, receiving;
    bool keeps_all; /* the groups that it leaves out become durable too */
    struct {
        hx_put *put; /* NULL for a group that is left out */
        uint64_t missing_bytes;
    } groups[];
};

static hx_status start_group(hx_group_put *put, const hx_selection *selection, hx_put_options options, uint32_t group)
{
    const hx_chain *chain = hx_chain_group(put->chain, group);
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    const hx_selected_group *own = &selection->groups[group];
    if (!own->on && !put->keeps_all)
        return HX_OK;
    hx_range blocks = hx_selected_blocks(spec, selection, group, hx_chain_whole_tokens(chain));
    uint64_t block_bytes = hx_slice_bytes(spec, &own->slice);
    options.slice = own->on && block_bytes < hx_spec_block_bytes(spec) ? &own->slice : NULL;
    options.first_block = blocks.first;
    /* The first group's put pins every group's blocks as it starts, and names them as it ends. */
    options.durable = options.durable || options.context;
    options.context =
        group && !hx_chain_uses_remote(chain) && !hx_put_goes_to_bucket(&options) ? NULL : options.context;
    put->groups[group].missing_bytes = blocks.count * block_bytes;
    return hx_put_start(chain, &options, &put->groups[group].put);
}

/* If they are not, they may be another rank's to put. */
static bool are_other_groups_cached(const hx_chain *chain, const hx_selection *selection)
{
    hx_selection others = hx_select_all(hx_chain_spec(chain), 0);
    bool has_any = false;
    for (uint32_t group = 0; group < hx_spec_group_count(hx_chain_spec(chain)); group++) {
        others.groups[group].on = !selection->groups[group].on;
        has_any = has_any || others.groups[group].on;
    }
    return has_any && hx_chain_resume(chain, &others, SIZE_MAX).blocks == hx_chain_blocks(chain);
}

hx_status hx_group_put_start(const hx_chain *chain, const hx_selection *selection, const hx_put_options *options,
                             hx_group_put **put_out)
{
    uint32_t count = hx_spec_group_count(hx_chain_spec(chain));
    hx_group_put *put = calloc(1, sizeof *put + count * sizeof *put->groups);
    if (!put)
        return HX_OUT_OF_MEMORY();
    put->chain = chain;
    put->count = count;
    put->keeps_all = options->context ||
                     (options->durable && hx_chain_spans_groups(chain) && are_other_groups_cached(chain, selection));
    for (uint32_t group = 0; group < count; group++) {
        hx_status status = start_group(put, selection, *options, group);
        if (status != HX_OK) {
            hx_group_put_abort(put);
            return status;
        }
    }
    *put_out = put;
    return HX_OK;
}

/* Counts up to `size` bytes against the group that they belong to. */
static hx_status take_share(hx_group_put *put, size_t size, size_t *count_out)
{
    while (put->receiving < put->count && !put->groups[put->receiving].missing_bytes)
        put->receiving++;
    if (put->receiving == put->count)
        return HX_FAIL(HX_INVALID, "the data is longer than the whole blocks that the tokens make");
    *count_out = HX_MIN(size, put->groups[put->receiving].missing_bytes);
    put->groups[put->receiving].missing_bytes -= *count_out;
    return HX_OK;
}

hx_status hx_group_put_append(hx_group_put *put, const void *bytes, size_t size)
{
    for (size_t done = 0, count; done < size; done += count) {
        HX_TRY(take_share(put, size - done, &count));
        HX_TRY(hx_put_append(put->groups[put->receiving].put, (const char *)bytes + done, count));
    }
    return HX_OK;
}

hx_status hx_group_put_fill(hx_group_put *put, size_t size, hx_put_filler *fill, void *context)
{
    for (size_t count; size > 0; size -= count) {
        HX_TRY(take_share(put, size, &count));
        HX_TRY(hx_put_fill(put->groups[put->receiving].put, count, fill, context));
    }
    return HX_OK;
}

hx_put *hx_group_put_part(const hx_group_put *put, uint32_t group)
{
    return put->groups[group].put;
}

hx_status hx_group_put_finish(hx_group_put *put, hx_group_put_result *result_out)
{
    const hx_namespace_spec *spec = hx_chain_spec(put->chain);
    hx_put_result last = {0};
    size_t new_tokens = 0;
    hx_status status = HX_OK;
    for (uint32_t group = put->count; status == HX_OK && group-- > 0;) {
        if (!put->groups[group].put)
            continue;
        status = hx_put_finish(put->groups[group].put, &last);
        put->groups[group].put = NULL;
        new_tokens = HX_MAX(new_tokens, last.new_blocks * hx_spec_group(spec, group).block_tokens);
    }
    if (status == HX_OK) {
        size_t stored_blocks =
            hx_chain_spans_groups(put->chain) ? hx_chain_lookup(put->chain).blocks : last.stored_blocks;
        *result_out = (hx_group_put_result){stored_blocks * spec->block_tokens, new_tokens};
    }
    hx_group_put_abort(put);
    return status;
}

void hx_group_put_abort(hx_group_put *put)
{
    for (uint32_t group = 0; put && group < put->count; group++)
        hx_put_abort(put->groups[group].put);
    free(put);
}
