#include "engine/text/reply/call_reader.h"

#include "base/arith.h"
#include "base/error.h"
#include "engine/text/reply/call_object.h"
#include "engine/text/reply/call_values.h"

#include <ctype.h>
#include <stdlib.h>

/* Tags and words are matched from their start at each new byte, so their length needs a bound. */
enum { MAX_BLANKS = 256, MAX_WORD_BYTES = 256, MAX_ID_BYTES = 64, MAX_USED_ID_BYTES = 1 << 14 };

hx_matching hx_match_loosely(hx_text literal, hx_text text, size_t *offset)
{
    size_t place = *offset, blanks = 0;
    for (size_t i = 0; i < literal.size; i++) {
        if (hx_is_blank(literal.bytes[i]))
            continue;
        for (; place < text.size && hx_is_blank(text.bytes[place]); place++)
            if (++blanks > MAX_BLANKS)
                return HX_NO_MATCH;
        if (place == text.size)
            return HX_MATCH_BEGUN;
        if (text.bytes[place++] != literal.bytes[i])
            return HX_NO_MATCH;
    }
    *offset = place;
    return HX_MATCH_WHOLE;
}

/* ---- Parts of patterns */

static hx_text literal_at(const char *pattern)
{
    size_t size = 0;
    while (pattern[size] && !hx_is_slot(pattern[size]))
        size++;
    return (hx_text){pattern, size};
}

static hx_text first_tag_at(const char *pattern)
{
    hx_text literal = literal_at(pattern);
    size_t size = strcspn(pattern, ">") + 1;
    return *pattern == '<' ? hx_text_slice(literal, 0, HX_MIN(size, literal.size)) : hx_text_slice(literal, 0, 1);
}

static char first_mark_at(const char *pattern)
{
    while (hx_is_blank(*pattern))
        pattern++;
    return *pattern;
}

/* Whether any text is left then. */
static bool skip_blanks(hx_call_cursor *cursor, hx_text text)
{
    while (cursor->offset < text.size && hx_is_blank(text.bytes[cursor->offset]))
        cursor->offset++;
    return cursor->offset < text.size;
}

static hx_status set_text(hx_buffer *buffer, hx_text text)
{
    buffer->size = 0;
    return hx_buffer_append(buffer, text.bytes, text.size);
}

/* ---- Names, keys and the like */

static hx_matching find_word(hx_call_reader *reader, hx_text text, hx_text *word_out)
{
    hx_call_cursor *cursor = &reader->cursor;
    bool is_free = *cursor->pattern == HX_SLOT_KEY && reader->format->calls->values == HX_VALUES_RAW;
    char next = first_mark_at(cursor->pattern + 1);
    skip_blanks(cursor, text);
    for (size_t end = cursor->offset; end < text.size; end++) {
        unsigned char byte = (unsigned char)text.bytes[end];
        bool belongs = byte >= ' ' && (is_free || isalnum(byte) || byte >= 0x80 || strchr("_-./:$@", byte));
        if (belongs && text.bytes[end] != next && end - cursor->offset < MAX_WORD_BYTES)
            continue;
        *word_out = hx_text_slice(text, cursor->offset, end);
        return word_out->size && word_out->size < MAX_WORD_BYTES ? HX_MATCH_WHOLE : HX_NO_MATCH;
    }
    return HX_MATCH_BEGUN;
}

