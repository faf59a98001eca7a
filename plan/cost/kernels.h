/* How long a GPU takes for one kernel or one collective: the data sheet's figures, with overheads and efficiencies
 * that are fitted to measured timings. `plan validate` checks these functions and `plan helix` adds them up. Times are
 * in seconds. Pure functions, for any thread. */
#ifndef HX_PLAN_COST_KERNELS_H
#define HX_PLAN_COST_KERNELS_H

#include "plan/hardware/hardware.h"

/* One layer's decode step on one GPU. */
typedef struct hx_attention_shape {
    double batch, context, heads, kv_heads;
    double key_dim, value_dim;
    bool latent; /* MLA: the values are the start of the key, and not stored again */
    hx_precision kv;
    bool repeated; /* on the same bytes, as in a benchmark, so that L2 may hold them; never so in a model's step */
} hx_attention_shape;

/* m rows of k activations times n by k weights, with quantising the activations where the weights are quantised. */
typedef struct hx_gemm_shape {
    double m, n, k;
    hx_precision weights;
} hx_gemm_shape;

typedef enum hx_collective_kind { HX_ALL_REDUCE, HX_ALL_GATHER, HX_REDUCE_SCATTER, HX_ALL_TO_ALL } hx_collective_kind;

typedef struct hx_collective_shape {
    hx_collective_kind kind;
    double ranks;
    double stride; /* from one rank to the next, in GPUs */
    double bytes;  /* of a rank's larger buffer, as nccl-tests counts */
} hx_collective_shape;

double hx_attention_bytes(const hx_attention_shape *shape);
double hx_attention_s(const hx_hardware *gpu, const hx_attention_shape *shape);
double hx_gemm_s(const hx_hardware *gpu, const hx_gemm_shape *shape);
/* A norm or an activation, which no table measures: the launch of the smallest GEMM, and `bytes` through HBM. */
double hx_elementwise_s(const hx_hardware *gpu, double bytes);
/* Infinite if it has to cross a fabric that the hardware lacks. */
double hx_collective_s(const hx_hardware *gpu, const hx_collective_shape *shape);
/* From one GPU to another. */
double hx_send_s(const hx_hardware *gpu, double bytes, bool leaves_domain);

#endif
