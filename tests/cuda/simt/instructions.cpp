/* Shuffles, tensor-core products and asynchronous copies, as the PTX manual defines them. */
#include "tests/cuda/simt/grid.h"
#include "tests/cuda/simt/widening.h"

#include <vector>

namespace simt
{
namespace
{

using hx::WARP;

struct shuffle {
    uint32_t bits, distance, received;
};

void exchange_shuffles(void *const *operands)
{
    for (uint32_t lane = 0; lane < WARP; lane++) {
        auto *own = static_cast<shuffle *>(operands[lane]);
        own->received = static_cast<shuffle *>(operands[lane ^ own->distance])->bits;
    }
}

/* The manual's a0 to a7, b0 to b3 and c0 to c3 of mma.m16n8k16. */
struct fragments {
    hx_dtype dtype;
    uint16_t a[8], b[4];
    float c[4];
};

void exchange_products(void *const *operands)
{
    const float *widen = widening_table(static_cast<fragments *>(operands[0])->dtype);
    float a[16][16], b[16][8], product[16][8] = {};
    for (uint32_t lane = 0; lane < WARP; lane++) {
        const auto *own = static_cast<fragments *>(operands[lane]);
        uint32_t group = lane / 4, pair = lane % 4 * 2;
        for (uint32_t i = 0; i < 8; i++)
            a[i < 2 || (i >= 4 && i < 6) ? group : group + 8][pair + i % 2 + (i < 4 ? 0 : 8)] = widen[own->a[i]];
        for (uint32_t i = 0; i < 4; i++)
            b[pair + i % 2 + (i < 2 ? 0 : 8)][group] = widen[own->b[i]];
    }
    for (uint32_t row = 0; row < 16; row++)
        for (uint32_t k = 0; k < 16; k++)
#pragma omp simd
            for (uint32_t column = 0; column < 8; column++)
                product[row][column] += a[row][k] * b[k][column];
    for (uint32_t lane = 0; lane < WARP; lane++)
        for (uint32_t i = 0; i < 4; i++)
            static_cast<fragments *>(operands[lane])->c[i] += product[lane / 4 + (i < 2 ? 0 : 8)][lane % 4 * 2 + i % 2];
}

struct pending_copy {
    void *to;
    const void *from; /* NULL for zeros */
    uint32_t bytes, group;
};

struct copy_queue {
    std::vector<pending_copy> pending;
    uint32_t groups;
} queues[MAX_THREADS];

} // namespace

uint32_t shuffle_xor(uint32_t mask, uint32_t bits, uint32_t distance, site where)
{
    if (mask != hx::ALL_LANES || distance >= WARP)
        fail("only shuffles within a whole warp are emulated", where);
    shuffle own = {bits, distance, 0};
    meet_warp(exchange_shuffles, &own, where);
    return own.received;
}

void multiply_tiles(hx_dtype dtype, uint4 a, uint2 b, float2 &top, float2 &bottom, site where)
{
    fragments own = {dtype, {}, {}, {top.x, top.y, bottom.x, bottom.y}};
    memcpy(own.a, &a, sizeof a);
    memcpy(own.b, &b, sizeof b);
    meet_warp(exchange_products, &own, where);
    top = {own.c[0], own.c[1]};
    bottom = {own.c[2], own.c[3]};
}

/* The old bytes are lost as early as they may be, and the new ones arrive as late. */
void copy_async(void *to, const void *from, uint32_t bytes, bool wanted)
{
    if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % bytes)
        fail("misaligned asynchronous copy");
    memset(to, 0xff, bytes);
    copy_queue &queue = queues[thread_index.x];
    queue.pending.push_back({to, wanted ? from : nullptr, bytes, queue.groups});
}

void commit_copies()
{
    queues[thread_index.x].groups++;
}

void await_copies(uint32_t newest)
{
    copy_queue &queue = queues[thread_index.x];
    auto copy = queue.pending.begin();
    for (; copy != queue.pending.end() && copy->group + newest < queue.groups; ++copy) {
        if (copy->from)
            memcpy(copy->to, copy->from, copy->bytes);
        else
            memset(copy->to, 0, copy->bytes);
    }
    queue.pending.erase(queue.pending.begin(), copy);
}

void forget_copies()
{
    queues[thread_index.x].pending.clear();
    queues[thread_index.x].groups = 0;
}

} // namespace simt
