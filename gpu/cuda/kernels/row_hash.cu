/* The 64-bit XXH3 of rows in device memory, by xxHash's specification for long inputs, with a warp for each row.
 *
 * XXH3 keeps 8 sums. It adds up the 16 stripes of 64 bytes in each KiB, in any order, and then scrambles the sums. Lane
 * 4s + c has sums 2c and 2c + 1, and reads their 16 bytes of stripes s and s + 8. */
#include "base/arith.h"
#include "gpu/cuda/kernels/hardware.h"
#include "gpu/cuda/kernels/rows.h"

#include <string.h>

namespace hx
{
namespace
{

constexpr uint32_t WARPS = 4, COLUMNS = 4, LANE_STRIPES = WARP / COLUMNS, UNIT_LOADS = HX_HASHED_ROW_UNIT / 16;
constexpr uint32_t UNITS_AHEAD = 4; /* loaded together, to hide their latency */
/* Where in the secret each step's keys start. */
constexpr uint32_t SCRAMBLE_KEYS = 128, LAST_STRIPE_KEYS = 121, MERGE_KEYS = 11;
constexpr uint64_t PRIME32[] = {0x9e3779b1, 0x85ebca77, 0xc2b2ae3d};
constexpr uint64_t PRIME64[] = {0x9e3779b185ebca87, 0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9, 0x85ebca77c2b2ae63,
                                0x27d4eb2f165667c5};
constexpr uint64_t SCRAMBLE_FACTOR = PRIME32[0], LENGTH_FACTOR = PRIME64[0], AVALANCHE_FACTOR = 0x165667919e3779f9;

struct pair {
    uint64_t even, odd;
};

struct row_hashes {
    const uint4 *rows;
    uint32_t row_units, count;
    uint64_t *seeds;
    pair first_sums[COLUMNS];
    uint64_t secret[HX_HASH_SECRET_BYTES / 8];
};

/* Eight bytes of the secret from any offset. A seed is added to its even words, and taken from its odd ones. */
__device__ __forceinline__ uint64_t key_at(const row_hashes &job, uint64_t seed, uint32_t offset)
{
    auto word = [&](uint32_t i) { return job.secret[i] + (i % 2 ? -seed : seed); };
    uint32_t shift = offset % 8 * 8;
    return shift ? word(offset / 8) >> shift | word(offset / 8 + 1) << (64 - shift) : word(offset / 8);
}

__device__ __forceinline__ uint64_t join(uint32_t low, uint32_t high)
{
    return static_cast<uint64_t>(high) << 32 | low;
}

__device__ __forceinline__ uint64_t add_across(uint64_t value, uint32_t distance)
{
    uint32_t low = __shfl_xor_sync(ALL_LANES, static_cast<uint32_t>(value), static_cast<int>(distance));
    return value +
           join(low, __shfl_xor_sync(ALL_LANES, static_cast<uint32_t>(value >> 32), static_cast<int>(distance)));
}

__device__ __forceinline__ void accumulate(pair &sums, uint4 bytes, pair keys)
{
    pair data = {join(bytes.x, bytes.y), join(bytes.z, bytes.w)}, keyed = {data.even ^ keys.even, data.odd ^ keys.odd};
    sums.even += data.odd + (keyed.even & 0xffffffff) * (keyed.even >> 32);
    sums.odd += data.even + (keyed.odd & 0xffffffff) * (keyed.odd >> 32);
}

__device__ __forceinline__ uint64_t scramble(uint64_t sum, uint64_t key)
{
    return (sum ^ sum >> 47 ^ key) * SCRAMBLE_FACTOR;
}

__global__ void __launch_bounds__(WARPS *WARP) hash_rows_kernel(const __grid_constant__ row_hashes job)
{
    uint32_t row = blockIdx.x * WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (row >= job.count)
        return;
    uint32_t column = lane % COLUMNS, stripe = lane / COLUMNS;
    uint64_t seed = job.seeds[row];
    auto keys_at = [&](uint32_t offset) {
        return pair{key_at(job, seed, offset + 16 * column), key_at(job, seed, offset + 16 * column + 8)};
    };
    pair near_keys = keys_at(8 * stripe), far_keys = keys_at(8 * (stripe + LANE_STRIPES));
    pair final_far_keys = stripe == LANE_STRIPES - 1 ? keys_at(LAST_STRIPE_KEYS) : far_keys;
    pair scramble_keys = keys_at(SCRAMBLE_KEYS), merge_keys = keys_at(MERGE_KEYS), sums = job.first_sums[column];
    const uint4 *own = job.rows + static_cast<size_t>(row) * job.row_units * UNIT_LOADS + lane;
    for (uint32_t first = 0; first < job.row_units; first += UNITS_AHEAD) {
        uint4 near[UNITS_AHEAD], far[UNITS_AHEAD];
#pragma unroll
        for (uint32_t i = 0; i < UNITS_AHEAD; i++) {
            size_t unit = HX_MIN(first + i, job.row_units - 1);
            near[i] = own[unit * UNIT_LOADS];
            far[i] = own[unit * UNIT_LOADS + WARP];
        }
#pragma unroll
        for (uint32_t i = 0; i < UNITS_AHEAD; i++) {
            if (first + i >= job.row_units)
                break;
            bool is_final = first + i == job.row_units - 1;
            pair added = {};
            accumulate(added, near[i], near_keys);
            accumulate(added, far[i], is_final ? final_far_keys : far_keys);
            for (uint32_t distance = COLUMNS; distance < WARP; distance *= 2)
                added = {add_across(added.even, distance), add_across(added.odd, distance)};
            sums = {sums.even + added.even, sums.odd + added.odd};
            if (!is_final)
                sums = {scramble(sums.even, scramble_keys.even), scramble(sums.odd, scramble_keys.odd)};
        }
    }
    unsigned __int128 product =
        static_cast<unsigned __int128>(sums.even ^ merge_keys.even) * (sums.odd ^ merge_keys.odd);
    uint64_t hash = add_across(add_across(static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64), 1), 2);
    hash += LENGTH_FACTOR * job.row_units * HX_HASHED_ROW_UNIT;
    hash = (hash ^ hash >> 37) * AVALANCHE_FACTOR;
    if (lane == 0)
        job.seeds[row] = hash ^ hash >> 32;
}

} // namespace
} // namespace hx

const char *hx_cuda_hash_rows(cudaStream_t stream, const char *rows, size_t row_bytes, size_t count,
                              const uint8_t *secret, uint64_t *seeds)
{
    using namespace hx;
    row_hashes job = {
        reinterpret_cast<const uint4 *>(rows),
        static_cast<uint32_t>(row_bytes / HX_HASHED_ROW_UNIT),
        static_cast<uint32_t>(count),
        seeds,
        {{PRIME32[2], PRIME64[0]}, {PRIME64[1], PRIME64[2]}, {PRIME64[3], PRIME32[1]}, {PRIME64[4], PRIME32[0]}},
        {}};
    memcpy(job.secret, secret, sizeof job.secret);
    return HX_LAUNCH(geometry(stream, dim3(hx_div_up(count, WARPS)), WARPS * WARP), hash_rows_kernel, job);
}
