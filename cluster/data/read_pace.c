#include "cluster/data/read_pace.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/size.h"

#define MIN_AHEAD_BYTES (6 * HX_MIB)
/* It looks ahead for twice as long as the first bytes took, and at least for this. */
enum { MIN_AHEAD_NS = 40 * 1000 * 1000 };
/* Where no wait is longer than this, a second stream gains nothing unless it has cores of its own. Its bytes would only
 * pile up in gRPC's buffers, and leave the CPU's cache. */
enum { SHORT_WAIT_NS = 5 * 1000 * 1000, CORES_FOR_TWO_STREAMS = 4, SERIAL_AHEAD_BYTES = 1 << 20 };

hx_read_pace hx_read_pace_start(uint32_t cores)
{
    int64_t now_ns = hx_now_ns();
    return (hx_read_pace){now_ns, now_ns, .has_spare_cores = cores >= CORES_FOR_TWO_STREAMS};
}

void hx_read_pace_note(hx_read_pace *pace, uint64_t place)
{
    int64_t now_ns = hx_now_ns();
    pace->longest_wait_ns = HX_MAX(pace->longest_wait_ns, now_ns - pace->noted_ns);
    pace->noted_ns = now_ns;
    if (!pace->arrived_bytes)
        pace->first_wait_ns = pace->longest_wait_ns;
    pace->arrived_bytes = HX_MAX(pace->arrived_bytes, place);
}

/* A reader's first bytes only fill its buffers, so its speed counts for more the longer it has kept that up. */
uint64_t hx_read_pace_limit(const hx_read_pace *pace)
{
    if (pace->arrived_bytes && pace->longest_wait_ns < SHORT_WAIT_NS && !pace->has_spare_cores)
        return pace->arrived_bytes + SERIAL_AHEAD_BYTES;
    int64_t ahead_ns = HX_MAX(MIN_AHEAD_NS, 2 * pace->first_wait_ns), spent_ns = hx_now_ns() - pace->started_ns;
    double share = HX_MIN((double)ahead_ns / (double)(spent_ns + 1), 2.0);
    uint64_t ahead_bytes = (uint64_t)(share * (double)pace->arrived_bytes);
    return pace->arrived_bytes + HX_MAX(ahead_bytes, MIN_AHEAD_BYTES);
}
