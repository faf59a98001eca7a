/* NCCL connects ranks, and allocates for that, when a collective first takes a route or an algorithm. It cannot go on
 * after running out of memory, so every kind and size of collective that a step uses runs once at the start. What the
 * buffers hold does not matter. */
#include "base/clock.h"
#include "engine/exec/step.h"

/* Among `count` ranks that are `stride` apart, of which the first `receivers` get a float from each. With none, it is
 * an all-reduce of so many rows. */
static hx_status run_collective(const hx_forward *forward, uint32_t first, uint32_t stride, uint32_t count,
                                uint32_t receivers, size_t rows)
{
    hx_member members[HX_MAX_DEVICES];
    for (uint32_t i = 0; i < count; i++) {
        uint32_t own = first + i * stride - forward->shard_map.ranks.first * forward->options.layout.tpa;
        const hx_rank *rank = &forward->ranks[own < forward->rank_count ? own : 0];
        members[i] = own < forward->rank_count ? (hx_member){rank->stream, rank->residual, rank->hidden, i < receivers}
                                               : (hx_member){.share = i < receivers};
    }
    return receivers ? hx_gpu_all_to_all(members, count, false)
                     : hx_gpu_all_reduce(members, count, rows * forward->options.config->hidden);
}

hx_status hx_warm_up_collectives(const hx_forward *forward)
{
    hx_layout layout = forward->options.layout;
    uint32_t ranks = layout.kvp * layout.tpa, max_rows = forward->options.max_rows;
    if (ranks == 1 || hx_gpu_uses_host_memory(forward->options.weights->gpu))
        return HX_OK;
    for (size_t rows = 1; rows < 2 * (size_t)max_rows; rows *= 2)
        HX_TRY(run_collective(forward, 0, 1, ranks, 0, HX_MIN(rows, max_rows)));
    for (uint32_t tpa_rank = 0; layout.kvp > 1 && tpa_rank < layout.tpa; tpa_rank++)
        HX_TRY(run_collective(forward, tpa_rank, layout.tpa, layout.kvp, layout.kvp, 0));
    HX_TRY(run_collective(forward, 0, 1, ranks, 1, 0));
    for (const hx_rank *rank = forward->ranks; rank < forward->ranks + forward->rank_count; rank++)
        HX_TRY(hx_stream_record(rank->stream, rank->step_done));
    for (const hx_rank *rank = forward->ranks; rank < forward->ranks + forward->rank_count; rank++)
        HX_TRY(hx_event_wait(rank->step_done, hx_deadline_in_ms(HX_STEP_TIMEOUT_MS)));
    return HX_OK;
}
