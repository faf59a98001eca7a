#include "plan/report/chart.h"

#include <math.h>
#include <string.h>

/* In the picture's own units, which are about pixels. */
enum { WIDTH = 520, PLOT_HEIGHT = 320, LEFT = 76, RIGHT = 26, TOP = 12, BOTTOM = 46 };
enum { BAR_PITCH = 28, BAR_HEIGHT = 19, CHARACTER_WIDTH = 7 };
enum { COLOURS = 10 }; /* c0 to c9 in the style sheet */

typedef struct chart_frame {
    FILE *page;
    hx_scale x, y;
    double left, right, bottom;
} chart_frame;

static double x_at(const chart_frame *in, double value)
{
    return in->left + hx_scale_place(&in->x, value) * (in->right - in->left);
}

static double y_at(const chart_frame *in, double value)
{
    return in->bottom - hx_scale_place(&in->y, value) * (in->bottom - TOP);
}

static void draw_text(const chart_frame *in, const char *style, double x, double y, const char *text)
{
    fprintf(in->page, "<text class=\"%s\" x=\"%.1f\" y=\"%.1f\">", style, x, y);
    hx_text_write_html(in->page, text ? text : "");
    fputs("</text>\n", in->page);
}

static void draw_across(const chart_frame *in, const char *style, bool vertical, double value)
{
    if (vertical)
        fprintf(in->page, "<path class=\"%s\" d=\"M%.1f %dV%.1f\"/>\n", style, x_at(in, value), TOP, in->bottom);
    else
        fprintf(in->page, "<path class=\"%s\" d=\"M%.1f %.1fH%.1f\"/>\n", style, in->left, y_at(in, value), in->right);
}

static void open_figure(const chart_frame *in, const char *title)
{
    fputs("<figure><figcaption>", in->page);
    hx_text_write_html(in->page, title);
    fprintf(in->page, "</figcaption>\n<svg role=\"img\" viewBox=\"0 0 %.0f %.0f\">\n", in->right + RIGHT,
            in->bottom + BOTTOM);
    for (const double *tick = in->x.ticks; tick < in->x.ticks + in->x.tick_count; tick++) {
        draw_across(in, "grid", true, *tick);
        draw_text(in, "middle", x_at(in, *tick), in->bottom + 17, hx_amount(*tick, in->x.axis.unit).text);
    }
    draw_text(in, "middle", (in->left + in->right) / 2, in->bottom + 38, in->x.axis.label);
}

static void add_to_legend(FILE *page, size_t place, const char *shape, const char *name)
{
    fprintf(page, "<span><i class=\"c%zu %s\"></i>", place % COLOURS, shape);
    hx_text_write_html(page, name);
    fputs("</span>\n", page);
}

/* ---- Plots */

static const char *const stroke_styles[] = {
    [HX_STROKE_LINE] = "line", [HX_STROKE_DASHED] = "dashed", [HX_STROKE_DOTS] = "dots"};

static bool is_shown(const chart_frame *in, const hx_point *point)
{
    return hx_scale_shows(&in->x, point->x) && hx_scale_shows(&in->y, point->y);
}

static void fit(chart_frame *in, const hx_plot *plot)
{
    for (const hx_series *series = plot->series; series < plot->series + plot->series_count; series++) {
        for (size_t i = 0; i < series->count; i++) {
            if (!is_shown(in, &series->points[i]))
                continue;
            hx_scale_include(&in->x, series->points[i].x);
            hx_scale_include(&in->y, series->points[i].y);
        }
    }
    for (size_t i = 0; i < plot->rule_count; i++)
        hx_scale_include(plot->rules[i].vertical ? &in->x : &in->y, plot->rules[i].value);
    hx_scale_fit(&in->x);
    hx_scale_fit(&in->y);
}

static void draw_dot(const chart_frame *in, const hx_point *point, double radius)
{
    fprintf(in->page, "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"%.1f\"><title>", x_at(in, point->x), y_at(in, point->y),
            radius);
    if (point->tip)
        hx_text_write_html(in->page, point->tip);
    else
        fprintf(in->page, "%s: %s", hx_amount(point->x, in->x.axis.unit).text,
                hx_amount(point->y, in->y.axis.unit).text);
    fputs("</title></circle>\n", in->page);
}

static void draw_series(const chart_frame *in, const hx_series *series, size_t place)
{
    fprintf(in->page, "<g class=\"c%zu\">", place % COLOURS);
    if (series->stroke != HX_STROKE_DOTS) {
        fprintf(in->page, "<polyline class=\"%s\" points=\"", stroke_styles[series->stroke]);
        for (size_t i = 0; i < series->count; i++)
            if (is_shown(in, &series->points[i]))
                fprintf(in->page, "%.1f,%.1f ", x_at(in, series->points[i].x), y_at(in, series->points[i].y));
        fputs("\"/>\n", in->page);
    }
    for (size_t i = 0; i < series->count; i++)
        if (is_shown(in, &series->points[i]))
            draw_dot(in, &series->points[i], series->stroke == HX_STROKE_DOTS ? 3.2 : 2.2);
    fputs("</g>\n", in->page);
}

