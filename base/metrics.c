#include "base/metrics.h"

#include <assert.h>
#include <inttypes.h>
#include <stdbool.h>
#include <string.h>

/* The last bucket has no bound. */
static const int64_t BOUNDS_US[HX_HISTOGRAM_BUCKETS - 1] = {10,     25,      50,      100,     250,     500,    1000,
                                                            2500,   5000,    10000,   25000,   50000,   100000, 250000,
                                                            500000, 1000000, 2500000, 5000000, 10000000};

void hx_histogram_observe(hx_histogram *histogram, int64_t duration_ns)
{
    size_t bucket = 0;
    while (bucket + 1 < HX_HISTOGRAM_BUCKETS && duration_ns > BOUNDS_US[bucket] * 1000)
        bucket++;
    histogram->buckets[bucket]++;
    histogram->sum_ns += (uint64_t)duration_ns;
}

void hx_metrics_add(hx_metrics *metrics, hx_metric_group group, const char *name, hx_metric_type type,
                    const hx_counter *value, const char *help)
{
    assert(metrics->count < HX_METRICS_MAX);
    hx_metric *metric = &metrics->items[metrics->count++];
    *metric = (hx_metric){.group = group, .own_name = name, .help = help, .type = type, .value = value};
    snprintf(metric->name, sizeof metric->name, "%s%s%s", group.name ? group.name : "", group.name ? "_" : "", name);
}

void hx_metrics_add_histogram(hx_metrics *metrics, hx_metric_group group, const char *name,
                              const hx_histogram *histogram, const char *help)
{
    hx_metrics_add(metrics, group, name, HX_HISTOGRAM, NULL, help);
    metrics->items[metrics->count - 1].histogram = histogram;
}

uint64_t hx_metrics_get(const hx_metrics *metrics, const char *name)
{
    size_t i = 0;
    while (i < metrics->count && strcmp(metrics->items[i].name, name) != 0)
        i++;
    assert(i < metrics->count && metrics->items[i].value);
    return *metrics->items[i].value;
}

/* ---- Prometheus */

typedef struct family {
    char text[2 * HX_METRIC_NAME_BYTES];
} family;

/* Counters are integers, but Prometheus wants times in seconds. */
static bool is_in_ns(const hx_metric *metric)
{
    const char *unit = strrchr(metric->own_name, '_');
    return unit && !strcmp(unit, "_ns");
}

static family family_of(const hx_metric *metric)
{
    family name;
    const char *label = metric->group.label;
    const char *own = label ? metric->own_name : metric->name;
    snprintf(name.text, sizeof name.text, "helixkv_%s%s%.*s%s%s", label ? label : "", label ? "_" : "",
             (int)(strlen(own) - (is_in_ns(metric) ? strlen("ns") : 0)), own, is_in_ns(metric) ? "seconds" : "",
             metric->type == HX_COUNTER ? "_total" : "");
    return name;
}

/* All of a sample but its value. `bound` may be NULL. */
static void print_series(const hx_metric *metric, const char *suffix, const char *bound, FILE *out)
{
    const char *label = metric->group.label;
    fprintf(out, "%s%s", family_of(metric).text, suffix);
    if (label)
        fprintf(out, "{%s=\"%s\"", label, metric->group.name);
    if (bound)
        fprintf(out, "%cle=\"%s\"", label ? ',' : '{', bound);
    fputs(label || bound ? "} " : " ", out);
}

static void print_histogram(const hx_metric *metric, FILE *out)
{
    uint64_t count = 0;
    for (size_t bucket = 0; bucket < HX_HISTOGRAM_BUCKETS; bucket++) {
        char bound[16] = "+Inf";
        if (bucket + 1 < HX_HISTOGRAM_BUCKETS)
            snprintf(bound, sizeof bound, "%g", (double)BOUNDS_US[bucket] / 1e6);
        count += metric->histogram->buckets[bucket];
        print_series(metric, "_bucket", bound, out);
        fprintf(out, "%" PRIu64 "\n", count);
    }
    print_series(metric, "_sum", NULL, out);
    fprintf(out, "%.9f\n", (double)metric->histogram->sum_ns / 1e9);
    print_series(metric, "_count", NULL, out);
    fprintf(out, "%" PRIu64 "\n", count);
}

static void print_samples(const hx_metric *metric, FILE *out)
{
    if (metric->type == HX_HISTOGRAM) {
        print_histogram(metric, out);
    } else if (is_in_ns(metric)) {
        print_series(metric, "", NULL, out);
        fprintf(out, "%.9f\n", (double)*metric->value / 1e9);
    } else {
        print_series(metric, "", NULL, out);
        fprintf(out, "%" PRIu64 "\n", (uint64_t)*metric->value);
    }
}

void hx_metrics_print(const hx_metrics *metrics, FILE *out)
{
    static const char *const types[] = {"counter", "gauge", "histogram"};
    bool printed[HX_METRICS_MAX] = {false};
    for (size_t first = 0; first < metrics->count; first++) {
        if (printed[first])
            continue;
        const hx_metric *metric = &metrics->items[first];
        family name = family_of(metric);
        fprintf(out, "# HELP %s %s\n# TYPE %s %s\n", name.text, metric->help, name.text, types[metric->type]);
        for (size_t i = first; i < metrics->count; i++) { /* the format wants a family's samples together */
            if (!strcmp(family_of(&metrics->items[i]).text, name.text)) {
                print_samples(&metrics->items[i], out);
                printed[i] = true;
            }
        }
    }
}
