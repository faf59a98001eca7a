#include "engine/text/jinja/render.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/size.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

enum { MAX_DEPTH = 512, BYTES_PER_STEP = 16 };

#ifndef __has_feature
#define __has_feature(name) 0 /* NOLINT(bugprone-reserved-identifier) */
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
enum { CHUNK_BYTES = 0 }; /* each allocation is then guarded */
#else
enum { CHUNK_BYTES = 32 << 10 };
#endif

struct jj_chunk {
    jj_chunk *next;
    alignas(uint64_t) char bytes[];
};

hx_status jj_attempt(jj_render *render, void (*work)(jj_render *render, void *context), void *context)
{
    if (!setjmp(render->way_out))
        work(render, context);
    return render->status;
}

void jj_render_free(jj_render *render)
{
    jj_free_origins(render);
    while (render->chunks) {
        jj_chunk *chunk = render->chunks;
        render->chunks = chunk->next;
        free(chunk);
    }
}

void jj_stop(jj_render *render, hx_status status, const char *format, ...)
{
    char text[HX_ERROR_BYTES - 128]; /* callers say which template */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    text[hx_utf8_valid_bytes(hx_text_from(text))] = '\0';
    render->status = render->line ? HX_FAIL(status, "line %u: %s", render->line, text) : HX_FAIL(status, "%s", text);
    longjmp(render->way_out, 1);
}

void jj_spend(jj_render *render, size_t steps)
{
    if (steps > render->limits.steps - render->steps)
        JJ_FAIL(render, "it takes more than the limit of %zu steps", render->limits.steps);
    render->steps += steps;
    render->status = hx_cancel_poll(&render->cancel, steps);
    if (render->status != HX_OK)
        longjmp(render->way_out, 1);
}

void jj_spend_bytes(jj_render *render, size_t bytes)
{
    jj_spend(render, 1 + bytes / BYTES_PER_STEP);
}

void jj_enter(jj_render *render)
{
    jj_spend(render, 1);
    if (++render->depth > MAX_DEPTH)
        JJ_FAIL(render, "it nests deeper than the limit of %d levels", MAX_DEPTH);
}

void jj_leave(jj_render *render)
{
    render->depth--;
}

static char *add_chunk(jj_render *render, size_t bytes)
{
    if (bytes > render->limits.memory_bytes - render->memory_bytes)
        JJ_FAIL(render, "it needs more than the limit of %s of memory",
                hx_size_format(render->limits.memory_bytes).text);
    jj_chunk *chunk = calloc(1, sizeof *chunk + bytes);
    if (!chunk)
        jj_stop(render, HX_NO_MEMORY, "out of memory");
    render->memory_bytes += bytes;
    chunk->next = render->chunks;
    render->chunks = chunk;
    return chunk->bytes;
}

void *jj_allocate(jj_render *render, size_t bytes)
{
    if (bytes >= CHUNK_BYTES / 8 + 1 || !bytes)
        return add_chunk(render, bytes);
    bytes = (bytes + sizeof(uint64_t) - 1) / sizeof(uint64_t) * sizeof(uint64_t);
    if (bytes > render->spare_bytes) {
        render->spare = add_chunk(render, CHUNK_BYTES);
        render->spare_bytes = CHUNK_BYTES;
    }
    render->spare_bytes -= bytes;
    return render->spare + render->spare_bytes;
}

void jj_append(jj_render *render, jj_buffer *buffer, const void *bytes, size_t size)
{
    jj_spend_bytes(render, size);
    if (!size)
        return;
    if (size > buffer->capacity - buffer->size) {
        size_t needed = buffer->size + size;
        buffer->capacity = needed + needed / 2 + 32;
        void *grown = jj_allocate(render, buffer->capacity);
        buffer->bytes = buffer->size ? memcpy(grown, buffer->bytes, buffer->size) : grown;
        jj_move_origins(render, buffer);
    }
    memcpy((char *)buffer->bytes + buffer->size, bytes, size);
    buffer->size += size;
}

void jj_write(jj_render *render, jj_buffer *buffer, hx_text text)
{
    jj_append(render, buffer, text.bytes, text.size);
    jj_inherit_origins(render, buffer, text);
}

void jj_write_character(jj_render *render, jj_buffer *buffer, int32_t character)
{
    uint8_t bytes[4];
    if (!utf8proc_codepoint_valid(character))
        JJ_LACKS(render, "the character U+%04X", (unsigned)character);
    jj_append(render, buffer, bytes, (size_t)utf8proc_encode_char(character, bytes));
}

void jj_write_format(jj_render *render, jj_buffer *buffer, const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    jj_write(render, buffer, hx_text_from(text));
}
