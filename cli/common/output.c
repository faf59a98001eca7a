#include "cli/common/output.h"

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

hx_status hx_output_fields(json_t *report)
{
    if (!report)
        return hx_output_json(NULL);
    for (void *item = json_object_iter(report); item; item = json_object_iter_next(report, item)) {
        const json_t *value = json_object_iter_value(item);
        if (json_is_string(value))
            printf("%-15s%s\n", json_object_iter_key(item), json_string_value(value));
        else if (json_is_integer(value))
            printf("%-15s%" JSON_INTEGER_FORMAT "\n", json_object_iter_key(item), json_integer_value(value));
    }
    json_decref(report);
    return HX_OK;
}

json_t *hx_json_join(json_t *object, json_t *more)
{
    if (json_object_update_new(object, more) == 0)
        return object;
    json_decref(object);
    return NULL;
}

hx_status hx_output_flush(void)
{
    if (fflush(stdout) != 0)
        return hx_file_fail("write to", "standard output");
    return ferror(stdout) ? HX_FAIL(HX_IO, "cannot write to standard output") : HX_OK;
}
