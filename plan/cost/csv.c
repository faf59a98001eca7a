#include "plan/cost/csv.h"

#include "base/file.h"

#include <ctype.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define DIGITS "0123456789"
#define NO_BREAK_SPACE "\u00a0"

enum { MAX_HEADER_BYTES = 4096, MAX_NUMBER_BYTES = 40 };

typedef struct split_line {
    char *fields[HX_CSV_MAX_FIELDS];
    size_t count; /* up to the last that is not empty */
} split_line;

typedef struct csv_reader {
    hx_csv_row row; /* its separator is 0 until the header is found */
    size_t places[HX_CSV_MAX_FIELDS], width;
    size_t most_found;
    const char *lacking; /* in the line that was most like a header */
} csv_reader;

static char *trim(char *text)
{
    while (*text == ' ' || *text == '\t' || !strncmp(text, NO_BREAK_SPACE, 2))
        text += *text == ' ' || *text == '\t' ? 1 : 2;
    char *end = text + strlen(text);
    while (end > text &&
           (end[-1] == ' ' || end[-1] == '\t' || (end - text > 1 && !strncmp(end - 2, NO_BREAK_SPACE, 2))))
        end -= end[-1] == ' ' || end[-1] == '\t' ? 1 : 2;
    *end = '\0';
    return text;
}

/* In place. Quotes only protect separators, since no field that is read holds one. */
static hx_status split(char *text, char separator, split_line *line_out)
{
    line_out->count = 0;
    for (size_t index = 0;; index++) {
        char *start = text, *end = text;
        bool quoted = false;
        for (; *text && (quoted || *text != separator); text++) {
            quoted ^= *text == '"';
            if (*text != '"')
                *end++ = *text;
        }
        if (quoted)
            return HX_FAIL(HX_INVALID, "a quote is not closed");
        bool last = !*text++;
        *end = '\0';
        start = trim(start);
        if (*start && index >= HX_CSV_MAX_FIELDS)
            return HX_FAIL(HX_INVALID, "more than %d columns", HX_CSV_MAX_FIELDS);
        if (index < HX_CSV_MAX_FIELDS)
            line_out->fields[index] = start;
        line_out->count = *start ? index + 1 : line_out->count;
        if (last)
            return HX_OK;
    }
}

static bool is_name(const char *text, const char *name)
{
    for (; *text && *name; text++, name++)
        if (tolower((unsigned char)*text) != *name && !(*name == '_' && strchr(" -", *text)))
            return false;
    return *text == *name;
}

static hx_status match_header(csv_reader *in, const split_line *line, char separator)
{
    size_t found = 0;
    const char *lacking = NULL, *twice = NULL;
    for (size_t column = 0; in->row.names[column]; column++) {
        size_t matches = 0;
        for (size_t place = 0; place < line->count; place++) {
            if (is_name(line->fields[place], in->row.names[column])) {
                in->places[column] = place;
                matches++;
            }
        }
        found += matches > 0;
        lacking = matches ? lacking : in->row.names[column];
        twice = matches > 1 ? in->row.names[column] : twice;
    }
    if (found > in->most_found) {
        in->most_found = found;
        in->lacking = lacking;
    }
    if (lacking)
        return HX_OK;
    in->row.separator = separator;
    in->width = line->count;
    return twice ? HX_FAIL(HX_INVALID, "two columns are named '%s'", twice) : HX_OK;
}

static hx_status seek_header(csv_reader *in, const char *text)
{
    for (const char *separator = ",;\t|"; *separator && !in->row.separator; separator++) {
        char copy[MAX_HEADER_BYTES];
        split_line line;
        if (snprintf(copy, sizeof copy, "%s", text) < (int)sizeof copy && split(copy, *separator, &line) == HX_OK)
            HX_TRY(match_header(in, &line, *separator));
    }
    return HX_OK;
}

static hx_status read_row(csv_reader *in, char *text, hx_csv_visitor *visit, void *context)
{
    split_line line;
    HX_TRY(split(text, in->row.separator, &line));
    if (!line.count)
        return HX_OK;
    if (line.count > in->width)
        return HX_FAIL(HX_INVALID, "%zu fields, but the header has %zu", line.count, in->width);
    bool is_header = true; /* again, as where files were joined */
    for (size_t column = 0; in->row.names[column]; column++) {
        size_t place = in->places[column];
        if (place >= line.count || !*line.fields[place])
            return HX_FAIL(HX_INVALID, "no value for '%s'; complete the row or remove it", in->row.names[column]);
        in->row.fields[column] = line.fields[place];
        is_header &= is_name(line.fields[place], in->row.names[column]);
    }
    return is_header ? HX_OK : visit(context, &in->row);
}

