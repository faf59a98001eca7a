#include "rpc/http_api/call/parts.h"

#include <stdlib.h>

static size_t last_index(const hx_api_parts *parts)
{
    return hx_api_part_count(parts) - 1;
}

static hx_api_part *last_part(const hx_api_parts *parts)
{
    return hx_api_part_at(parts, last_index(parts));
}

static hx_status close_part(hx_api_parts *parts)
{
    bool tells = parts->is_open && parts->stream;
    parts->is_open = false;
    return tells ? parts->stream->close(parts->context, last_part(parts), last_index(parts)) : HX_OK;
}

static hx_status open_part(hx_api_parts *parts, const hx_reply_event *event)
{
    HX_TRY(close_part(parts));
    HX_TRY(hx_buffer_append(&parts->list, &(hx_api_part){.kind = event->kind}, sizeof(hx_api_part)));
    hx_api_part *part = last_part(parts);
    if (event->kind == HX_REPLY_CALL) {
        parts->calls++;
        part->name = json_stringn(event->name.bytes, event->name.size);
        part->call_id = hx_api_call_id(event, parts->call_id_prefix);
        if (!part->name || !part->call_id)
            return HX_OUT_OF_MEMORY();
    }
    parts->is_open = true;
    return parts->stream ? parts->stream->open(parts->context, part, last_index(parts)) : HX_OK;
}

/* A stream cannot take back what it has sent. */
static hx_status turn_into_reasoning(hx_api_parts *parts)
{
    if (!parts->stream && parts->is_open && last_part(parts)->kind == HX_REPLY_CONTENT) {
        hx_api_part *part = last_part(parts);
        part->kind = HX_REPLY_REASONING;
        part->text.size -= hx_text_of(&part->text).bytes[part->text.size - 1] == '\n';
        parts->has_reasoned = true;
    }
    return close_part(parts);
}

static hx_status on_event(void *context, const hx_reply_event *event)
{
    hx_api_parts *parts = context;
    if (event->kind == HX_REPLY_WAS_REASONING)
        return turn_into_reasoning(parts);
    if (!parts->is_open || last_part(parts)->kind != event->kind)
        HX_TRY(open_part(parts, event));
    parts->has_reasoned |= event->kind == HX_REPLY_REASONING;
    HX_TRY(hx_buffer_append(&last_part(parts)->text, event->text.bytes, event->text.size));
    if (parts->stream)
        HX_TRY(parts->stream->add(parts->context, last_part(parts), last_index(parts), event->text));
    return event->kind == HX_REPLY_CALL ? close_part(parts) : HX_OK;
}

static void count_reasoning(hx_api_parts *parts)
{
    parts->reasoning_tokens = parts->has_reasoned ? parts->tokens : parts->reasoning_tokens;
    parts->has_reasoned = false;
}

static hx_status on_token(void *context, const hx_choice *choice, bool ends_text)
{
    (void)choice, (void)ends_text;
    hx_api_parts *parts = context;
    parts->tokens++;
    count_reasoning(parts);
    return HX_OK;
}

static hx_status on_start(void *context)
{
    hx_api_parts *parts = context;
    return parts->stream ? parts->stream->start(parts->context) : HX_OK;
}

hx_status hx_api_parts_generate(hx_api_call *call, hx_api_turn *turn, hx_api_parts *parts)
{
    turn->generation.on_start = on_start;
    turn->generation.on_event = on_event;
    turn->generation.on_token = on_token;
    turn->generation.context = parts;
    HX_TRY(hx_inference_generate(&call->caller, &turn->prompt, &turn->generation, 1, &parts->ending));
    parts->has_ended = true;
    count_reasoning(parts);
    return close_part(parts);
}

json_t *hx_api_part_text(const hx_api_part *part)
{
    return json_stringn(part->text.size ? part->text.bytes : "", part->text.size);
}

void hx_api_parts_free(hx_api_parts *parts)
{
    for (size_t i = 0; i < hx_api_part_count(parts); i++) {
        hx_api_part *part = hx_api_part_at(parts, i);
        free(part->text.bytes);
        json_decref(part->name);
        json_decref(part->call_id);
    }
    free(parts->list.bytes);
}
