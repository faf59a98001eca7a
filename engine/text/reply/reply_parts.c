#include "engine/text/reply/reply_parts.h"

#include "base/arith.h"
#include "base/error.h"

#include <stdlib.h>

#define PYTHON_TAG "<|python_tag|>"

typedef enum match { NO_MATCH, BEGUN, WHOLE } match;

static hx_status step(hx_reply_parts *parts, char byte);

bool hx_reply_is_tag(hx_text text)
{
    return hx_text_is(text, HX_THINK) || hx_text_is(text, HX_THINK_END) || hx_text_is(text, HX_CALL) ||
           hx_text_is(text, HX_CALL_END);
}

static hx_reply_place content_start(const hx_reply_parts *parts)
{
    return parts->options.format.calls == HX_CALLS_BARE ? HX_AT_GAP : HX_IN_CONTENT;
}

static hx_reply_place text_place(const hx_reply_parts *parts)
{
    return parts->is_reasoning ? HX_IN_REASONING : HX_IN_CONTENT;
}

bool hx_reply_parts_is_tentative(const hx_reply_parts *parts)
{
    return parts->may_be_reasoning && parts->is_reasoning;
}

void hx_reply_parts_init(hx_reply_parts *parts, const hx_reply_options *options)
{
    hx_thinking thinking = options->format.thinking;
    *parts = (hx_reply_parts){.options = *options,
                              .may_be_reasoning = thinking == HX_THINKING_MAYBE,
                              .is_reasoning = thinking == HX_THINKING_OPEN,
                              .last_calls_begin = SIZE_MAX};
    parts->place = thinking == HX_THINKING_MAYBE  ? HX_AT_OPENING
                   : thinking == HX_THINKING_OPEN ? HX_AT_REASONING_START
                                                  : content_start(parts);
}

void hx_reply_parts_free(hx_reply_parts *parts)
{
    free(parts->undecided.bytes);
    free(parts->ready.bytes);
    free(parts->held.bytes);
}

static bool has(hx_text text, const char *part)
{
    return memmem(text.bytes, text.size, part, strlen(part));
}

bool hx_reply_parts_has_marker(const hx_reply_parts *parts, hx_text text)
{
    hx_reply_format format = parts->options.format;
    return (format.thinking != HX_THINKING_NEVER && (has(text, HX_THINK) || has(text, HX_THINK_END))) ||
           (format.calls == HX_CALLS_TAGGED && (has(text, HX_CALL) || has(text, HX_CALL_END))) ||
           (format.calls == HX_CALLS_BARE && has(text, PYTHON_TAG));
}

/* ---- Text whose kind is known */

static bool is_space(char byte)
{
    return byte && strchr(" \t\r\n", byte);
}

static hx_status send(hx_reply_parts *parts, hx_reply_kind kind, hx_text text)
{
    hx_reply_event event = {.kind = kind, .text = text};
    return text.size ? parts->options.on_event(parts->options.context, &event) : HX_OK;
}

static hx_status send_ready(hx_reply_parts *parts)
{
    hx_text text = hx_text_of(&parts->ready);
    parts->ready.size = 0;
    if (parts->may_be_reasoning)
        hx_mention_scan_text(&parts->mention, text);
    if (!parts->undecided.size && !hx_reply_parts_is_tentative(parts))
        return send(parts, parts->is_reasoning ? HX_REPLY_REASONING : HX_REPLY_CONTENT, text);
    for (size_t i = 0; i < text.size; i++)
        parts->last_calls_begin = is_space(text.bytes[i]) ? parts->last_calls_begin : SIZE_MAX;
    return hx_buffer_append(&parts->undecided, text.bytes, text.size);
}

/* Forgets what is held. */
static void move_to(hx_reply_parts *parts, hx_reply_place place)
{
    parts->place = place;
    parts->held.size = parts->settled_bytes = 0;
}

/* Reads the bytes from `first` on, and frees them all. */
static hx_status read_again(hx_reply_parts *parts, hx_buffer text, size_t first, hx_status status)
{
    for (size_t i = first; i < text.size && status == HX_OK; i++)
        status = step(parts, ((const char *)text.bytes)[i]);
    free(text.bytes);
    return status;
}

/* The first bytes that are held are plain text after all. The others are read again, from `place`. */
static hx_status go_back(hx_reply_parts *parts, size_t plain_bytes, hx_reply_place place)
{
    hx_buffer held = parts->held;
    parts->held = (hx_buffer){0};
    move_to(parts, place);
    return read_again(parts, held, plain_bytes, hx_buffer_append(&parts->ready, held.bytes, plain_bytes));
}

