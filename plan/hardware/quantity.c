#include "plan/hardware/quantity.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/size.h"

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

typedef struct unit {
    const char *name;
    double size;
} unit;

enum { MAX_UNITS = 8 };

/* The bounds keep every product and ratio of figures finite. Units rise; those after a fall are only read. */
static const struct kind {
    const char *example;
    double least, most;
    unit units[MAX_UNITS];
} kinds[] = {
    [HX_BYTES] = {"a size like 80GiB or 2TB", 1e3, 1e18, {{"kB", 1e3}, {"MB", 1e6}, {"GB", 1e9}, {"TB", 1e12}}},
    [HX_BYTES_PER_S] = {"a speed like 3.35TB/s or 400Gb/s", 1e3, 1e18, {{"MB/s", 1e6}, {"GB/s", 1e9}, {"TB/s", 1e12}}},
    [HX_FLOPS] =
        {"a rate like 989TFLOPS or 2.5PFLOPS",
         1e6,
         1e21,
         {{"GFLOPS", 1e9}, {"TFLOPS", 1e12}, {"PFLOPS", 1e15}, {"GFLOP/s", 1e9}, {"TFLOP/s", 1e12}, {"PFLOP/s", 1e15}}},
    [HX_SECONDS] = {"a time like 500ns or 2us, up to 1s",
                    1e-12,
                    1,
                    {{"ns", 1e-9}, {"us", 1e-6}, {"ms", 1e-3}, {"s", 1}, {"\u00b5s", 1e-6}, {"\u03bcs", 1e-6}}},
    [HX_SHARE] = {"a share like 0.8 or 80%", 1e-3, 1, {{"", 1}, {"%", 0.01}}},
    [HX_WHOLE] = {"a whole number, up to a million", 1, 1e6, {{"", 1}}},
    [HX_TOKENS] = {"a number of tokens like 32768, 128Ki or 1M, up to a billion",
                   1,
                   1e9,
                   {{"", 1}, {"k", 1e3}, {"M", 1e6}, {"Ki", 0x1p10}, {"Mi", 0x1p20}}},
    [HX_NUMBER] = {"a number", 1e-6, 1e9, {{"", 1}}},
};

/* What `name` multiplies by, or 0. */
static double size_unit(const char *name, size_t length)
{
    char one[16];
    uint64_t bytes;
    snprintf(one, sizeof one, "1 %.*s", (int)HX_MIN(length, sizeof one), name);
    return length && hx_size_parse(one, &bytes) == HX_OK ? (double)bytes : 0;
}

/* NICs are sold in bits: Gb/s, Gbit/s and Gbps. All in lower case is bytes, as it is for sizes. */
static double speed_unit(const char *name)
{
    size_t length = strlen(name);
    if (length > 1 && (!strcmp(name + 1, "bps") || !strcasecmp(name + 1, "bit/s") ||
                       (strchr("KMGT", *name) && !strcmp(name + 1, "b/s"))))
        return size_unit((char[]){*name, 'B', '\0'}, 2) / 8;
    return length > 2 && !strcasecmp(name + length - 2, "/s") ? size_unit(name, length - 2) : 0;
}

static double unit_size(hx_quantity kind, const char *name)
{
    if (kind == HX_BYTES)
        return size_unit(name, strlen(name));
    if (kind == HX_BYTES_PER_S)
        return speed_unit(name);
    for (const unit *known = kinds[kind].units; known->name; known++)
        if (!strcasecmp(name, known->name))
            return known->size;
    return 0;
}

hx_status hx_quantity_parse(hx_quantity kind, const char *text, double *value_out)
{
    char *end;
    double number = strtod(text, &end);
    const char *name = end + strspn(end, " ");
    double size = unit_size(kind, name), value = number * size;
    bool is_decimal = end != text && strspn(text, "0123456789.eE+-") >= (size_t)(end - text) && *text != '-';
    bool is_none = number == 0 && (size > 0 || !*name);
    if (!is_decimal || !(is_none || (value >= kinds[kind].least && value <= kinds[kind].most)) ||
        ((kind == HX_WHOLE || kind == HX_TOKENS) && fabs(value - round(value)) > 1e-6))
        return HX_FAIL(HX_INVALID, "'%s' is not %s", text, kinds[kind].example);
    *value_out = value;
    return HX_OK;
}

hx_quantity_text hx_quantity_format(hx_quantity kind, double value)
{
    const unit *best = kinds[kind].units;
    while (best[1].size > best->size && value >= best[1].size)
        best++;
    hx_quantity_text out;
    if (kind == HX_BYTES && value > 0 && value < 0x1p62 && fmod(value, 0x1p30) == 0)
        snprintf(out.text, sizeof out.text, "%s", hx_size_format((uint64_t)value).text);
    else
        snprintf(out.text, sizeof out.text, "%.*g%s%s", kind == HX_WHOLE ? 7 : 4, value / best->size,
                 *best->name ? " " : "", best->name);
    return out;
}
