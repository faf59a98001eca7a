/* Learns, for each kind of block, how soon one that has been idle for some time is used again. Time is in ticks.
 * Pure arithmetic in fixed memory; not thread-safe. */
#ifndef HX_KVSTORE_POLICY_ODDS_H
#define HX_KVSTORE_POLICY_ODDS_H

#include <assert.h>
#include <stdbool.h>
#include <stdint.h>

/* A kind is what was known of a block at its last use: docs/reference/store.md lists the values. */
enum { HX_LINEAGES = 7, HX_GROWTHS = 9, HX_KINDS = 2 * HX_LINEAGES * HX_GROWTHS };

static inline uint8_t hx_kind(bool added, unsigned lineage, unsigned growth)
{
    return (uint8_t)((added * HX_LINEAGES + lineage) * HX_GROWTHS + growth);
}

/* For a resume point, "added" means that it is where its request ended. */
static inline bool hx_kind_is_added(uint8_t kind)
{
    return kind >= hx_kind(true, 0, 0);
}

/* Ages fall into bands of half an octave, which start at 0, 1, 2, 3, 4, 6, 8, 12 and so on up to the horizon. */
enum { HX_BANDS = 32, HX_HORIZON_TICKS = 1 << (HX_BANDS / 2) };

static inline uint32_t hx_band_start(unsigned band)
{
    assert(band <= HX_BANDS);
    return band < 2 ? band : (2 + band % 2) << (band / 2 - 1);
}

typedef struct hx_odds {
    float idle[HX_KINDS][HX_BANDS];   /* the weight that is in the band now */
    float waited[HX_KINDS][HX_BANDS]; /* weight times ticks, of what has left it */
    float reused[HX_KINDS][HX_BANDS]; /* the weight that left it by being used */
    /* The estimates. Their last row is for blocks of unknown kind. */
    float rate[HX_KINDS + 1][HX_BANDS];
    float worth[HX_KINDS + 1][HX_BANDS];
    float chance[HX_KINDS + 1];
} hx_odds;

/* Some weight of blocks reaches the start of a band. Band 0 is birth, and HX_BANDS the end of watching. */
void hx_odds_enter(hx_odds *odds, uint8_t kind, unsigned band, float weight);
/* Some weight is first watched at an age below the horizon. */
void hx_odds_watch(hx_odds *odds, uint8_t kind, uint64_t age, float weight);
/* It stops being idle at an age below the horizon: by a reuse, or for a reason that says nothing about reuse. */
void hx_odds_leave(hx_odds *odds, uint8_t kind, uint64_t age, float weight, bool reused);
/* Renews the estimates, and lets what was seen fade by the ticks since the last call. Zeroed odds need one call. */
void hx_odds_update(hx_odds *odds, uint32_t ticks);

/* The hits to expect for each tick that a block is kept, if it is kept for as long as is best. */
float hx_odds_worth(const hx_odds *odds, uint8_t kind, uint64_t age);

#endif
