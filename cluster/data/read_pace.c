#include "cluster/data/read_pace.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/size.h"

#define MIN_AHEAD_BYTES (6 * HX_MIB)
/* It looks ahead for twice as long as the first bytes took, and at least for this. */
enum { MIN_AHEAD_NS = 40 * 1000 * 1000 };

hx_read_pace hx_read_pace_start(void)
{
    return (hx_read_pace){.started_ns = hx_now_ns()};
}

void hx_read_pace_note(hx_read_pace *pace, uint64_t place)
{
    if (!pace->arrived_bytes)
        pace->first_wait_ns = hx_now_ns() - pace->started_ns;
    pace->arrived_bytes = HX_MAX(pace->arrived_bytes, place);
}

/* A reader's first bytes only fill its buffers, so its speed counts for more the longer it has kept that up. */
uint64_t hx_read_pace_limit(const hx_read_pace *pace)
{
    int64_t ahead_ns = HX_MAX(MIN_AHEAD_NS, 2 * pace->first_wait_ns), spent_ns = hx_now_ns() - pace->started_ns;
    double share = HX_MIN((double)ahead_ns / (double)(spent_ns + 1), 2.0);
    uint64_t ahead_bytes = (uint64_t)(share * (double)pace->arrived_bytes);
    return pace->arrived_bytes + HX_MAX(ahead_bytes, MIN_AHEAD_BYTES);
}
