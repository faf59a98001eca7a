/* A cap on the bytes written to flash in any 24 hours. An eighth of it may be spent at once, and the rest comes evenly
 * through the day. Once half of that eighth is gone, only the more promising of the blocks on offer are admitted, and
 * fewer as it runs out. Not thread-safe. */
#ifndef HX_KVSTORE_SEGMENT_WRITE_BUDGET_H
#define HX_KVSTORE_SEGMENT_WRITE_BUDGET_H

#include "base/file.h"

#include <stdbool.h>
#include <stdint.h>

enum { HX_SCORE_RANKS = 256 };

/* `spent_bytes` below is all that has been written since it was opened, or is waiting to be. */
typedef struct hx_write_budget {
    uint64_t daily_bytes; /* 0 is no limit */
    double earned_bytes;  /* what may have been spent by `earned_ns` */
    int64_t earned_ns;
    double offered_bytes[HX_SCORE_RANKS], all_offered_bytes; /* lately */
    hx_path path;
} hx_write_budget;

/* Carries on from what was last saved in `dir`, so that a restart earns nothing. */
hx_status hx_write_budget_open(hx_write_budget *budget, uint64_t daily_bytes, const char *dir);
/* Any thread, on a result of hx_write_budget_credit. */
hx_status hx_write_budget_save(const hx_write_budget *budget, double credit_bytes);

/* What may be spent now; below 0 after writes that could not be refused. */
double hx_write_budget_credit(hx_write_budget *budget, int64_t now_ns, uint64_t spent_bytes);
/* `score` is any score that is not negative. */
bool hx_write_budget_admits(hx_write_budget *budget, int64_t now_ns, uint64_t spent_bytes, uint64_t bytes, float score);

#endif
