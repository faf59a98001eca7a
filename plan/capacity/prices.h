/* Cost and power, from a YAML file of the user's own figures; none is built in. Plain values, for any thread. */
#ifndef HX_PLAN_CAPACITY_PRICES_H
#define HX_PLAN_CAPACITY_PRICES_H

#include "plan/capacity/outcome.h"

typedef enum hx_priced_item { HX_PRICED_DRAM_GB, HX_PRICED_DRIVE, HX_PRICED_GPU, HX_PRICED_ITEMS } hx_priced_item;

/* NAN where the file has none. Money is in any one currency. */
typedef struct hx_prices {
    double price[HX_PRICED_ITEMS], watts[HX_PRICED_ITEMS]; /* of one */
    double kwh;
    double years; /* that a purchase is spread over; always there if a price is */
} hx_prices;

hx_status hx_prices_read(const char *path, hx_prices *prices_out);

/* A figure leaves out what has no price, and is NAN if that is all of it. */
typedef struct hx_cost {
    double count, price, watts;
    double yearly; /* the price over its years, and the energy */
} hx_cost;

typedef struct hx_bill {
    hx_cost dram_gb, drives; /* of all nodes */
    hx_cost cache;           /* both; it has no count */
    hx_cost spared_gpus;     /* that would be busy recomputing what hits */
} hx_bill;

hx_bill hx_bill_of(const hx_prices *prices, const hx_site *site, const hx_capacity_outcome *cached,
                   const hx_capacity_outcome *uncached);

#endif
