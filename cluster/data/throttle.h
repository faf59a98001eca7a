/* Keeps a flow of bytes within a rate. Bytes may start while earlier ones are nearly paid for, so a flow is ahead of
 * its rate by at most a quarter of a second and one piece. Any thread. */
#ifndef HX_CLUSTER_DATA_THROTTLE_H
#define HX_CLUSTER_DATA_THROTTLE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* For those who wait: often enough that no credit is lost. */
enum { HX_THROTTLE_RETRY_MS = 50 };

typedef struct hx_throttle {
    uint64_t bytes_per_s; /* 0 is no limit */
    _Atomic int64_t paid_ns;
} hx_throttle;

/* False, and nothing is counted, if the bytes must wait. */
bool hx_throttle_try(hx_throttle *throttle, uint64_t bytes);
/* For bytes that flow in any case. */
void hx_throttle_count(hx_throttle *throttle, uint64_t bytes);
/* For bytes that were counted, and then did not flow. */
void hx_throttle_refund(hx_throttle *throttle, uint64_t bytes);
/* What flows in that time, or `most_bytes` if that is less. */
uint64_t hx_throttle_bytes_in(const hx_throttle *throttle, int64_t ms, uint64_t most_bytes);

#endif
