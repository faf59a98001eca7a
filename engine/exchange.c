/* Swaps attention results within each KVP group. */
#include "engine/step.h"

/* One all-to-all in each KVP group, with o, m and l in the same message. */
static hx_status exchange_results(const hx_step *now)
{
    hx_layout layout = now->forward->options.layout;
    size_t head_floats = (size_t)now->rows * (now->config->head_dim + HX_PARTIAL_EXTRA);
    for (uint32_t tpa_rank = 0; layout.kvp > 1 && tpa_rank < layout.tpa; tpa_rank++) {
        hx_member members[HX_MAX_DEVICES];
        for (uint32_t i = 0; i < layout.kvp; i++) {
            const hx_rank *rank = &now->forward->ranks[i * layout.tpa + tpa_rank];
            members[i] = (hx_member){rank->stream, rank->results, rank->peer_results,
                                     rank->weights->share.merged_heads.count * head_floats};
        }
        HX_TRY(hx_gpu_all_to_all(members, layout.kvp));
    }
    return HX_OK;
}

hx_status hx_attend_and_exchange(const hx_step *now)
{
    for (size_t i = 0, row = 0; i < now->count; row += now->items[i++].tokens.count)
        HX_TRY(hx_attend(now, i, row));
    return hx_step_needs_output(now) ? exchange_results(now) : HX_OK;
}
