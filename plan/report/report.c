#include "plan/report/report.h"

#include "plan/report/style.h"
#include "plan/report/table.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#define PREDICTED "Predicted, not measured"
enum { TERMINAL_COLUMNS = 110, LABEL_COLUMNS = 22 };

/* Items of one kind that follow each other share a box on the page, and have no blank line between them. */
typedef enum group { PROSE, FIGURES, TABLE, CHARTS } group;

typedef struct report_output {
    FILE *stream;
    char *text;
    size_t size;
} report_output;

struct hx_report {
    report_output terminal, page;
    group open;
    hx_table table;
    bool page_only, after_heading, failed;
};

/* Sets `text` to what the variadic function's `format` makes, cleaned, or to NULL. */
#define FORMAT_INTO(text)                                                                                              \
    do {                                                                                                               \
        va_list arguments;                                                                                             \
        va_start(arguments, format);                                                                                   \
        (text) = vasprintf(&(text), format, arguments) < 0 ? NULL : hx_text_clean(text);                               \
        va_end(arguments);                                                                                             \
    } while (0)

static void write_element(hx_report *report, const char *before, const char *text, const char *after)
{
    fputs(before, report->page.stream);
    hx_text_write_html(report->page.stream, text);
    fputs(after, report->page.stream);
}

/* Breaks lines between words. The caller has written the first line's `indent`. */
static void write_wrapped(FILE *terminal, size_t indent, const char *text)
{
    for (size_t column = indent; *text;) {
        size_t spaces = strspn(text, " "), bytes = spaces + strcspn(text + spaces, " ");
        if (column > indent && column + hx_text_width(text, bytes) > TERMINAL_COLUMNS) {
            fprintf(terminal, "\n%*s", (int)indent, "");
            column = indent, text += spaces, bytes -= spaces;
        }
        fwrite(text, 1, bytes, terminal);
        column += hx_text_width(text, bytes);
        text += bytes;
    }
    fputc('\n', terminal);
}

static void leave_gap(hx_report *report)
{
    if (report->page_only)
        return;
    if (!report->after_heading)
        fputc('\n', report->terminal.stream);
    report->after_heading = false;
}

static void enter(hx_report *report, group next)
{
    static const char *const styles[] = {[FIGURES] = "figures", [TABLE] = "table", [CHARTS] = "charts"};
    if (report->open == TABLE && !report->failed) {
        hx_table_write_html(&report->table, report->page.stream);
        leave_gap(report);
        if (!report->page_only)
            hx_table_write_text(&report->table, report->terminal.stream);
    }
    hx_table_clear(&report->table);
    if (next == report->open && next != TABLE)
        return;
    if (report->open != PROSE)
        fputs("</div>\n", report->page.stream);
    if (next != PROSE)
        fprintf(report->page.stream, "<div class=\"%s\">\n", styles[next]);
    if (next == FIGURES)
        leave_gap(report);
    report->open = next;
}

hx_status hx_report_create(const char *title, hx_report **report_out)
{
    hx_report *report = calloc(1, sizeof *report);
    char *clean = strdup(title);
    if (!report || !clean ||
        !(report->terminal.stream = open_memstream(&report->terminal.text, &report->terminal.size)) ||
        !(report->page.stream = open_memstream(&report->page.text, &report->page.size))) {
        hx_report_free(report);
        free(clean);
        return HX_OUT_OF_MEMORY();
    }
    fprintf(report->terminal.stream, "%s\n" PREDICTED "\n", hx_text_clean(clean));
    write_element(
        report,
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
        "<meta name=\"viewport\" content=\"width=device-width,initial-scale=1\">\n"
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none';style-src 'unsafe-inline'\">\n"
        "<title>",
        clean, "</title>\n");
    fprintf(report->page.stream, "<style>\n%s</style>\n</head>\n<body>\n", hx_report_style);
    write_element(report, "<h1>", clean, "</h1>\n<p class=\"predicted\">" PREDICTED " (helixkv " HX_VERSION ")</p>\n");
    free(clean);
    *report_out = report;
    return HX_OK;
}

void hx_report_free(hx_report *report)
{
    if (!report)
        return;
    if (report->terminal.stream)
        fclose(report->terminal.stream);
    if (report->page.stream)
        fclose(report->page.stream);
    free(report->terminal.text);
    free(report->page.text);
    hx_table_clear(&report->table);
    free(report);
}

