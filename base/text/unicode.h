/* UTF-8 text: checking, repair, character classes and NFC. Pure functions; any thread. */
#ifndef HX_BASE_TEXT_UNICODE_H
#define HX_BASE_TEXT_UNICODE_H

#include "base/buffer.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Borrowed bytes, which may hold NUL and need not end with one. */
typedef struct hx_text {
    const char *bytes;
    size_t size;
} hx_text;

static inline hx_text hx_text_slice(hx_text text, size_t begin, size_t end)
{
    return (hx_text){text.bytes + begin, end - begin};
}

static inline hx_text hx_text_of(const hx_buffer *buffer)
{
    return (hx_text){buffer->bytes, buffer->size};
}

static inline hx_text hx_text_from(const char *string)
{
    return (hx_text){string, strlen(string)};
}

static inline bool hx_text_starts(hx_text text, hx_text start)
{
    return text.size >= start.size && (!start.size || !memcmp(text.bytes, start.bytes, start.size));
}

static inline bool hx_text_equal(hx_text left, hx_text right)
{
    return left.size == right.size && hx_text_starts(left, right);
}

static inline bool hx_text_is(hx_text text, const char *string)
{
    return hx_text_equal(text, hx_text_from(string));
}

/* Orders by bytes, as qsort wants it. */
static inline int hx_text_compare(hx_text left, hx_text right)
{
    size_t shared = left.size < right.size ? left.size : right.size;
    int order = shared ? memcmp(left.bytes, right.bytes, shared) : 0;
    return order ? order : (left.size > shared) - (right.size > shared);
}

static inline bool hx_utf8_is_continuation(char byte)
{
    return ((uint8_t)byte & 0xc0) == 0x80;
}

/* How many bytes at the start of `text` are valid UTF-8. */
size_t hx_utf8_valid_bytes(hx_text text);
/* How many bytes at the end of `text` are the start of a character that lacks its end. */
size_t hx_utf8_unfinished_bytes(hx_text text);
/* Appends `text` with one U+FFFD for each broken sequence. */
hx_status hx_utf8_repair(hx_text text, hx_buffer *repaired);

/* The rest take valid UTF-8. */

/* Each gives the character on its side of `*offset`, which must have one, and moves past it. */
int32_t hx_utf8_next(hx_text text, size_t *offset);
int32_t hx_utf8_previous(hx_text text, size_t *offset);

/* Unicode's definitions of \s and \w. */
bool hx_unicode_is_space(int32_t character);
bool hx_unicode_is_word(int32_t character);

/* Appends the NFC form of `text`, in linear time. */
hx_status hx_unicode_nfc(hx_text text, hx_buffer *normalized);

/* Whether this byte starts a character below U+0300, which NFC never joins to what precedes it. */
static inline bool hx_unicode_nfc_can_cut_before(char byte)
{
    return (uint8_t)byte < 0xcc && !hx_utf8_is_continuation(byte);
}

#endif
