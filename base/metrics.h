/* A registry of named counters and gauges. Their owners keep the values; the registry only reads them. */
#ifndef HX_BASE_METRICS_H
#define HX_BASE_METRICS_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum { HX_METRICS_MAX = 64, HX_METRIC_NAME_BYTES = 48 };

typedef _Atomic uint64_t hx_counter;

typedef struct hx_metric {
    char name[HX_METRIC_NAME_BYTES];
    const hx_counter *value;
} hx_metric;

/* Zeroed is empty. Fill it before sharing it; after that any thread may read. */
typedef struct hx_metrics {
    hx_metric items[HX_METRICS_MAX];
    size_t count;
} hx_metrics;

/* The name is "`group`_`name`", or `name` alone without a group. `value` must outlive the registry. */
void hx_metrics_add(hx_metrics *metrics, const char *group, const char *name, const hx_counter *value);
/* `name` must be registered. */
uint64_t hx_metrics_get(const hx_metrics *metrics, const char *name);

#endif
