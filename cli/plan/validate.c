/* helixkv plan validate: how well the planner's cost functions predict measured kernel times. */
#include "cli/common/command.h"
#include "cli/plan/plan.h"
#include "plan/helix/validation.h"

static hx_status run(const hx_options *options)
{
    const char *other_path = hx_option_text(options, HX_OPT_HARDWARE);
    hx_hardware other;
    if (other_path)
        HX_TRY(hx_hardware_read(other_path, &other));
    hx_validation *validation;
    HX_TRY(hx_validation_read(options->operand, other_path ? &other : NULL, &validation));
    hx_report *report;
    json_t *answer;
    hx_status status = hx_validation_answer(validation, &report, &answer);
    hx_validation_free(validation);
    return status == HX_OK ? hx_plan_output(options, report, answer) : status;
}

const hx_command hx_plan_validate_command = {
    .name = "plan validate",
    .operand = "DIR",
    .summary = "Check the planner against attention.csv, mla.csv, gemm.csv and collective.csv",
    .example = "plan validate gpu-timings --report errors.html",
    .options = HX_OPTION_LIST(HX_OPT_HARDWARE, HX_PLAN_OUTPUT_OPTIONS),
    .details = "--hardware describes the GPU of rows that name no preset.",
    .run = run,
};
