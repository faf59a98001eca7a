/* The scheduler is as unfair as CUDA allows: a warp runs all the way to a barrier before the next one starts, and a
 * lane all the way to a shuffle. HX_SIMT_ORDER says who goes first: `forward`, `reverse`, or a number that seeds a new
 * order at every barrier (the default is 1). */
#include "tests/cuda/simt/grid.h"

#include "tests/cuda/simt/fiber.h"
#include "tests/support/random.h"

#include <stdio.h>
#include <stdlib.h>

namespace simt
{

uint3 thread_index, block_index;
dim3 block_size, grid_size;
char *shared;
size_t shared_bytes;

namespace
{

using hx::WARP;

enum class state { at_warp, at_block, done };

struct fiber {
    context place;
    state now;
    site where;
    void (*exchange)(void *const *);
};

fiber fibers[MAX_THREADS];
void *operands[MAX_THREADS];
context scheduler;
void (*thread_body)(void *);
void *thread_argument;

/* Visits 0 to count - 1 from some point, in some direction. */
class order
{
  public:
    explicit order(uint64_t items) : count(items)
    {
        static const char *const given = getenv("HX_SIMT_ORDER"), *const setting = given ? given : "1";
        static const bool reverse = !strcmp(setting, "reverse"), seeded = !reverse && strcmp(setting, "forward") != 0;
        static uint64_t seed = strtoull(setting, nullptr, 10);
        uint64_t draw = seeded ? test_random(&seed) : reverse;
        backwards = draw % 2;
        start = draw / 2 % count;
    }

    uint64_t operator[](uint64_t turn) const
    {
        uint64_t index = start + turn < count ? start + turn : start + turn - count;
        return backwards ? count - 1 - index : index;
    }

  private:
    uint64_t count, start;
    bool backwards;
};

void pause(state why, site where)
{
    fiber &self = fibers[thread_index.x];
    self.now = why;
    self.where = where;
    switch_context(&self.place, &scheduler);
}

void fiber_main()
{
    for (;;) {
        thread_body(thread_argument);
        forget_copies();
        pause(state::done, {"", 0});
    }
}

/* Threads meet only if all stopped at the same place. */
void require_agreement(uint32_t first, uint32_t count)
{
    const fiber &leader = fibers[first];
    for (thread_index.x = first + 1; thread_index.x < first + count; thread_index.x++) {
        const fiber &other = fibers[thread_index.x];
        if (other.now != leader.now || other.where.line != leader.where.line)
            fail("deadlock: some threads wait here, and others never come",
                 leader.now == state::done ? other.where : leader.where);
    }
}

void run_warp(uint32_t first)
{
    order lanes(WARP);
    for (;;) {
        for (uint32_t turn = 0; turn < WARP; turn++) {
            thread_index.x = first + lanes[turn];
            switch_context(&scheduler, &fibers[thread_index.x].place);
        }
        require_agreement(first, WARP);
        if (fibers[first].now != state::at_warp)
            return;
        thread_index.x = first;
        fibers[first].exchange(&operands[first]);
    }
}

void run_block()
{
    uint32_t count = block_size.x / WARP;
    start_block_products();
    do {
        order warps(count);
        for (uint32_t turn = 0; turn < count; turn++) {
            run_warp(warps[turn] * WARP);
            thread_index.x = warps[turn] * WARP;
            note_warp_writes();
        }
        require_agreement(0, block_size.x);
        pass_barrier();
    } while (fibers[0].now != state::done);
}

} // namespace

void fail(const char *what, site where)
{
    fprintf(stderr, "simt: %s:%d: block (%u, %u, %u), thread %u: %s\n", where.file, where.line, block_index.x,
            block_index.y, block_index.z, thread_index.x, what);
    abort();
}

void meet_block(site where)
{
    pause(state::at_block, where);
}

void meet_warp(void (*exchange)(void *const *), void *operand, site where)
{
    fibers[thread_index.x].exchange = exchange;
    operands[thread_index.x] = operand;
    pause(state::at_warp, where);
}

void run_grid(const cudaLaunchConfig_t &config, void (*thread)(void *), void *call)
{
    constexpr size_t MAPPED_BYTES = 262144;
    static char *const shared_end = map_guarded(MAPPED_BYTES) + MAPPED_BYTES;
    static uint32_t created;
    for (; created < config.blockDim.x; created++)
        create_fiber(&fibers[created].place, fiber_main);
    thread_body = thread;
    thread_argument = call;
    block_size = config.blockDim;
    grid_size = config.gridDim;
    /* It ends at a guard page, and each block finds it full of NaN. */
    shared_bytes = (config.dynamicSmemBytes + 15) / 16 * 16;
    shared = shared_end - shared_bytes;
    uint64_t plane = static_cast<uint64_t>(grid_size.x) * grid_size.y;
    order blocks(plane * grid_size.z);
    for (uint64_t turn = 0; turn < plane * grid_size.z; turn++) {
        uint64_t block = blocks[turn];
        block_index = {static_cast<uint32_t>(block % grid_size.x), static_cast<uint32_t>(block % plane / grid_size.x),
                       static_cast<uint32_t>(block / plane)};
        memset(shared, 0xff, shared_end - shared);
        run_block();
    }
}

} // namespace simt
