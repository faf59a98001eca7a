/* A chart's axis: its range, its ticks and where a value lies on it. Plain values, for any thread. */
#ifndef HX_PLAN_REPORT_AXIS_H
#define HX_PLAN_REPORT_AXIS_H

#include "plan/report/text.h"

#include <stdbool.h>

typedef struct hx_chart_axis {
    const char *label;
    hx_unit unit;
    bool log; /* if not, it includes 0 */
} hx_chart_axis;

enum { HX_MAX_TICKS = 12 };

typedef struct hx_scale {
    hx_chart_axis axis;
    double least, most;
    double ticks[HX_MAX_TICKS];
    size_t tick_count;
} hx_scale;

/* Start a scale, include every value, and then fit it. */
hx_scale hx_scale_start(hx_chart_axis axis);
bool hx_scale_shows(const hx_scale *scale, double value);
/* Ignores a value that it cannot show. */
void hx_scale_include(hx_scale *scale, double value);
void hx_scale_fit(hx_scale *scale);
/* From 0 to 1. */
double hx_scale_place(const hx_scale *scale, double value);

#endif
