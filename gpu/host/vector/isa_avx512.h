/* The vector primitives in AVX-512F: 32 registers of 16 floats. Included by vec.h alone. */
#include <immintrin.h>

#define ISA_NAME "avx512"
#define VECTOR(name) hx_avx512_##name
enum { LANES = 16, TILE_ROWS = 12 };

typedef __m512 vec;

#define vec_splat _mm512_set1_ps
#define vec_fma _mm512_fmadd_ps
#define vec_max _mm512_max_ps
#define vec_min _mm512_min_ps
#define vec_sum _mm512_reduce_add_ps
#define vec_largest _mm512_reduce_max_ps

/* A bit for each lane. NaN is within no range. */
INLINE uint32_t vec_lanes_within(vec values, float least, float most)
{
    return _mm512_mask_cmp_ps_mask(_mm512_cmp_ps_mask(values, vec_splat(least), _CMP_GE_OQ), values, vec_splat(most),
                                   _CMP_LE_OQ);
}

INLINE vec vec_load_fp16(const uint16_t *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}

INLINE vec vec_load_bf16(const uint16_t *from)
{
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)), 16));
}

/* In fp16's places, the bits of an fp8 value mean 2^-8 of it. */
INLINE vec vec_load_fp8(const void *from)
{
    __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(from)), 7);
    return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted));
}

INLINE void vec_store_fp16(uint16_t *to, vec values)
{
    _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vec_transpose(vec rows[LANES])
{
    vec other[LANES];
    UNROLLED for (int i = 0; i < LANES; i += 4)
    {
        vec low01 = _mm512_unpacklo_ps(rows[i], rows[i + 1]), high01 = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
        vec low23 = _mm512_unpacklo_ps(rows[i + 2], rows[i + 3]), high23 = _mm512_unpackhi_ps(rows[i + 2], rows[i + 3]);
        other[i] = _mm512_shuffle_ps(low01, low23, 0x44);
        other[i + 1] = _mm512_shuffle_ps(low01, low23, 0xee);
        other[i + 2] = _mm512_shuffle_ps(high01, high23, 0x44);
        other[i + 3] = _mm512_shuffle_ps(high01, high23, 0xee);
    }
    /* Each 4 x 4 square is now transposed; the same again on the squares themselves. */
    UNROLLED for (int i = 0; i < 4; i++)
    {
        vec even01 = _mm512_shuffle_f32x4(other[i], other[i + 4], 0x88);
        vec odd01 = _mm512_shuffle_f32x4(other[i], other[i + 4], 0xdd);
        vec even23 = _mm512_shuffle_f32x4(other[i + 8], other[i + 12], 0x88);
        vec odd23 = _mm512_shuffle_f32x4(other[i + 8], other[i + 12], 0xdd);
        rows[i] = _mm512_shuffle_f32x4(even01, even23, 0x88);
        rows[i + 4] = _mm512_shuffle_f32x4(odd01, odd23, 0x88);
        rows[i + 8] = _mm512_shuffle_f32x4(even01, even23, 0xdd);
        rows[i + 12] = _mm512_shuffle_f32x4(odd01, odd23, 0xdd);
    }
}
