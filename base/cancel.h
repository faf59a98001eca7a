/* How long work on a text learns that nobody wants its result any more. */
#ifndef HX_BASE_CANCEL_H
#define HX_BASE_CANCEL_H

#include "helixkv/status.h"

#include <stddef.h>

/* Zeroed never cancels. One thread. */
typedef struct hx_cancel {
    hx_status (*check)(const void *context); /* its failure is that of the work */
    const void *context;
    size_t unchecked_steps;
} hx_cancel;

/* Counts steps of under a microsecond each, and asks after every few milliseconds of them. */
static inline hx_status hx_cancel_poll(hx_cancel *cancel, size_t steps)
{
    enum { STEPS_PER_CHECK = 1 << 15 };
    cancel->unchecked_steps += steps;
    if (cancel->unchecked_steps < STEPS_PER_CHECK)
        return HX_OK;
    cancel->unchecked_steps = 0;
    return cancel->check ? cancel->check(cancel->context) : HX_OK;
}

#endif
