/* A report's table, held until it is whole, since a terminal's columns are as wide as their widest cell. One thread at
 * a time. */
#ifndef HX_PLAN_REPORT_TABLE_H
#define HX_PLAN_REPORT_TABLE_H

#include <stdbool.h>
#include <stdio.h>

enum { HX_MAX_COLUMNS = 24 };

typedef struct hx_cell {
    char *text;
    bool marked; /* of a row's first cell */
} hx_cell;

/* All zero is empty. */
typedef struct hx_table {
    hx_cell *cells; /* row by row, the heads first */
    size_t cell_count, columns;
    bool on_left[HX_MAX_COLUMNS];
} hx_table;

/* Both return false if memory ran out. The second takes `text` over, which may be NULL. */
bool hx_table_start(hx_table *table, const char *columns);
bool hx_table_add(hx_table *table, char *text);
void hx_table_write_text(const hx_table *table, FILE *terminal);
void hx_table_write_html(const hx_table *table, FILE *page);
void hx_table_clear(hx_table *table);

#endif
