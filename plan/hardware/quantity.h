/* The figures of a data sheet, with their units, as people write them. Any thread. */
#ifndef HX_PLAN_HARDWARE_QUANTITY_H
#define HX_PLAN_HARDWARE_QUANTITY_H

#include "helixkv/status.h"

typedef enum hx_quantity {
    HX_BYTES,       /* 80GiB */
    HX_BYTES_PER_S, /* 3.35TB/s, or 400Gb/s in bits */
    HX_FLOPS,       /* 989TFLOPS */
    HX_SECONDS,     /* 0.5us */
    HX_SHARE,       /* 0.8 or 80% */
    HX_WHOLE,       /* 8 */
    HX_TOKENS,      /* 128k, 128Ki or 1M */
    HX_NUMBER       /* 0.3 */
} hx_quantity;

/* Gives bytes, seconds or FLOP. Only 0 may leave out a unit, since "hbm: 80" is never meant as 80 bytes. */
hx_status hx_quantity_parse(hx_quantity kind, const char *text, double *value_out);

typedef struct hx_quantity_text {
    char text[32];
} hx_quantity_text;

/* Use as `hx_quantity_format(kind, value).text` within one expression. */
hx_quantity_text hx_quantity_format(hx_quantity kind, double value);

#endif
