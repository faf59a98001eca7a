#include "base/options/config_file.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/file.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

#define MAX_FILE_BYTES HX_MIB

/* Events, not libyaml's document loader: they let nesting be refused before it costs anything. */
typedef struct reader {
    yaml_parser_t parser;
    const char *bytes;
    size_t line; /* of what was read last */
} reader;

static hx_status next_event(reader *in, yaml_event_t *event_out)
{
    if (yaml_parser_parse(&in->parser, event_out)) {
        in->line = event_out->start_mark.line + 1;
        return HX_OK;
    }
    in->line = in->parser.problem_mark.line + 1;
    if (in->parser.error == YAML_READER_ERROR) /* which gives an offset and no line */
        for (size_t i = 0; i < in->parser.problem_offset; i++)
            in->line += in->bytes[i] == '\n';
    return HX_FAIL(HX_INVALID, "not valid YAML: %s", in->parser.problem ? in->parser.problem : "out of memory");
}

static const char *text_of(const yaml_event_t *scalar)
{
    return (const char *)scalar->data.scalar.value;
}

static bool is_text(const yaml_event_t *event)
{
    return event->type == YAML_SCALAR_EVENT && strlen(text_of(event)) == event->data.scalar.length;
}

static bool is_null(const yaml_event_t *event)
{
    return is_text(event) && event->data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
           (!*text_of(event) || !strcmp(text_of(event), "~") || !strcasecmp(text_of(event), "null"));
}

static hx_status visit_value(const char *key, const yaml_event_t *value, size_t item, hx_config_visitor *visit,
                             void *context)
{
    if (is_null(value) || value->type == YAML_SEQUENCE_END_EVENT)
        return HX_FAIL(HX_INVALID, "'%s' has no value; give one or remove the line", key);
    if (!is_text(value))
        return HX_FAIL(HX_INVALID, "'%s' must have one plain value, not a map, an alias or a list in a list", key);
    return visit(context, key, text_of(value), item);
}

static hx_status read_values(reader *in, const yaml_event_t *key, hx_config_visitor *visit, void *context)
{
    size_t key_line = in->line, item = 0;
    hx_status status = HX_OK;
    for (bool more = true; more && status == HX_OK;) {
        yaml_event_t value;
        HX_TRY(next_event(in, &value));
        in->line = key_line;
        if (!item && value.type == YAML_SEQUENCE_START_EVENT) {
            item = 1;
        } else if (item > 1 && value.type == YAML_SEQUENCE_END_EVENT) {
            more = false;
        } else {
            status = visit_value(text_of(key), &value, item, visit, context);
            more = item++ > 0;
        }
        yaml_event_delete(&value);
    }
    return status;
}

/* `seen` has a bit for each of the map's keys. */
static hx_status check_key(const hx_config_map *map, const char *key, uint64_t *seen)
{
    uint64_t bit = 1;
    for (const char *known = map->keys; *known; bit <<= 1) {
        size_t length = strcspn(known, ",");
        if (length == strlen(key) && !strncmp(known, key, length)) {
            if (*seen & bit)
                return HX_FAIL(HX_INVALID, "'%s' is set twice; keep one, or start a new entry with a dash", key);
            *seen |= bit;
            return HX_OK;
        }
        known += length + strspn(known + length, ", ");
    }
    return HX_FAIL(HX_INVALID, "unknown key; here the keys are: %s", map->keys);
}

static hx_status next_type(reader *in, yaml_event_type_t *type_out)
{
    yaml_event_t event;
    HX_TRY(next_event(in, &event));
    *type_out = event.type;
    yaml_event_delete(&event);
    return HX_OK;
}

static hx_status read_map(reader *in, const hx_config_map *map, void *context);

