#include "engine/text/reply/reply_parts.h"

#include "base/arith.h"
#include "base/error.h"

#include <stdio.h>
#include <stdlib.h>

/* Past this, reasoning is no longer searched for calls, which keeps the time linear. */
enum { MAX_REREAD_BYTES = 1 << 20 };

static hx_status step(hx_reply_parts *parts, char byte);

static bool has_bare_calls(const hx_reply_parts *parts)
{
    return parts->options.format.calls && !*parts->options.format.calls->marker;
}

static const hx_reasoning_syntax *tags_of(const hx_reply_parts *parts)
{
    return parts->options.format.reasoning;
}

static hx_reply_place content_start(const hx_reply_parts *parts)
{
    return has_bare_calls(parts) ? HX_AT_GAP : HX_IN_CONTENT;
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
    hx_reply_format *format = &parts->options.format;
    format->reasoning = format->reasoning ? format->reasoning : hx_reasoning_syntax_named("think");
    parts->may_be_reasoning &= !format->is_constrained && !*format->reasoning->answer_opening;
    parts->reader.format = format;
    parts->channels = (hx_reply_channels){.options = &parts->options, .reader = &parts->reader};
    snprintf(parts->closing_marker, sizeof parts->closing_marker, "\n%s", format->reasoning->closing);
    if (format->calls && !has_bare_calls(parts))
        snprintf(parts->call_marker, sizeof parts->call_marker, "%.*s%s", (int)format->newlines_before_calls, "\n\n",
                 format->calls->marker);
    parts->place = thinking == HX_THINKING_MAYBE  ? HX_AT_OPENING
                   : thinking == HX_THINKING_OPEN ? HX_AT_REASONING_START
                                                  : content_start(parts);
}

void hx_reply_parts_free(hx_reply_parts *parts)
{
    hx_call_reader_free(&parts->reader);
    free(parts->channels.ready.bytes);
    free(parts->channels.held.bytes);
    free(parts->undecided.bytes);
    free(parts->ready.bytes);
    free(parts->held.bytes);
}

bool hx_reply_parts_is_markup(const hx_reply_parts *parts, hx_text spelling)
{
    const hx_reply_format *format = &parts->options.format;
    bool has_tags = format->thinking != HX_THINKING_NEVER || *format->reasoning->answer_opening;
    return hx_syntax_writes(format->calls, has_tags ? format->reasoning : NULL, spelling);
}

bool hx_reply_parts_has_marker(const hx_reply_parts *parts, hx_text text)
{
    for (size_t begin = 0, end = 0; end < text.size; end++) {
        begin = text.bytes[end] == '<' || text.bytes[end] == '[' ? end : begin;
        bool is_tag = end > begin + 1 && (text.bytes[begin] == '<'   ? text.bytes[end] == '>'
                                          : text.bytes[begin] == '[' ? text.bytes[end] == ']'
                                                                     : false);
        if (is_tag && hx_reply_parts_is_markup(parts, hx_text_slice(text, begin, end + 1)))
            return true;
    }
    return false;
}

/* ---- Text whose kind is known */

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
        parts->last_calls_begin = hx_is_blank(text.bytes[i]) ? parts->last_calls_begin : SIZE_MAX;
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
static hx_matching match_marker(const hx_reply_parts *parts, const char *marker)
{
    hx_text text = unsettled(parts), whole = hx_text_from(marker);
    if (!hx_text_starts(whole, text))
        return marker[0] == '\n' ? match_marker(parts, marker + 1) : HX_NO_MATCH;
    return text.size < whole.size ? HX_MATCH_BEGUN : HX_MATCH_WHOLE;
}

/* Passes the new byte if it is white space, or one of `others`, and nothing else has begun. */
static bool skip_space(hx_reply_parts *parts, const char *others)
{
    hx_text text = unsettled(parts);
    bool skips = text.size == 1 && text.bytes[0] && (hx_is_blank(text.bytes[0]) || strchr(others, text.bytes[0]));
    parts->settled_bytes += skips;
    return skips;
}

/* Releases held text until the rest could begin one of the markers, of which any may be NULL or empty. Gives the one
 * that is whole, or `count`. */
static hx_status seek(hx_reply_parts *parts, const char *const *markers, size_t count, size_t *found_out)
{
    for (*found_out = count;;) {
        bool has_begun = !parts->held.size;
        for (size_t i = 0; i < count; i++) {
            hx_matching found = markers[i] && *markers[i] ? match_marker(parts, markers[i]) : HX_NO_MATCH;
            has_begun |= found != HX_NO_MATCH;
            *found_out = found == HX_MATCH_WHOLE ? i : *found_out;
        }
        if (has_begun)
            return HX_OK;
        HX_TRY(hx_buffer_append(&parts->ready, parts->held.bytes, 1));
        hx_buffer_drop_front(&parts->held, 1);
    }
}