static hx_status take_word(hx_call_reader *reader, hx_text word)
{
    hx_call_cursor *cursor = &reader->cursor;
    char slot = *cursor->pattern++;
    size_t begin = cursor->offset;
    cursor->offset += word.size;
    if (slot == HX_SLOT_NAME || slot == HX_SLOT_ID)
        return set_text(slot == HX_SLOT_NAME ? &reader->name : &reader->id, word);
    if (slot == HX_SLOT_NUMBER && reader->format->calls->ids == HX_IDS_NAME_AND_NUMBER) {
        HX_TRY(set_text(&reader->id, hx_text_from(HX_ID_PREFIX)));
        HX_TRY(hx_buffer_append(&reader->id, reader->name.bytes, reader->name.size));
        HX_TRY(hx_buffer_append(&reader->id, ":", 1));
        return hx_buffer_append(&reader->id, word.bytes, word.size);
    }
    if (slot == HX_SLOT_KEY) {
        cursor->key_begin = begin;
        cursor->key_end = cursor->offset;
    } else if (slot != HX_SLOT_NUMBER) {
        cursor->types = hx_text_is(word, slot == HX_SLOT_TYPE ? "string" : "true") ? HX_ONLY_STRING : HX_NOT_STRING;
    }
    return HX_OK;
}

/* ---- The end of a value */

static bool has_just_read(const hx_call_cursor *cursor, hx_text text, const char *tag)
{
    size_t size = strlen(tag);
    return cursor->searched - cursor->offset >= size && !memcmp(text.bytes + cursor->searched - size, tag, size);
}

static bool scan_string_byte(hx_call_reader *reader, hx_text text, hx_value_style style)
{
    hx_call_cursor *cursor = &reader->cursor;
    char byte = text.bytes[cursor->searched - 1];
    if (style == HX_VALUES_GEMMA) {
        cursor->quote = has_just_read(cursor, text, HX_GEMMA_QUOTE) ? '\0' : '"';
        return true;
    }
    if (!cursor->escaped && byte == cursor->quote)
        cursor->quote = '\0';
    cursor->escaped = !cursor->escaped && byte == '\\';
    if (!cursor->quote && !cursor->has_key) {
        cursor->has_key = true;
        if (*cursor->pattern == HX_SLOT_OBJECT && !*reader->format->calls->marker)
            return hx_call_object_has_key(hx_text_slice(text, cursor->first_key, cursor->searched - 1));
    }
    return style != HX_VALUES_JSON || (unsigned char)byte >= ' ';
}

/* A JSON object ends with its brace, and a literal before the comma or bracket that follows it. */
static hx_matching scan_byte(hx_call_reader *reader, hx_text text, hx_value_style style)
{
    hx_call_cursor *cursor = &reader->cursor;
    unsigned char byte = (unsigned char)text.bytes[cursor->searched++];
    bool is_json = style == HX_VALUES_JSON;
    if (cursor->quote)
        return scan_string_byte(reader, text, style) ? HX_MATCH_BEGUN : HX_NO_MATCH;
    if (!byte || (is_json && !cursor->depth && byte != '{'))
        return HX_NO_MATCH;
    if (!cursor->depth && strchr(",]})", byte)) {
        cursor->searched--;
        return HX_MATCH_WHOLE;
    }
    if (style == HX_VALUES_GEMMA ? has_just_read(cursor, text, HX_GEMMA_QUOTE)
                                 : byte == '"' || (byte == '\'' && !is_json)) {
        cursor->quote = (char)byte;
        cursor->first_key = cursor->searched;
    } else if (strchr(is_json ? "{[" : "{[(", byte)) {
        cursor->depth++;
    } else if (strchr(is_json ? "}]" : "}])", byte)) {
        return --cursor->depth || !is_json ? HX_MATCH_BEGUN : HX_MATCH_WHOLE;
    } else if (style != HX_VALUES_GEMMA && !isalnum(byte) && !isspace(byte) && !strchr(":,.+-", byte)) {
        return HX_NO_MATCH;
    }
    return HX_MATCH_BEGUN;
}

