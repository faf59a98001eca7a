#include "kvstore/segment/stripe_file.h"

#include "base/file.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_LINE_BYTES = 1024 };

static bool parse(char *text, hx_stripe_record *record)
{
    record->store_id = strtoull(text, &text, 16);
    uint64_t drive = strtoull(text, &text, 10), drives = strtoull(text, &text, 10);
    if (!record->store_id || drive >= drives || drives > HX_MAX_DRIVES)
        return false;
    record->drive = (uint32_t)drive;
    record->drives = (uint32_t)drives;
    bool has_generations = *text == ' ';
    record->generation = has_generations ? strtoull(text, &text, 10) : HX_FIRST_GENERATION;
    for (uint32_t i = 0; !drive && i < drives; i++) {
        if (has_generations && *text != ' ')
            return false;
        record->reached[i] = has_generations ? strtoull(text, &text, 10) : HX_FIRST_GENERATION;
    }
    return *text == '\n' && record->generation && record->generation < INT64_MAX &&
           (drive || record->reached[0] != HX_VACANT);
}

hx_status hx_stripe_record_read(const char *dir, hx_stripe_record *record_out)
{
    hx_path path;
    char *text;
    size_t size;
    HX_TRY(hx_path_format(&path, "%s/" HX_STRIPE_FILE, dir));
    HX_TRY(hx_file_read(path.text, MAX_LINE_BYTES, &text, &size));
    hx_stripe_record record = {0};
    bool sound = parse(text, &record);
    free(text);
    if (!sound)
        return HX_FAIL(HX_CORRUPT, "%s is damaged; restore it, or run `helixkv drive drop` on the other directories",
                       path.text);
    *record_out = record;
    return HX_OK;
}

hx_status hx_stripe_record_write(const char *dir, const hx_stripe_record *record)
{
    hx_path path;
    char line[MAX_LINE_BYTES];
    HX_TRY(hx_path_format(&path, "%s/" HX_STRIPE_FILE, dir));
    size_t length = (size_t)snprintf(line, sizeof line, "%016" PRIx64 " %u %u %" PRIu64, record->store_id,
                                     record->drive, record->drives, record->generation);
    for (uint32_t i = 0; !record->drive && i < record->drives; i++)
        length += (size_t)snprintf(line + length, sizeof line - length, " %" PRIu64, record->reached[i]);
    line[length++] = '\n';
    return hx_file_replace(path.text, line, length);
}