/* ---- Markers */

static hx_text unsettled(const hx_reply_parts *parts)
{
    return hx_text_slice(hx_text_of(&parts->held), parts->settled_bytes, parts->held.size);
}

/* A newline at the start of `marker` is optional. */
static match match_marker(const hx_reply_parts *parts, const char *marker)
{
    hx_text text = unsettled(parts), whole = hx_text_from(marker);
    if (!hx_text_starts(whole, text))
        return marker[0] == '\n' ? match_marker(parts, marker + 1) : NO_MATCH;
    return text.size < whole.size ? BEGUN : WHOLE;
}

/* Passes the new byte if it is white space, or one of `others`, and nothing else has begun. */
static bool skip_space(hx_reply_parts *parts, const char *others)
{
    hx_text text = unsettled(parts);
    bool skips = text.size == 1 && text.bytes[0] && (is_space(text.bytes[0]) || strchr(others, text.bytes[0]));
    parts->settled_bytes += skips;
    return skips;
}

/* Releases held text until the rest could begin one of the markers, of which any may be NULL. Gives the one that is
 * whole, or `count`. */
static hx_status seek(hx_reply_parts *parts, const char *const *markers, size_t count, size_t *found_out)
{
    for (*found_out = count;;) {
        bool has_begun = !parts->held.size;
        for (size_t i = 0; i < count; i++) {
            match found = markers[i] ? match_marker(parts, markers[i]) : NO_MATCH;
            has_begun |= found != NO_MATCH;
            *found_out = found == WHOLE ? i : *found_out;
        }
        if (has_begun)
            return HX_OK;
        HX_TRY(hx_buffer_append(&parts->ready, parts->held.bytes, 1));
        hx_buffer_drop_front(&parts->held, 1);
    }
}

/* ---- Calls */

static const char *call_marker(const hx_reply_parts *parts)
{
    static const char *const MARKERS[] = {[HX_CALLS_TAGGED] = "\n" HX_CALL, [HX_CALLS_BARE] = PYTHON_TAG};
    return MARKERS[parts->options.format.calls];
}

static bool may_quote_calls(const hx_reply_parts *parts)
{
    return parts->is_reasoning && !parts->calls_are_meant;
}

/* The opening tag stays held, as text in case no call follows; but Llama's is never content. */
static void begin_call(hx_reply_parts *parts)
{
    if (parts->options.format.calls == HX_CALLS_BARE && !may_quote_calls(parts))
        parts->held.size = parts->settled_bytes;
    parts->object_begin = parts->settled_bytes = parts->held.size;
    parts->scan = (hx_call_scan){0};
    parts->place = HX_IN_CALL;
}

/* What is held is no call. In reasoning its object is read again, since a string that never ends may hide </think>. */
static hx_status abandon_call(hx_reply_parts *parts, size_t plain_bytes)
{
    return parts->is_reasoning ? go_back(parts, parts->object_begin, HX_IN_REASONING)
                               : go_back(parts, plain_bytes, HX_IN_CONTENT);
}

static hx_status at_gap(hx_reply_parts *parts, char byte)
{
    bool bare = parts->options.format.calls == HX_CALLS_BARE;
    if (skip_space(parts, bare && parts->call_count ? ";," : ""))
        return HX_OK;
    bool opens_object = bare && match_marker(parts, "{") == WHOLE;
    match found = opens_object ? WHOLE : match_marker(parts, bare ? PYTHON_TAG : HX_CALL);
    if (found == WHOLE)
        begin_call(parts);
    return opens_object ? step(parts, byte) : found == NO_MATCH ? go_back(parts, 0, text_place(parts)) : HX_OK;
}

/* The call is the first `size` bytes that are held. The others are read again. */
static hx_status end_call(hx_reply_parts *parts, size_t size)
{
    hx_reply_event event;
    hx_text object = hx_text_slice(hx_text_of(&parts->held), parts->object_begin, parts->object_end);
    json_t *call = hx_call_read(parts->options.format.calls, object, &event);
    if (!call)
        return abandon_call(parts, size);
    hx_status status = send_ready(parts);
    parts->mention.last_byte = '\n'; /* a call is no part of a sentence */
    if (status == HX_OK && may_quote_calls(parts)) {
        parts->last_calls_begin = HX_MIN(parts->last_calls_begin, parts->undecided.size);
        status = hx_buffer_append(&parts->undecided, parts->held.bytes, size);
    } else if (status == HX_OK) {
        event.call_index = parts->call_count++;
        status = parts->options.on_event(parts->options.context, &event);
    }
    json_decref(call);
    hx_buffer_drop_front(&parts->held, size);
    return status == HX_OK ? go_back(parts, 0, may_quote_calls(parts) ? HX_IN_REASONING : HX_AT_GAP) : status;
}

