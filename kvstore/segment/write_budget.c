#include "kvstore/segment/write_budget.h"

#include "base/arith.h"
#include "base/clock.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { BURSTS_A_DAY = 8, SECONDS_A_DAY = 86400, RANKS_AN_OCTAVE = 4 };

static double burst_bytes(const hx_write_budget *budget)
{
    return (double)budget->daily_bytes / BURSTS_A_DAY;
}

static double earned_in(const hx_write_budget *budget, double seconds)
{
    return ((double)budget->daily_bytes - burst_bytes(budget)) * HX_MAX(seconds, 0) / SECONDS_A_DAY;
}

hx_status hx_write_budget_open(hx_write_budget *budget, uint64_t daily_bytes, const char *dir)
{
    *budget = (hx_write_budget){.daily_bytes = daily_bytes, .earned_ns = hx_now_ns()};
    HX_TRY(hx_path_format(&budget->path, "%s/WRITTEN", dir));
    budget->earned_bytes = burst_bytes(budget);
    char *text, *next;
    size_t size;
    if (hx_file_read(budget->path.text, HX_KIB, &text, &size) != HX_OK)
        return HX_OK; /* nothing is owed, or the note of it is lost */
    double owed_bytes = (double)strtoull(text, &next, 10), saved_at = (double)strtoull(next, NULL, 10);
    budget->earned_bytes += earned_in(budget, (double)time(NULL) - saved_at) - owed_bytes;
    free(text);
    return HX_OK;
}

hx_status hx_write_budget_save(const hx_write_budget *budget, double credit_bytes)
{
    char line[64];
    int length = snprintf(line, sizeof line, "%.0f %lld\n", burst_bytes(budget) - credit_bytes, (long long)time(NULL));
    return hx_file_replace(budget->path.text, line, (size_t)length);
}

double hx_write_budget_credit(hx_write_budget *budget, int64_t now_ns, uint64_t spent_bytes)
{
    double earned = budget->earned_bytes + earned_in(budget, (double)(now_ns - budget->earned_ns) / 1e9);
    double credit = HX_MIN(earned - (double)spent_bytes, burst_bytes(budget));
    budget->earned_bytes = (double)spent_bytes + credit;
    budget->earned_ns = now_ns;
    return credit;
}

static size_t rank_of(float score)
{
    float rank = score > 0 ? RANKS_AN_OCTAVE * log2f(score) + HX_SCORE_RANKS * 0.75F : 0;
    return (size_t)HX_MIN(HX_MAX(rank, 0), HX_SCORE_RANKS - 1);
}

/* Offers count half after about a day's worth. */
static void note_offer(hx_write_budget *budget, size_t rank, uint64_t bytes)
{
    if (budget->all_offered_bytes > 2 * (double)budget->daily_bytes) {
        budget->all_offered_bytes /= 2;
        for (size_t i = 0; i < HX_SCORE_RANKS; i++)
            budget->offered_bytes[i] /= 2;
    }
    budget->offered_bytes[rank] += (double)bytes;
    budget->all_offered_bytes += (double)bytes;
}

bool hx_write_budget_admits(hx_write_budget *budget, int64_t now_ns, uint64_t spent_bytes, uint64_t bytes, float score)
{
    size_t rank = rank_of(score);
    note_offer(budget, rank, bytes);
    double left = hx_write_budget_credit(budget, now_ns, spent_bytes) - (double)bytes, better_bytes = 0;
    for (size_t i = rank + 1; i < HX_SCORE_RANKS; i++)
        better_bytes += budget->offered_bytes[i];
    return left / (burst_bytes(budget) / 2) >= better_bytes / budget->all_offered_bytes;
}