static hx_status read_lines(csv_reader *in, char *text, hx_csv_visitor *visit, void *context)
{
    while (*text) {
        char *end = text + strcspn(text, "\r\n"), *next = end + (!strncmp(end, "\r\n", 2) ? 2 : *end != '\0');
        *end = '\0';
        in->row.line++;
        text += strncmp(text, "\ufeff", 3) ? 0 : 3;
        if (*text != '#')
            HX_TRY(in->row.separator ? read_row(in, text, visit, context) : seek_header(in, text));
        text = next;
    }
    return HX_OK;
}

hx_status hx_csv_read(const char *path, const char *const *names, hx_csv_visitor *visit, void *context)
{
    char *text;
    size_t size;
    csv_reader in = {.row.names = names, .lacking = names[0]};
    HX_TRY(hx_file_read(path, HX_CSV_MAX_BYTES, &text, &size));
    hx_status status = HX_OK;
    if (strlen(text) != size)
        status = HX_FAIL(HX_INVALID, "%s is UTF-16 or not text; save it as CSV in UTF-8", path);
    else if ((status = read_lines(&in, text, visit, context)) != HX_OK)
        hx_error_set("%s line %zu: %s", path, in.row.line, hx_last_error());
    else if (!in.row.separator)
        status = HX_FAIL(HX_INVALID, "%s has no header with a column '%s'", path, in.lacking);
    free(text);
    return status;
}

/* Takes `text` with one decimal mark of either kind. NaN if it is no number. */
static double decimal(const char *text)
{
    char copy[MAX_NUMBER_BYTES], *end;
    if (text[strspn(text, DIGITS ".,eE+-")] || snprintf(copy, sizeof copy, "%s", text) >= (int)sizeof copy)
        return NAN;
    char *comma = strchr(copy, ',');
    if (comma)
        *comma = '.';
    double number = strtod(copy, &end);
    return *end ? NAN : number;
}

/* Like 1,024 or 1 048 576, or else NaN. */
static double grouped(const char *text)
{
    static const char *const marks[] = {",", ".", " ", "'", "_", "\u2019", NO_BREAK_SPACE, "\u202f", NULL};
    size_t first = strspn(text, DIGITS);
    for (const char *const *mark = marks; *mark && first && first <= 3 && *text != '0'; mark++) {
        const char *rest = text + first;
        size_t length = strlen(*mark);
        double number = (double)strtol(text, NULL, 10);
        for (; !strncmp(rest, *mark, length) && strspn(rest + length, DIGITS) == 3; rest += length + 3)
            number = number * 1000 + (double)strtol(rest + length, NULL, 10);
        if (!*rest && rest > text + first)
            return number;
    }
    return NAN;
}

hx_status hx_csv_count(const hx_csv_row *row, size_t column, double *count_out)
{
    const char *text = row->fields[column];
    double plain = decimal(text), marked = grouped(text), count = isnan(marked) ? plain : marked;
    if (!isnan(marked) && plain == floor(plain))
        return HX_FAIL(HX_INVALID, "%s: '%s' may be %.0f or %.0f; write it without the mark", row->names[column], text,
                       plain, marked);
    if (!(count >= 1 && count <= 1e12 && count == floor(count)))
        return HX_FAIL(HX_INVALID, "%s: '%.40s' is not a whole number from 1 to 10^12", row->names[column], text);
    *count_out = count;
    return HX_OK;
}

hx_status hx_csv_positive(const hx_csv_row *row, size_t column, double *number_out)
{
    const char *text = row->fields[column];
    double number = decimal(text);
    if (row->separator == ',' && strchr(text, ',') && !isnan(number) && !isnan(grouped(text)))
        return HX_FAIL(HX_INVALID, "%s: '%s' may be %g or %.0f; write it with a decimal point", row->names[column],
                       text, number, grouped(text));
    if (!(number >= 1e-9 && number <= 1e9))
        return HX_FAIL(HX_INVALID, "%s: '%.40s' is not a number from 1e-9 to 1e9", row->names[column], text);
    *number_out = number;
    return HX_OK;
}
