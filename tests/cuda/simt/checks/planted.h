/* Says whether a copy of a kernel should make one of the mistakes that planted_bugs.cmake has written into it. */
#ifndef HX_TESTS_CUDA_SIMT_CHECKS_PLANTED_H
#define HX_TESTS_CUDA_SIMT_CHECKS_PLANTED_H

#include <stdlib.h>

inline bool planted(int bug)
{
    static const char *const chosen = getenv("HX_PLANTED_BUG");
    static const long number = chosen ? strtol(chosen, nullptr, 10) : 0;
    return bug == number;
}

#endif
