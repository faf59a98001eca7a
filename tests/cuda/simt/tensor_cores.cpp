/* ldmatrix and wgmma, as the PTX manual defines them.
 *
 * A warp's 16 rows of a warpgroup product depend on no other warp's registers, so each warp computes its own, at once.
 * The sums reach its registers only when it waits for them; until then those hold NaN. Its operands must stay as they
 * are meanwhile. A product may read shared memory only once the warp that wrote it has fenced, and then passed a
 * barrier. */
#include "tests/cuda/simt/grid.h"
#include "tests/cuda/simt/widening.h"

#include <algorithm>
#include <vector>

namespace simt
{
namespace
{

using hx::WARP;

/* CUDA promises dynamic shared memory no more alignment than its type's. */
constexpr uint32_t FIRST_ADDRESS = 1040, CHUNK_BYTES = 16, MAX_COLUMNS = 128;

struct pending_product {
    product of_lanes[WARP];
    uint4 a[WARP];
    float sums[16][MAX_COLUMNS];
    uint32_t group;
};

struct product_queue {
    std::vector<pending_product> pending;
    uint32_t groups;
    bool fenced;
} queues[MAX_THREADS / WARP];

/* From a block's first fence on: shared memory as last seen, and for each chunk the warp that wrote it, or else: */
constexpr uint8_t FENCED = 254, PUBLISHED = 255;
std::vector<char> seen;
std::vector<uint8_t> writers;

product_queue &own_queue()
{
    return queues[thread_index.x / WARP];
}

uint32_t offset_of(uint32_t address)
{
    if (address % CHUNK_BYTES || address < FIRST_ADDRESS || address - FIRST_ADDRESS + CHUNK_BYTES > shared_bytes)
        fail("a matrix is misaligned, or outside shared memory");
    return address - FIRST_ADDRESS;
}

struct matrix_load {
    bool transposed;
    uint32_t row_address;
    uint16_t received[4][2];
};

void exchange_matrices(void *const *operands)
{
    uint16_t matrices[4][8][8];
    for (uint32_t lane = 0; lane < WARP; lane++)
        memcpy(matrices[lane / 8][lane % 8],
               shared + offset_of(static_cast<matrix_load *>(operands[lane])->row_address), CHUNK_BYTES);
    for (uint32_t lane = 0; lane < WARP; lane++) {
        auto *own = static_cast<matrix_load *>(operands[lane]);
        for (uint32_t i = 0; i < 8; i++) {
            uint32_t row = lane / 4, column = lane % 4 * 2 + i % 2;
            own->received[i / 2][i % 2] = own->transposed ? matrices[i / 2][column][row] : matrices[i / 2][row][column];
        }
    }
}

/* Calls `use(values, k, n)` for each chunk of eight values of B. They run on from B[k][n], along the row if B is
 * stored by rows. These are the manual's canonical layouts for the 128-byte swizzle, in elements, with T = 8:
 *   K-major   ((8, m), (T, 2)) : ((8T, stride), (1, T))
 *   MN-major  ((T, 8, m), (8, k)) : ((1, T, leading), (8T, stride)) */
template <typename Use> void each_chunk(const product &of, Use use)
{
    constexpr uint64_t FIELD = 0x3fff, FIELDS = FIELD | FIELD << 16 | FIELD << 32;
    if ((of.b & ~FIELDS) != 1ULL << 62)
        fail("only the 128-byte swizzle with no base offset is emulated");
    uint32_t start = (of.b & FIELD) << 4, leading = (of.b >> 16 & FIELD) << 4, stride = (of.b >> 32 & FIELD) << 4;
    if (start & 0x380)
        fail("a matrix starts inside its swizzle's pattern, which takes a base offset");
    for (uint32_t n = 0; n < of.columns; n += of.by_rows ? 8 : 1) {
        for (uint32_t k = 0; k < 16; k += of.by_rows ? 1 : 8) {
            uint32_t address = start + (of.by_rows ? n % 64 * 2 + n / 64 * leading + k % 8 * 128 + k / 8 * stride
                                                   : n % 8 * 128 + n / 8 * stride + k * 2);
            uint32_t offset = offset_of(address ^ (address >> 7 & 7) << 4);
            if (seen.empty() || writers[offset / CHUNK_BYTES] != PUBLISHED ||
                memcmp(shared + offset, &seen[offset], CHUNK_BYTES) != 0)
                fail("a product's shared memory was written with no fence and barrier before it, or while it ran");
            use(reinterpret_cast<const uint16_t *>(shared + offset), k, n);
        }
    }
}

float2 &sums_at(pending_product &of, uint32_t lane, uint32_t i)
{
    return reinterpret_cast<float2 &>(of.sums[lane / 4 + i % 2 * 8][i / 2 * 8 + lane % 4 * 2]);
}

/* The latest product into the same registers, from which the next may carry on with no wait. */
pending_product *earlier(product_queue &queue, const float2 *registers)
{
    auto found = std::find_if(queue.pending.rbegin(), queue.pending.rend(),
                              [&](const pending_product &each) { return each.of_lanes->c == registers; });
    return found == queue.pending.rend() ? nullptr : &*found;
}

/* m64nNk32, in which a lane's words of A have four values each. The running sums are cut to 14 bits. */
void add_fp8_product(pending_product &to)
{
    float a[16][32], b[MAX_COLUMNS][32];
    for (uint32_t lane = 0; lane < WARP; lane++)
        for (uint32_t i = 0; i < 16; i++)
            a[lane / 4 + i / 4 % 2 * 8][lane % 4 * 4 + i % 4 + i / 8 * 16] = hx_dtype_load(HX_FP8, &to.a[lane], i);
    each_chunk(*to.of_lanes, [&](const uint16_t *values, uint32_t k, uint32_t n) {
        for (uint32_t i = 0; i < CHUNK_BYTES; i++)
            b[n][2 * k + i] = hx_dtype_load(HX_FP8, values, i);
    });
    for (uint32_t row = 0; row < 16; row++) {
        for (uint32_t n = 0; n < to.of_lanes->columns; n++) {
            float sum = to.sums[row][n];
#pragma omp simd reduction(+ : sum)
            for (uint32_t k = 0; k < 32; k++)
                sum += a[row][k] * b[n][k];
            to.sums[row][n] = __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, sum) & ~0x3ffU);
        }
    }
}

