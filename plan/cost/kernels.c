#include "plan/cost/kernels.h"

#include "plan/hardware/family.h"

#include <math.h>

enum { LEAST_GQA_TILE = 8, WIDE_MLA_HEADS = 64, SPLIT_TOKENS = 1024 };

static double eighth_power(double value)
{
    value *= value;
    value *= value;
    return value * value;
}

/* The largest, and up to 15% more where others come close to it: resources never overlap perfectly. */
static double slowest(const hx_kernel_family *family, double a, double b, double c)
{
    if (family->ideal)
        return fmax(a, fmax(b, c));
    return sqrt(sqrt(sqrt(eighth_power(a) + eighth_power(b) + eighth_power(c))));
}

double hx_attention_bytes(const hx_attention_shape *shape)
{
    return shape->batch * shape->context * shape->kv_heads * (shape->key_dim + (shape->latent ? 0 : shape->value_dim)) *
           hx_precision_bytes(shape->kv);
}

/* The share of the KV that comes from HBM. L2 starts to lose a repeated read when it is three quarters full. */
static double missed_share(const hx_kernel_family *family, const hx_attention_shape *shape)
{
    if (!shape->repeated || family->ideal)
        return 1;
    return fmin(fmax(4 * hx_attention_bytes(shape) / family->l2_bytes - 3, 0), 1);
}

static double hbm_s(const hx_hardware *gpu, const hx_attention_fit *fit, const hx_attention_shape *shape)
{
    return missed_share(gpu->kernels, shape) * hx_attention_bytes(shape) /
           (gpu->hbm_bytes_per_s * fit->hbm_share[shape->kv != HX_PLAN_BF16]);
}

/* Each query head walks the KV by itself. */
static double per_head_s(const hx_hardware *gpu, const hx_attention_shape *shape)
{
    const hx_kernel_family *family = gpu->kernels;
    const hx_kernel_fit *fit = family->fit;
    double walks = shape->batch * shape->heads, idle_share = fmax(0, 1 - walks / family->multiprocessors);
    double cores_s = walks * shape->context * shape->key_dim / 128 * fit->per_head.token_ps * 1e-12 *
                     (1 + fit->per_head.idle_cost * idle_share);
    return fit->per_head.launch_us * 1e-6 + slowest(family, hbm_s(gpu, &fit->gqa, shape), cores_s, 0);
}

/* The heads of a KV head are padded to whole tiles, and each tile reads the KV once. */
static double tiled_s(const hx_hardware *gpu, const hx_attention_fit *fit, const hx_attention_shape *shape, double tile)
{
    const hx_kernel_family *family = gpu->kernels;
    double group = shape->heads / shape->kv_heads, tiles = ceil(group / tile);
    double walks = shape->batch * shape->kv_heads * tiles;
    hx_precision format = shape->kv < family->narrowest_attention ? family->narrowest_attention : shape->kv;
    double tensor_s = walks * shape->context * tile * 2 * (shape->key_dim + shape->value_dim) /
                      (gpu->flops[hx_hardware_arithmetic(gpu, format)] * fit->flops_share);
    /* A GPU with faster HBM than those measured has an L2 to match. */
    double l2_s = tiles * hx_attention_bytes(shape) / fmax(fit->l2_tb_per_s * 1e12, gpu->hbm_bytes_per_s);
    /* A few long sequences are split, so that every multiprocessor has work. */
    double splits = fmax(1, fmin(shape->context / SPLIT_TOKENS, floor(family->multiprocessors / walks)));
    double fixed_us = fit->launch_us[shape->kv != HX_PLAN_BF16] + fit->cold_us * missed_share(family, shape) +
                      fit->split_us * splits + fit->head_us * fmin(group, tile);
    return fixed_us * 1e-6 + slowest(family, hbm_s(gpu, fit, shape), l2_s, tensor_s);
}

double hx_attention_s(const hx_hardware *gpu, const hx_attention_shape *shape)
{
    const hx_kernel_family *family = gpu->kernels;
    const hx_attention_fit *fit = shape->latent ? &family->fit->mla : &family->fit->gqa;
    double group = shape->heads / shape->kv_heads;
    if (family->ideal)
        return tiled_s(gpu, fit, shape, group);
    if (shape->latent)
        return tiled_s(gpu, fit, shape, family->mla_tile[group >= WIDE_MLA_HEADS]);
    if (group < family->least_group || group > family->most_group)
        return per_head_s(gpu, shape);
    return tiled_s(gpu, fit, shape, fmax(group, LEAST_GQA_TILE));
}

double hx_gemm_s(const hx_hardware *gpu, const hx_gemm_shape *shape)
{
    const hx_kernel_fit *fit = gpu->kernels->fit;
    hx_precision format = hx_hardware_arithmetic(gpu, shape->weights);
    double inputs = shape->m * shape->k;
    double bytes = shape->n * shape->k * hx_weight_bytes(shape->weights) + inputs * hx_weight_bytes(format) +
                   shape->m * shape->n * 2;
    double memory_s = bytes / (gpu->hbm_bytes_per_s * fit->gemm.hbm_share);
    double tensor_s = 2 * inputs * shape->n / (gpu->flops[format] * fit->gemm.flops_share[format]);
    if (gpu->kernels->ideal)
        return fmax(memory_s, tensor_s);
    double depth_s = shape->k * fit->gemm.depth_ns[format != HX_PLAN_FP4] * 1e-9;
    double quantise_s =
        format == HX_PLAN_BF16 ? 0 : fit->gemm.quantise_passes[format] * inputs * 2 / gpu->hbm_bytes_per_s;
    /* A GEMM is too short to overlap these as well as attention does. */
    return fit->gemm.launch_us[format] * 1e-6 + quantise_s +
           sqrt(memory_s * memory_s + tensor_s * tensor_s + depth_s * depth_s);
}

double hx_elementwise_s(const hx_hardware *gpu, double bytes)
{
    const hx_kernel_fit *fit = gpu->kernels->fit;
    return fit->gemm.launch_us[HX_PLAN_BF16] * 1e-6 + bytes / (gpu->hbm_bytes_per_s * fit->gemm.hbm_share);
}
