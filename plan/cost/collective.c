#include "plan/cost/kernels.h"
#include "plan/hardware/family.h"

#include <math.h>

enum { LONGEST_RING = 8 };

/* Rings of up to 8 were measured. Wider groups are taken to be rings of such rings, as NCCL turns to trees. */
static double ring_hops(double ranks)
{
    return ranks <= LONGEST_RING ? ranks - 1 : (LONGEST_RING - 1) * log(ranks) / log(LONGEST_RING);
}

/* `bytes` leave each GPU. A fabric with a stated latency pays it once, in place of NCCL's hops and protocols. */
static double fabric_s(const hx_kernel_fit *fit, const hx_fabric *fabric, double bytes, double hops, bool direct)
{
    if (fabric->bytes_per_s == 0)
        return INFINITY;
    double wire_s = bytes / fabric->bytes_per_s;
    double bulk_s = wire_s / (fabric->efficiency > 0 ? fabric->efficiency : fit->collective.link_share);
    if (fabric->latency_s > 0)
        return fabric->latency_s + bulk_s;
    double eager_s = fmax(bulk_s, wire_s / fit->collective.eager_share[direct]);
    return hops * fit->collective.hop_us * 1e-6 + fmin(eager_s, fit->collective.handshake_us[direct] * 1e-6 + bulk_s);
}

/* Among `ranks` that one fabric joins. */
static double tier_s(const hx_kernel_fit *fit, const hx_fabric *fabric, hx_collective_kind kind, double ranks,
                     double bytes)
{
    if (ranks <= 1)
        return 0;
    bool direct = kind == HX_ALL_TO_ALL;
    double rounds = kind == HX_ALL_REDUCE ? 2 : 1;
    double sent = rounds * bytes * (ranks - fit->collective.own_share[direct]) / ranks;
    return fabric_s(fit, fabric, sent, direct ? 1 : rounds * ring_hops(ranks), direct);
}

double hx_collective_s(const hx_hardware *gpu, const hx_collective_shape *shape)
{
    if (shape->ranks <= 1)
        return 0;
    const hx_kernel_fit *fit = gpu->kernels->fit;
    double near = fmin(shape->ranks, fmax(1, floor(gpu->domain_gpus / shape->stride)));
    double domains = ceil(shape->ranks / near), launch_s = fit->collective.launch_us * 1e-6;
    /* An all-to-all uses both fabrics at once. The others cross domains with a rank's share of its domain's result. */
    if (shape->kind == HX_ALL_TO_ALL)
        return launch_s + fmax(tier_s(fit, &gpu->scale_up, shape->kind, near, shape->bytes * near / shape->ranks),
                               tier_s(fit, &gpu->scale_out, shape->kind, domains, shape->bytes));
    return launch_s + tier_s(fit, &gpu->scale_up, shape->kind, near, shape->bytes) +
           tier_s(fit, &gpu->scale_out, shape->kind, domains, shape->bytes / near);
}

double hx_send_s(const hx_hardware *gpu, double bytes, bool leaves_domain)
{
    const hx_kernel_fit *fit = gpu->kernels->fit;
    return fit->collective.launch_us * 1e-6 +
           fabric_s(fit, leaves_domain ? &gpu->scale_out : &gpu->scale_up, bytes, 1, true);
}
