/* Plots and stacked bars as SVG in an HTML figure, coloured by the page's style sheet. Everything is borrowed. Any
 * thread. */
#ifndef HX_PLAN_REPORT_CHART_H
#define HX_PLAN_REPORT_CHART_H

#include "plan/report/axis.h"

typedef struct hx_point {
    double x, y;
    const char *tip; /* shown under the pointer; may be NULL */
} hx_point;

typedef enum hx_stroke { HX_STROKE_LINE, HX_STROKE_DASHED, HX_STROKE_DOTS } hx_stroke;

/* Points that are not finite, or not positive on a logarithmic axis, are left out. */
typedef struct hx_series {
    const char *name; /* NULL keeps it out of the legend */
    const hx_point *points;
    size_t count;
    hx_stroke stroke;
} hx_series;

/* A labelled line across the plot, such as a limit. */
typedef struct hx_rule {
    const char *label;
    double value;
    bool vertical;
} hx_rule;

typedef struct hx_plot {
    const char *title;
    hx_chart_axis x, y;
    const hx_series *series; /* a series' colour goes by its place */
    size_t series_count;
    const hx_rule *rules;
    size_t rule_count;
} hx_plot;

/* A horizontal bar for each name, made of the same parts. */
typedef struct hx_bars {
    const char *title;
    hx_chart_axis axis; /* never logarithmic */
    const char *const *names;
    size_t count;
    const char *const *parts;
    size_t part_count;
    const double *values; /* [bar][part] */
} hx_bars;

void hx_chart_plot(FILE *page, const hx_plot *plot);
void hx_chart_bars(FILE *page, const hx_bars *bars);

#endif
