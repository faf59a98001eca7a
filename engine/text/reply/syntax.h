/* How each family of models writes tool calls and reasoning, as rows of two tables. Replies are read by them, and
 * forced calls are built from them. The rows are constant; any thread. */
#ifndef HX_ENGINE_TEXT_REPLY_SYNTAX_H
#define HX_ENGINE_TEXT_REPLY_SYNTAX_H

#include "base/text/unicode.h"

/* A pattern is literal text in which these bytes stand for what varies. */
typedef enum hx_slot {
    HX_SLOT_NAME = 1,  /* the function's */
    HX_SLOT_ARGUMENTS, /* as the row's `values` says */
    HX_SLOT_ID,        /* nine letters or digits will do */
    HX_SLOT_NUMBER,    /* decimal digits */
    HX_SLOT_KEY,       /* this and the next three are in an argument's pattern */
    HX_SLOT_VALUE,
    HX_SLOT_IS_STRING,  /* true or false */
    HX_SLOT_TYPE,       /* the value's type, as JSON Schema names it */
    HX_SLOT_OBJECT = 14 /* only in `also`: a JSON object with the name and the arguments, in any order */
} hx_slot;

static inline bool hx_is_slot(char byte)
{
    return (byte >= HX_SLOT_NAME && byte <= HX_SLOT_TYPE) || byte == HX_SLOT_OBJECT;
}

/* With all but the first, the arguments are `argument` for each, joined by `argument_separator`. */
typedef enum hx_value_style {
    HX_VALUES_JSON,   /* the arguments are one JSON object */
    HX_VALUES_RAW,    /* a string as it is, with no quotes or escapes; any other value as JSON */
    HX_VALUES_PYTHON, /* Python's literals; JSON is read too */
    HX_VALUES_GEMMA   /* JSON without spaces, but with bare keys, and raw strings between two HX_GEMMA_QUOTE */
} hx_value_style;

#define HX_GEMMA_QUOTE "<|\"|>"
#define HX_CHANNEL_BODY "<|message|>" /* ends the header of a message in a channel */
#define HX_THINK "<think>"
#define HX_THINK_END "</think>"

/* What a family's templates need as the id of a call. */
typedef enum hx_id_style { HX_IDS_ANY, HX_IDS_NINE_CHARACTERS, HX_IDS_NAME_AND_NUMBER } hx_id_style;
#define HX_ID_PREFIX "functions." /* with the last, as in functions.weather:0 */

/* A model writes: marker, opening, call, then separator and call any number of times, closing, and the token that ends
 * its turn. None of those five is NULL. Their text may spell special tokens. */
typedef struct hx_call_syntax {
    const char *name;
    const char *marker; /* if it is empty, calls count only where the answer starts, or after one of `tags` */
    const char *opening, *call, *separator, *closing; /* `call` is a pattern */
    hx_value_style values;
    const char *argument, *argument_separator; /* a pattern and a text, unless the values are HX_VALUES_JSON */
    /* These two are only for reading, which also lets white space differ. */
    const char *also;    /* NULL, or a pattern that is tried first */
    const char *tags[2]; /* never content; either may be NULL */
    hx_id_style ids;
    bool single;    /* a reply has one call at most */
    bool has_cdata; /* a raw value may be inside XML's <![CDATA[ and ]]> */
} hx_call_syntax;

/* A model writes: perhaps opening, its reasoning and closing; then perhaps answer_opening, content and answer_closing;
 * then perhaps calls. No text is NULL. White space may surround the tags. */
typedef struct hx_reasoning_syntax {
    const char *name;
    const char *opening, *closing;
    const char *answer_opening;
    const char *answer_closing; /* may be left out at the end of a reply */
    const char *ending;         /* only for reading: one more tag that is never content */
    bool has_channels;          /* a reply is a series of messages with headers, and is read as such */
} hx_reasoning_syntax;

/* Each ends with a row whose name is NULL. */
extern const hx_call_syntax HX_CALL_SYNTAXES[];
extern const hx_reasoning_syntax HX_REASONING_SYNTAXES[];

/* NULL if no row has that name. */
const hx_call_syntax *hx_call_syntax_named(const char *name);
const hx_reasoning_syntax *hx_reasoning_syntax_named(const char *name);

/* Whether the text is part of what one of the rows writes. Either may be NULL. */
bool hx_syntax_writes(const hx_call_syntax *calls, const hx_reasoning_syntax *reasoning, hx_text text);

#endif
