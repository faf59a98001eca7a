/* Tells the scheduler what kind of thread the caller is. Its share of the CPU stays the same; what changes is who goes
 * first on waking. Only advice, which kernels before Linux 6.12 ignore. */
#ifndef HX_BASE_TIME_SLICE_H
#define HX_BASE_TIME_SLICE_H

typedef enum hx_time_slice {
    HX_SLICE_UNSET,          /* setting it does nothing */
    HX_SLICE_SHORT_US = 100, /* somebody waits for its brief spells of work */
    HX_SLICE_LONG_US = 20000 /* long spells that nobody waits for */
} hx_time_slice;

void hx_time_slice_set(hx_time_slice slice);
hx_time_slice hx_time_slice_get(void);

#endif
