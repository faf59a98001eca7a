#include "plan/capacity/prices.h"

#include "base/options/config_file.h"
#include "plan/hardware/quantity.h"

#include <math.h>

#define HOURS_A_YEAR 8766.0
#define KEYS "dram-gb, drive, gpu, dram-gb-watts, drive-watts, gpu-watts, kwh, years"

/* NULL unless `key` is one of KEYS. */
static double *figure_of(hx_prices *prices, const char *key)
{
    double *figures[] = {&prices->price[HX_PRICED_DRAM_GB],
                         &prices->price[HX_PRICED_DRIVE],
                         &prices->price[HX_PRICED_GPU],
                         &prices->watts[HX_PRICED_DRAM_GB],
                         &prices->watts[HX_PRICED_DRIVE],
                         &prices->watts[HX_PRICED_GPU],
                         &prices->kwh,
                         &prices->years};
    const char *name = KEYS;
    for (size_t i = 0; i < HX_COUNT(figures); i++, name += strspn(name, ", ")) {
        size_t length = strcspn(name, ",");
        if (length == strlen(key) && !strncmp(name, key, length))
            return figures[i];
        name += length;
    }
    return NULL;
}

static hx_status read_entry(void *context, const char *key, const char *value, size_t item)
{
    double *figure = figure_of(context, key);
    if (!figure)
        return HX_FAIL(HX_INVALID, "unknown key '%.40s'; the keys are " KEYS, key);
    if (!isnan(*figure) && !item)
        return HX_FAIL(HX_INVALID, "'%s' is set twice; keep one", key);
    if (item || hx_quantity_parse(HX_NUMBER, value, figure) != HX_OK)
        return HX_FAIL(HX_INVALID, "'%s' must be one plain number like 1200 or 0.12, with no unit or commas", key);
    return HX_OK;
}

hx_status hx_prices_read(const char *path, hx_prices *prices_out)
{
    hx_prices prices = {{NAN, NAN, NAN}, {NAN, NAN, NAN}, NAN, NAN};
    HX_TRY(hx_config_file_read(path, read_entry, &prices));
    bool has_price = false, has_watts = false;
    for (size_t good = 0; good < HX_PRICED_ITEMS; good++) {
        has_price |= !isnan(prices.price[good]);
        has_watts |= !isnan(prices.watts[good]);
    }
    if (!has_price && !has_watts)
        return HX_FAIL(HX_INVALID, "%s has no prices and no watts; the keys are " KEYS, path);
    if (has_price && !(prices.years > 0))
        return HX_FAIL(HX_INVALID, "%s needs the years to spread its prices over, as in 'years: 5'", path);
    *prices_out = prices;
    return HX_OK;
}

static double add_known(double a, double b)
{
    return isnan(a) ? b : isnan(b) ? a : a + b;
}

static hx_cost cost_of(const hx_prices *prices, hx_priced_item good, double count)
{
    double price = count * prices->price[good], watts = count * prices->watts[good];
    return (hx_cost){count, price, watts, add_known(price / prices->years, watts / 1e3 * HOURS_A_YEAR * prices->kwh)};
}

hx_bill hx_bill_of(const hx_prices *prices, const hx_site *site, const hx_capacity_outcome *cached,
                   const hx_capacity_outcome *uncached)
{
    hx_cost dram = cost_of(prices, HX_PRICED_DRAM_GB, cached->tiers[HX_SITE_DRAM].size_bytes / 1e9 * site->nodes);
    hx_cost drives = cost_of(prices, HX_PRICED_DRIVE, cached->drives.count * site->nodes);
    hx_cost both = {NAN, add_known(dram.price, drives.price), add_known(dram.watts, drives.watts),
                    add_known(dram.yearly, drives.yearly)};
    return (hx_bill){dram, drives, both,
                     cost_of(prices, HX_PRICED_GPU, uncached->prefill.busy_gpus - cached->prefill.busy_gpus)};
}
