#include "cli/plan/plan.h"

#include "cli/common/output.h"
#include "cli/common/output_file.h"

#include <string.h>

hx_status hx_plan_read_positive(const hx_options *options, hx_option option, hx_quantity kind, double *value)
{
    const char *text = hx_option_text(options, option), *name = hx_option_table[option].name;
    if (text && hx_quantity_parse(kind, text, value) != HX_OK)
        return HX_FAIL(HX_INVALID, "--%s: %s", name, hx_last_error());
    return text && *value == 0 ? HX_FAIL(HX_INVALID, "--%s must be above 0", name) : HX_OK;
}

const char *hx_plan_short_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash && slash[1] && strcmp(slash, "/config.json") != 0 ? slash + 1 : path;
}

static hx_status write_page(const char *path, const char *html)
{
    hx_output_file file;
    HX_TRY(hx_output_file_open(path, &file));
    return hx_output_file_close(&file, hx_output_file_write(&file, html, strlen(html)));
}

hx_status hx_plan_output(const hx_options *options, hx_report *report, json_t *answer)
{
    const char *text, *html, *path = hx_option_text(options, HX_OPT_REPORT);
    hx_status status = hx_report_finish(report, &text, &html);
    if (status == HX_OK && path)
        status = write_page(path, html);
    if (status == HX_OK && hx_option_number(options, HX_OPT_JSON))
        status = hx_output_json(hx_json_join(json_pack("{sb}", "predicted", true), json_incref(answer)));
    else if (status == HX_OK)
        fputs(text, stdout);
    json_decref(answer);
    hx_report_free(report);
    return status;
}