/* ---- Calls */

static bool may_quote_calls(const hx_reply_parts *parts)
{
    return parts->is_reasoning && !parts->calls_are_meant;
}

static hx_reply_place gap_place(const hx_reply_parts *parts)
{
    return may_quote_calls(parts) ? HX_IN_REASONING : HX_AT_GAP;
}

/* What is held stays so, as text in case no call follows; but a bare call's tag is never content. The call starts at
 * `begin`. */
static void begin_call(hx_reply_parts *parts, size_t begin, bool follows_call)
{
    const hx_call_syntax *syntax = parts->options.format.calls;
    parts->settled_bytes = begin;
    parts->follows_call = follows_call;
    parts->place = HX_IN_CALL;
    parts->reader.breaker = may_quote_calls(parts) ? tags_of(parts)->closing : NULL;
    hx_call_reader_start(&parts->reader, follows_call ? syntax->separator : syntax->opening);
}

static void begin_after_marker(hx_reply_parts *parts)
{
    if (has_bare_calls(parts) && !may_quote_calls(parts))
        parts->held.size = parts->settled_bytes;
    begin_call(parts, parts->held.size, false);
}

/* What is held is no call. In reasoning it is read again, since a string that never ends may hide </think>. */
static hx_status abandon_call(hx_reply_parts *parts, size_t plain_bytes)
{
    if (parts->follows_call)
        return go_back(parts, 0, gap_place(parts));
    if (!parts->is_reasoning)
        return go_back(parts, plain_bytes, HX_IN_CONTENT);
    parts->reread_bytes += parts->held.size;
    return go_back(parts, parts->settled_bytes, HX_IN_REASONING);
}

/* The first `size` bytes that are held are part of the calls. The others are read again, at `place`. */
static hx_status pass_calls(hx_reply_parts *parts, size_t size, hx_reply_place place)
{
    if (may_quote_calls(parts)) {
        parts->last_calls_begin = HX_MIN(parts->last_calls_begin, parts->undecided.size);
        HX_TRY(hx_buffer_append(&parts->undecided, parts->held.bytes, size));
    }
    hx_buffer_drop_front(&parts->held, size);
    return go_back(parts, 0, place);
}

static hx_status end_call(hx_reply_parts *parts, size_t size)
{
    HX_TRY(send_ready(parts));
    parts->mention.last_byte = '\n'; /* a call is no part of a sentence */
    if (!may_quote_calls(parts))
        HX_TRY(hx_call_reader_send(&parts->reader, &parts->options));
    return pass_calls(parts, size, HX_AFTER_CALL);
}

static hx_status in_call(hx_reply_parts *parts)
{
    hx_matching found;
    HX_TRY(hx_call_reader_advance(&parts->reader, unsettled(parts), &found));
    size_t size = parts->settled_bytes + hx_call_reader_size(&parts->reader);
    return found == HX_MATCH_WHOLE ? end_call(parts, size) : found == HX_NO_MATCH ? abandon_call(parts, size) : HX_OK;
}

static hx_status after_call(hx_reply_parts *parts)
{
    hx_text closing = hx_text_from(parts->options.format.calls->closing);
    size_t size = 0;
    hx_matching found = closing.size ? hx_match_loosely(closing, hx_text_of(&parts->held), &size) : HX_NO_MATCH;
    if (found != HX_NO_MATCH)
        return found == HX_MATCH_WHOLE ? pass_calls(parts, size, gap_place(parts)) : HX_OK;
    begin_call(parts, 0, true);
    return in_call(parts);
}

