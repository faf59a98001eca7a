/* How the grouped kernel turns stored weights into the 16-bit values that tensor cores take. A lane does that for a
 * piece of PIECE_INPUTS adjacent weights of one output. A format is a struct like these, and a row of `formats` in
 * grouped.cu:
 *
 *   INPUTS   the 16-bit type of both factors
 *   UNITS    a piece's stored size, in 16 bytes
 *   SCALED   whether each piece has one float32 scale, which is then fetched with it
 *   GAIN     what the sums are multiplied by at the end
 *   widen    from those to the piece's values, two to a word */
#ifndef HX_GPU_CUDA_KERNELS_PRODUCTS_WEIGHT_FORMATS_H
#define HX_GPU_CUDA_KERNELS_PRODUCTS_WEIGHT_FORMATS_H

#include "gpu/cuda/kernels/narrow.h"
#include "gpu/cuda/kernels/products/products.h"

namespace hx
{

constexpr uint32_t PIECE_WORDS = PIECE_INPUTS / 2;

/* Where a piece is in its matrix. It may lie beyond the last output or the last input. */
struct piece_place {
    const hx_matrix &matrix;
    uint32_t output, first_input;
};

template <hx_dtype DTYPE> struct plain_format {
    static constexpr hx_dtype INPUTS = DTYPE;
    static constexpr uint32_t UNITS = 2;
    static constexpr bool SCALED = false;
    static constexpr float GAIN = 1;

    /* blockDim.z is 1. Tensor cores want the words in other registers than a load fills, and unless it must compute
     * them, ptxas copies them there anew for every instruction. */
    static __device__ __forceinline__ void widen(const uint32_t *stored, float, piece_place, uint32_t *pairs)
    {
#pragma unroll
        for (uint32_t i = 0; i < PIECE_WORDS; i++)
            pairs[i] = stored[i] * blockDim.z;
    }
};

struct fp32_format {
    static constexpr hx_dtype INPUTS = HX_BF16;
    static constexpr uint32_t UNITS = 4;
    static constexpr bool SCALED = false;
    static constexpr float GAIN = 1;

    static __device__ __forceinline__ void widen(const uint32_t *stored, float, piece_place, uint32_t *pairs)
    {
#pragma unroll
        for (size_t i = 0; i < PIECE_WORDS; i++) {
            float2 pair;
            memcpy(&pair, stored + 2 * i, sizeof pair);
            pairs[i] = narrow_pair(HX_BF16, pair.x, pair.y);
        }
    }
};

/* One product a pair both scales the weights and restores most of their exponent. The rest is left for the sums, so
 * that scales of up to 2^27 fit. */
struct fp8_format {
    static constexpr hx_dtype INPUTS = HX_BF16;
    static constexpr uint32_t UNITS = 1;
    static constexpr bool SCALED = true;
    static constexpr float GAIN = 0x1p20F, SCALE_GAIN = 0x1p120F / GAIN;

    static __device__ __forceinline__ void widen(const uint32_t *stored, float scale, piece_place, uint32_t *pairs)
    {
        uint32_t scales = narrow_pair(HX_BF16, scale * SCALE_GAIN, scale * SCALE_GAIN);
#pragma unroll
        for (uint32_t i = 0; i < PIECE_WORDS; i++)
            pairs[i] = multiply_bf16_pairs(fp8_pair_in_bf16_places(stored[i / 2], i % 2), scales);
    }
};

/* fp8 whose scale may change within a piece, as where a rank's share starts at an odd input. It is a few times slower.
 */
struct ragged_fp8_format : fp8_format {
    static constexpr bool SCALED = false;

    static __device__ __forceinline__ void widen(const uint32_t *stored, float, piece_place place, uint32_t *pairs)
    {
        const hx_matrix &matrix = place.matrix;
        const float *scales = hx_cuda_row_scales(&matrix, HX_MIN(place.output, matrix.outputs - 1));
        uint32_t input = place.first_input, block = hx_scale_block_of(&matrix.scales, input);
        uint32_t block_end = (block + 1) * matrix.scales.block_inputs - matrix.scales.skipped_inputs;
        auto next_scale = [&] {
            block += input == block_end;
            block_end += input == block_end ? matrix.scales.block_inputs : 0;
            return input++ < matrix.inputs ? scales[block] * SCALE_GAIN : 0;
        };
#pragma unroll
        for (uint32_t i = 0; i < PIECE_WORDS; i++) {
            float first = next_scale(), second = next_scale();
            pairs[i] =
                multiply_bf16_pairs(fp8_pair_in_bf16_places(stored[i / 2], i % 2), narrow_pair(HX_BF16, first, second));
        }
    }
};

} // namespace hx
#endif
