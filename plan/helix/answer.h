/* A search's result as `plan helix` gives it: a report, or JSON. Everything is borrowed. Any thread. */
#ifndef HX_PLAN_HELIX_ANSWER_H
#define HX_PLAN_HELIX_ANSWER_H

#include "plan/helix/search.h"
#include "plan/report/report.h"

#include <jansson.h>

enum { HX_MAX_NETWORKS = 4 };

typedef struct hx_network_result {
    const char *name;
    hx_frontier_point best, fastest; /* none if nothing fits */
} hx_network_result;

typedef struct hx_helix_answer {
    const hx_search *search;
    const hx_search_result *result;
    const char *model_name;
    const char *model_argument; /* for `serve --model`; NULL if only a config was given */
    const char *network;        /* NULL for the hardware's own */
    unsigned hardware_beyond;
    hx_network_result networks[HX_MAX_NETWORKS]; /* to compare */
    size_t network_count;
} hx_helix_answer;

typedef struct hx_key_and_label {
    const char *key, *label; /* for JSON, and for people */
} hx_key_and_label;

extern const hx_key_and_label hx_strategy_names[HX_STRATEGIES], hx_step_part_names[HX_STEP_PARTS];

hx_status hx_helix_report(const hx_helix_answer *answer, hx_report **report_out);
/* Parts of that report. */
hx_status hx_helix_plot_frontiers(const hx_helix_answer *answer, hx_report *report);
void hx_helix_plot_time(const hx_helix_answer *answer, hx_report *report);

/* NULL if memory ran out. */
json_t *hx_helix_json(const hx_helix_answer *answer);

#endif