static hx_status at_gap(hx_reply_parts *parts)
{
    const hx_call_syntax *syntax = parts->options.format.calls;
    bool bare = has_bare_calls(parts);
    if (skip_space(parts, bare && parts->reader.call_count ? ";," : ""))
        return HX_OK;
    if (bare && match_marker(parts, *syntax->opening ? syntax->opening : "{") == HX_MATCH_WHOLE) {
        begin_call(parts, parts->settled_bytes, false);
        return in_call(parts);
    }
    const char *markers[] = {bare ? NULL : syntax->marker, syntax->tags[0], syntax->tags[1]};
    hx_matching found = HX_NO_MATCH;
    for (size_t i = 0; i < HX_COUNT(markers) && found == HX_NO_MATCH; i++)
        found = markers[i] ? match_marker(parts, markers[i]) : HX_NO_MATCH;
    if (found == HX_MATCH_WHOLE)
        begin_after_marker(parts);
    return found == HX_NO_MATCH ? go_back(parts, 0, text_place(parts)) : HX_OK;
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
    hx_matching found = skip_space(parts, "") ? HX_MATCH_BEGUN : match_marker(parts, tags_of(parts)->opening);
    if (found == HX_MATCH_WHOLE) {
        move_to(parts, HX_AT_REASONING_START);
        parts->is_reasoning = true;
        parts->may_be_reasoning = false;
    }
    if (found != HX_NO_MATCH)
        return HX_OK;
    parts->is_reasoning = parts->may_be_reasoning && parts->options.format.expects_reasoning;
    return go_back(parts, 0, parts->is_reasoning ? HX_IN_REASONING : content_start(parts));
}

/* Drops newlines, and the tag that has just come, or that ended the prompt, if the model repeats it. */
static hx_status after_tag(hx_reply_parts *parts, const char *tag, hx_reply_place next)
{
    bool is_newline = hx_text_is(hx_text_of(&parts->held), "\n");
    hx_matching found = is_newline ? HX_MATCH_WHOLE : skip_space(parts, "") ? HX_MATCH_BEGUN : match_marker(parts, tag);
    if (found == HX_MATCH_WHOLE)
        move_to(parts, parts->place);
    if (found != HX_NO_MATCH)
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
    size_t begin = parts->opening_begin, size = strlen(tags_of(parts)->opening);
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
    enum { OPENING, CLOSING, CALL, CALL_TAG, OTHER_CALL_TAG, ANSWER_OPENING, ANSWER_CLOSING, ENDING, MARKERS };
    const hx_reply_format *format = &parts->options.format;
    const char *markers[MARKERS] = {parts->may_be_reasoning && !parts->mention.has_opening ? format->reasoning->opening
                                                                                           : NULL,
                                    may_quote_calls(parts)    ? parts->closing_marker
                                    : parts->may_be_reasoning ? format->reasoning->closing
                                                              : NULL};
    if (format->calls && !(parts->is_reasoning && (format->is_constrained || parts->reread_bytes > MAX_REREAD_BYTES))) {
        markers[CALL] = parts->call_marker;
        markers[CALL_TAG] = format->calls->tags[0];
        markers[OTHER_CALL_TAG] = format->calls->tags[1];
    }
    if (!parts->is_reasoning) {
        markers[ANSWER_OPENING] = format->reasoning->answer_opening;
        markers[ANSWER_CLOSING] = format->reasoning->answer_closing;
        markers[ENDING] = format->reasoning->ending;
    }
    size_t found;
    HX_TRY(seek(parts, markers, MARKERS, &found));
    if (found >= CALL && found < ANSWER_OPENING)
        begin_after_marker(parts);
    else if (found >= ANSWER_OPENING && found < MARKERS)
        move_to(parts, HX_IN_CONTENT);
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
        return after_tag(parts, tags_of(parts)->opening, HX_IN_REASONING);
    case HX_AFTER_STRAY_TAG:
        return hx_text_is(unsettled(parts), " ") ? HX_OK : take_stray_tag(parts);
    case HX_AFTER_REASONING:
        return after_tag(parts, tags_of(parts)->closing, content_start(parts));
    case HX_AT_GAP:
        return at_gap(parts);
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
    if (tags_of(parts)->has_channels)
        return hx_reply_channels_add(&parts->channels, text);
    for (size_t i = 0; i < text.size; i++)
        HX_TRY(step(parts, text.bytes[i]));
    return send_ready(parts);
}

/* A call with all of its arguments counts even without its closing tags, which may have been a stop string. */
static hx_status release_held(hx_reply_parts *parts)
{
    while (parts->place == HX_IN_CALL || parts->place == HX_AFTER_CALL) {
        if (parts->place == HX_AFTER_CALL)
            HX_TRY(pass_calls(parts, parts->held.size, gap_place(parts)));
        else if (hx_call_reader_is_usable(&parts->reader))
            HX_TRY(end_call(parts, parts->held.size));
        else
            HX_TRY(abandon_call(parts, parts->held.size));
    }
    if (parts->place == HX_AFTER_STRAY_TAG)
        HX_TRY(take_stray_tag(parts));
    if (parts->place == HX_AT_GAP && parts->reader.call_count && parts->settled_bytes == parts->held.size)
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
    if (tags_of(parts)->has_channels)
        return hx_reply_channels_end(&parts->channels);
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
