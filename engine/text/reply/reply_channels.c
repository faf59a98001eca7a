#include "engine/text/reply/reply_channels.h"

#include "base/arith.h"
#include "base/error.h"

#include <stdlib.h>

enum { MAX_HEADER_BYTES = 1024 };

static hx_status step(hx_reply_channels *channels, char byte);

static hx_status send_ready(hx_reply_channels *channels)
{
    hx_reply_event event = {.kind = channels->kind, .text = hx_text_of(&channels->ready)};
    channels->ready.size = 0;
    return event.text.size ? channels->options->on_event(channels->options->context, &event) : HX_OK;
}

/* What is held, from `first` on, is the start of an answer. */
static hx_status read_as_content(hx_reply_channels *channels, size_t first)
{
    hx_buffer held = channels->held;
    channels->held = (hx_buffer){0};
    channels->in_body = true;
    channels->kind = HX_REPLY_CONTENT;
    hx_status status = HX_OK;
    for (size_t i = first; i < held.size && status == HX_OK; i++)
        status = step(channels, ((const char *)held.bytes)[i]);
    free(held.bytes);
    return status;
}

/* The word that follows `key` in a header. Empty if there is none. */
static hx_text field_of(hx_text header, const char *key)
{
    const char *found = memmem(header.bytes, header.size, key, strlen(key));
    hx_text word = {found ? found + strlen(key) : "", 0};
    while (found && !hx_is_blank(word.bytes[word.size]) && word.bytes[word.size] != '<') /* a tag ends the header */
        word.size++;
    return word;
}

static hx_status begin_body(hx_reply_channels *channels)
{
    const hx_call_syntax *calls = channels->options->format.calls;
    hx_text header = hx_text_of(&channels->held), name = field_of(header, "to=");
    bool to_self = hx_text_is(name, "self"), to_user = hx_text_is(name, "user") || hx_text_is(name, "commentary");
    channels->held.size = 0;
    channels->in_body = channels->had_header = true;
    channels->follows_call = false;
    bool reasons = to_self || hx_text_is(field_of(header, "<|channel|>"), "analysis");
    channels->kind = reasons ? HX_REPLY_REASONING : HX_REPLY_CONTENT;
    if (!calls || !strstr(calls->call, HX_CHANNEL_BODY) || to_self || to_user || hx_text_is(name, "assistant"))
        return HX_OK;
    hx_text prefix = hx_text_from(strchr(calls->marker, '=') + 1);
    name = hx_text_slice(name, hx_text_starts(name, prefix) ? prefix.size : 0, name.size);
    if (!name.size || memchr(name.bytes, '\0', name.size))
        return HX_OK;
    channels->kind = HX_REPLY_CALL;
    return hx_call_reader_start_body(channels->reader, name);
}

/* A reply that starts with no header, as one that continues a message does, is an answer. */
static hx_status in_header(hx_reply_channels *channels)
{
    hx_text header = hx_text_of(&channels->held);
    size_t tag_size = strlen(HX_CHANNEL_BODY);
    if (header.size >= tag_size &&
        hx_text_is(hx_text_slice(header, header.size - tag_size, header.size), HX_CHANNEL_BODY))
        return begin_body(channels);
    bool may_be_header = channels->had_header || hx_match_loosely(hx_text_from("<|"), header, &(size_t){0}) ||
                         hx_match_loosely(hx_text_from("to="), header, &(size_t){0});
    if (may_be_header && header.size < MAX_HEADER_BYTES)
        return HX_OK;
    channels->in_body = true;
    channels->kind = HX_REPLY_CONTENT;
    channels->held.size = 0;
    return hx_buffer_append(&channels->ready, header.bytes, header.size);
}

static hx_status in_call(hx_reply_channels *channels)
{
    hx_matching found;
    HX_TRY(hx_call_reader_advance(channels->reader, hx_text_of(&channels->held), &found));
    if (found == HX_MATCH_BEGUN)
        return HX_OK;
    channels->follows_call = found == HX_MATCH_WHOLE;
    if (found == HX_MATCH_WHOLE)
        HX_TRY(hx_call_reader_send(channels->reader, channels->options));
    return read_as_content(channels, found == HX_MATCH_WHOLE ? hx_call_reader_size(channels->reader) : 0);
}

/* The last two also begin the next header, if the model left out the end. */
static hx_matching match_end(const hx_reply_channels *channels)
{
    static const char *const ENDS[] = {"<|end|>",    "<|eom|>",   "<|eot|>",    "<|call|>",
                                       "<|return|>", "<|start|>", "<|channel|>"};
    const hx_reply_format *format = &channels->options->format;
    hx_text held = hx_text_of(&channels->held);
    for (size_t i = 0; i < (format->is_constrained ? 1 : HX_COUNT(ENDS)); i++) {
        hx_text end = hx_text_from(format->is_constrained ? format->reasoning->closing : ENDS[i]);
        if (hx_text_starts(end, held))
            return held.size == end.size ? HX_MATCH_WHOLE : HX_MATCH_BEGUN;
    }
    return HX_NO_MATCH;
}

static hx_status in_text(hx_reply_channels *channels)
{
    hx_matching found;
    while ((found = match_end(channels)) == HX_NO_MATCH) {
        channels->follows_call &= hx_is_blank(*(const char *)channels->held.bytes);
        HX_TRY(hx_buffer_append(&channels->ready, channels->held.bytes, !channels->follows_call));
        hx_buffer_drop_front(&channels->held, 1);
    }
    if (found == HX_MATCH_BEGUN)
        return HX_OK;
    channels->in_body = false;
    channels->had_header = true;
    return send_ready(channels);
}

static hx_status step(hx_reply_channels *channels, char byte)
{
    HX_TRY(hx_buffer_append(&channels->held, &byte, 1));
    if (!channels->in_body)
        return in_header(channels);
    return channels->kind == HX_REPLY_CALL ? in_call(channels) : in_text(channels);
}

hx_status hx_reply_channels_add(hx_reply_channels *channels, hx_text text)
{
    for (size_t i = 0; i < text.size; i++)
        HX_TRY(step(channels, text.bytes[i]));
    return send_ready(channels);
}

hx_status hx_reply_channels_end(hx_reply_channels *channels)
{
    while (channels->in_body && channels->kind == HX_REPLY_CALL) {
        bool is_usable = hx_call_reader_is_usable(channels->reader);
        if (is_usable)
            HX_TRY(hx_call_reader_send(channels->reader, channels->options));
        HX_TRY(read_as_content(channels, is_usable ? channels->held.size : 0));
    }
    hx_text held = hx_text_of(&channels->held);
    bool is_header = !channels->in_body && (channels->had_header || (held.size && memchr(held.bytes, '|', held.size)));
    if (!is_header)
        HX_TRY(hx_buffer_append(&channels->ready, held.bytes, held.size));
    return send_ready(channels);
}
