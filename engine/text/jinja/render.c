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

hx_status jj_attempt(jj_run *run, void (*work)(jj_run *run, void *context), void *context)
{
    if (!setjmp(run->way_out))
        work(run, context);
    return run->status;
}

void jj_run_free(jj_run *run)
{
    jj_free_origins(run);
    while (run->chunks) {
        jj_chunk *chunk = run->chunks;
        run->chunks = chunk->next;
        free(chunk);
    }
}

void jj_stop(jj_run *run, hx_status status, const char *format, ...)
{
    char text[HX_ERROR_BYTES - 128]; /* callers say which template */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    text[hx_utf8_valid_bytes(hx_text_from(text))] = '\0';
    run->status = run->line ? HX_FAIL(status, "line %u: %s", run->line, text) : HX_FAIL(status, "%s", text);
    longjmp(run->way_out, 1);
}

void jj_spend(jj_run *run, size_t steps)
{
    if (steps > run->limits.steps - run->steps)
        JJ_FAIL(run, "it takes more than the limit of %zu steps", run->limits.steps);
    run->steps += steps;
    run->status = hx_cancel_poll(&run->cancel, steps);
    if (run->status != HX_OK)
        longjmp(run->way_out, 1);
}

void jj_spend_bytes(jj_run *run, size_t bytes)
{
    jj_spend(run, 1 + bytes / BYTES_PER_STEP);
}

void jj_enter(jj_run *run)
{
    jj_spend(run, 1);
    if (++run->depth > MAX_DEPTH)
        JJ_FAIL(run, "it nests deeper than the limit of %d levels", MAX_DEPTH);
}

void jj_leave(jj_run *run)
{
    run->depth--;
}

static char *add_chunk(jj_run *run, size_t bytes)
{
    if (bytes > run->limits.memory_bytes - run->memory_bytes)
        JJ_FAIL(run, "it needs more than the limit of %s of memory", hx_size_format(run->limits.memory_bytes).text);
    jj_chunk *chunk = calloc(1, sizeof *chunk + bytes);
    if (!chunk)
        jj_stop(run, HX_NO_MEMORY, "out of memory");
    run->memory_bytes += bytes;
    chunk->next = run->chunks;
    run->chunks = chunk;
    return chunk->bytes;
}

void *jj_allocate(jj_run *run, size_t bytes)
{
    if (bytes >= CHUNK_BYTES / 8 + 1 || !bytes)
        return add_chunk(run, bytes);
    bytes = (bytes + sizeof(uint64_t) - 1) / sizeof(uint64_t) * sizeof(uint64_t);
    if (bytes > run->spare_bytes) {
        run->spare = add_chunk(run, CHUNK_BYTES);
        run->spare_bytes = CHUNK_BYTES;
    }
    run->spare_bytes -= bytes;
    return run->spare + run->spare_bytes;
}

void jj_append(jj_run *run, jj_pile *pile, const void *bytes, size_t size)
{
    jj_spend_bytes(run, size);
    if (!size)
        return;
    if (size > pile->capacity - pile->size) {
        size_t needed = pile->size + size;
        pile->capacity = needed + needed / 2 + 32;
        void *grown = jj_allocate(run, pile->capacity);
        pile->bytes = pile->size ? memcpy(grown, pile->bytes, pile->size) : grown;
        jj_move_origins(run, pile);
    }
    memcpy((char *)pile->bytes + pile->size, bytes, size);
    pile->size += size;
}

void jj_write(jj_run *run, jj_pile *pile, hx_text text)
{
    jj_append(run, pile, text.bytes, text.size);
    jj_inherit_origins(run, pile, text);
}

void jj_write_character(jj_run *run, jj_pile *pile, int32_t character)
{
    uint8_t bytes[4];
    if (!utf8proc_codepoint_valid(character))
        JJ_LACKS(run, "the character U+%04X", (unsigned)character);
    jj_append(run, pile, bytes, (size_t)utf8proc_encode_char(character, bytes));
}

void jj_write_format(jj_run *run, jj_pile *pile, const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    jj_write(run, pile, hx_text_from(text));
}
