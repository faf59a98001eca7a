/* A token's bytes pass through: whole characters, stop strings, and the parts of a reply. */
#include "engine/reply.h"

#include "base/error.h"
#include "engine/reply_parts.h"
#include "engine/stop_strings.h"

#include <stdlib.h>

struct hx_reply {
    const hx_tokenizer *tokenizer;
    hx_buffer unfinished; /* between tokens, the start of a character */
    hx_buffer characters;
    hx_stop_strings stops;
    hx_reply_parts parts;
};

hx_status hx_reply_open(const hx_reply_options *options, hx_reply **reply_out)
{
    hx_reply *reply = calloc(1, sizeof *reply);
    if (!reply)
        return HX_OUT_OF_MEMORY();
    reply->tokenizer = options->tokenizer;
    hx_reply_parts_init(&reply->parts, options);
    hx_status status = HX_OK;
    for (size_t i = 0; i < options->stop_count && status == HX_OK; i++) {
        hx_text stop = options->stops[i];
        if (hx_utf8_valid_bytes(stop) < stop.size)
            status = HX_FAIL(HX_INVALID, "stop[%zu] is not UTF-8; convert it", i);
        else if (stop.size)
            status = hx_stop_strings_add(&reply->stops, stop);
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
    hx_stop_strings_free(&reply->stops);
    free(reply->characters.bytes);
    free(reply->unfinished.bytes);
    free(reply);
}

static hx_status pass(hx_reply *reply, hx_text piece, bool last)
{
    HX_TRY(hx_buffer_append(&reply->unfinished, piece.bytes, piece.size));
    hx_text text = hx_text_of(&reply->unfinished);
    text.size -= last ? 0 : hx_utf8_unfinished_bytes(text);
    reply->characters.size = 0;
    HX_TRY(hx_utf8_repair(text, &reply->characters));
    hx_buffer_drop_front(&reply->unfinished, text.size);
    HX_TRY(hx_stop_strings_pass(&reply->stops, hx_text_of(&reply->characters), last, &text));
    return hx_reply_parts_add(&reply->parts, text, last);
}

hx_status hx_reply_add(hx_reply *reply, uint32_t token, bool *stopped_out)
{
    hx_text piece;
    piece.bytes = hx_tokenizer_special(reply->tokenizer, token, &piece.size);
    if (!hx_reply_parts_is_marker(&reply->parts, piece))
        piece.bytes = hx_tokenizer_piece(reply->tokenizer, token, &piece.size);
    HX_TRY(pass(reply, piece, false));
    *stopped_out = reply->stops.met;
    return HX_OK;
}

hx_status hx_reply_end(hx_reply *reply)
{
    return pass(reply, hx_text_from(""), true);
}
