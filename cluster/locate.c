#include "cluster/locate.h"

#include "cluster/data/shard_placement.h"
#include "rpc/dataplane/convert.h"

typedef struct shard_place {
    Helixkv__V1__RunPlace message;
    hx_owners owners;
} shard_place;

static hx_status send_places(hx_call *call, const hx_chain *chain, const hx_view *view,
                             Helixkv__V1__LocateResponse response)
{
    shard_place *places = calloc(hx_shard_count(chain) + 1, sizeof *places);
    response.runs = (Helixkv__V1__RunPlace **)calloc(hx_shard_count(chain) + 1, sizeof(void *));
    char *addresses[HX_MAX_MEMBERS];
    uint32_t address_of[HX_MAX_MEMBERS] = {0}; /* counted from 1 */
    response.addresses = addresses;
    for (uint32_t shard = 0; places && response.runs && shard < hx_shard_count(chain); shard++) {
        shard_place *own = &places[shard];
        *own = (shard_place){HELIXKV__V1__RUN_PLACE__INIT, hx_shard_owners(view, chain, shard, true)};
        for (uint32_t *member = own->owners.members; member < own->owners.members + own->owners.count; member++) {
            if (!address_of[*member]) {
                addresses[response.n_addresses++] = view->members[*member].peer->address.text;
                address_of[*member] = (uint32_t)response.n_addresses;
            }
            *member = address_of[*member] - 1;
        }
        own->message.parent =
            (ProtobufCBinaryData){HX_KEY_BYTES, hx_chain_steps(chain)->keys[(size_t)shard * response.run_blocks].bytes};
        own->message.owners = own->owners.members;
        own->message.n_owners = own->owners.count;
        response.runs[response.n_runs++] = &own->message;
    }
    hx_status status = places && response.runs ? hx_message_send_last(call, &response.base) : HX_OUT_OF_MEMORY();
    free(places);
    free((void *)response.runs);
    return status;
}

hx_status hx_locate_serve(hx_cluster *cluster, hx_call *call, const hx_grant *grant,
                          const Helixkv__V1__LocateRequest *request)
{
    const Helixkv__V1__Chain *given = request->chain;
    if (!given || given->n_extras || given->n_keys || given->run)
        return HX_FAIL(HX_INVALID, "only a chain of tokens, without extras, can be located");
    HX_TRY(hx_grant_check_namespace(grant, given->namespace_));
    HX_TRY(hx_store_check_context(cluster->node.store, grant->tenant, given->context));
    hx_chain *chain;
    HX_TRY(hx_chain_read(cluster->node.store, grant->tenant, given, &chain));
    hx_spec_message spec;
    Helixkv__V1__LocateResponse response = HELIXKV__V1__LOCATE_RESPONSE__INIT;
    response.spec = hx_spec_describe(hx_chain_spec(chain), &spec);
    bool has_groups = hx_spec_has_groups(hx_chain_spec(chain));
    response.block_bytes = has_groups ? 0 : hx_spec_block_bytes(hx_chain_spec(chain));
    response.run_blocks = hx_shard_steps(chain);
    response.deletions = hx_delete_tracker_known(cluster->tracker, grant->tenant);
    response.local_blocks = *given->context || has_groups ? 0 : hx_chain_lookup(chain).blocks;
    hx_view *view = hx_view_take(cluster->members);
    hx_status status = send_places(call, chain, hx_view_for(view, has_groups), response);
    hx_view_release(view);
    hx_chain_free(chain);
    return status;
}
