#include "engine/reply_parts.h"

#include "base/error.h"

#include <stdlib.h>

#define THINK "<think>"
#define THINK_END "</think>"
#define CALL "<tool_call>"
#define CALL_END "</tool_call>"
#define PYTHON_TAG "<|python_tag|>"

typedef enum match { NO_MATCH, BEGUN, WHOLE } match;

static hx_status step(hx_reply_parts *parts, char byte);

static hx_reply_place content_start(const hx_reply_parts *parts)
{
    return parts->options.format.calls == HX_CALLS_BARE ? HX_AT_GAP : HX_IN_CONTENT;
}

void hx_reply_parts_init(hx_reply_parts *parts, const hx_reply_options *options)
{
    *parts = (hx_reply_parts){.options = *options};
    hx_thinking thinking = options->format.thinking;
    parts->place = thinking == HX_THINKING_MAYBE  ? HX_AT_OPENING
                   : thinking == HX_THINKING_OPEN ? HX_AT_REASONING_START
                                                  : content_start(parts);
}

void hx_reply_parts_free(hx_reply_parts *parts)
{
    free(parts->ready.bytes);
    free(parts->held.bytes);
}

bool hx_reply_parts_is_marker(const hx_reply_parts *parts, hx_text text)
{
    hx_reply_format format = parts->options.format;
    return (format.thinking != HX_THINKING_NEVER && (hx_text_is(text, THINK) || hx_text_is(text, THINK_END))) ||
           (format.calls == HX_CALLS_TAGGED && (hx_text_is(text, CALL) || hx_text_is(text, CALL_END))) ||
           (format.calls == HX_CALLS_BARE && hx_text_is(text, PYTHON_TAG));
}

static hx_status send_ready(hx_reply_parts *parts)
{
    hx_reply_event event = {.kind = parts->place == HX_IN_REASONING ? HX_REPLY_REASONING : HX_REPLY_CONTENT,
                            .text = hx_text_of(&parts->ready)};
    parts->ready.size = 0;
    return event.text.size ? parts->options.on_event(parts->options.context, &event) : HX_OK;
}

/* Forgets what is held. */
static void move_to(hx_reply_parts *parts, hx_reply_place place)
{
    parts->place = place;
    parts->held.size = parts->settled_bytes = 0;
}

/* The first bytes that are held are plain text after all. The others are read again, from `place`. */
static hx_status go_back(hx_reply_parts *parts, size_t plain_bytes, hx_reply_place place)
{
    hx_buffer held = parts->held;
    parts->held = (hx_buffer){0};
    move_to(parts, place);
    hx_status status = hx_buffer_append(&parts->ready, held.bytes, plain_bytes);
    for (size_t i = plain_bytes; i < held.size && status == HX_OK; i++)
        status = step(parts, ((const char *)held.bytes)[i]);
    free(held.bytes);
    return status;
}

static hx_text unsettled(const hx_reply_parts *parts)
{
    return hx_text_slice(hx_text_of(&parts->held), parts->settled_bytes, parts->held.size);
}

static match match_marker(const hx_reply_parts *parts, const char *marker)
{
    hx_text text = unsettled(parts), whole = hx_text_from(marker);
    return !hx_text_starts(whole, text) ? NO_MATCH : text.size < whole.size ? BEGUN : WHOLE;
}

/* Passes the new byte if it is white space, or one of `others`, and nothing else has begun. */
static bool skip_space(hx_reply_parts *parts, const char *others)
{
    hx_text text = unsettled(parts);
    bool skips = text.size == 1 && text.bytes[0] && (strchr(" \t\r\n", text.bytes[0]) || strchr(others, text.bytes[0]));
    parts->settled_bytes += skips;
    return skips;
}

/* Releases held text until the rest could begin `marker`, in which a leading newline is optional. */
static hx_status seek(hx_reply_parts *parts, const char *marker, bool *found_out)
{
    for (;;) {
        match found = match_marker(parts, marker);
        found = found == NO_MATCH && marker[0] == '\n' ? match_marker(parts, marker + 1) : found;
        *found_out = found == WHOLE;
        if (found != NO_MATCH)
            return HX_OK;
        HX_TRY(hx_buffer_append(&parts->ready, parts->held.bytes, 1));
        hx_buffer_drop_front(&parts->held, 1);
    }
}

static hx_status at_opening(hx_reply_parts *parts)
{
    match found = skip_space(parts, "") ? BEGUN : match_marker(parts, THINK);
    if (found == WHOLE)
        move_to(parts, HX_AT_REASONING_START);
    return found == NO_MATCH ? go_back(parts, 0, content_start(parts)) : HX_OK;
}

static hx_status in_reasoning(hx_reply_parts *parts)
{
    bool found = false;
    HX_TRY(seek(parts, "\n" THINK_END, &found));
    if (found) {
        HX_TRY(send_ready(parts));
        move_to(parts, HX_AFTER_REASONING);
    }
    return HX_OK;
}

