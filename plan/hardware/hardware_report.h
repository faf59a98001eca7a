/* The hardware's figures and their sources, as the end of a planner's page. One thread at a time. */
#ifndef HX_PLAN_HARDWARE_HARDWARE_REPORT_H
#define HX_PLAN_HARDWARE_HARDWARE_REPORT_H

#include "plan/hardware/hardware.h"
#include "plan/report/report.h"

/* Neither this nor what follows it is in the terminal's text. */
void hx_hardware_report(const hx_hardware *hardware, hx_report *report);

#endif
