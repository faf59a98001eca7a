#include "plan/hardware/hardware_report.h"

void hx_hardware_report(const hx_hardware *hardware, hx_report *report)
{
    hx_report_page_only(report, true);
    hx_report_heading(report, "Hardware figures");
    hx_report_table(report, "<figure|value|<source");
    for (size_t i = 0; i < HX_HARDWARE_FIGURES; i++) {
        hx_figure figure = hx_hardware_figure(hardware, i);
        if (figure.value == 0)
            continue;
        hx_report_cell(report, "%s", figure.key);
        hx_report_cell(report, "%s", figure.text);
        hx_report_cell(report, "%s", figure.source);
    }
}
