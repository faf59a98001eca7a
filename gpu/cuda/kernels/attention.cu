/* Paged causal attention for a batch: one grid for the sequences of one row, one for the others, and one that joins the
 * parts of both. This file sizes them, from the batch's shape alone. */
#include "gpu/cuda/kernels/attention_pieces.h"

namespace hx
{
namespace
{

constexpr uint32_t MAX_WAVES = 4, MOST_PIECES = 8192, FEWEST_TILE_QUERIES = 16;

/* The sum of `size(sequence)` over the first `count` sequences. */
template <typename Size> __device__ __forceinline__ uint64_t sum_sizes(const hx_kv_view &kv, uint32_t count, Size size)
{
    uint64_t sum = 0;
#pragma unroll 1
    for (uint32_t i = threadIdx.x % WARP; i < count; i += WARP)
        sum += size(kv.sequences + i);
#pragma unroll
    for (int distance = 1; distance < static_cast<int>(WARP); distance *= 2) {
        uint64_t high = __shfl_xor_sync(ALL_LANES, static_cast<uint32_t>(sum >> 32), distance);
        sum += high << 32 | __shfl_xor_sync(ALL_LANES, static_cast<uint32_t>(sum), distance);
    }
    return sum;
}

/* A warp places each of prefill's pieces. A sequence gets parts in proportion to its share of the work. */
__global__ void place_kernel(attention_plan plan)
{
    follow_previous_kernel();
    const hx_kv_view &kv = plan.args.kv;
    auto across = [&](const hx_kv_sequence *each) { return each->rows > 1 ? prefill_query_tiles(plan, each) : 0; };
    uint64_t work = sum_sizes(kv, kv.sequence_count, [&](const hx_kv_sequence *each) {
        return static_cast<uint64_t>(across(each)) * token_tiles(plan, each);
    });
    auto parts_of = [&](const hx_kv_sequence *each) {
        uint64_t tiles = token_tiles(plan, each);
        return each->rows > 1 && tiles ? prefill_parts(tiles, tiles * plan.pieces / work) : 1;
    };
    sequence_line line(kv, [&](const hx_kv_sequence *each) { return across(each) * parts_of(each); });
    prefill_place place = {};
    if (blockIdx.x < line.length) {
        uint2 passed = line.before(blockIdx.x);
        uint32_t slots =
            sum_sizes(kv, passed.x, [&](const hx_kv_sequence *each) { return each->rows * (parts_of(each) - 1); });
        place = {passed.x, blockIdx.x - passed.y, parts_of(kv.sequences + passed.x), slots};
    }
    if (threadIdx.x == 0)
        plan.places[blockIdx.x] = place;
}

/* How many pieces of each KV head run at once, if `across` blocks work on each. */
uint32_t wave_of(const hx_cuda_launcher &launcher, const attention_variant &variant, uint32_t across)
{
    return HX_MAX(variant.blocks_per_multiprocessor * launcher.multiprocessors / across, 1);
}

/* The fewest waves that one sequence's tiles of queries nearly fill, when each is cut into as many parts. */
uint32_t waves_to_fill(uint32_t wave, uint32_t query_tiles)
{
    if (8 * static_cast<uint64_t>(query_tiles) >= 7 * hx_round_up(query_tiles, wave))
        return 1;
    uint32_t waves = 1;
    while (waves < MAX_WAVES &&
           8 * hx_round_down(static_cast<uint64_t>(waves) * wave, query_tiles) < 7ULL * waves * wave)
        waves++;
    return waves;
}

const char *run(const hx_cuda_launcher &launcher, const attention_variant &variant, attention_plan plan, dim3 grid)
{
    plan.tile_queries = variant.tile_queries;
    plan.tile_tokens = variant.tile_tokens;
    if (!plan.decodes && plan.places) {
        cudaLaunchConfig_t placing = geometry(launcher.stream, grid.x / plan.args.kv.kv_heads, WARP);
        if (const char *why = HX_LAUNCH(overlapping(launcher, placing), place_kernel, plan))
            return why;
    }
    /* Started early, it would fill every multiprocessor before the last micro-batch's exchange could start. */
    cudaLaunchConfig_t config = geometry(launcher.stream, grid, variant.threads, variant.shared_bytes);
    return HX_LAUNCH(plan.args.kv.kvp > 1 ? config : overlapping(launcher, config), variant.kernel, plan);
}

/* Each of these two uses at most `slots` slots, and tells the most parts that a sequence can get. */
const char *run_decodes(const hx_cuda_launcher &launcher, attention_plan plan, size_t slots, uint32_t *parts_out)
{
    const hx_kv_view &kv = plan.args.kv;
    attention_variant variant = decode_variant(kv, kv.group);
    uint32_t across = kv.kv_heads * hx_div_up(kv.group, variant.tile_queries);
    *parts_out = HX_MIN(wave_of(launcher, variant, across), slots + 1);
    plan.decodes = true;
    return run(launcher, variant, plan, dim3(across, *parts_out));
}

const char *run_prefills(const hx_cuda_launcher &launcher, attention_plan plan, uint32_t rows, size_t slots,
                         uint32_t *parts_out)
{
    const hx_kv_view &kv = plan.args.kv;
    uint32_t sequences = kv.sequence_count - plan.args.decodes, queries = (rows - plan.args.decodes) * kv.group;
    attention_variant variant = prefill_variant(launcher, plan.args);
    if (!variant.kernel)
        variant = decode_variant(kv, queries);
    uint32_t query_tiles = hx_div_up(queries, variant.tile_queries) + sequences - 1;
    uint32_t wave = wave_of(launcher, variant, kv.kv_heads);
    uint32_t waves = sequences == 1 ? waves_to_fill(wave, query_tiles) : MAX_WAVES;
    plan.pieces = HX_MIN(HX_MIN(waves * wave, MOST_PIECES), slots * kv.group / variant.tile_queries);
    *parts_out = HX_MAX(plan.pieces / (sequences == 1 ? query_tiles : 1), 1);
    uint32_t most_pieces = sequences == 1 ? query_tiles * *parts_out : query_tiles + plan.pieces;
    return run(launcher, variant, plan, dim3(most_pieces * kv.kv_heads));
}

} // namespace

const char *open_attention(hx_cuda_launcher *launcher)
{
    const char *why = open_decode_variants();
    return why ? why : open_prefill_variants(launcher);
}

const char *attention(const hx_cuda_launcher &launcher, const hx_attention &args, uint32_t rows)
{
    const hx_kv_view &kv = args.kv;
    if (kv.kv_heads == 0 || kv.group == 0)
        return nullptr;
    if (!decode_variant(kv, 1).kernel)
        return "attention needs fp16, bf16 or fp8 KV, and a head size of at most 256, or a latent of at most 512";
    if ((args.decodes == kv.sequence_count) != (rows == kv.sequence_count) || args.decodes > kv.sequence_count)
        return "attention's count of decodes does not fit its rows and sequences";
    size_t places = static_cast<size_t>(rows) * kv.group / FEWEST_TILE_QUERIES + kv.sequence_count + MOST_PIECES;
    size_t list_bytes = places * sizeof(prefill_place) + rows * sizeof(hx_range);
    if (list_bytes > launcher.scratch_bytes)
        return "a step has more rows than attention's scratch memory can list; lower --prefill-chunk";
    size_t slot_bytes = sizeof(float) * (hx_kv_value_dim(&kv) + HX_PARTIAL_EXTRA) * kv.kv_heads * kv.group;
    size_t slots = (launcher.scratch_bytes - list_bytes) / slot_bytes;
    attention_plan plan = {};
    plan.args = args;
    plan.later_parts = static_cast<hx_range *>(launcher.scratch);
    plan.places = kv.sequence_count > 1 ? reinterpret_cast<prefill_place *>(plan.later_parts + rows) : nullptr;
    plan.slots = static_cast<float *>(launcher.scratch) + list_bytes / sizeof(float);
    uint32_t decode_parts = 1, prefill_parts = 1;
    const char *why = args.decodes ? run_decodes(launcher, plan, slots / 2, &decode_parts) : nullptr;
    plan.first_slot = decode_parts - 1;
    if (!why && args.decodes < kv.sequence_count)
        why = run_prefills(launcher, plan, rows, slots - plan.first_slot, &prefill_parts);
    uint32_t most_parts = HX_MAX(decode_parts, prefill_parts);
    return why || most_parts == 1 ? why : join_parts(launcher, plan, rows, prefill_parts > 1, most_parts);
}

} // namespace hx
