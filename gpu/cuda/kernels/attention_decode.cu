/* Attention for few queries, at the speed of memory. It takes every dtype and head size, so it also serves the prefills
 * that attention_prefill.cu cannot.
 *
 * A thread block streams a piece's K and V through shared memory once for all its queries, a tile of a few slabs at a
 * time. With many queries, its warps take different ones and each reads the whole tile. With few, they take the same
 * queries and different slabs, and join their results at the end. */
#include "gpu/cuda/kernels/attention_pieces.h"
#include "gpu/cuda/kernels/warp_attention.h"

namespace hx
{
namespace
{

/* Two tiles of 32 KiB are in flight while a third is used. With two blocks on each of an H100's multiprocessors that
 * is 16 MiB in all, several times its bandwidth-delay product. 96 KiB also fits the smallest GPUs that run sm_80. */
constexpr uint32_t WARPS = 4, THREADS = WARPS * WARP, STAGES = 3;
/* Narrow heads take more instructions for each byte, and leave registers for a third block. */
template <uint32_t DIM> constexpr uint32_t BLOCKS_PER_MULTIPROCESSOR = DIM > 64 ? 2 : 3;
template <uint32_t DIM> constexpr uint32_t TILE_SLABS = IS_WIDE<DIM> ? 1 : DIM > 128 ? 2 : 4;
template <hx_dtype DTYPE, uint32_t DIM>
constexpr uint32_t TILES_BYTES = sizeof(kv_slab<DTYPE, DIM>) * STAGES *TILE_SLABS<DIM>;

/* Calls `use(tile, its first token)` for each of the piece's tiles. */
template <hx_dtype DTYPE, uint32_t DIM, typename Use>
__device__ __forceinline__ void stream_tiles(const hx_attention &args, const attention_piece &piece, Use use)
{
    constexpr uint32_t SLABS = TILE_SLABS<DIM>, TILE_TOKENS = SLABS * SLAB_TOKENS, AHEAD = STAGES - 1;
    auto *tiles = shared_memory<kv_slab<DTYPE, DIM>[SLABS]>();
    uint32_t slab = threadIdx.x / (THREADS / SLABS), first = piece.first_token, end = piece.end_token;
    if (first >= end)
        return;
    uint32_t steps = tiles_of(end - first, TILE_TOKENS) + AHEAD, token = first + slab * SLAB_TOKENS;
    /* The block table is read a step early, so that no copy waits for it. */
    void *const *blocks = hx_attention_blocks(&args, piece.sequence);
    auto look_up = [&] { return token < end ? blocks[token / SLAB_TOKENS] : nullptr; };
    const void *block = look_up();
    size_t offset = args.kv.layer_offset_bytes + hx_kv_head_bytes(&args.kv) * piece.kv_head;
    for (uint32_t step = 0; step < steps; step++) {
        await_copies<AHEAD - 1>();
        __syncthreads(); /* the oldest tile has arrived for every warp, and all are done with the one before it */
        if (token < end)
            tiles[step % STAGES][slab].template fetch<THREADS / SLABS>(
                args.kv, static_cast<const char *>(block) + offset, end - token);
        commit_copies();
        token += TILE_TOKENS;
        block = look_up();
        if (step >= AHEAD)
            use(tiles[(step - AHEAD) % STAGES], first + (step - AHEAD) * TILE_TOKENS);
    }
}

/* Joins results that lie in shared memory as [share][query]. A warp takes a query at a time. */
__device__ __forceinline__ void join_shares(const attention_plan &plan, const attention_piece &piece, uint32_t shares)
{
    size_t dim = hx_kv_value_dim(&plan.args.kv), floats = dim + HX_PARTIAL_EXTRA, stride = plan.tile_queries * floats;
    for (uint32_t query = threadIdx.x / WARP; query < plan.tile_queries; query += WARPS) {
        float *out = piece.result_at(plan, piece.first_query + query);
        if (!out)
            return;
        const float *in = shared_memory<float>() + query * floats;
        float weights[WARPS], largest = -INFINITY, total = 0;
        for (uint32_t share = 0; share < shares; share++)
            largest = fmaxf(largest, in[share * stride + dim + HX_PARTIAL_M]);
#pragma unroll
        for (uint32_t share = 0; share < WARPS; share++) {
            const float *extra = in + share * stride + dim;
            bool counts = share < shares && largest > -INFINITY;
            total += weights[share] = counts ? extra[HX_PARTIAL_L] * expf(extra[HX_PARTIAL_M] - largest) : 0;
        }
        float scale = total == 0 ? 0 : 1 / total;
        for (uint32_t i = threadIdx.x % WARP; i < dim; i += WARP) {
            float value = 0;
#pragma unroll
            for (uint32_t share = 0; share < WARPS; share++)
                value += share < shares ? weights[share] * in[share * stride + i] : 0;
            out[i] = value * scale;
        }
        if (threadIdx.x % WARP == 0) {
            out[dim + HX_PARTIAL_M] = largest;
            out[dim + HX_PARTIAL_L] = total;
        }
    }
}

template <hx_dtype DTYPE, uint32_t DIM>
__device__ __forceinline__ void attend(const attention_plan &plan, const attention_piece &piece)
{
    constexpr uint32_t SETS = QUERY_SETS<DIM>, WARP_QUERIES = SETS * SET_QUERIES;
    static_assert(IS_WIDE<DIM> ||
                      sizeof(float) * WARPS * WARP_QUERIES * (DIM + HX_PARTIAL_EXTRA) <= TILES_BYTES<DTYPE, DIM>,
                  "the warps' results fit where the tiles were");
    const hx_attention &args = plan.args;
    uint32_t query_warps = IS_WIDE<DIM> ? 1 : plan.tile_queries / WARP_QUERIES,
             warp = threadIdx.x / WARP / DIM_WARPS<DIM>;
    uint32_t share = warp / query_warps, shares = WARPS / DIM_WARPS<DIM> / query_warps, dim = hx_kv_value_dim(&args.kv);
    uint32_t warp_first = piece.first_query + warp % query_warps * WARP_QUERIES;
    uint32_t lane_first = warp_first + threadIdx.x % WARP / QUERY_LANES;
    bool resumes = args.resumes && piece.part == 0;
    piece.note_parts(plan);
    if (resumes && piece.first_token >= piece.end_token)
        return;

    warp_attention<DTYPE, DIM> state;
#pragma unroll
    for (uint32_t set = 0; set < SETS; set++) {
        uint32_t query = lane_first + set * SET_QUERIES;
        state.begin(set, piece.query_at(plan, query), args.kv.head_dim, hx_attention_scale(&args),
                    piece.visible(plan, query));
        if (resumes && share == 0)
            state.resume(set, piece.result_at(plan, query), dim);
    }
    auto *terms = reinterpret_cast<score_terms<DIM> *>(shared_memory<char>() + TILES_BYTES<DTYPE, DIM>);
    uint32_t warp_tokens = piece.visible(plan, warp_first, WARP_QUERIES);
    stream_tiles<DTYPE, DIM>(args, piece, [&](const auto *tile, uint32_t first) {
#pragma unroll 1
        for (uint32_t slab = share; slab < TILE_SLABS<DIM> && first + slab * SLAB_TOKENS < warp_tokens; slab += shares)
            state.add(tile[slab], first + slab * SLAB_TOKENS, terms);
    });
    if (shares > 1)
        __syncthreads(); /* all are done with the tiles, or with the last piece's results */
#pragma unroll
    for (uint32_t set = 0; set < SETS; set++) {
        uint32_t query = lane_first + set * SET_QUERIES;
        size_t index = share * plan.tile_queries + query - piece.first_query;
        float *out = piece.result_at(plan, query);
        state.end(set, shares > 1 && out ? shared_memory<float>() + index * (dim + HX_PARTIAL_EXTRA) : out, dim);
    }
    if (shares > 1) {
        __syncthreads(); /* every warp's results are there */
        join_shares(plan, piece, shares);
    }
}

template <hx_dtype DTYPE, uint32_t DIM>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR<DIM>) decode_kernel(attention_plan plan)
{
    follow_previous_kernel();
    attention_piece piece = {};
    decode_pieces pieces;
    if (plan.decodes)
        pieces.start(plan);
    if (plan.decodes ? !pieces.next(plan, piece) : !prefill_piece(plan, piece))
        return;
    do
        attend<DTYPE, DIM>(plan, piece);
    while (plan.decodes && pieces.next(plan, piece));
}

struct decode_entry {
    hx_dtype dtype;
    uint32_t dim, fewest_queries;
    attention_variant widest;
};

template <hx_dtype DTYPE, uint32_t DIM> constexpr decode_entry entry_for()
{
    constexpr uint32_t QUERIES = WARPS / DIM_WARPS<DIM> * QUERY_SETS<DIM> * SET_QUERIES;
    constexpr uint32_t BYTES = TILES_BYTES<DTYPE, DIM> + (IS_WIDE<DIM> ? sizeof(score_terms<DIM>) : 0);
    return {DTYPE,
            DIM,
            QUERIES / TILE_SLABS<DIM>,
            {decode_kernel<DTYPE, DIM>, QUERIES, TILE_SLABS<DIM> * SLAB_TOKENS, THREADS, BYTES,
             BLOCKS_PER_MULTIPROCESSOR<DIM>}};
}

constexpr uint32_t WIDEST = 640; /* the widest latent and rotated key, in whole steps for each warp */

/* Narrowest first. */
const decode_entry entries[] = {
    entry_for<HX_FP16, 64>(), entry_for<HX_FP16, 128>(), entry_for<HX_FP16, 256>(), entry_for<HX_FP16, WIDEST>(),
    entry_for<HX_BF16, 64>(), entry_for<HX_BF16, 128>(), entry_for<HX_BF16, 256>(), entry_for<HX_BF16, WIDEST>(),
    entry_for<HX_FP8, 64>(),  entry_for<HX_FP8, 128>(),  entry_for<HX_FP8, 256>(),  entry_for<HX_FP8, WIDEST>()};

} // namespace

const char *open_decode_variants()
{
    for (const decode_entry &each : entries)
        if (const char *why = allow_shared_memory(each.widest))
            return why;
    return nullptr;
}

attention_variant decode_variant(const hx_kv_view &kv, uint32_t queries)
{
    for (const decode_entry &each : entries) {
        if (each.dtype != kv.dtype || each.dim < kv.head_dim || (each.dim == WIDEST && !kv.latent_dim))
            continue;
        attention_variant variant = each.widest;
        while (variant.tile_queries / 2 >= HX_MAX(queries, each.fewest_queries))
            variant.tile_queries /= 2;
        return variant;
    }
    return {};
}

} // namespace hx
