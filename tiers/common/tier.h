/* The tiers of one store, and what the user calls them. Any thread. */
#ifndef HX_TIERS_COMMON_TIER_H
#define HX_TIERS_COMMON_TIER_H

#include "base/error.h"

#include <stdbool.h>

/* The tiers, fastest first. The object tier is outside the index, so it is a value only for a named context's pin. */
typedef enum hx_tier { HX_DEVICE, HX_DRAM, HX_DISK, HX_TIERS, HX_OBJECT = HX_TIERS } hx_tier;
const char *hx_tier_name(hx_tier tier);
/* The option that sets its budget. */
const char *hx_tier_flag(hx_tier tier);

typedef struct hx_health {
    bool on;
    bool degraded; /* a drive is quarantined, or a copy to or from a device has failed */
    bool writable; /* some of it still takes new blocks */
    bool loading;  /* after a restart, some of its blocks are not in the index yet */
    char cause[HX_ERROR_BYTES];
} hx_health;

#endif
