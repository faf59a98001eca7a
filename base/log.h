/* Log lines and progress, on standard error. Any thread. */
#ifndef HX_BASE_LOG_H
#define HX_BASE_LOG_H

#include <stdbool.h>
#include <stdint.h>

typedef enum hx_log_level { HX_LOG_ERROR, HX_LOG_WARNING, HX_LOG_INFO, HX_LOG_DEBUG } hx_log_level;

/* Lines less urgent than `level` are left out. The default is HX_LOG_INFO. */
void hx_log_set_level(hx_log_level level);
void hx_log(hx_log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* A long job's progress. A job that ends within half a second prints nothing. One thread at a time. */
typedef struct hx_progress {
    const char *what; /* borrowed, as is `unit` */
    const char *unit;
    int64_t next_ns;
    bool shown;
} hx_progress;

hx_progress hx_progress_start(const char *what, const char *unit);
void hx_progress_update(hx_progress *progress, uint64_t done, uint64_t total);
void hx_progress_end(hx_progress *progress);

#endif