static hx_matching find_bracketed(hx_call_reader *reader, hx_text text, hx_value_style style, hx_text *value_out)
{
    hx_call_cursor *cursor = &reader->cursor;
    if (!cursor->searched && !skip_blanks(cursor, text))
        return HX_MATCH_BEGUN;
    hx_matching found = HX_MATCH_BEGUN;
    cursor->searched = HX_MAX(cursor->searched, cursor->offset);
    while (found == HX_MATCH_BEGUN && cursor->searched < text.size)
        found = scan_byte(reader, text, style);
    *value_out = hx_text_slice(text, cursor->offset, cursor->searched);
    if (found != HX_MATCH_BEGUN)
        cursor->offset = cursor->searched - (found == HX_NO_MATCH);
    return found;
}

/* Either the end of the arguments or one more of them must come at `offset`. */
static hx_matching match_what_follows(const hx_call_reader *reader, hx_text text, size_t offset)
{
    hx_matching end = hx_match_loosely(first_tag_at(reader->cursor.after_arguments), text, &(size_t){offset});
    hx_matching more = hx_match_loosely(literal_at(reader->format->calls->argument), text, &offset);
    return HX_MAX(end, more);
}

/* A closing tag that other text follows is part of the value, which may be a file that holds such tags. */
static hx_matching find_raw(hx_call_reader *reader, hx_text text, hx_text *value_out)
{
    hx_call_cursor *cursor = &reader->cursor;
    const char *closing = cursor->pattern + 1;
    char mark = first_mark_at(closing);
    for (cursor->searched = HX_MAX(cursor->searched, cursor->offset); cursor->searched < text.size;
         cursor->searched++) {
        size_t end = cursor->searched;
        if (reader->breaker && has_just_read(cursor, text, reader->breaker))
            return HX_NO_MATCH;
        hx_matching found = text.bytes[end] == mark ? hx_match_loosely(literal_at(closing), text, &end) : HX_NO_MATCH;
        found = found == HX_MATCH_WHOLE ? match_what_follows(reader, text, end) : found;
        if (found == HX_MATCH_BEGUN)
            return found;
        if (found == HX_NO_MATCH)
            continue;
        size_t begin = cursor->offset;
        end = cursor->offset = cursor->searched;
        begin += begin < end && cursor->pattern[-1] == '\n' && text.bytes[begin] == '\n';
        end -= begin < end && *closing == '\n' && text.bytes[end - 1] == '\n';
        *value_out = hx_text_slice(text, begin, end);
        return HX_MATCH_WHOLE;
    }
    return HX_MATCH_BEGUN;
}

/* ---- Arguments */

static unsigned types_of(const hx_call_reader *reader, hx_text key)
{
    const json_t *tools = reader->format->tools;
    for (size_t i = 0; !reader->cursor.types && i < json_array_size(tools); i++) {
        const json_t *function = hx_json_get(json_array_get(tools, i), "function");
        if (hx_text_equal(hx_json_string(hx_json_get(function, "name")), hx_text_of(&reader->name)))
            return hx_argument_types(hx_json_get(function, "parameters"), key);
    }
    return reader->cursor.types ? reader->cursor.types : HX_NOT_STRING;
}

static bool unwrap_cdata(hx_text *value)
{
    hx_text opening = hx_text_from("<![CDATA[");
    if (!hx_text_starts(*value, opening) || !hx_text_is(hx_text_slice(*value, value->size - 3, value->size), "]]>"))
        return false;
    *value = hx_text_slice(*value, opening.size, value->size - 3);
    return true;
}

static hx_status read_value(hx_call_reader *reader, hx_text text, hx_matching *match_out)
{
    hx_call_cursor *cursor = &reader->cursor;
    const hx_call_syntax *syntax = reader->format->calls;
    hx_text value, key = hx_text_slice(text, cursor->key_begin, cursor->key_end);
    bool is_raw = syntax->values == HX_VALUES_RAW, valid = true;
    *match_out = is_raw ? find_raw(reader, text, &value) : find_bracketed(reader, text, syntax->values, &value);
    if (*match_out != HX_MATCH_WHOLE)
        return HX_OK;
    HX_TRY(hx_buffer_append(&reader->arguments, ", ", reader->arguments.size > 1 ? 2 : 0));
    HX_TRY(hx_value_append_string(key, &reader->arguments));
    HX_TRY(hx_buffer_append(&reader->arguments, ": ", 2));
    unsigned types = syntax->has_cdata && unwrap_cdata(&value) ? HX_ONLY_STRING : types_of(reader, key);
    HX_TRY(is_raw ? hx_value_append_raw(value, types, &reader->arguments)
                  : hx_value_append_literal(value, syntax->values, &reader->arguments, &valid));
    *match_out = valid ? HX_MATCH_WHOLE : HX_NO_MATCH;
    cursor->searched = 0;
    cursor->types = 0;
    cursor->pattern++;
    return HX_OK;
}

