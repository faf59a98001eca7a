/* What the cost functions know of a family of GPUs that run the same kernels. Constant. */
#ifndef HX_PLAN_HARDWARE_FAMILY_H
#define HX_PLAN_HARDWARE_FAMILY_H

#include "plan/hardware/hardware.h"

/* A tensor-core attention kernel. A share is of the data sheet's figure. */
typedef struct hx_attention_fit {
    double launch_us[2]; /* for 16-bit KV, and for narrower */
    double hbm_share[2]; /* the same */
    double l2_tb_per_s;  /* to the multiprocessors, which every tile of heads draws on anew */
    double flops_share;
    double cold_us;  /* to fill and drain the pipeline from HBM */
    double split_us; /* to merge each piece that a sequence is split into */
    double head_us;  /* for each head of a tile */
} hx_attention_fit;

/* Only doubles, in the order of bench/fit_kernels.py, which fits them. */
typedef struct hx_kernel_fit {
    hx_attention_fit gqa, mla;
    struct {
        double launch_us;
        double token_ps;  /* for one head and token of 128 values */
        double idle_cost; /* the slowdown when only one multiprocessor has a head */
    } per_head;           /* the CUDA-core kernel, for groups of heads that the other does not take */
    struct {
        double launch_us[HX_PRECISIONS];
        double flops_share[HX_PRECISIONS];
        double quantise_passes[HX_PLAN_BF16]; /* over the activations, at HBM's speed */
        double depth_ns[2];                   /* a tile's serial walk along k, for FP4 and for the others */
        double hbm_share;
    } gemm;
    struct {
        double launch_us, hop_us;
        double link_share;
        /* Each for a ring, and from point to point. */
        double own_share[2];    /* of a rank's own piece, which needs no link, that costs nothing */
        double eager_share[2];  /* of the link, under the protocol for short messages */
        double handshake_us[2]; /* of the protocol for long ones */
    } collective;
} hx_kernel_fit;

typedef struct hx_kernel_family {
    const char *name;
    const hx_kernel_fit *fit;
    bool ideal; /* no tile is padded, and the slowest resource alone sets the time */
    /* The rest is known, or plain from where the timings step, and is not fitted. */
    double multiprocessors, l2_bytes;
    double least_group, most_group; /* query heads to a KV head that the tensor-core kernel takes */
    double mla_tile[2];             /* heads that share one read of the KV: with fewer than 64, and otherwise */
    hx_precision narrowest_attention;
} hx_kernel_family;

extern const hx_kernel_fit hx_hopper_fit, hx_blackwell_fit;

/* "hopper", "blackwell", or "ideal", which is a plain roofline. */
hx_status hx_kernel_family_find(const char *name, const hx_kernel_family **family_out);

#endif
