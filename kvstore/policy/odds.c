#include "kvstore/policy/odds.h"

#include "base/arith.h"

/* With no evidence, the rate of reuse is this over the age: the older the less likely, which is LRU. */
#define PRIOR_RATE 0.05F
/* An estimate moves halfway from the broader one that it refines once it rests on this much reused weight. */
#define DOUBT 4.0F
#define NEIGHBOUR_SHARE 0.6F /* of a band's evidence that counts for the next band too */
enum { MEMORY_TICKS = 2048, MEMORY_AGES = 8 };

static unsigned band_of(uint64_t age)
{
    if (age < 2)
        return (unsigned)age;
    unsigned octave = 63 - (unsigned)__builtin_clzll(age);
    return 2 * octave + (unsigned)(age >> (octave - 1) & 1);
}

static float width_of(unsigned band)
{
    return (float)(hx_band_start(band + 1) - hx_band_start(band));
}

void hx_odds_enter(hx_odds *odds, uint8_t kind, unsigned band, float weight)
{
    if (band > 0)
        hx_odds_leave(odds, kind, hx_band_start(band) - 1, weight, false);
    if (band < HX_BANDS)
        odds->idle[kind][band] += weight;
}

void hx_odds_watch(hx_odds *odds, uint8_t kind, uint64_t age, float weight)
{
    odds->idle[kind][band_of(age)] += weight;
}

void hx_odds_leave(hx_odds *odds, uint8_t kind, uint64_t age, float weight, bool reused)
{
    unsigned band = band_of(age);
    odds->idle[kind][band] = HX_MAX(odds->idle[kind][band] - weight, 0);
    odds->waited[kind][band] += weight * (float)(age + 1 - hx_band_start(band));
    odds->reused[kind][band] += reused ? weight : 0;
}

static float exposure(const hx_odds *odds, unsigned kind, unsigned band)
{
    return odds->waited[kind][band] + odds->idle[kind][band] * width_of(band) / 2;
}

static void blur(float values[HX_BANDS])
{
    float from_below[HX_BANDS], carried = 0;
    for (unsigned band = 0; band < HX_BANDS; band++) {
        from_below[band] = carried;
        carried = (carried + values[band]) * NEIGHBOUR_SHARE;
    }
    carried = 0;
    for (unsigned band = HX_BANDS; band-- > 0;) {
        float own = values[band];
        values[band] += from_below[band] + carried;
        carried = (carried + own) * NEIGHBOUR_SHARE;
    }
}

/* Scales the rates of `count` kinds, `step` apart, by how many reuses they had for each that their rates predict. */
static void refine(hx_odds *odds, unsigned first, unsigned count, unsigned step)
{
    float seen[HX_BANDS] = {0}, predicted[HX_BANDS] = {0}, all_seen = 0, all_predicted = 0;
    for (unsigned kind = first; kind < first + count * step; kind += step) {
        for (unsigned band = 0; band < HX_BANDS; band++) {
            seen[band] += odds->reused[kind][band];
            predicted[band] += odds->rate[kind][band] * exposure(odds, kind, band);
        }
    }
    for (unsigned band = 0; band < HX_BANDS; band++) {
        all_seen += seen[band];
        all_predicted += predicted[band];
    }
    if (all_predicted == 0)
        return;
    float overall = (all_seen + DOUBT) / (all_predicted + DOUBT);
    blur(seen);
    blur(predicted);
    for (unsigned kind = first; kind < first + count * step; kind += step)
        for (unsigned band = 0; band < HX_BANDS; band++)
            odds->rate[kind][band] *= overall * (seen[band] + DOUBT) / (overall * predicted[band] + DOUBT);
}

static void pool(hx_odds *odds)
{
    float prior = PRIOR_RATE;
    for (unsigned band = 0; band < HX_BANDS; band++) {
        float age = (float)(hx_band_start(band) + 1), reused = 1, waited = age / prior;
        for (unsigned kind = 0; kind < HX_KINDS; kind++) {
            reused += odds->reused[kind][band];
            waited += exposure(odds, kind, band);
        }
        for (unsigned kind = 0; kind <= HX_KINDS; kind++)
            odds->rate[kind][band] = reused / waited;
        /* Hoping for more from ages that nothing has reached yet would favour old blocks for no reason. */
        prior = HX_MIN(PRIOR_RATE, reused / waited * age);
    }
}

/* A block's worth is its Gittins index: the best ratio of hits to time held, over all ages at which to give up. */
static void appraise(hx_odds *odds, unsigned kind)
{
    struct slot_range {
        float hits, ticks, stays;
    } later[HX_BANDS]; /* the best stretches from here on, the nearest last */
    unsigned count = 0;
    float never = 1;
    for (unsigned band = HX_BANDS; band-- > 0;) {
        float expected = odds->rate[kind][band] * width_of(band), stays = 1 / (1 + expected * (1 + expected / 2));
        struct slot_range best = {expected * (1 + stays) / 2, width_of(band) * (1 + stays) / 2, stays};
        for (; count && later[count - 1].hits * best.ticks > best.hits * later[count - 1].ticks; count--) {
            best.hits += best.stays * later[count - 1].hits;
            best.ticks += best.stays * later[count - 1].ticks;
            best.stays *= later[count - 1].stays;
        }
        later[count++] = best;
        odds->worth[kind][band] = best.hits / best.ticks;
        never *= stays;
    }
    odds->chance[kind] = 1 - never;
}

/* Evidence about long waits comes slowly, so it is kept for longer. */
static void fade(hx_odds *odds, uint32_t ticks)
{
    for (unsigned band = 0; band < HX_BANDS; band++) {
        float kept = 1 - (float)ticks / (MEMORY_TICKS + MEMORY_AGES * (float)hx_band_start(band));
        for (unsigned kind = 0; kind < HX_KINDS; kind++) {
            float *waited = &odds->waited[kind][band], *reused = &odds->reused[kind][band];
            *waited = *waited > 1e-6F ? *waited * kept : 0; /* denormal numbers are slow */
            *reused = *reused > 1e-6F ? *reused * kept : 0;
        }
    }
}

void hx_odds_update(hx_odds *odds, uint32_t ticks)
{
    fade(odds, ticks);
    pool(odds);
    for (unsigned lineage = 0; lineage < 2 * HX_LINEAGES; lineage++)
        refine(odds, lineage * HX_GROWTHS, HX_GROWTHS, 1);
    for (unsigned growth = 0; growth < HX_GROWTHS; growth++)
        refine(odds, growth, 2 * HX_LINEAGES, HX_GROWTHS);
    for (unsigned kind = 0; kind < HX_KINDS; kind++)
        refine(odds, kind, 1, 1);
    for (unsigned kind = 0; kind <= HX_KINDS; kind++)
        appraise(odds, kind);
}

float hx_odds_worth(const hx_odds *odds, uint8_t kind, uint64_t age)
{
    unsigned band = band_of(age);
    if (band + 1 >= HX_BANDS)
        return odds->worth[kind][HX_BANDS - 1] * (float)hx_band_start(HX_BANDS - 1) / (float)age;
    const float *worth = &odds->worth[kind][band];
    return worth[0] + (worth[1] - worth[0]) * (float)(age - hx_band_start(band)) / width_of(band);
}
