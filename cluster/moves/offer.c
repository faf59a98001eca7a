#include "cluster/moves/offer.h"

#include "kvstore/shard_paths.h"

hx_offer hx_offer_of(hx_store *store, const hx_namespace_info *space, const Helixkv__Internal__AdoptRequest *request)
{
    hx_offer offer = {store, request, hx_fingerprint_of_shards(&space->digest),
                      .layout = hx_step_layout_of(&space->spec),
                      .has_fixed_depths = hx_spec_has_fixed_depths(&space->spec)};
    for (uint32_t number = 0; number < hx_spec_group_count(&space->spec); number++) {
        hx_group group = hx_spec_group(&space->spec, number);
        offer.block_bytes[number] = hx_group_block_bytes(&group);
    }
    return offer;
}

hx_key_list hx_offer_keys(const hx_offer *offer, const hx_key *keys, size_t steps)
{
    return (hx_key_list){offer->request->tenant, offer->request->namespace_,         .of_shards = true, .keys = keys,
                         .count = steps,         .step_blocks = offer->layout.blocks};
}

uint64_t hx_offer_bytes(const hx_offer *offer, const uint8_t *marks, size_t steps)
{
    uint64_t bytes = 0;
    for (size_t step = 0; step < steps; step++)
        for (uint32_t group = 0; group < HX_MAX_GROUPS && offer->layout.groups[group].count; group++)
            for (uint32_t nth = 0; nth < offer->layout.groups[group].count; nth++)
                bytes += *marks++ ? offer->block_bytes[group] : 0;
    return bytes;
}

typedef struct offer_walk {
    const hx_offer *offer;
    uint8_t *marks;
    hx_offer_visitor *visit;
    void *context;
    uint32_t steps[HX_PATH_STEPS]; /* of the present path, among the offer's */
} offer_walk;

static uint8_t *mark_of(const offer_walk *walk, const hx_chain *group, size_t depth)
{
    const hx_step_layout *layout = &walk->offer->layout;
    hx_range own = layout->groups[hx_chain_spec(group)->group];
    return &walk->marks[(size_t)walk->steps[depth / own.count] * layout->blocks + own.first + depth % own.count];
}

static hx_status walk_group(const offer_walk *walk, const hx_chain *group)
{
    for (size_t depth = 0, blocks = hx_chain_blocks(group); depth < blocks; depth++) {
        hx_range range = {(uint32_t)depth, 0};
        while (depth + range.count < blocks && *mark_of(walk, group, depth + range.count))
            range.count++;
        size_t done = 0;
        if (range.count)
            HX_TRY(walk->visit(walk->context, group, range, walk->steps, &done));
        if ((depth += done) < blocks)
            *mark_of(walk, group, depth) = 0;
    }
    return HX_OK;
}

/* Opaque blocks that are not marked are left out, or each gap would end a segment on the receiver's disk. */
static hx_status walk_path(offer_walk *walk, hx_range path)
{
    const Helixkv__Internal__AdoptRequest *request = walk->offer->request;
    hx_key keys[HX_PATH_STEPS];
    size_t steps = 0;
    for (uint32_t step = path.first; step < path.first + path.count; step++) {
        if (!walk->offer->has_fixed_depths && !walk->marks[step])
            continue;
        keys[steps] = ((const hx_key *)request->keys.data)[step];
        walk->steps[steps++] = step;
    }
    hx_chain *chain;
    HX_TRY(hx_path_open(walk->offer->store, request->tenant, request->namespace_, keys, steps, &chain));
    hx_status status = hx_key_equal(&hx_chain_spec(chain)->fingerprint, &walk->offer->fingerprint)
                           ? HX_OK
                           : HX_FAIL(HX_NOT_FOUND, "the namespace '%s' has been deleted", request->namespace_);
    for (uint32_t group = 0; status == HX_OK && group < hx_spec_group_count(hx_chain_spec(chain)); group++)
        status = walk_group(walk, hx_chain_group(chain, group));
    hx_chain_free(chain);
    return status;
}

hx_status hx_offer_walk(const hx_offer *offer, uint8_t *marks, hx_offer_visitor *visit, void *context)
{
    offer_walk walk = {offer, marks, visit, .context = context};
    hx_range path = {0};
    for (size_t nth = 0; nth < offer->request->n_path_steps; nth++) {
        path = (hx_range){path.first + path.count, offer->request->path_steps[nth]};
        if (hx_offer_bytes(offer, marks + (size_t)path.first * offer->layout.blocks, path.count))
            HX_TRY(walk_path(&walk, path));
    }
    return HX_OK;
}
