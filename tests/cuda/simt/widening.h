/* fp16 and bf16 to float, fast enough for matrix products, and owing nothing to the kernels' own conversions. */
#ifndef HX_TESTS_CUDA_SIMT_WIDENING_H
#define HX_TESTS_CUDA_SIMT_WIDENING_H

#include "gpu/cuda/kernels/kernels.h"

namespace simt
{

/* Indexed by a value's bits. */
inline const float *widening_table(hx_dtype dtype)
{
    static const struct tables {
        float of[2][UINT16_MAX + 1];
        tables()
        {
            for (uint32_t i = 0; i <= UINT16_MAX; i++) {
                uint16_t bits = i;
                of[0][i] = hx_dtype_load(HX_FP16, &bits, 0);
                of[1][i] = hx_dtype_load(HX_BF16, &bits, 0);
            }
        }
    } values;
    return values.of[dtype == HX_BF16];
}

} // namespace simt
#endif
