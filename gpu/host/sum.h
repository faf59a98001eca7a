/* An all-reduce's arithmetic, which threads and processes share so that they give the same bits. */
#ifndef HX_GPU_HOST_SUM_H
#define HX_GPU_HOST_SUM_H

#include "base/arith.h"

#include <string.h>

static inline void hx_sum_add(float *restrict sums, const float *restrict values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sums[i] += values[i];
}

/* Adds the buffers' floats from `first` to `end` in the buffers' order, and writes the sums to those in `receivers`. */
static inline void hx_sum_in_order(float *const *buffers, uint32_t count, hx_range receivers, size_t first, size_t end)
{
    enum { PIECE_FLOATS = 256 };
    for (; first < end; first += PIECE_FLOATS) {
        float sums[PIECE_FLOATS];
        size_t floats = HX_MIN(end - first, (size_t)PIECE_FLOATS);
        memcpy(sums, buffers[0] + first, floats * sizeof(float));
        for (uint32_t i = 1; i < count; i++) {
            if (floats == PIECE_FLOATS) /* a constant count lets the compiler vectorise */
                hx_sum_add(sums, buffers[i] + first, PIECE_FLOATS);
            else
                hx_sum_add(sums, buffers[i] + first, floats);
        }
        for (uint32_t i = receivers.first; i < receivers.first + receivers.count; i++)
            memcpy(buffers[i] + first, sums, floats * sizeof(float));
    }
}

#endif