/* Upright rules have their labels at different heights, and towards the middle. */
static void draw_rule(const chart_frame *in, const hx_rule *rule, size_t upright_before)
{
    if (!hx_scale_shows(rule->vertical ? &in->x : &in->y, rule->value))
        return;
    draw_across(in, "rule", rule->vertical, rule->value);
    if (!rule->vertical) {
        draw_text(in, "tag", in->left + 6, fmax(y_at(in, rule->value) - 5, TOP), rule->label);
        return;
    }
    bool on_right = hx_scale_place(&in->x, rule->value) > 0.75;
    draw_text(in, on_right ? "tag end" : "tag", x_at(in, rule->value) + (on_right ? -5 : 5),
              in->bottom - 8 - 15 * (double)upright_before, rule->label);
}

void hx_chart_plot(FILE *page, const hx_plot *plot)
{
    chart_frame in = {page, hx_scale_start(plot->x), hx_scale_start(plot->y),
                      LEFT, WIDTH - RIGHT,           PLOT_HEIGHT - BOTTOM};
    fit(&in, plot);
    open_figure(&in, plot->title);
    for (const double *tick = in.y.ticks; tick < in.y.ticks + in.y.tick_count; tick++) {
        draw_across(&in, "grid", false, *tick);
        draw_text(&in, "end", in.left - 7, y_at(&in, *tick) + 4, hx_amount(*tick, plot->y.unit).text);
    }
    draw_text(&in, "middle upright", -(TOP + in.bottom) / 2, 12, plot->y.label);
    /* The first series matters most, so it lies on top. */
    for (size_t place = plot->series_count; place-- > 0;)
        draw_series(&in, &plot->series[place], place);
    for (size_t i = 0, upright = 0; i < plot->rule_count; upright += plot->rules[i++].vertical)
        draw_rule(&in, &plot->rules[i], upright);
    fputs("</svg>\n<div class=\"legend\">", page);
    for (size_t place = 0; place < plot->series_count; place++)
        if (plot->series[place].name)
            add_to_legend(page, place, stroke_styles[plot->series[place].stroke], plot->series[place].name);
    fputs("</div></figure>\n", page);
}

/* ---- Bars */

static double part_of(const hx_bars *bars, size_t bar, size_t part)
{
    double value = bars->values[bar * bars->part_count + part];
    return isfinite(value) && value > 0 ? value : 0;
}

static void draw_bar(const chart_frame *in, const hx_bars *bars, size_t bar)
{
    double top = TOP + (double)bar * BAR_PITCH + (BAR_PITCH - BAR_HEIGHT) / 2.0, sum = 0;
    draw_text(in, "end", in->left - 7, top + 14, bars->names[bar]);
    for (size_t part = 0; part < bars->part_count; part++) {
        double value = part_of(bars, bar, part);
        if (value == 0)
            continue;
        fprintf(in->page, "<rect class=\"c%zu\" x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%d\"><title>",
                part % COLOURS, x_at(in, sum), top, x_at(in, value) - in->left, BAR_HEIGHT);
        hx_text_write_html(in->page, bars->parts[part]);
        fprintf(in->page, ": %s</title></rect>\n", hx_amount(value, bars->axis.unit).text);
        sum += value;
    }
    draw_text(in, "tag", x_at(in, sum) + 5, top + 14, hx_amount(sum, bars->axis.unit).text);
}

void hx_chart_bars(FILE *page, const hx_bars *bars)
{
    chart_frame in = {.page = page, .x = hx_scale_start((hx_chart_axis){bars->axis.label, bars->axis.unit, false})};
    for (size_t bar = 0; bar < bars->count; bar++) {
        double sum = 0;
        for (size_t part = 0; part < bars->part_count; part++)
            sum += part_of(bars, bar, part);
        hx_scale_include(&in.x, 1.1 * sum); /* with room for the total */
        in.left =
            fmax(in.left, 12 + CHARACTER_WIDTH * (double)hx_text_width(bars->names[bar], strlen(bars->names[bar])));
    }
    hx_scale_fit(&in.x);
    in.right = fmax(WIDTH - RIGHT, in.left + WIDTH / 2.0);
    in.bottom = TOP + (double)bars->count * BAR_PITCH;
    open_figure(&in, bars->title);
    for (size_t bar = 0; bar < bars->count; bar++)
        draw_bar(&in, bars, bar);
    fputs("</svg>\n<div class=\"legend\">", page);
    for (size_t part = 0; part < bars->part_count; part++)
        add_to_legend(page, part, "box", bars->parts[part]);
    fputs("</div></figure>\n", page);
}
