/* SplitMix64, so that one seed replays a test. */
#ifndef HX_TESTS_RANDOM_H
#define HX_TESTS_RANDOM_H

#include <stdint.h>

static inline uint64_t test_random(uint64_t *seed)
{
    uint64_t z = *seed += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

/* In [-1, 1). */
static inline float test_uniform(uint64_t *seed)
{
    return (float)(test_random(seed) >> 40) * 0x1p-23F - 1;
}

#endif
