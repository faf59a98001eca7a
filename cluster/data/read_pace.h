/* How far ahead of a reader its blocks are asked for. Too little leaves the links idle for a round trip. With too much,
 * later blocks take the bandwidth that the reader's next ones need. So it follows the reader's speed. Places count the
 * bytes of one read. The caller guards it. */
#ifndef HX_CLUSTER_DATA_READ_PACE_H
#define HX_CLUSTER_DATA_READ_PACE_H

#include <stdbool.h>
#include <stdint.h>

typedef struct hx_read_pace {
    int64_t started_ns, noted_ns, first_wait_ns, longest_wait_ns;
    uint64_t arrived_bytes;
    bool has_spare_cores;
} hx_read_pace;

hx_read_pace hx_read_pace_start(uint32_t cores);
/* The reader has all before this place. */
void hx_read_pace_note(hx_read_pace *pace, uint64_t place);
/* What starts before this place is due. */
uint64_t hx_read_pace_limit(const hx_read_pace *pace);

#endif
