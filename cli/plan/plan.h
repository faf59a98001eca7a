/* What the `helixkv plan` commands share. Each is a command named like "plan capacity". */
#ifndef HX_CLI_PLAN_PLAN_H
#define HX_CLI_PLAN_PLAN_H

#include "base/options/options.h"
#include "plan/hardware/quantity.h"
#include "plan/report/report.h"

#include <jansson.h>

#define HX_PLAN_OUTPUT_OPTIONS HX_OPT_REPORT, HX_COMMON_OPTIONS

/* Leaves the value as it is if the option has none. */
hx_status hx_plan_read_positive(const hx_options *options, hx_option option, hx_quantity kind, double *value);
/* The part of a path or a hub id that a title shows. */
const char *hx_plan_short_name(const char *path);

/* Writes the page if --report names one, and then prints `answer` under --json, with "predicted": true, or else the
 * report's text. Frees both. `answer` may be NULL, as a failed json_pack gives. */
hx_status hx_plan_output(const hx_options *options, hx_report *report, json_t *answer);

#endif
