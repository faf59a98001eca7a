#include "base/dtype.h"

#include "base/error.h"

#include <math.h>
#include <string.h>
#include <strings.h>

static const struct {
    const char *name, *torch_name;
    size_t bytes;
} dtypes[] = {[HX_FP16] = {"fp16", "float16", 2},
              [HX_BF16] = {"bf16", "bfloat16", 2},
              [HX_FP32] = {"fp32", "float32", 4},
              [HX_FP8] = {"fp8", "float8_e4m3fn", 1}};

size_t hx_dtype_bytes(hx_dtype dtype)
{
    return dtype >= HX_FP16 && dtype <= HX_FP8 ? dtypes[dtype].bytes : 0;
}

const char *hx_dtype_name(hx_dtype dtype)
{
    return hx_dtype_bytes(dtype) ? dtypes[dtype].name : "unknown";
}

hx_status hx_dtype_parse(const char *name, hx_dtype *dtype_out)
{
    for (hx_dtype dtype = HX_FP16; dtype <= HX_FP8; dtype++) {
        if (!strcasecmp(name, dtypes[dtype].name) || !strcasecmp(name, dtypes[dtype].torch_name)) {
            *dtype_out = dtype;
            return HX_OK;
        }
    }
    return HX_FAIL(HX_UNSUPPORTED, "dtype '%s' is not supported; use fp16, bf16, fp32 or fp8", name);
}

static float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float fp16_to_float(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fffU;
    if (magnitude >= 0x7c00)
        return float_of(sign | 0x7f800000 | magnitude << 13);
    if (magnitude < 0x400)
        return float_of(sign | bits_of((float)magnitude * 0x1p-24F));
    return float_of(sign | ((magnitude << 13) + ((127U - 15) << 23)));
}

static uint16_t float_to_fp16(float value)
{
    uint16_t sign = (uint16_t)(bits_of(value) >> 16 & 0x8000);
    if (isnan(value))
        return sign | 0x7e00;
    float magnitude = fabsf(value);
    if (magnitude >= 65504.0F)
        return sign | 0x7bff;
    if (magnitude < 0x1p-14F) /* floats next to 0.5 are 2^-24 apart, as subnormal halves are */
        return sign | (uint16_t)(bits_of(magnitude + 0.5F) - bits_of(0.5F));
    uint32_t bits = bits_of(magnitude) - ((127U - 15) << 23);
    return sign | (uint16_t)((bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

static uint16_t float_to_bf16(float value)
{
    uint32_t bits = bits_of(value);
    return isnan(value) ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* Moved to fp16's places, its bits mean 2^-8 of its value. */
static float fp8_to_float(uint8_t byte)
{
    return (byte & 0x7f) == 0x7f ? NAN : 256 * fp16_to_float((uint16_t)((byte & 0x80) << 8 | (byte & 0x7f) << 7));
}

static uint8_t float_to_fp8(float value)
{
    uint8_t sign = (uint8_t)(bits_of(value) >> 24 & 0x80);
    if (isnan(value))
        return sign | 0x7f;
    float magnitude = fminf(fabsf(value), HX_FP8_MAX);
    if (magnitude < 0x1p-6F) /* floats next to 2^14 are 2^-9 apart, as subnormal fp8 values are */
        return sign | (uint8_t)(bits_of(magnitude + 0x1p14F) - bits_of(0x1p14F));
    uint32_t bits = bits_of(magnitude) - ((127U - 7) << 23);
    return sign | (uint8_t)((bits + 0x7ffff + (bits >> 20 & 1)) >> 20);
}

float hx_dtype_load(hx_dtype dtype, const void *values, size_t index)
{
    if (dtype == HX_FP8)
        return fp8_to_float(((const uint8_t *)values)[index]);
    if (dtype == HX_FP32) {
        float value;
        memcpy(&value, (const char *)values + index * sizeof value, sizeof value);
        return value;
    }
    uint16_t half;
    memcpy(&half, (const char *)values + index * sizeof half, sizeof half);
    return dtype == HX_FP16 ? fp16_to_float(half) : float_of((uint32_t)half << 16);
}

void hx_dtype_store(hx_dtype dtype, void *values, size_t index, float value)
{
    if (dtype == HX_FP8) {
        ((uint8_t *)values)[index] = float_to_fp8(value);
        return;
    }
    if (dtype == HX_FP32) {
        memcpy((char *)values + index * sizeof value, &value, sizeof value);
        return;
    }
    uint16_t half = dtype == HX_FP16 ? float_to_fp16(value) : float_to_bf16(value);
    memcpy((char *)values + index * sizeof half, &half, sizeof half);
}
