#include "plan/capacity/drive_speeds.h"

#include "base/error.h"
#include "base/text/json.h"

#include <math.h>

#define COMMAND "helixkv bench store --path disk --json"

/* A figure that is absent keeps `*value`, if that is within the range. */
static hx_status read_figure(const json_t *disk, const char *key, double least, double most, double *value)
{
    const json_t *field = hx_json_get(disk, key);
    double number = !field ? *value : json_is_number(field) ? json_number_value(field) : NAN;
    if (!(number >= least && number <= most))
        return HX_FAIL(HX_INVALID, "disk.%s must be a number from %g to %g", key, least, most);
    *value = number;
    return HX_OK;
}

static hx_status read_disk(const json_t *disk, hx_drive_speeds *speeds_out)
{
    double read_gb = 0, write_gb = 0, amplification = 1, drives = 0;
    if (!json_is_object(disk))
        return HX_FAIL(HX_INVALID, "it has no figures of a disk");
    HX_TRY(read_figure(disk, "read_gb_per_s", 1e-6, 1e6, &read_gb));
    HX_TRY(read_figure(disk, "write_gb_per_s", 1e-6, 1e6, &write_gb));
    HX_TRY(read_figure(disk, "write_amplification", 0.01, 1000, &amplification));
    HX_TRY(read_figure(disk, "drives", 0, 1000, &drives));
    amplification = fmax(amplification, 1);
    double each = 1e9 / fmax(drives, 1);
    *speeds_out = (hx_drive_speeds){read_gb * each, write_gb * each * amplification, amplification, drives};
    return HX_OK;
}

hx_status hx_drive_speeds_read(const char *path, hx_drive_speeds *speeds_out)
{
    json_t *root = NULL;
    hx_status status = hx_json_read(path, &root);
    if (status != HX_OK) /* whose advice is for a model's files */
        return status == HX_INVALID ? HX_FAIL(status, "%s is not the JSON object that `" COMMAND "` prints", path)
                                    : status;
    status = read_disk(hx_json_get(root, "disk"), speeds_out);
    json_decref(root);
    return status == HX_OK ? HX_OK : HX_FAIL(status, "%s: %s; make it with `" COMMAND "`", path, hx_last_error());
}
