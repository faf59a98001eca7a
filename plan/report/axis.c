#include "plan/report/axis.h"

#include <math.h>

#define LARGEST 1e100 /* so that no step overflows */
#define LOG_MARGIN 0.03
enum { LINEAR_STEPS = 6, LOG_STEPS = 7 };

hx_scale hx_scale_start(hx_chart_axis axis)
{
    return (hx_scale){.axis = axis, .least = axis.log ? INFINITY : 0};
}

bool hx_scale_shows(const hx_scale *scale, double value)
{
    return fabs(value) < LARGEST && (!scale->axis.log || value > 1 / LARGEST);
}

void hx_scale_include(hx_scale *scale, double value)
{
    if (!hx_scale_shows(scale, value))
        return;
    scale->least = fmin(scale->least, value);
    scale->most = fmax(scale->most, value);
}

static void add_tick(hx_scale *scale, double value)
{
    if (scale->tick_count < HX_MAX_TICKS && value >= scale->least && value <= scale->most)
        scale->ticks[scale->tick_count++] = value;
}

static void fit_linear(hx_scale *scale)
{
    if (scale->most - scale->least < 1 / LARGEST)
        scale->most = scale->least + 1;
    double rough = (scale->most - scale->least) / LINEAR_STEPS;
    double unit = scale->axis.unit == HX_UNIT_BYTES ? exp2(floor(log2(rough))) : pow(10, floor(log10(rough)));
    double step = unit * (rough <= unit ? 1 : rough <= 2 * unit ? 2 : rough <= 5 * unit ? 5 : 10);
    int first = (int)floor(scale->least / step), last = (int)ceil(scale->most / step - 1e-9);
    scale->least = first * step;
    scale->most = last * step;
    for (int tick = first; tick <= last; tick++)
        add_tick(scale, tick * step);
}

static void fit_log(hx_scale *scale)
{
    if (isinf(scale->least))
        scale->least = scale->most = 1;
    /* A range of five always holds two ticks. */
    double ratio = scale->most / scale->least, margin = fmax(pow(ratio, LOG_MARGIN), sqrt(5 / ratio));
    scale->least /= margin;
    scale->most *= margin;
    double base = scale->axis.unit == HX_UNIT_BYTES ? 2 : 10;
    double low = log(scale->least) / log(base), high = log(scale->most) / log(base);
    int stride = (int)ceil((high - low) / LOG_STEPS);
    for (int power = (int)floor(low / stride) * stride; power <= high; power += stride) {
        add_tick(scale, pow(base, power));
        if (base == 10 && high - low < 2.2) {
            add_tick(scale, 2 * pow(base, power));
            add_tick(scale, 5 * pow(base, power));
        }
    }
}

void hx_scale_fit(hx_scale *scale)
{
    if (scale->axis.log)
        fit_log(scale);
    else
        fit_linear(scale);
}

double hx_scale_place(const hx_scale *scale, double value)
{
    return scale->axis.log ? log(value / scale->least) / log(scale->most / scale->least)
                           : (value - scale->least) / (scale->most - scale->least);
}