/* The opening tag stays held, as content in case no call follows; but Llama's is never content. */
static void begin_call(hx_reply_parts *parts)
{
    if (parts->options.format.calls == HX_CALLS_BARE)
        parts->held.size = parts->settled_bytes;
    parts->settled_bytes = parts->held.size;
    parts->scan = (hx_call_scan){0};
    parts->place = HX_IN_CALL;
}

static hx_status in_content(hx_reply_parts *parts)
{
    bool found = false;
    HX_TRY(seek(parts, parts->options.format.calls == HX_CALLS_BARE ? PYTHON_TAG : "\n" CALL, &found));
    if (found)
        begin_call(parts);
    return HX_OK;
}

static hx_status at_gap(hx_reply_parts *parts, char byte)
{
    bool bare = parts->options.format.calls == HX_CALLS_BARE;
    if (skip_space(parts, bare && parts->call_count ? ";," : ""))
        return HX_OK;
    bool opens_object = bare && match_marker(parts, "{") == WHOLE;
    match found = opens_object ? WHOLE : match_marker(parts, bare ? PYTHON_TAG : CALL);
    if (found == WHOLE)
        begin_call(parts);
    return opens_object ? step(parts, byte) : found == NO_MATCH ? go_back(parts, 0, HX_IN_CONTENT) : HX_OK;
}

static hx_status end_call(hx_reply_parts *parts)
{
    hx_reply_event event;
    hx_text object = hx_text_slice(hx_text_of(&parts->held), parts->object_begin, parts->object_end);
    json_t *call = hx_call_read(parts->options.format.calls, object, &event);
    if (!call)
        return go_back(parts, parts->held.size, HX_IN_CONTENT);
    event.call_index = parts->call_count++;
    hx_status status = send_ready(parts);
    status = status == HX_OK ? parts->options.on_event(parts->options.context, &event) : status;
    json_decref(call);
    move_to(parts, HX_AT_GAP);
    return status;
}

static hx_status in_call(hx_reply_parts *parts)
{
    if (skip_space(parts, ""))
        return HX_OK;
    hx_call_progress progress = hx_call_scan_byte(&parts->scan, parts->options.format.calls, unsettled(parts));
    if (progress != HX_CALL_FINISHED)
        return progress == HX_CALL_BROKEN ? go_back(parts, parts->held.size - 1, HX_IN_CONTENT) : HX_OK;
    parts->object_begin = parts->settled_bytes;
    parts->object_end = parts->settled_bytes = parts->held.size;
    parts->place = HX_AFTER_CALL;
    return parts->options.format.calls == HX_CALLS_BARE ? end_call(parts) : HX_OK;
}

static hx_status after_call(hx_reply_parts *parts)
{
    match found = skip_space(parts, "") ? BEGUN : match_marker(parts, CALL_END);
    return found == WHOLE      ? end_call(parts)
           : found == NO_MATCH ? go_back(parts, parts->settled_bytes, HX_IN_CONTENT)
                               : HX_OK;
}

static hx_status step(hx_reply_parts *parts, char byte)
{
    if (parts->place == HX_AT_REASONING_START || parts->place == HX_AFTER_REASONING) {
        if (byte == '\n')
            return HX_OK;
        parts->place = parts->place == HX_AT_REASONING_START ? HX_IN_REASONING : content_start(parts);
    }
    if (parts->place == HX_IN_CONTENT && parts->options.format.calls == HX_CALLS_NONE)
        return hx_buffer_append(&parts->ready, &byte, 1);
    HX_TRY(hx_buffer_append(&parts->held, &byte, 1));
    switch (parts->place) {
    case HX_AT_OPENING:
        return at_opening(parts);
    case HX_IN_REASONING:
        return in_reasoning(parts);
    case HX_AT_GAP:
        return at_gap(parts, byte);
    case HX_IN_CALL:
        return in_call(parts);
    case HX_AFTER_CALL:
        return after_call(parts);
    default:
        return in_content(parts);
    }
}

/* A whole object is a call even without its closing tag, which may have been a stop string. */
static hx_status finish(hx_reply_parts *parts)
{
    if (parts->place == HX_AFTER_CALL)
        return end_call(parts);
    if (parts->place == HX_AT_GAP && parts->call_count && parts->settled_bytes == parts->held.size)
        return HX_OK; /* separators after the last call */
    return go_back(parts, parts->held.size, parts->place);
}

hx_status hx_reply_parts_add(hx_reply_parts *parts, hx_text text, bool last)
{
    for (size_t i = 0; i < text.size; i++)
        HX_TRY(step(parts, text.bytes[i]));
    if (last)
        HX_TRY(finish(parts));
    return send_ready(parts);
}
