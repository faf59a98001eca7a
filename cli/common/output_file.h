/* A file that a command writes, which replaces an existing one only when it is complete. One at a time. */
#ifndef HX_CLI_COMMON_OUTPUT_FILE_H
#define HX_CLI_COMMON_OUTPUT_FILE_H

#include "base/file.h"

#include <stdio.h>

typedef struct hx_output_file {
    const char *name; /* as the user gave it; borrowed */
    FILE *stream;
    hx_path target;
    hx_path temporary; /* empty for a device or a pipe, which is written in place */
} hx_output_file;

/* From now on SIGINT and SIGTERM remove an unfinished file, and finish the timeline, before they end the process. */
void hx_output_catch_signals(void);

/* Catches those signals. */
hx_status hx_output_file_open(const char *path, hx_output_file *file_out);
hx_status hx_output_file_write(hx_output_file *file, const void *bytes, size_t size);
/* Puts the file in place if `status` is HX_OK, and discards it if not. Returns the first failure. */
hx_status hx_output_file_close(hx_output_file *file, hx_status status);

#endif
