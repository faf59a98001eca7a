#include "base/metrics.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

void hx_metrics_add(hx_metrics *metrics, const char *group, const char *name, const hx_counter *value)
{
    assert(metrics->count < HX_METRICS_MAX);
    hx_metric *metric = &metrics->items[metrics->count++];
    snprintf(metric->name, sizeof metric->name, "%s%s%s", group ? group : "", group ? "_" : "", name);
    metric->value = value;
}

uint64_t hx_metrics_get(const hx_metrics *metrics, const char *name)
{
    size_t i = 0;
    while (i < metrics->count && strcmp(metrics->items[i].name, name) != 0)
        i++;
    assert(i < metrics->count);
    return *metrics->items[i].value;
}