void add_16_bit_product(pending_product &to)
{
    const product &first = *to.of_lanes;
    const float *widen = widening_table(first.dtype);
    float a[16][16], b[16][MAX_COLUMNS];
    for (uint32_t lane = 0; lane < WARP; lane++)
        for (uint32_t i = 0; i < 8; i++)
            a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] =
                widen[reinterpret_cast<const uint16_t *>(&to.a[lane])[i]];
    each_chunk(first, [&](const uint16_t *values, uint32_t k, uint32_t n) {
        for (uint32_t i = 0; i < 8; i++)
            (first.by_rows ? b[k][n + i] : b[k + i][n]) = widen[values[i]];
    });
    for (uint32_t row = 0; row < 16; row++) {
#pragma omp simd
        for (uint32_t n = 0; n < first.columns; n++) {
            float sum = 0;
#pragma GCC unroll 16
            for (uint32_t k = 0; k < 16; k++)
                sum += a[row][k] * b[k][n];
            to.sums[row][n] += sum;
        }
    }
}

void exchange_start(void *const *operands)
{
    product_queue &queue = own_queue();
    const product &first = *static_cast<product *>(operands[0]);
    if (!queue.fenced || block_size.x % (4 * WARP))
        fail("a product needs whole warpgroups, and a fence since the last wait");
    static pending_product next;
    const pending_product *before = earlier(queue, first.c);
    if (before && first.adds)
        memcpy(next.sums, before->sums, sizeof next.sums);
    else
        memset(next.sums, 0, sizeof next.sums);
    for (uint32_t lane = 0; lane < WARP; lane++) {
        const product &own = next.of_lanes[lane] = *static_cast<product *>(operands[lane]);
        if (own.b != first.b || own.adds != first.adds)
            fail("lanes disagree on a product");
        next.a[lane] = *own.a;
        for (uint32_t i = 0; i < own.columns / 4 && !before; i++) {
            if (own.adds)
                sums_at(next, lane, i) = own.c[i];
            own.c[i] = {NAN, NAN};
        }
    }
    (first.dtype == HX_FP8 ? add_fp8_product : add_16_bit_product)(next);
    next.group = queue.groups;
    queue.pending.push_back(next);
}