static hx_status in_call(hx_reply_parts *parts)
{
    if (skip_space(parts, ""))
        return HX_OK;
    hx_call_progress progress = hx_call_scan_byte(&parts->scan, parts->options.format.calls, unsettled(parts));
    if (progress != HX_CALL_FINISHED)
        return progress == HX_CALL_BROKEN ? abandon_call(parts, parts->held.size - 1) : HX_OK;
    parts->object_begin = parts->settled_bytes;
    parts->object_end = parts->settled_bytes = parts->held.size;
    parts->place = HX_AFTER_CALL;
    return parts->options.format.calls == HX_CALLS_BARE ? end_call(parts, parts->held.size) : HX_OK;
}

/* The next call's opening tag stands in for a closing tag that the model left out. */
static hx_status after_call(hx_reply_parts *parts)
{
    if (skip_space(parts, ""))
        return HX_OK;
    match closing = match_marker(parts, HX_CALL_END), next = match_marker(parts, HX_CALL);
    if (closing == WHOLE || next == WHOLE)
        return end_call(parts, closing == WHOLE ? parts->held.size : parts->settled_bytes);
    return closing == NO_MATCH && next == NO_MATCH ? abandon_call(parts, parts->settled_bytes) : HX_OK;
}

/* ---- Reasoning and content */

/* The undecided text is reasoning up to `first`, and from there on it is read again, at `place`. */
static hx_status decide(hx_reply_parts *parts, size_t first, hx_reply_place place)
{
    hx_buffer text = parts->undecided;
    first = HX_MIN(first, text.size);
    parts->undecided = (hx_buffer){0};
    parts->is_reasoning = place == HX_IN_REASONING;
    parts->place = place;
    return read_again(parts, text, first, send(parts, HX_REPLY_REASONING, (hx_text){text.bytes, first}));
}

static hx_status at_opening(hx_reply_parts *parts)
{
    match found = skip_space(parts, "") ? BEGUN : match_marker(parts, HX_THINK);
    if (found == WHOLE) {
        move_to(parts, HX_AT_REASONING_START);
        parts->is_reasoning = true;
        parts->may_be_reasoning = false;
    }
    if (found != NO_MATCH)
        return HX_OK;
    parts->is_reasoning = parts->options.format.expects_reasoning;
    return go_back(parts, 0, parts->is_reasoning ? HX_IN_REASONING : content_start(parts));
}

/* Drops newlines, and the tag that has just come, or that ended the prompt, if the model repeats it. */
static hx_status after_tag(hx_reply_parts *parts, const char *tag, hx_reply_place next)
{
    bool is_newline = hx_text_is(hx_text_of(&parts->held), "\n");
    match found = is_newline ? WHOLE : skip_space(parts, "") ? BEGUN : match_marker(parts, tag);
    if (found == WHOLE)
        move_to(parts, parts->place);
    if (found != NO_MATCH)
        return HX_OK;
    if (!parts->is_reasoning) /* an answer follows, so calls in the reasoning were quoted */
        HX_TRY(decide(parts, SIZE_MAX, next));
    return go_back(parts, 0, next);
}

/* A <think> after other text opens reasoning only if it is closed. */
static hx_status take_late_opening(hx_reply_parts *parts)
{
    parts->is_reasoning |= !parts->mention.in_code;
    parts->mention.has_opening = true;
    parts->opening_begin = parts->is_reasoning ? parts->undecided.size : SIZE_MAX;
    return go_back(parts, parts->held.size, text_place(parts));
}

static void drop_late_opening(hx_reply_parts *parts)
{
    size_t begin = parts->opening_begin, size = strlen(HX_THINK);
    if (!parts->mention.has_opening || begin == SIZE_MAX)
        return;
    char *tag = (char *)parts->undecided.bytes + begin;
    parts->undecided.size -= size;
    memmove(tag, tag + size, parts->undecided.size - begin);
    if (parts->last_calls_begin != SIZE_MAX)
        parts->last_calls_begin -= size;
}

