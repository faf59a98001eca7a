#include "plan/helix/answer.h"

#include <stdlib.h>

typedef char tip_text[192];

static void describe(const hx_frontier_point *candidate, tip_text tip, hx_point *point_out)
{
    const hx_step_estimate *step = &candidate->step;
    snprintf(tip, sizeof(tip_text), "%s, batch %u, %s weights, %s KV", hx_sharding_format(&step->sharding).text,
             step->batch, hx_precision_name(step->sharding.weights), hx_precision_name(step->sharding.kv));
    *point_out = (hx_point){1 / step->seconds, candidate->tokens_per_gpu_s, tip};
}

hx_status hx_helix_plot_frontiers(const hx_helix_answer *answer, hx_report *report)
{
    const hx_frontier *frontiers = answer->result->strategy_frontiers;
    size_t total = 1, used = 0, count = 0;
    for (hx_strategy each = 0; each < HX_STRATEGIES; each++)
        total += frontiers[each].count;
    hx_point *points = calloc(total, sizeof *points);
    tip_text *tips = calloc(total, sizeof *tips);
    hx_status status = points && tips ? HX_OK : HX_OUT_OF_MEMORY();
    hx_series series[HX_STRATEGIES];
    for (hx_strategy each = 0; status == HX_OK && each < HX_STRATEGIES; each++) {
        series[count++] =
            (hx_series){frontiers[each].count ? hx_strategy_names[each].label : NULL, points + used,
                        frontiers[each].count, each == HX_STRATEGY_HOP_B ? HX_STROKE_DASHED : HX_STROKE_LINE};
        for (size_t i = 0; i < frontiers[each].count; i++, used++)
            describe(&frontiers[each].points[i], tips[used], &points[used]);
    }
    hx_rule limit = {"latency limit", 1 / answer->search->limit_s, true};
    if (status == HX_OK)
        hx_report_plot(report, &(hx_plot){.title = "Each strategy's predicted frontier",
                                          .x = {"tokens/s a user", HX_UNIT_NONE, false},
                                          .y = {"tokens/s a GPU", HX_UNIT_NONE, true},
                                          .series = series,
                                          .series_count = count,
                                          .rules = &limit,
                                          .rule_count = 1});
    free(points);
    free(tips);
    return status;
}

void hx_helix_plot_time(const hx_helix_answer *answer, hx_report *report)
{
    const char *names[HX_STRATEGIES], *parts[HX_STEP_PARTS];
    double values[HX_STRATEGIES * HX_STEP_PARTS];
    size_t count = 0;
    for (hx_step_part part = 0; part < HX_STEP_PARTS; part++)
        parts[part] = hx_step_part_names[part].label;
    for (hx_strategy each = 0; each < HX_STRATEGIES; each++) {
        const hx_frontier_point *best = &answer->result->strategy_bests[each];
        if (!best->replicas)
            continue;
        for (hx_step_part part = 0; part < HX_STEP_PARTS; part++)
            values[count * HX_STEP_PARTS + part] = best->step.part_s[part];
        names[count++] = hx_strategy_names[each].label;
    }
    hx_report_bars(report, &(hx_bars){.title = "Where each strategy's best step spends its time",
                                      .axis = {"predicted time between tokens", HX_UNIT_SECONDS, false},
                                      .names = names,
                                      .count = count,
                                      .parts = parts,
                                      .part_count = HX_STEP_PARTS,
                                      .values = values});
}
