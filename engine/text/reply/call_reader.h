/* Matches one tool call against its syntax's pattern, as the text grows, in time linear in its length. One thread at a
 * time. */
#ifndef HX_ENGINE_TEXT_REPLY_CALL_READER_H
#define HX_ENGINE_TEXT_REPLY_CALL_READER_H

#include "engine/text/reply/reply.h"

typedef enum hx_matching { HX_NO_MATCH, HX_MATCH_BEGUN, HX_MATCH_WHOLE } hx_matching;

static inline bool hx_is_blank(char byte)
{
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

/* Whether `text` goes on from `*offset` with `literal`, whatever the white space. If so, moves past it. */
hx_matching hx_match_loosely(hx_text literal, hx_text text, size_t *offset);

/* How far one pattern has been matched. */
typedef struct hx_call_cursor {
    const char *lead, *pattern;  /* what is left of each */
    const char *after_arguments; /* the rest of the call's pattern, while `pattern` is an argument's */
    size_t offset;               /* in the text */
    size_t searched;             /* for the end of the value at `offset`; 0 before that begins */
    size_t depth, first_key;     /* of that value */
    char quote;
    bool escaped, has_key;
    size_t key_begin, key_end;
    unsigned types; /* that the call gives for the value, or 0 */
    bool has_arguments;
} hx_call_cursor;

/* Zeroed, with `format` set, is ready to start. */
typedef struct hx_call_reader {
    const hx_reply_format *format; /* borrowed */
    const char *lead, *next_pattern;
    const char *breaker; /* NULL, or a text that no raw value may hold; the owner sets it */
    hx_call_cursor cursor;
    size_t reached; /* by a pattern that failed */
    hx_buffer name, id, arguments;
    hx_buffer used_ids;
    size_t call_count;
} hx_call_reader;

void hx_call_reader_free(hx_call_reader *reader);

/* The text will be `lead` and a call. */
void hx_call_reader_start(hx_call_reader *reader, const char *lead);
/* The text will be the body of a message in a channel, whose header has named the function. */
hx_status hx_call_reader_start_body(hx_call_reader *reader, hx_text name);
/* `text` is all since the start. It is no match as soon as that is cheap to tell, so that other text is held back only
 * briefly. */
hx_status hx_call_reader_advance(hx_call_reader *reader, hx_text text, hx_matching *match_out);

/* How many bytes the call took, or how many matched before it failed. */
size_t hx_call_reader_size(const hx_call_reader *reader);
/* Whether the call lacks nothing but tags. */
static inline bool hx_call_reader_is_usable(const hx_call_reader *reader)
{
    return reader->cursor.has_arguments;
}
/* Sends a usable call as an event. */
hx_status hx_call_reader_send(hx_call_reader *reader, const hx_reply_options *options);

#endif
