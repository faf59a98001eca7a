/* One compilation or rendering: its memory, its budgets and its way out. All memory is freed together at the end, so a
 * failure has nothing to undo, and jumps straight back to jj_attempt. One thread. */
#ifndef HX_ENGINE_TEXT_JINJA_RENDER_H
#define HX_ENGINE_TEXT_JINJA_RENDER_H

#include "engine/text/jinja/jinja.h"

#include <setjmp.h>
#include <string.h>

typedef struct jj_chunk jj_chunk;

/* Set the first three fields, and zero the rest. */
typedef struct jj_render {
    hx_jinja_limits limits;
    hx_cancel cancel;
    bool traces;
    void *regions; /* origins.c's search tree */
    size_t steps, memory_bytes;
    unsigned depth, line;
    jj_chunk *chunks;
    char *spare;
    size_t spare_bytes;
    hx_status status;
    jmp_buf way_out;
} jj_render;

hx_status jj_attempt(jj_render *render, void (*work)(jj_render *render, void *context), void *context);
void jj_render_free(jj_render *render);

_Noreturn void jj_stop(jj_render *render, hx_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
#define JJ_FAIL(render, ...) jj_stop(render, HX_INVALID, __VA_ARGS__)
#define JJ_LACKS(render, format, ...) jj_stop(render, HX_UNSUPPORTED, format " is not supported", ##__VA_ARGS__)
/* The arguments of "%.*s". */
#define JJ_SHOW(text) (int)((text).size < 400 ? (text).size : 400), (text).bytes

void jj_spend(jj_render *render, size_t steps);
void jj_spend_bytes(jj_render *render, size_t bytes);
/* Every recursion lies between these, which bounds the C stack. */
void jj_enter(jj_render *render);
void jj_leave(jj_render *render);

/* Zeroed. */
void *jj_allocate(jj_render *render, size_t bytes) __attribute__((returns_nonnull));

/* Bytes that grow at the end. Zeroed is empty. When they move, the old copy stays readable. */
typedef struct jj_buffer {
    void *bytes;
    size_t size, capacity;
    uint8_t *origins; /* of its bytes; NULL while all are the template's */
} jj_buffer;

/* For values. Text goes through jj_write, which keeps its origins. */
void jj_append(jj_render *render, jj_buffer *buffer, const void *bytes, size_t size);
void jj_write(jj_render *render, jj_buffer *buffer, hx_text text);
void jj_write_character(jj_render *render, jj_buffer *buffer, int32_t character);
/* For numbers and other short texts. */
void jj_write_format(jj_render *render, jj_buffer *buffer, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

static inline hx_text jj_buffer_text(const jj_buffer *buffer)
{
    return (hx_text){buffer->bytes ? buffer->bytes : "", buffer->size};
}

/* origins.c. A text that was given no origin is the template's own. */

/* For a whole string that comes from outside. The first call for it counts. */
void jj_set_origin(jj_render *render, hx_text text, hx_origin origin);
hx_origin jj_origin_of(const jj_render *render, const char *byte);
void jj_copy_origins(const jj_render *render, hx_text text, uint8_t *origins_out);
/* The buffer's last bytes are a copy of `text`. */
void jj_inherit_origins(jj_render *render, jj_buffer *buffer, hx_text text);
/* The buffer's bytes from `first` on were made from a byte with this origin. */
void jj_mark_origin(jj_render *render, jj_buffer *buffer, size_t first, hx_origin origin);
/* After the buffer's bytes have moved. */
void jj_move_origins(jj_render *render, jj_buffer *buffer);
void jj_free_origins(jj_render *render);

#endif
