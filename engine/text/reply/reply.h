/* Turns a model's tokens, one at a time, into content, reasoning and tool calls. The result depends on the text alone,
 * not on how it was cut into tokens, and takes time linear in its length. One thread at a time. */
#ifndef HX_ENGINE_TEXT_REPLY_REPLY_H
#define HX_ENGINE_TEXT_REPLY_REPLY_H

#include "base/text/json.h"
#include "engine/text/reply/syntax.h"
#include "engine/text/tokenizer/tokenizer.h"

typedef struct hx_reply hx_reply;

typedef enum hx_thinking {
    HX_THINKING_NEVER,
    HX_THINKING_MAYBE, /* the reply may open with <think> */
    HX_THINKING_OPEN   /* the prompt ended inside one */
} hx_thinking;

/* Zeroed is plain: all text is content. */
typedef struct hx_reply_format {
    const hx_call_syntax *calls; /* NULL if the reply has none */
    hx_thinking thinking;
    const hx_reasoning_syntax *reasoning; /* NULL for <think> and </think>, which these comments use for any */
    const json_t *tools;                  /* borrowed, or NULL; their schemas give the types of raw values */
    unsigned newlines_before_calls;       /* that the template puts after content */
    bool starts_text;       /* rather than continuing the prompt's, so it is decoded as a text of its own */
    bool expects_reasoning; /* with HX_THINKING_MAYBE: its switch is on, so text waits for a possible </think> */
    /* A grammar holds the reply. Reasoning then opens only at the start, has no calls, and ends at its first tag. */
    bool is_constrained;
} hx_reply_format;

typedef enum hx_reply_kind {
    HX_REPLY_CONTENT,
    HX_REPLY_REASONING,
    HX_REPLY_CALL,
    HX_REPLY_WAS_REASONING /* without text: a </think> that nothing opened shows that the content so far was that */
} hx_reply_kind;

/* Texts are whole UTF-8 characters, with U+FFFD for broken ones, and last until the callback returns. A call comes
 * once, when it is complete; one that is malformed or cut short comes as content. */
typedef struct hx_reply_event {
    hx_reply_kind kind;
    hx_text text;      /* never empty; for a call its arguments, a JSON object, as the model wrote it if in JSON */
    hx_text name;      /* of a call's function */
    size_t call_index; /* from 0 */
    hx_text id;        /* that the model gave a call, and that its next prompt must repeat; often empty */
} hx_reply_event;

typedef struct hx_reply_options {
    const hx_tokenizer *tokenizer; /* borrowed */
    hx_reply_format format;
    /* UTF-8, copied; empty ones are skipped. They match in the content alone, except that one with a tag of the format
     * matches anywhere, and so does one that spells a special token. */
    const hx_text *stops;
    size_t stop_count;
    /* Runs inside the calls below, any number of times. Its failure is theirs. */
    hx_status (*on_event)(void *context, const hx_reply_event *event);
    void *context;
    bool shows_special_tokens;
} hx_reply_options;

hx_status hx_reply_open(const hx_reply_options *options, hx_reply **reply_out);
/* Takes NULL. */
void hx_reply_close(hx_reply *reply);

/* Takes any token; a special one that is neither a marker nor shown adds nothing. `stopped_out` says whether a stop
 * string has been met: it and all after it are left out. */
hx_status hx_reply_add(hx_reply *reply, uint32_t token, bool *stopped_out);
/* Gives up what was held back. Call it once, however the reply ended; `cut_short` if the model had more to say. */
hx_status hx_reply_end(hx_reply *reply, bool cut_short);
/* Whether the reply was cut at a stop string. In text that may be reasoning, that may show only at hx_reply_end. */
bool hx_reply_met_stop(const hx_reply *reply);
/* The stop string that ended the reply, which lasts until the reply is closed. Empty if none did. */
hx_text hx_reply_stop_string(const hx_reply *reply);

#endif
