/* Sorts a reply's text into reasoning, content and tool calls, a byte at a time. It leaves out exactly the white space
 * that a template puts back around them, so that the next turn's prompt repeats the tokens that were generated. One
 * thread at a time. */
#ifndef HX_ENGINE_TEXT_REPLY_REPLY_PARTS_H
#define HX_ENGINE_TEXT_REPLY_REPLY_PARTS_H

#include "engine/text/reply/reply_channels.h"
#include "engine/text/reply/reply_mention.h"

typedef enum hx_reply_place {
    HX_AT_OPENING, /* where <think> may come */
    HX_AT_REASONING_START,
    HX_IN_REASONING,
    HX_AFTER_STRAY_TAG, /* a </think> in a reply that did not open with <think> */
    HX_AFTER_REASONING,
    HX_AT_GAP, /* where a call may come, after nothing but separators */
    HX_IN_CONTENT,
    HX_IN_CALL,
    HX_AFTER_CALL /* where the calls' closing may come */
} hx_reply_place;

enum { HX_MAX_MARKER_BYTES = 64 };

/* It points into itself, so it must stay where it was made. */
typedef struct hx_reply_parts {
    hx_reply_options options;
    char call_marker[HX_MAX_MARKER_BYTES], closing_marker[HX_MAX_MARKER_BYTES]; /* after their optional newlines */
    hx_reply_channels channels;                                                 /* which may do all the work instead */
    hx_reply_place place;
    hx_buffer ready;      /* text of the current kind that has not been sent */
    hx_buffer held;       /* text whose kind is not yet known */
    size_t settled_bytes; /* of `held`, before the marker or call that is being matched */
    hx_call_reader reader;
    bool follows_call;     /* the call being read may be none, since no marker but only a separator leads it */
    size_t reread_bytes;   /* of what looked like calls in reasoning */
    bool may_be_reasoning; /* the text so far: the reply did not open with <think>, but may yet write </think> */
    bool is_reasoning;     /* also inside a call that is written there; with the above, it is only read as such */
    bool calls_are_meant;  /* the reasoning is read again, since no answer followed it */
    hx_mention_scan mention;
    /* Text that only what follows can sort: reasoning from its first whole call on, which may be meant or quoted; and
     * all that is only read as reasoning. */
    hx_buffer undecided;
    size_t opening_begin;    /* in that, of the <think> that `mention` has seen */
    size_t last_calls_begin; /* in that, of the calls that only white space has followed; else SIZE_MAX */
} hx_reply_parts;

/* Uses the format and the callback. */
void hx_reply_parts_init(hx_reply_parts *parts, const hx_reply_options *options);
void hx_reply_parts_free(hx_reply_parts *parts);

/* Whether this text holds something that marks a part. */
bool hx_reply_parts_has_marker(const hx_reply_parts *parts, hx_text text);
/* Whether a special token with this spelling is part of the syntax. */
bool hx_reply_parts_is_markup(const hx_reply_parts *parts, hx_text spelling);
/* `text` is valid UTF-8. */
hx_status hx_reply_parts_add(hx_reply_parts *parts, hx_text text);
/* Whether text is held back because it is reasoning if a </think> follows, and otherwise the answer. */
bool hx_reply_parts_is_tentative(const hx_reply_parts *parts);
/* Takes such text for the answer. */
hx_status hx_reply_parts_settle(hx_reply_parts *parts);
hx_status hx_reply_parts_end(hx_reply_parts *parts, bool cut_short);

#endif
