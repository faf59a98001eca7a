/* Paged causal attention, for decode and prefill alike.
 *
 * The queries of a KV head are its whole group in each row, row after row. A thread block takes a tile of them, and
 * streams that head's K and V through shared memory once for all, a tile of a few slabs at a time. In prefill its warps
 * take different queries and each reads the whole tile. In decode there are too few queries for that, so they take the
 * same queries and different slabs.
 *
 * Where that leaves the GPU short of blocks, tiles are also dealt round robin to several `splits`, whose results are
 * then merged. The grid depends on shapes alone, never on a position, so a graph can replay it.
 *
 * A window's running result is an ordinary one, from which the first part carries on. */
#include "gpu/cuda/kernels/launcher.h"
#include "gpu/cuda/kernels/warp_attention.h"

namespace hx
{
namespace
{

/* Two tiles of 32 KiB are in flight while a third is used. With two blocks on each of an H100's multiprocessors that
 * is 16 MiB in all, several times its bandwidth-delay product. 96 KiB also fits the smallest GPUs that run sm_80. */
constexpr uint32_t WARPS = 4, THREADS = WARPS * WARP, STAGES = 3, BLOCKS_PER_MULTIPROCESSOR = 2;
template <uint32_t DIM> constexpr uint32_t TILE_SLABS = IS_WIDE<DIM> ? 1 : DIM > 128 ? 2 : 4;
template <hx_dtype DTYPE, uint32_t DIM>
constexpr uint32_t TILES_BYTES = sizeof(kv_slab<DTYPE, DIM>) * STAGES *TILE_SLABS<DIM>;

struct attention_launch {
    hx_attention args;
    float *parts; /* [part][head][part_rows] results, with a part for each split and each warp's share of slabs */
    uint32_t part_rows;
    uint32_t queries; /* of each KV head */
    uint32_t query_warps;
};

/* How many of the window's tokens the last of `count` queries from `first` sees. Queries past the end see none. */
__device__ __forceinline__ uint32_t visible_tokens(const attention_launch &work, uint32_t first, uint32_t count)
{
    if (first >= work.queries)
        return 0;
    return hx_attention_visible(&work.args, (HX_MIN(first + count, work.queries) - 1) / work.args.kv.group);
}

/* Calls `use(tile, its first token)` for this split's tiles of the first `tokens` tokens. */
template <hx_dtype DTYPE, uint32_t DIM, typename Use>
__device__ __forceinline__ void stream_tiles(const hx_kv_view &kv, uint32_t tokens, Use use)
{
    constexpr uint32_t SLABS = TILE_SLABS<DIM>, TILE_TOKENS = SLABS * SLAB_TOKENS, AHEAD = STAGES - 1;
    auto *tiles = shared_memory<kv_slab<DTYPE, DIM>[SLABS]>();
    uint32_t slab = threadIdx.x / (THREADS / SLABS), first = blockIdx.y * TILE_TOKENS, stride = gridDim.y * TILE_TOKENS;
    if (first >= tokens)
        return;
    uint32_t steps = (tokens - first + stride - 1) / stride + AHEAD, token = first + slab * SLAB_TOKENS;
    /* The block table is read a step early, so that no copy waits for it. */
    auto look_up = [&] { return token < tokens ? kv.blocks[token / SLAB_TOKENS] : nullptr; };
    const void *block = look_up();
    size_t offset = kv.layer_offset_bytes + hx_kv_head_bytes(&kv) * blockIdx.z;
    for (uint32_t step = 0; step < steps; step++) {
        await_copies<AHEAD - 1>();
        __syncthreads(); /* the oldest tile has arrived for every warp, and all are done with the one before it */
        if (token < tokens)
            tiles[step % STAGES][slab].template fetch<THREADS / SLABS>(kv, static_cast<const char *>(block) + offset,
                                                                       tokens - token);
        commit_copies();
        token += stride;
        block = look_up();
        if (step >= AHEAD)
            use(tiles[(step - AHEAD) % STAGES], first + (step - AHEAD) * stride);
    }
}

/* The grid is (tiles of queries, splits, KV heads). Late queries see most, so they start first. */
template <hx_dtype DTYPE, uint32_t DIM>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR) attention_kernel(attention_launch work)
{
    constexpr uint32_t SETS = QUERY_SETS<DIM>, WARP_QUERIES = SETS * SET_QUERIES;
    const hx_kv_view &kv = work.args.kv;
    uint32_t warp = threadIdx.x / WARP / DIM_WARPS<DIM>, share = warp / work.query_warps,
             shares = WARPS / DIM_WARPS<DIM> / work.query_warps;
    uint32_t block_queries = work.query_warps * WARP_QUERIES,
             block_first = (gridDim.x - 1 - blockIdx.x) * block_queries;
    uint32_t warp_first = block_first + warp % work.query_warps * WARP_QUERIES;
    uint32_t lane_first = warp_first + threadIdx.x % WARP / QUERY_LANES;
    auto head_of = [&](uint32_t query) { return static_cast<size_t>(blockIdx.z) * kv.group + query % kv.group; };
    uint32_t dim = hx_kv_value_dim(&kv), part = blockIdx.y * shares + share;
    auto result_of = [&](float *results, uint32_t rows, size_t first_head, uint32_t query) {
        size_t index = (first_head + head_of(query)) * rows + query / kv.group;
        return query < work.queries ? results + index * (dim + HX_PARTIAL_EXTRA) : nullptr;
    };

    warp_attention<DTYPE, DIM> state;
#pragma unroll
    for (uint32_t set = 0; set < SETS; set++) {
        uint32_t query = lane_first + set * SET_QUERIES;
        size_t offset = query / kv.group * hx_kv_qkv_width(&kv) + head_of(query) * kv.head_dim;
        state.begin(set, work.args.qkv + offset, kv.head_dim, hx_attention_scale(&work.args),
                    visible_tokens(work, query, 1));
        if (work.args.resumes && part == 0)
            state.resume(set, result_of(work.args.out, work.args.out_rows, 0, query), dim);
    }
    auto *terms = reinterpret_cast<score_terms<DIM> *>(shared_memory<char>() + TILES_BYTES<DTYPE, DIM>);
    uint32_t warp_tokens = visible_tokens(work, warp_first, WARP_QUERIES);
    stream_tiles<DTYPE, DIM>(
        kv, visible_tokens(work, block_first, block_queries), [&](const auto *tile, uint32_t first) {
#pragma unroll 1
            for (uint32_t slab = share; slab < TILE_SLABS<DIM> && first + slab * SLAB_TOKENS < warp_tokens;
                 slab += shares)
                state.add(tile[slab], first + slab * SLAB_TOKENS, terms);
        });
    size_t first_head = static_cast<size_t>(part) * kv.kv_heads * kv.group;
#pragma unroll
    for (uint32_t set = 0; set < SETS; set++)
        state.end(set, result_of(work.parts, work.part_rows, first_head, lane_first + set * SET_QUERIES), dim);
}

struct variant {
    hx_dtype dtype;
    uint32_t dim, warps, warp_queries, tile_slabs, shared_bytes;
    void (*kernel)(attention_launch);
};

template <hx_dtype DTYPE, uint32_t DIM> constexpr variant variant_for()
{
    return {DTYPE,
            DIM,
            WARPS / DIM_WARPS<DIM>,
            QUERY_SETS<DIM> * SET_QUERIES,
            TILE_SLABS<DIM>,
            TILES_BYTES<DTYPE, DIM> + (IS_WIDE<DIM> ? static_cast<uint32_t>(sizeof(score_terms<DIM>)) : 0),
            attention_kernel<DTYPE, DIM>};
}

constexpr uint32_t WIDEST = 640; /* the widest latent and rotated key, in whole steps for each warp */

/* Narrowest first. */
const variant variants[] = {
    variant_for<HX_FP16, 64>(),     variant_for<HX_FP16, 128>(),    variant_for<HX_FP16, 256>(),
    variant_for<HX_FP16, WIDEST>(), variant_for<HX_BF16, 64>(),     variant_for<HX_BF16, 128>(),
    variant_for<HX_BF16, 256>(),    variant_for<HX_BF16, WIDEST>(), variant_for<HX_FP8, 64>(),
    variant_for<HX_FP8, 128>(),     variant_for<HX_FP8, 256>(),     variant_for<HX_FP8, WIDEST>()};

const char *run_variant(const hx_cuda_launcher &launcher, const variant &chosen, const hx_attention &args,
                        uint32_t rows)
{
    const hx_kv_view &kv = args.kv;
    uint32_t heads = kv.kv_heads * kv.group, dim = hx_kv_value_dim(&kv);
    size_t max_parts = launcher.scratch_bytes / (sizeof(float) * (dim + HX_PARTIAL_EXTRA) * heads * rows);
    attention_launch work = {args, args.out, args.out_rows, rows * kv.group, chosen.warps / chosen.tile_slabs};
    while (work.query_warps < chosen.warps &&
           (work.query_warps * chosen.warp_queries < work.queries || chosen.warps / work.query_warps > max_parts))
        work.query_warps *= 2;
    uint32_t shares = chosen.warps / work.query_warps, block_queries = work.query_warps * chosen.warp_queries;
    uint32_t query_tiles = hx_div_up(work.queries, block_queries);
    /* Rounded down, since a few blocks in a second wave would take as long as the first. */
    uint32_t room = BLOCKS_PER_MULTIPROCESSOR * launcher.multiprocessors / query_tiles / kv.kv_heads;
    uint32_t splits = HX_MAX(HX_MIN(room, max_parts / shares), 1), parts = splits * shares;
    if (parts > 1) {
        work.parts = static_cast<float *>(launcher.scratch);
        work.part_rows = rows;
    }
    const char *why =
        HX_LAUNCH(geometry(launcher.stream, dim3(query_tiles, splits, kv.kv_heads), THREADS, chosen.shared_bytes),
                  chosen.kernel, work);
    if (why || parts == 1)
        return why;
    return merge(launcher, {work.parts, args.out, parts, heads, dim}, rows, args.out_rows);
}

} // namespace

/* More than 48 KiB of shared memory has to be asked for. */
const char *open_attention()
{
    for (const variant &each : variants)
        if (const char *why = failure(cudaFuncSetAttribute(reinterpret_cast<const void *>(each.kernel),
                                                           cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                           static_cast<int>(each.shared_bytes))))
            return why;
    return nullptr;
}

const char *attention(const hx_cuda_launcher &launcher, const hx_attention &args, uint32_t rows)
{
    if (args.kv.kv_heads == 0 || args.kv.group == 0)
        return nullptr;
    for (const variant &each : variants)
        if (each.dtype == args.kv.dtype && each.dim >= args.kv.head_dim && (each.dim < WIDEST || args.kv.latent_dim))
            return run_variant(launcher, each, args, rows);
    return "attention needs fp16, bf16 or fp8 KV, and a head size of at most 256, or a latent of at most 512";
}

} // namespace hx
