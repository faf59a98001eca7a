/* The STRIPE file, which ties a data directory to the other drives of its store. docs/reference/formats.md gives its
 * line. Needs no lock. */
#ifndef HX_KVSTORE_SEGMENT_STRIPE_FILE_H
#define HX_KVSTORE_SEGMENT_STRIPE_FILE_H

#include "kvstore/schema/store_options.h"

#define HX_STRIPE_FILE "STRIPE"

enum { HX_VACANT = 0, HX_FIRST_GENERATION = 1 };

typedef struct hx_stripe_record {
    uint64_t store_id; /* 0 for a store that has only ever had one drive, and so has no file */
    uint32_t drive, drives;
    uint64_t generation; /* rises at each start and clean stop, so that an old copy of a drive can be told */
    /* Drive 0's alone: the generation that each drive has reached at least, or HX_VACANT. */
    uint64_t reached[HX_MAX_DRIVES];
} hx_stripe_record;

/* HX_NOT_FOUND if the directory has none. */
hx_status hx_stripe_record_read(const char *dir, hx_stripe_record *record_out);
/* Atomic and durable. */
hx_status hx_stripe_record_write(const char *dir, const hx_stripe_record *record);

#endif
