/* ucontext gives each fiber its stack, once. After that the compiler's own setjmp does the switching, on any CPU:
 * swapcontext sets the signal mask, by a system call, every time. */
#include "tests/cuda/simt/fiber.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

namespace simt
{
namespace
{

constexpr size_t GUARD_BYTES = 65536, STACK_BYTES = 65536;

struct {
    context *fiber, creator;
    void (*body)();
} birth;

/* The built-in pair may not share a function. */
__attribute__((noinline)) void jump(context *to)
{
    __builtin_longjmp(to->saved, 1);
}

void first_run()
{
    void (*volatile body)() = birth.body; /* within one file, GCC trusts registers to survive the switch */
    switch_context(birth.fiber, &birth.creator);
    body();
}

} // namespace

__attribute__((noinline)) void switch_context(context *from, context *to)
{
    if (!__builtin_setjmp(from->saved))
        jump(to);
}

void create_fiber(context *fiber, void (*body)())
{
    static size_t count;
    ucontext_t start;
    getcontext(&start);
    /* Staggered, or the tops of all stacks would compete for the same few cache lines. */
    start.uc_stack = {map_guarded(STACK_BYTES), 0, STACK_BYTES - count++ % 32 * 448};
    start.uc_link = nullptr;
    makecontext(&start, first_run, 0);
    birth.fiber = fiber;
    birth.body = body;
    if (!__builtin_setjmp(birth.creator.saved))
        setcontext(&start);
}

char *map_guarded(size_t bytes)
{
    void *all = mmap(nullptr, bytes + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (all == MAP_FAILED || mprotect(static_cast<char *>(all) + GUARD_BYTES, bytes, PROT_READ | PROT_WRITE)) {
        perror("simt: mapping memory");
        abort();
    }
    return static_cast<char *>(all) + GUARD_BYTES;
}

} // namespace simt
