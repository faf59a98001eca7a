/* A token's bytes pass through: whole characters, the stop strings that name a tag, the parts of a reply, and for its
 * content the other stop strings. */
#include "engine/text/reply/reply.h"

#include "base/error.h"
#include "engine/text/reply/reply_parts.h"
#include "engine/text/reply/stop_strings.h"

#include <stdlib.h>

/* How far a reply runs past a stop string in text that may be reasoning, to see whether a </think> comes. */
enum { MAX_LOOKAHEAD_TOKENS = 4096 };

struct hx_reply {
    hx_reply_options options;
    hx_buffer unfinished; /* between tokens, the start of a character */
    hx_buffer characters;
    hx_stop_strings tag_stops, content_stops;
    hx_stop_strings tentative_stops; /* the content's, in text that is not yet sorted */
    size_t lookahead_tokens;
    bool has_begun;
    hx_text stop_token; /* the spelling of a special token that was a stop string */
    hx_reply_parts parts;
};

static hx_status send_content(hx_reply *reply, hx_text text, bool last)
{
    hx_reply_event event = {.kind = HX_REPLY_CONTENT};
    HX_TRY(hx_stop_strings_pass(&reply->content_stops, text, last, &event.text));
    return event.text.size ? reply->options.on_event(reply->options.context, &event) : HX_OK;
}

static hx_status take_part(void *context, const hx_reply_event *event)
{
    hx_reply *reply = context;
    if (event->kind == HX_REPLY_CONTENT)
        return send_content(reply, event->text, false);
    HX_TRY(send_content(reply, hx_text_from(""), true));
    return reply->content_stops.met ? HX_OK : reply->options.on_event(reply->options.context, event);
}

static hx_status add_stop(hx_reply *reply, hx_text stop)
{
    if (hx_reply_parts_has_marker(&reply->parts, stop))
        return hx_stop_strings_add(&reply->tag_stops, stop);
    HX_TRY(hx_stop_strings_add(&reply->content_stops, stop));
    return reply->parts.may_be_reasoning ? hx_stop_strings_add(&reply->tentative_stops, stop) : HX_OK;
}

hx_status hx_reply_open(const hx_reply_options *options, hx_reply **reply_out)
{
    hx_reply *reply = calloc(1, sizeof *reply);
    if (!reply)
        return HX_OUT_OF_MEMORY();
    reply->options = *options;
    hx_reply_parts_init(&reply->parts,
                        &(hx_reply_options){.format = options->format, .on_event = take_part, .context = reply});
    hx_status status = HX_OK;
    for (size_t i = 0; i < options->stop_count && status == HX_OK; i++) {
        hx_text stop = options->stops[i];
        if (hx_utf8_valid_bytes(stop) < stop.size)
            status = HX_FAIL(HX_INVALID, "stop[%zu] is not UTF-8; convert it", i);
        else if (stop.size)
            status = add_stop(reply, stop);
    }
    if (status == HX_OK)
        *reply_out = reply;
    else
        hx_reply_close(reply);
    return status;
}

void hx_reply_close(hx_reply *reply)
{
    if (!reply)
        return;
    hx_reply_parts_free(&reply->parts);
    hx_stop_strings_free(&reply->tentative_stops);
    hx_stop_strings_free(&reply->content_stops);
    hx_stop_strings_free(&reply->tag_stops);
    free(reply->characters.bytes);
    free(reply->unfinished.bytes);
    free(reply);
}

static hx_status bound_lookahead(hx_reply *reply, hx_text text)
{
    HX_TRY(hx_stop_strings_pass(&reply->tentative_stops, text, false, &text));
    reply->lookahead_tokens += reply->tentative_stops.met && hx_reply_parts_is_tentative(&reply->parts);
    return reply->lookahead_tokens > MAX_LOOKAHEAD_TOKENS ? hx_reply_parts_settle(&reply->parts) : HX_OK;
}

static hx_status pass(hx_reply *reply, hx_text piece, bool last)
{
    HX_TRY(hx_buffer_append(&reply->unfinished, piece.bytes, piece.size));
    hx_text text = hx_text_of(&reply->unfinished);
    text.size -= last ? 0 : hx_utf8_unfinished_bytes(text);
    reply->characters.size = 0;
    HX_TRY(hx_utf8_repair(text, &reply->characters));
    hx_buffer_drop_front(&reply->unfinished, text.size);
    HX_TRY(hx_stop_strings_pass(&reply->tag_stops, hx_text_of(&reply->characters), last, &text));
    HX_TRY(hx_reply_parts_add(&reply->parts, text));
    return reply->parts.may_be_reasoning ? bound_lookahead(reply, text) : HX_OK;
}

bool hx_reply_met_stop(const hx_reply *reply)
{
    return reply->tag_stops.met || reply->content_stops.met;
}

hx_text hx_reply_stop_string(const hx_reply *reply)
{
    return reply->content_stops.met ? reply->content_stops.met_string
           : reply->tag_stops.met   ? reply->tag_stops.met_string
                                    : reply->stop_token;
}

hx_status hx_reply_add(hx_reply *reply, uint32_t token, bool *stopped_out)
{
    const hx_tokenizer *tokenizer = reply->options.tokenizer;
    hx_text piece;
    piece.bytes = hx_tokenizer_special(tokenizer, token, &piece.size);
    *stopped_out = hx_stop_strings_has(&reply->content_stops, piece);
    if (*stopped_out) {
        reply->stop_token = piece;
        return HX_OK;
    }
    if (!piece.size || !(reply->options.shows_special_tokens || hx_reply_parts_is_markup(&reply->parts, piece)))
        piece.bytes = hx_tokenizer_piece(tokenizer, token, &piece.size);
    bool is_first = piece.size && !reply->has_begun;
    reply->has_begun |= is_first;
    if (is_first && reply->options.format.starts_text && hx_tokenizer_strips_first_space(tokenizer))
        piece = hx_text_slice(piece, *piece.bytes == ' ', piece.size);
    HX_TRY(pass(reply, piece, false));
    *stopped_out = hx_reply_met_stop(reply);
    return HX_OK;
}

hx_status hx_reply_end(hx_reply *reply, bool cut_short)
{
    HX_TRY(pass(reply, hx_text_from(""), true));
    HX_TRY(hx_reply_parts_end(&reply->parts, cut_short));
    return send_content(reply, hx_text_from(""), true);
}