/* Before the first argument, or after one. */
static hx_status choose_argument(hx_call_reader *reader, hx_text text, hx_matching *match_out)
{
    hx_call_cursor *cursor = &reader->cursor;
    const hx_call_syntax *syntax = reader->format->calls;
    hx_text end = first_tag_at(cursor->after_arguments);
    size_t offset = cursor->offset;
    hx_matching separated = hx_match_loosely(hx_text_from(syntax->argument_separator), text, &offset);
    *match_out = separated == HX_MATCH_BEGUN ? separated : hx_match_loosely(end, text, &offset);
    if (*match_out == HX_MATCH_BEGUN)
        return HX_OK;
    cursor->offset = offset;
    if (*match_out == HX_NO_MATCH) {
        cursor->pattern = syntax->argument;
        *match_out = HX_MATCH_WHOLE;
        return HX_OK;
    }
    cursor->pattern = cursor->after_arguments + end.size;
    cursor->after_arguments = NULL;
    cursor->has_arguments = true;
    return hx_buffer_append(&reader->arguments, "}", 1);
}

static hx_status read_json(hx_call_reader *reader, hx_text text, hx_matching *match_out)
{
    hx_call_cursor *cursor = &reader->cursor;
    hx_reply_event call = {0};
    *match_out = find_bracketed(reader, text, HX_VALUES_JSON, &call.text);
    if (*match_out != HX_MATCH_WHOLE)
        return HX_OK;
    bool is_call = *cursor->pattern++ == HX_SLOT_OBJECT;
    json_t *object = is_call ? hx_call_object_read(call.text, !*reader->format->calls->marker, &call)
                             : json_loadb(call.text.bytes, call.text.size, HX_MODEL_JSON, NULL);
    cursor->has_arguments = object;
    *match_out = object ? HX_MATCH_WHOLE : HX_NO_MATCH;
    hx_status status = object ? set_text(&reader->arguments, call.text) : HX_OK;
    if (status == HX_OK && object && is_call)
        status = set_text(&reader->name, call.name);
    if (status == HX_OK && object && is_call)
        status = set_text(&reader->id, call.id);
    json_decref(object);
    return status;
}

/* ---- Calls */

/* The next call's marker stands in for closing tags that the model left out. */
static hx_matching read_literal(hx_call_reader *reader, hx_text text, const char **pattern)
{
    hx_call_cursor *cursor = &reader->cursor;
    const char *marker = reader->format->calls->marker;
    hx_text literal = literal_at(*pattern);
    hx_matching found = hx_match_loosely(literal, text, &cursor->offset);
    if (found == HX_NO_MATCH && cursor->has_arguments && *marker)
        found = hx_match_loosely(hx_text_from(marker), text, &(size_t){cursor->offset});
    *pattern += found == HX_MATCH_WHOLE ? literal.size : 0;
    return found;
}