/* The recursion is as deep as the kinds of map are nested, whatever the file holds. */
static hx_status read_listed_maps(reader *in, const hx_config_map *map, void *context)
{
    yaml_event_type_t type;
    HX_TRY(next_type(in, &type));
    for (bool in_list = type == YAML_SEQUENCE_START_EVENT; in_list;) {
        HX_TRY(next_type(in, &type));
        if (type == YAML_SEQUENCE_END_EVENT)
            return HX_OK;
        if (type != YAML_MAPPING_START_EVENT)
            break;
        size_t first_line = in->line;
        HX_TRY(read_map(in, map->listed, context));
        in->line = first_line;
        HX_TRY(map->listed->end(context));
    }
    const char *keys = map->listed->keys;
    return HX_FAIL(HX_INVALID, "'%s' must be a list of entries like '- KEY: VALUE'%s%s", map->list_key,
                   keys ? ", whose keys are: " : "", keys ? keys : "");
}

static hx_status read_entry(reader *in, const yaml_event_t *key, const hx_config_map *map, uint64_t *seen,
                            void *context)
{
    if (!is_text(key))
        return HX_FAIL(HX_INVALID, "a key must be an option's name");
    if (map->keys)
        HX_TRY(check_key(map, text_of(key), seen));
    if (map->list_key && !strcmp(text_of(key), map->list_key))
        return read_listed_maps(in, map, context);
    return read_values(in, key, map->visit, context);
}

/* From just after its start. */
static hx_status read_map(reader *in, const hx_config_map *map, void *context)
{
    hx_status status = HX_OK;
    uint64_t seen = 0;
    for (bool ended = false; status == HX_OK && !ended;) {
        yaml_event_t key;
        HX_TRY(next_event(in, &key));
        ended = key.type == YAML_MAPPING_END_EVENT;
        if (!ended)
            status = read_entry(in, &key, map, &seen, context);
        yaml_event_delete(&key);
    }
    return status;
}

static hx_status read_stream(reader *in, const hx_config_map *map, void *context)
{
    hx_status status = HX_OK;
    for (bool ended = false; status == HX_OK && !ended;) {
        yaml_event_t event;
        HX_TRY(next_event(in, &event));
        ended = event.type == YAML_STREAM_END_EVENT;
        if (event.type == YAML_MAPPING_START_EVENT)
            status = read_map(in, map, context);
        else if (event.type == YAML_SEQUENCE_START_EVENT || (event.type == YAML_SCALAR_EVENT && !is_null(&event)))
            status = map->list_key
                         ? HX_FAIL(HX_INVALID, "expected the line '%s:'", map->list_key)
                         : HX_FAIL(HX_INVALID, "expected lines like 'dram: 8GiB', with a space after the colon");
        yaml_event_delete(&event);
    }
    return status;
}

/* Pasted from a web page, it looks like a space, and so makes any message about that line a riddle. */
static bool has_no_break_space(const char *text, size_t line)
{
    for (; line > 1 && strchr(text, '\n'); line--)
        text = strchr(text, '\n') + 1;
    return memmem(text, strcspn(text, "\n"), "\xc2\xa0", 2) != NULL;
}

hx_status hx_config_bytes_read(const char *name, const char *bytes, size_t size, const hx_config_map *map,
                               void *context)
{
    reader in = {.bytes = bytes};
    if (!yaml_parser_initialize(&in.parser))
        return HX_OUT_OF_MEMORY();
    yaml_parser_set_input_string(&in.parser, (const unsigned char *)bytes, size);
    hx_status status = read_stream(&in, map, context);
    yaml_parser_delete(&in.parser);
    const char *hint = has_no_break_space(bytes, in.line) ? " (that line has a no-break space; retype it)" : "";
    return status == HX_OK ? HX_OK : HX_FAIL(status, "%s line %zu: %s%s", name, in.line, hx_last_error(), hint);
}

hx_status hx_config_text_read(const char *name, const char *text, hx_config_visitor *visit, void *context)
{
    return hx_config_bytes_read(name, text, strlen(text), &(hx_config_map){.visit = visit}, context);
}

hx_status hx_config_file_read(const char *path, hx_config_visitor *visit, void *context)
{
    return hx_config_file_read_map(path, &(hx_config_map){.visit = visit}, context);
}

hx_status hx_config_file_read_map(const char *path, const hx_config_map *map, void *context)
{
    char *bytes;
    size_t size;
    HX_TRY(hx_file_read(path, MAX_FILE_BYTES, &bytes, &size));
    hx_status status = hx_config_bytes_read(path, bytes, size, map, context);
    free(bytes);
    return status;
}
