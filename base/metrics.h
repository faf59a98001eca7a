/* A registry of named counters, gauges and histograms. Their owners keep the values; the registry only reads them. */
#ifndef HX_BASE_METRICS_H
#define HX_BASE_METRICS_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

enum { HX_METRICS_MAX = 96, HX_METRIC_NAME_BYTES = 48, HX_HISTOGRAM_BUCKETS = 20 };

typedef _Atomic uint64_t hx_counter;

/* For a counter whose writers all hold one lock. `+=` would be a locked instruction, which waits for every earlier
 * store. The change may be negated. */
static inline void hx_counter_add_locked(hx_counter *counter, uint64_t change)
{
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + change, memory_order_relaxed);
}

/* Of durations, from 10 us to 10 s. Zeroed is empty. Any thread. */
typedef struct hx_histogram {
    hx_counter buckets[HX_HISTOGRAM_BUCKETS];
    hx_counter sum_ns;
} hx_histogram;

void hx_histogram_observe(hx_histogram *histogram, int64_t duration_ns);

typedef enum hx_metric_type { HX_COUNTER, HX_GAUGE, HX_HISTOGRAM } hx_metric_type;

/* What a metric belongs to. {"rpc"} makes `leases` rpc_leases. {"dram", "tier"} makes `blocks` dram_blocks, which
 * Prometheus sees as tier_blocks{tier="dram"}. {NULL} leaves a name as it is. Never text that a user chose. */
typedef struct hx_metric_group {
    const char *name;
    const char *label;
} hx_metric_group;

typedef struct hx_metric {
    char name[HX_METRIC_NAME_BYTES]; /* with its group's */
    hx_metric_group group;
    const char *own_name, *help;
    hx_metric_type type;
    const hx_counter *value; /* NULL for a histogram */
    const hx_histogram *histogram;
} hx_metric;

/* Zeroed is empty. Fill it before sharing it; after that any thread may read. */
typedef struct hx_metrics {
    hx_metric items[HX_METRICS_MAX];
    size_t count;
} hx_metrics;

/* The texts and the value must outlive the registry. `help` is one line, with no backslash. */
void hx_metrics_add(hx_metrics *metrics, hx_metric_group group, const char *name, hx_metric_type type,
                    const hx_counter *value, const char *help);
void hx_metrics_add_histogram(hx_metrics *metrics, hx_metric_group group, const char *name,
                              const hx_histogram *histogram, const char *help);
/* `name` must be a registered counter or gauge. */
uint64_t hx_metrics_get(const hx_metrics *metrics, const char *name);
/* In Prometheus's text format: names gain "helixkv_", and counters "_total". */
void hx_metrics_print(const hx_metrics *metrics, FILE *out);

#endif
