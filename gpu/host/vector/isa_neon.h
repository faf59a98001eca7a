/* The vector primitives in NEON, which every aarch64 CPU has: 32 registers of 4 floats. Included by vec.h alone. */
#include <arm_neon.h>

#define ISA_NAME "neon"
#define VECTOR(name) hx_neon_##name
/* A tile's 24 sums leave 8 registers for weights and inputs, and cover the latency of four multiply-add units. */
enum { LANES = 4, TILE_ROWS = 12 };

typedef float32x4_t vec;

#define vec_splat vdupq_n_f32
#define vec_fma(a, b, addend) vfmaq_f32(addend, a, b)
#define vec_max vmaxq_f32
#define vec_min vminq_f32
#define vec_sum vaddvq_f32
#define vec_largest vmaxvq_f32

/* A bit for each lane. NaN is within no range. */
INLINE uint32_t vec_lanes_within(vec values, float least, float most)
{
    return vaddvq_u32((uint32x4_t)((values >= least) & (values <= most)) & (uint32x4_t){1, 2, 4, 8});
}

INLINE vec vec_load_fp16(const uint16_t *from)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE vec vec_load_bf16(const uint16_t *from)
{
    return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(from), 16));
}

/* In fp16's places, the bits of an fp8 value mean 2^-8 of it. */
INLINE vec vec_load_fp8(const void *from)
{
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    int16x4_t shifted = vget_low_s16(vshll_n_s8(vcreate_s8(bytes), 7));
    return vcvt_f32_f16(vreinterpret_f16_s16(vbic_s16(shifted, vdup_n_s16(0x4000))));
}

INLINE void vec_store_fp16(uint16_t *to, vec values)
{
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(values)));
}

INLINE void vec_transpose(vec rows[LANES])
{
    vec low02 = vzip1q_f32(rows[0], rows[2]), high02 = vzip2q_f32(rows[0], rows[2]);
    vec low13 = vzip1q_f32(rows[1], rows[3]), high13 = vzip2q_f32(rows[1], rows[3]);
    rows[0] = vzip1q_f32(low02, low13);
    rows[1] = vzip2q_f32(low02, low13);
    rows[2] = vzip1q_f32(high02, high13);
    rows[3] = vzip2q_f32(high02, high13);
}
