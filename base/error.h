/* Records why a call failed. The function that first understands an error reports it, once; its callers pass the
 * status up. Each thread and each fiber has its own text. */
#ifndef HX_BASE_ERROR_H
#define HX_BASE_ERROR_H

#include "helixkv/status.h"

enum { HX_ERROR_BYTES = 512 };

/* Control characters become spaces, so the text is always one line. Arguments may include hx_last_error(). */
void hx_error_set(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* For fibers: this thread's text is now in these HX_ERROR_BYTES, or in its own for NULL. Returns the last choice. */
char *hx_error_use_buffer(char *text);

/* Turns all but ASCII into '?', for a format that takes only UTF-8, which a path need not be. Returns `text`. */
char *hx_error_text_to_ascii(char *text);

/* Macros, so that static analysis sees which status comes back. */
#define HX_FAIL(status, ...) (hx_error_set(__VA_ARGS__), (status))
#define HX_OUT_OF_MEMORY() HX_FAIL(HX_NO_MEMORY, "out of memory in %s", __func__)

/* Returns a failure to the caller. Only where there is nothing to undo. */
#define HX_TRY(call)                                                                                                   \
    do {                                                                                                               \
        hx_status hx_tried = (call);                                                                                   \
        if (hx_tried != HX_OK)                                                                                         \
            return hx_tried;                                                                                           \
    } while (0)

/* A failure on its way from one thread to another. */
typedef struct hx_error {
    hx_status status;
    char text[HX_ERROR_BYTES];
} hx_error;

/* Keeps `status` and this thread's error text. */
void hx_error_save(hx_error *error, hx_status status);
/* Makes a saved failure this thread's and returns its status, which may be HX_OK. */
hx_status hx_error_restore(const hx_error *error);

#endif