static hx_status take_stray_tag(hx_reply_parts *parts)
{
    if (hx_is_mention(&parts->mention, *(const char *)parts->held.bytes == '\n', unsettled(parts)))
        return go_back(parts, parts->settled_bytes, text_place(parts));
    drop_late_opening(parts);
    parts->may_be_reasoning = parts->is_reasoning = false;
    HX_TRY(parts->options.on_event(parts->options.context, &(hx_reply_event){.kind = HX_REPLY_WAS_REASONING}));
    hx_buffer_drop_front(&parts->held, parts->settled_bytes);
    return go_back(parts, 0, HX_AFTER_REASONING);
}

/* In reasoning or content. Once reasoning has ended, its tags are text. */
static hx_status in_text(hx_reply_parts *parts)
{
    enum { CALL, OPENING, CLOSING, MARKERS };
    const char *markers[MARKERS] = {call_marker(parts),
                                    parts->may_be_reasoning && !parts->mention.has_opening ? HX_THINK : NULL,
                                    may_quote_calls(parts)    ? "\n" HX_THINK_END
                                    : parts->may_be_reasoning ? HX_THINK_END
                                                              : NULL};
    size_t found;
    HX_TRY(seek(parts, markers, MARKERS, &found));
    if (found == CALL)
        begin_call(parts);
    if (found != OPENING && found != CLOSING)
        return HX_OK;
    HX_TRY(send_ready(parts));
    if (found == OPENING)
        return take_late_opening(parts);
    if (parts->may_be_reasoning) {
        parts->place = HX_AFTER_STRAY_TAG;
        parts->settled_bytes = parts->held.size;
    } else {
        parts->is_reasoning = false;
        move_to(parts, HX_AFTER_REASONING);
    }
    return HX_OK;
}

static hx_status step(hx_reply_parts *parts, char byte)
{
    HX_TRY(hx_buffer_append(&parts->held, &byte, 1));
    switch (parts->place) {
    case HX_AT_OPENING:
        return at_opening(parts);
    case HX_AT_REASONING_START:
        return after_tag(parts, HX_THINK, HX_IN_REASONING);
    case HX_AFTER_STRAY_TAG:
        return hx_text_is(unsettled(parts), " ") ? HX_OK : take_stray_tag(parts);
    case HX_AFTER_REASONING:
        return after_tag(parts, HX_THINK_END, content_start(parts));
    case HX_AT_GAP:
        return at_gap(parts, byte);
    case HX_IN_CALL:
        return in_call(parts);
    case HX_AFTER_CALL:
        return after_call(parts);
    default:
        return in_text(parts);
    }
}

hx_status hx_reply_parts_add(hx_reply_parts *parts, hx_text text)
{
    for (size_t i = 0; i < text.size; i++)
        HX_TRY(step(parts, text.bytes[i]));
    return send_ready(parts);
}

/* A whole object is a call even without its closing tag, which may have been a stop string. */
static hx_status release_held(hx_reply_parts *parts)
{
    while (parts->place == HX_AFTER_CALL || (parts->place == HX_IN_CALL && parts->is_reasoning))
        HX_TRY(parts->place == HX_AFTER_CALL ? end_call(parts, parts->held.size) : abandon_call(parts, 0));
    if (parts->place == HX_AFTER_STRAY_TAG)
        HX_TRY(take_stray_tag(parts));
    if (parts->place == HX_AT_GAP && parts->call_count && parts->settled_bytes == parts->held.size)
        move_to(parts, HX_AT_GAP); /* separators after the last call */
    HX_TRY(go_back(parts, parts->held.size, parts->place));
    return send_ready(parts);
}

hx_status hx_reply_parts_settle(hx_reply_parts *parts)
{
    HX_TRY(go_back(parts, parts->held.size, parts->place));
    HX_TRY(send_ready(parts));
    parts->may_be_reasoning = false;
    HX_TRY(decide(parts, 0, content_start(parts)));
    return send_ready(parts);
}

/* No answer has followed the reasoning, so its calls were meant, and if the model never closed it, the first call did.
 * In a reply that was cut short an answer might have come, so only the calls that it ends with count. */
hx_status hx_reply_parts_end(hx_reply_parts *parts, bool cut_short)
{
    HX_TRY(release_held(parts));
    if (!parts->undecided.size)
        return HX_OK;
    parts->calls_are_meant = true;
    if (hx_reply_parts_is_tentative(parts))
        HX_TRY(hx_reply_parts_settle(parts));
    else if (cut_short)
        HX_TRY(decide(parts, parts->last_calls_begin, HX_IN_CONTENT));
    else
        HX_TRY(decide(parts, 0, parts->is_reasoning ? HX_IN_CONTENT : HX_IN_REASONING));
    return release_held(parts);
}
