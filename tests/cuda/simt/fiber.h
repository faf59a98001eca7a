/* Fibers that switch with no system call. They are never destroyed, and only one thread at a time uses them. */
#ifndef HX_TESTS_CUDA_SIMT_FIBER_H
#define HX_TESTS_CUDA_SIMT_FIBER_H

#include <stddef.h>

namespace simt
{

struct context {
    void *saved[5]; /* the size that __builtin_setjmp documents */
};

/* Suspends the caller in `from` and continues `to`. */
void switch_context(context *from, context *to);
/* Makes a fiber that is suspended just before `body`, which must not return. */
void create_fiber(context *fiber, void (*body)());

/* Memory with an unmapped page on either side. `bytes` is a multiple of 64 KiB. */
char *map_guarded(size_t bytes);

} // namespace simt
#endif
