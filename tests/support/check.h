/* cmocka, and assertions on hx_status that print the cause. */
#ifndef HX_TESTS_CHECK_H
#define HX_TESTS_CHECK_H

#include "base/error.h"
#include "tests/support/random.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

/* Unlike cmocka's own assertions, this tells static analysis that a failure does not return. */
#define require(condition, ...)                                                                                        \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            print_error(__VA_ARGS__);                                                                                  \
            print_error("\n");                                                                                         \
            fail();                                                                                                    \
            abort();                                                                                                   \
        }                                                                                                              \
    } while (0)

#define assert_ok(call) require((call) == HX_OK, "%s: %s", #call, hx_last_error())

/* The call fails with `status`, and its message holds `words`. */
#define assert_fails(call, status, words)                                                                              \
    do {                                                                                                               \
        hx_status failed_with = (call);                                                                                \
        require(failed_with == (status) && strstr(hx_last_error(), words), "%s gave status %d: %s", #call,             \
                (int)failed_with, hx_last_error());                                                                    \
    } while (0)

#define TEST(name) static void name(void **state __attribute__((unused)))

/* Zeroed memory, or the end of the test. */
static inline void *test_alloc(size_t bytes)
{
    void *memory = calloc(1, bytes + !bytes);
    require(memory, "out of memory");
    return memory;
}

#endif
