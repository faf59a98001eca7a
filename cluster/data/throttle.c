#include "cluster/data/throttle.h"

#include "base/arith.h"
#include "base/clock.h"

enum { AHEAD_MS = 250 };

static int64_t duration_ns(const hx_throttle *throttle, uint64_t bytes)
{
    return throttle->bytes_per_s ? (int64_t)((double)bytes * 1e9 / (double)throttle->bytes_per_s) : 0;
}

bool hx_throttle_try(hx_throttle *throttle, uint64_t bytes)
{
    int64_t now_ns = hx_now_ns(), limit_ns = hx_deadline_in_ms(AHEAD_MS), paid_ns = throttle->paid_ns;
    while (paid_ns <= limit_ns)
        if (atomic_compare_exchange_weak(&throttle->paid_ns, &paid_ns,
                                         HX_MAX(paid_ns, now_ns) + duration_ns(throttle, bytes)))
            return true;
    return false;
}

void hx_throttle_count(hx_throttle *throttle, uint64_t bytes)
{
    int64_t now_ns = hx_now_ns(), paid_ns = throttle->paid_ns;
    while (!atomic_compare_exchange_weak(&throttle->paid_ns, &paid_ns,
                                         HX_MAX(paid_ns, now_ns) + duration_ns(throttle, bytes)))
        continue;
}

void hx_throttle_refund(hx_throttle *throttle, uint64_t bytes)
{
    throttle->paid_ns -= duration_ns(throttle, bytes);
}

uint64_t hx_throttle_bytes_in(const hx_throttle *throttle, int64_t ms, uint64_t most_bytes)
{
    double bytes = (double)throttle->bytes_per_s * (double)ms / 1000;
    return throttle->bytes_per_s && bytes < (double)most_bytes ? (uint64_t)bytes : most_bytes;
}
