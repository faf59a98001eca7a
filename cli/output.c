#include "cli/output.h"

#include "base/error.h"
#include "base/file.h"

#include <stdio.h>

hx_status hx_output_json(json_t *report)
{
    if (!report)
        return HX_FAIL(HX_INVALID, "cannot write the result as JSON: it holds text that is not UTF-8");
    json_dumpf(report, stdout, JSON_REAL_PRECISION(9));
    json_decref(report);
    putchar('\n');
    return hx_output_flush();
}

hx_status hx_output_flush(void)
{
    if (fflush(stdout) != 0)
        return hx_file_fail("write to", "standard output");
    return ferror(stdout) ? HX_FAIL(HX_IO, "cannot write to standard output") : HX_OK;
}
