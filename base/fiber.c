#include "base/fiber.h"

#include "base/error.h"
#include "base/time_slice.h"

#include <assert.h>
#include <pthread.h>
#include <sanitizer/asan_interface.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

/* Only the pages that a fiber touches take memory. The guard is wider than any of our frames is likely to be. */
enum { STACK_BYTES = 1 << 20, GUARD_BYTES = 256 << 10, MAX_SPARES = 64 };

/* One side of a switch. The sanitizers must be told which stack is in use. */
typedef struct side {
    ucontext_t registers;
    const void *stack;
    size_t stack_bytes;
    void *asan_frames, *tsan_state;
} side;

struct hx_fiber {
    hx_fiber *next_spare;
    char *mapping;
    side own, outside;
    hx_fiber_function *run, *wake;
    void *context;
    atomic_bool interrupted;
    char error_text[HX_ERROR_BYTES];

    /* Why it last stopped. */
    bool ended;
    int64_t until_ns;
    hx_fiber_function *outside_function;
    void *outside_context;
};

static _Thread_local hx_fiber *current;

/* Mapping a stack and faulting it in would cost more than a short call does. */
static struct {
    pthread_mutex_t mutex;
    hx_fiber *first;
    size_t count;
} spares = {.mutex = PTHREAD_MUTEX_INITIALIZER};

#ifdef __SANITIZE_ADDRESS__
static void arrive(side *here, side *from)
{
    __sanitizer_finish_switch_fiber(here->asan_frames, &from->stack, &from->stack_bytes);
}

/* ASan prints a warning at the first swapcontext. */
static void switch_to(side *from, side *to, bool for_good)
{
    volatile bool back = false;
    getcontext(&from->registers);
    if (!back) {
        back = true;
        __sanitizer_start_switch_fiber(for_good ? NULL : &from->asan_frames, to->stack, to->stack_bytes);
        setcontext(&to->registers);
    }
    arrive(from, to);
}
#else
static void arrive(side *here, side *from)
{
    (void)here, (void)from;
}

static void switch_to(side *from, side *to, bool for_good)
{
    (void)for_good;
#ifdef __SANITIZE_THREAD__
    from->tsan_state = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(to->tsan_state, 0);
#endif
    swapcontext(&from->registers, &to->registers);
}
#endif

static void enter(void)
{
    hx_fiber *self = current;
    arrive(&self->own, &self->outside);
    self->run(self->context);
    self->ended = true;
    switch_to(&self->own, &self->outside, true);
}

static hx_fiber *take_spare(void)
{
    pthread_mutex_lock(&spares.mutex);
    hx_fiber *fiber = spares.first;
    if (fiber) {
        spares.first = fiber->next_spare;
        spares.count--;
    }
    pthread_mutex_unlock(&spares.mutex);
    return fiber;
}

static hx_fiber *allocate(void)
{
    char *mapping = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (mapping == MAP_FAILED)
        return NULL;
    hx_fiber *fiber =
        mprotect(mapping + GUARD_BYTES, STACK_BYTES, PROT_READ | PROT_WRITE) ? NULL : malloc(sizeof *fiber);
    if (fiber)
        fiber->mapping = mapping;
    else
        munmap(mapping, GUARD_BYTES + STACK_BYTES);
    return fiber;
}

static void prepare_stack(side *own, char *stack)
{
    *own = (side){.stack = stack, .stack_bytes = STACK_BYTES};
    getcontext(&own->registers);
    own->registers.uc_stack = (stack_t){.ss_sp = (void *)own->stack, .ss_size = STACK_BYTES};
    makecontext(&own->registers, enter, 0);
#ifdef __SANITIZE_THREAD__
    own->tsan_state = __tsan_create_fiber(0);
#endif
}

hx_status hx_fiber_create(hx_fiber_function *run, hx_fiber_function *wake, void *context, hx_fiber **fiber_out)
{
    hx_fiber *fiber = take_spare();
    if (!fiber && !(fiber = allocate()))
        return HX_OUT_OF_MEMORY();
    *fiber = (hx_fiber){.mapping = fiber->mapping, .run = run, .wake = wake, .context = context};
    prepare_stack(&fiber->own, fiber->mapping + GUARD_BYTES);
    *fiber_out = fiber;
    return HX_OK;
}

void hx_fiber_free(hx_fiber *fiber)
{
    if (!fiber)
        return;
    assert(fiber->ended);
#ifdef __SANITIZE_ADDRESS__
    __asan_unpoison_memory_region(fiber->mapping + GUARD_BYTES, STACK_BYTES); /* its last frames never returned */
#endif
#ifdef __SANITIZE_THREAD__
    __tsan_destroy_fiber(fiber->own.tsan_state);
#endif
    pthread_mutex_lock(&spares.mutex);
    bool kept = spares.count < MAX_SPARES;
    if (kept) {
        fiber->next_spare = spares.first;
        spares.first = fiber;
        spares.count++;
    }
    pthread_mutex_unlock(&spares.mutex);
    if (!kept) {
        munmap(fiber->mapping, GUARD_BYTES + STACK_BYTES);
        free(fiber);
    }
}

bool hx_fiber_resume(hx_fiber *fiber, int64_t *until_ns_out)
{
    hx_fiber *outer = current;
    for (;;) {
        current = fiber;
        char *outer_text = hx_error_use_buffer(fiber->error_text);
        switch_to(&fiber->outside, &fiber->own, false);
        hx_error_use_buffer(outer_text);
        current = outer;
        if (!fiber->outside_function)
            break;
        fiber->outside_function(fiber->outside_context);
        fiber->outside_function = NULL;
    }
    *until_ns_out = fiber->until_ns;
    return !fiber->ended;
}

void hx_fiber_wake(hx_fiber *fiber)
{
    fiber->wake(fiber->context);
}

void hx_fiber_interrupt(hx_fiber *fiber)
{
    fiber->interrupted = true;
    hx_fiber_wake(fiber);
}

bool hx_fiber_is_interrupted(const hx_fiber *fiber)
{
    return fiber->interrupted;
}

hx_fiber *hx_fiber_self(void)
{
    return current;
}

void hx_fiber_suspend(int64_t until_ns)
{
    hx_fiber *self = current;
    hx_time_slice slice = hx_time_slice_get();
    self->until_ns = until_ns;
    switch_to(&self->own, &self->outside, false);
    hx_time_slice_set(slice);
}

void hx_fiber_call_outside(hx_fiber_function *function, void *context)
{
    hx_fiber *self = current;
    self->outside_function = function;
    self->outside_context = context;
    switch_to(&self->own, &self->outside, false);
}
