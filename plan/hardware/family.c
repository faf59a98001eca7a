#include "plan/hardware/family.h"

#include "base/arith.h"
#include "base/error.h"

#include <math.h>
#include <strings.h>

static const hx_kernel_fit ideal_fit = {
    .gqa = {.hbm_share = {1, 1}, .l2_tb_per_s = INFINITY, .flops_share = 1},
    .mla = {.hbm_share = {1, 1}, .l2_tb_per_s = INFINITY, .flops_share = 1},
    .gemm = {.flops_share = {1, 1, 1}, .hbm_share = 1},
    .collective = {.own_share = {1, 1}, .eager_share = {1, 1}, .link_share = 1},
};

static const hx_kernel_family families[] = {
    {.name = "hopper",
     .fit = &hx_hopper_fit,
     .multiprocessors = 132,
     .l2_bytes = 50.0 * HX_MIB,
     .least_group = 2,
     .most_group = 32,
     .mla_tile = {64, 64},
     .narrowest_attention = HX_PLAN_BF16},
    {.name = "blackwell",
     .fit = &hx_blackwell_fit,
     .multiprocessors = 148,
     .l2_bytes = 126.0 * HX_MIB,
     .least_group = 1,
     .most_group = 32,
     .mla_tile = {16, 128},
     .narrowest_attention = HX_PLAN_FP8},
    {.name = "ideal", .fit = &ideal_fit, .ideal = true, .most_group = INFINITY, .narrowest_attention = HX_PLAN_FP4},
};

hx_status hx_kernel_family_find(const char *name, const hx_kernel_family **family_out)
{
    for (size_t i = 0; i < HX_COUNT(families); i++) {
        if (!strcasecmp(name, families[i].name)) {
            *family_out = &families[i];
            return HX_OK;
        }
    }
    return HX_FAIL(HX_INVALID, "'%s' is not one of hopper, blackwell, ideal", name);
}
