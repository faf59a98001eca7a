/* The vector primitives in AVX2, FMA and F16C: 16 registers of 8 floats. Included by vec.h alone. */
#include <immintrin.h>

#define ISA_NAME "avx2"
#define VECTOR(name) hx_avx2_##name
enum { LANES = 8, TILE_ROWS = 6 };

typedef __m256 vec;

#define vec_splat _mm256_set1_ps
#define vec_fma _mm256_fmadd_ps
#define vec_max _mm256_max_ps
#define vec_min _mm256_min_ps

INLINE float vec_sum(vec values)
{
    __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    return (four[0] + four[2]) + (four[1] + four[3]);
}

INLINE float vec_largest(vec values)
{
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return two[0] > two[1] ? two[0] : two[1];
}

/* A bit for each lane. NaN is within no range. */
INLINE uint32_t vec_lanes_within(vec values, float least, float most)
{
    return _mm256_movemask_ps((vec)((values >= least) & (values <= most)));
}

INLINE vec vec_load_fp16(const uint16_t *from)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

INLINE vec vec_load_bf16(const uint16_t *from)
{
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)), 16));
}

/* In fp16's places, the bits of an fp8 value mean 2^-8 of it. */
INLINE vec vec_load_fp8(const void *from)
{
    __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(from)), 7);
    return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted));
}

INLINE void vec_store_fp16(uint16_t *to, vec values)
{
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vec_transpose(vec rows[LANES])
{
    vec other[LANES];
    UNROLLED for (int i = 0; i < LANES; i += 4)
    {
        vec low01 = _mm256_unpacklo_ps(rows[i], rows[i + 1]), high01 = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
        vec low23 = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]), high23 = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
        other[i] = _mm256_shuffle_ps(low01, low23, 0x44);
        other[i + 1] = _mm256_shuffle_ps(low01, low23, 0xee);
        other[i + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
        other[i + 3] = _mm256_shuffle_ps(high01, high23, 0xee);
    }
    UNROLLED for (int i = 0; i < 4; i++)
    {
        rows[i] = _mm256_permute2f128_ps(other[i], other[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(other[i], other[i + 4], 0x31);
    }
}