/* Matches the next literal or slot. */
static hx_status read_part(hx_call_reader *reader, hx_text text, hx_matching *match_out)
{
    hx_call_cursor *cursor = &reader->cursor;
    char slot = *cursor->pattern;
    hx_text word;
    if (*cursor->lead || (slot && !hx_is_slot(slot))) {
        *match_out = read_literal(reader, text, *cursor->lead ? &cursor->lead : &cursor->pattern);
        return HX_OK;
    }
    if (!slot)
        return choose_argument(reader, text, match_out);
    if (slot == HX_SLOT_OBJECT || (slot == HX_SLOT_ARGUMENTS && reader->format->calls->values == HX_VALUES_JSON))
        return read_json(reader, text, match_out);
    if (slot == HX_SLOT_VALUE)
        return read_value(reader, text, match_out);
    if (slot == HX_SLOT_ARGUMENTS) {
        cursor->after_arguments = cursor->pattern + 1;
        cursor->pattern = "";
        return set_text(&reader->arguments, hx_text_from("{"));
    }
    *match_out = find_word(reader, text, &word);
    return *match_out == HX_MATCH_WHOLE ? take_word(reader, word) : HX_OK;
}

static void use_pattern(hx_call_reader *reader, const char *pattern, const char *next_pattern)
{
    reader->cursor = (hx_call_cursor){.lead = reader->lead, .pattern = pattern};
    reader->next_pattern = next_pattern;
    reader->id.size = 0;
}

void hx_call_reader_start(hx_call_reader *reader, const char *lead)
{
    const hx_call_syntax *syntax = reader->format->calls;
    reader->lead = lead;
    reader->reached = 0;
    bool has_both = syntax->also && !strchr(syntax->also, HX_SLOT_OBJECT); /* an object covers all that `call` does */
    use_pattern(reader, syntax->also ? syntax->also : syntax->call, has_both ? syntax->call : NULL);
}

hx_status hx_call_reader_start_body(hx_call_reader *reader, hx_text name)
{
    hx_call_reader_start(reader, "");
    reader->breaker = HX_CHANNEL_BODY;
    use_pattern(reader, strstr(reader->format->calls->call, HX_CHANNEL_BODY) + strlen(HX_CHANNEL_BODY), NULL);
    return set_text(&reader->name, name);
}

hx_status hx_call_reader_advance(hx_call_reader *reader, hx_text text, hx_matching *match_out)
{
    hx_call_cursor *cursor = &reader->cursor;
    for (*match_out = HX_MATCH_WHOLE; *match_out == HX_MATCH_WHOLE && (*cursor->pattern || cursor->after_arguments);) {
        HX_TRY(read_part(reader, text, match_out));
        if (*match_out == HX_NO_MATCH && reader->next_pattern) {
            reader->reached = cursor->offset;
            use_pattern(reader, reader->next_pattern, NULL);
            *match_out = HX_MATCH_WHOLE;
        }
    }
    return HX_OK;
}

size_t hx_call_reader_size(const hx_call_reader *reader)
{
    return reader->cursor.has_arguments ? reader->cursor.offset : HX_MAX(reader->cursor.offset, reader->reached);
}

hx_status hx_call_reader_send(hx_call_reader *reader, const hx_reply_options *options)
{
    hx_text id = hx_text_of(&reader->id), used = hx_text_of(&reader->used_ids);
    bool keeps_id = id.size && id.size <= MAX_ID_BYTES + reader->name.size && used.size < MAX_USED_ID_BYTES &&
                    !memchr(id.bytes, '\0', id.size) &&
                    !(used.size && memmem(used.bytes, used.size, id.bytes, id.size));
    if (keeps_id)
        HX_TRY(hx_buffer_append(&reader->used_ids, id.bytes, id.size));
    hx_reply_event call = {.kind = HX_REPLY_CALL,
                           .text = hx_text_of(&reader->arguments),
                           .name = hx_text_of(&reader->name),
                           .call_index = reader->call_count++,
                           .id = keeps_id ? id : hx_text_from("")};
    return options->on_event(options->context, &call);
}

void hx_call_reader_free(hx_call_reader *reader)
{
    free(reader->used_ids.bytes);
    free(reader->arguments.bytes);
    free(reader->id.bytes);
    free(reader->name.bytes);
}
