/* Which heads, columns and experts are each rank's. */
#include "base/error.h"
#include "engine/model/weights/weights.h"

hx_status hx_layout_check(const hx_model_config *config, hx_layout layout, uint32_t ep)
{
    uint32_t ranks = layout.kvp * layout.tpa;
    if (layout.tpa > 1 && config->latent.dim)
        return HX_FAIL(HX_INVALID, "--tpa %u cannot split this model's one latent KV head (MLA); use --kvp instead",
                       layout.tpa);
    if (layout.tpa > config->kv_heads)
        return HX_FAIL(HX_INVALID, "--tpa %u is more than this model's %u KV head%s; lower it and raise --kvp",
                       layout.tpa, config->kv_heads, config->kv_heads == 1 ? "" : "s");
    if (ep > 1 && !config->experts.routing.experts)
        return HX_FAIL(HX_INVALID, "--ep splits experts, and this model has none; leave it out");
    if (ranks % ep)
        return HX_FAIL(HX_INVALID, "--ep %u does not divide the %u rank%s of --kvp times --tpa; change one of them", ep,
                       ranks, ranks == 1 ? "" : "s");
    return HX_OK;
}

hx_share hx_share_of(const hx_model_config *config, hx_layout layout, uint32_t ep, uint32_t rank)
{
    uint32_t ranks = layout.kvp * layout.tpa, tpf = ranks / ep;
    hx_share share = {.kvp_rank = rank / layout.tpa,
                      .tpa_rank = rank % layout.tpa,
                      .ffn = hx_split(config->ffn, ranks, rank),
                      .shared_ffn = hx_split(config->experts.shared_ffn, ranks, rank),
                      .experts = hx_split(config->experts.routing.experts, ep, rank / tpf),
                      .expert_ffn = hx_split(config->experts.ffn, tpf, rank % tpf),
                      .vocab = hx_split(config->vocab, ranks, rank)};
    share.kv_heads = hx_split(config->kv_heads, layout.tpa, share.tpa_rank);
    hx_range queries = hx_scaled(share.kv_heads, config->heads / config->kv_heads);
    share.merged_heads = hx_split(queries.count, layout.kvp, share.kvp_rank);
    share.merged_heads.first += queries.first;
    return share;
}