void exchange_wait(void *const *operands)
{
    product_queue &queue = own_queue();
    auto done = queue.pending.begin();
    for (; done != queue.pending.end() && done->group + *static_cast<uint32_t *>(operands[0]) < queue.groups; ++done) {
        each_chunk(*done->of_lanes, [](const uint16_t *, uint32_t, uint32_t) {});
        bool is_last = earlier(queue, done->of_lanes->c) == &*done;
        for (uint32_t lane = 0; lane < WARP; lane++) {
            const product &own = done->of_lanes[lane];
            if (memcmp(own.a, &done->a[lane], sizeof(uint4)) != 0)
                fail("a product's registers were written while it ran");
            for (uint32_t i = 0; i < own.columns / 4 && is_last; i++)
                own.c[i] = sums_at(*done, lane, i);
        }
    }
    queue.pending.erase(queue.pending.begin(), done);
    queue.fenced = false;
}

} // namespace

uint32_t shared_address(const void *pointer)
{
    return static_cast<const char *>(pointer) - shared + FIRST_ADDRESS;
}

uint4 load_matrices(bool transposed, uint32_t row_address, site where)
{
    matrix_load own = {transposed, row_address, {}};
    meet_warp(exchange_matrices, &own, where);
    return __builtin_bit_cast(uint4, own.received);
}

void note_warp_writes()
{
    constexpr size_t STRETCH_BYTES = 1024;
    for (size_t first = 0; first < seen.size(); first += STRETCH_BYTES) {
        size_t bytes = std::min(STRETCH_BYTES, seen.size() - first);
        if (!memcmp(shared + first, &seen[first], bytes))
            continue;
        for (size_t at = first; at < first + bytes; at += CHUNK_BYTES)
            if (memcmp(shared + at, &seen[at], CHUNK_BYTES) != 0)
                writers[at / CHUNK_BYTES] = thread_index.x / WARP;
        memcpy(&seen[first], shared + first, bytes);
    }
}

void publish_shared(site where)
{
    auto fence = [](void *const *) {
        seen.resize(shared_bytes, -1);
        writers.resize(shared_bytes / CHUNK_BYTES, PUBLISHED);
        note_warp_writes();
        std::replace(writers.begin(), writers.end(), static_cast<uint8_t>(thread_index.x / WARP), FENCED);
    };
    meet_warp(fence, nullptr, where);
}

void pass_barrier()
{
    std::replace(writers.begin(), writers.end(), FENCED, PUBLISHED);
}

void start_block_products()
{
    seen.clear();
    writers.clear();
    for (uint32_t warp = 0; warp < block_size.x / WARP; warp++) {
        queues[warp].pending.clear();
        queues[warp].fenced = false;
    }
}

void begin_products(site where)
{
    meet_warp([](void *const *) { own_queue().fenced = true; }, nullptr, where);
}

void start_product(const product &operands, site where)
{
    product own = operands;
    meet_warp(exchange_start, &own, where);
}

void commit_products(site where)
{
    meet_warp([](void *const *) { own_queue().groups++; }, nullptr, where);
}

void await_products(uint32_t newest, site where)
{
    meet_warp(exchange_wait, &newest, where);
}

} // namespace simt