/* ---- Prose */

typedef struct prose_style {
    const char *before, *after; /* on the page */
    const char *lead;           /* in a terminal */
    bool unbroken;
} prose_style;

/* Takes `text` over. */
static void add_prose(hx_report *report, prose_style style, char *text)
{
    enter(report, PROSE);
    report->failed |= !text;
    if (!text)
        return;
    write_element(report, style.before, text, style.after);
    leave_gap(report);
    if (!report->page_only) {
        fputs(style.lead, report->terminal.stream);
        if (style.unbroken)
            fprintf(report->terminal.stream, "%s\n", text);
        else
            write_wrapped(report->terminal.stream, strlen(style.lead), text);
    }
    free(text);
}

void hx_report_heading(hx_report *report, const char *format, ...)
{
    char *text;
    FORMAT_INTO(text);
    add_prose(report, (prose_style){"<h2>", "</h2>\n", "== ", true}, text);
    report->after_heading |= !report->page_only;
}

void hx_report_text(hx_report *report, const char *format, ...)
{
    char *text;
    FORMAT_INTO(text);
    add_prose(report, (prose_style){"<p>", "</p>\n", "", false}, text);
}

void hx_report_note(hx_report *report, const char *format, ...)
{
    char *text;
    FORMAT_INTO(text);
    add_prose(report, (prose_style){"<p class=\"note\">", "</p>\n", "  ", false}, text);
}

void hx_report_warning(hx_report *report, const char *format, ...)
{
    char *text;
    FORMAT_INTO(text);
    add_prose(report, (prose_style){"<p class=\"warning\">", "</p>\n", "warning: ", false}, text);
}

void hx_report_command(hx_report *report, const char *format, ...)
{
    char *text;
    FORMAT_INTO(text);
    add_prose(report, (prose_style){"<pre>", "</pre>\n", "  ", true}, text);
}

/* ---- Figures, tables and charts */

void hx_report_figure(hx_report *report, const char *label, const char *value, const char *format, ...)
{
    char *detail, *line;
    FORMAT_INTO(detail);
    enter(report, FIGURES);
    if (!detail || asprintf(&line, "%-*s %s%s%s", LABEL_COLUMNS, label, value, *detail ? ", " : "", detail) < 0) {
        report->failed = true;
        free(detail);
        return;
    }
    write_element(report, "<div>", label, "");
    write_element(report, "<b>", value, "</b>");
    write_element(report, "", detail, "</div>\n");
    if (!report->page_only)
        fprintf(report->terminal.stream, "  %s\n", hx_text_clean(line));
    free(line);
    free(detail);
}

void hx_report_table(hx_report *report, const char *columns)
{
    enter(report, TABLE);
    report->failed |= !hx_table_start(&report->table, columns);
}

void hx_report_cell(hx_report *report, const char *format, ...)
{
    char *text;
    FORMAT_INTO(text);
    report->failed |= !hx_table_add(&report->table, text);
}

void hx_report_mark_row(hx_report *report)
{
    hx_table *table = &report->table;
    if (table->cell_count)
        table->cells[(table->cell_count - 1) / table->columns * table->columns].marked = true;
}

void hx_report_plot(hx_report *report, const hx_plot *plot)
{
    enter(report, CHARTS);
    hx_chart_plot(report->page.stream, plot);
}

void hx_report_bars(hx_report *report, const hx_bars *bars)
{
    enter(report, CHARTS);
    hx_chart_bars(report->page.stream, bars);
}

void hx_report_page_only(hx_report *report, bool page_only)
{
    enter(report, PROSE);
    report->page_only = page_only;
}

static bool is_whole(FILE *stream)
{
    return fflush(stream) == 0 && !ferror(stream);
}

hx_status hx_report_finish(hx_report *report, const char **text_out, const char **html_out)
{
    enter(report, PROSE);
    fputs("</body>\n</html>\n", report->page.stream);
    if (report->failed || !is_whole(report->terminal.stream) || !is_whole(report->page.stream))
        return HX_OUT_OF_MEMORY();
    *text_out = report->terminal.text;
    *html_out = report->page.text;
    return HX_OK;
}
