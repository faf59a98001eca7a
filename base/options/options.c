#include "base/options/options.h"

#include "base/arith.h"
#include "base/dtype.h"
#include "base/error.h"
#include "base/options/config_file.h"
#include "base/size.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

typedef struct parser {
    hx_options *options;
    bool accepted[HX_OPTION_COUNT];
    bool in_file[HX_OPTION_COUNT];
} parser;

/* ---- Values */

static hx_status parse_switch(const char *text, uint64_t *number_out)
{
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on", "0", "1"};
    for (size_t i = 0; i < HX_COUNT(words); i++) {
        if (!strcasecmp(text, words[i])) {
            *number_out = i % 2;
            return HX_OK;
        }
    }
    return HX_FAIL(HX_INVALID, "'%s' is neither true nor false", text);
}

static hx_status parse_count(const hx_option_spec *spec, const char *text, uint64_t *number_out)
{
    char *end;
    uint64_t number = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || number < spec->least || number > spec->most)
        return HX_FAIL(HX_INVALID, "'%s' is not a whole number from %u to %u", text, spec->least, spec->most);
    *number_out = number;
    return HX_OK;
}

static hx_status parse_duration(const char *text, uint64_t *ms_out)
{
    static const struct {
        const char *name;
        double ms;
    } units[] = {{"", 1e3}, {"ms", 1}, {"s", 1e3}, {"m", 60e3}, {"h", 3600e3}, {"d", 86400e3}};
    const char *number_end = text + strspn(text, "0123456789."), *unit = number_end + strspn(number_end, " ");
    char *parsed_end;
    double number = strtod(text, &parsed_end);
    for (size_t i = 0; number_end != text && parsed_end == number_end && i < HX_COUNT(units); i++) {
        double ms = number * units[i].ms;
        /* Case matters, as 6M may be meant as months. Nothing may round to 0, which often means for ever. */
        if (strcmp(unit, units[i].name) != 0 || (ms > 0 && ms < 1))
            continue;
        if (ms >= 0x1p62)
            return HX_FAIL(HX_INVALID, "'%s' is too long a duration", text);
        *ms_out = (uint64_t)ms;
        return HX_OK;
    }
    return HX_FAIL(HX_INVALID, "'%s' is not a duration; write it like 90, 90s, 15m, 2h or 7d", text);
}

static hx_status parse_choice(const char *choices, const char *text, uint64_t *number_out)
{
    const char *word = choices;
    for (uint64_t place = 0; *word; place++) {
        size_t length = strcspn(word, "|");
        if (length == strlen(text) && !strncasecmp(word, text, length)) {
            *number_out = place;
            return HX_OK;
        }
        word += length + (word[length] == '|');
    }
    return HX_FAIL(HX_INVALID, "'%s' is not one of %s", text, choices);
}

static hx_status parse_value(const hx_option_spec *spec, const char *text, uint64_t *number_out)
{
    hx_dtype dtype;
    switch (spec->type) {
    case HX_TYPE_PATH:
    case HX_TYPE_PATHS:
        return *text ? HX_OK : HX_FAIL(HX_INVALID, "the value is empty; give %s", spec->placeholder);
    case HX_TYPE_SWITCH:
        return parse_switch(text, number_out);
    case HX_TYPE_COUNT:
        return parse_count(spec, text, number_out);
    case HX_TYPE_SIZE:
        return hx_size_parse(text, number_out);
    case HX_TYPE_DURATION:
        return parse_duration(text, number_out);
    case HX_TYPE_CHOICE:
        return parse_choice(spec->placeholder, text, number_out);
    case HX_TYPE_DTYPE:
        if (hx_dtype_parse(text, &dtype) != HX_OK || !strstr(spec->placeholder, hx_dtype_name(dtype)))
            return HX_FAIL(HX_INVALID, "'%s' is not supported; use one of %s", text, spec->placeholder);
        *number_out = dtype;
        return HX_OK;
    default:
        return HX_OK;
    }
}

/* No shell expands the ~ of a YAML value or of --flag=~/path. */
static char *copy_text(const hx_option_spec *spec, const char *text)
{
    const char *home = getenv("HOME");
    if ((spec->type != HX_TYPE_PATH && spec->type != HX_TYPE_PATHS) || strncmp(text, "~/", 2) != 0 || !home)
        return strdup(text);
    char *expanded;
    return asprintf(&expanded, "%s%s", home, text + 1) < 0 ? NULL : expanded;
}

const char *hx_option_item(const hx_options *options, hx_option option, size_t index)
{
    const char *item = options->values[option].text;
    while (index--)
        item += strlen(item) + 1;
    return item;
}

/* Takes `item` over. */
static hx_status append_item(hx_options *options, hx_option option, char *item)
{
    hx_option_value *value = &options->values[option];
    size_t used = (size_t)(hx_option_item(options, option, value->number) - value->text), size = strlen(item) + 1;
    char *longer = realloc(value->text, used + size);
    if (longer) {
        memcpy(longer + used, item, size);
        *value = (hx_option_value){value->source, longer, value->number + 1};
    }
    free(item);
    return longer ? HX_OK : HX_OUT_OF_MEMORY();
}

/* Checks `text`, and keeps it unless a stronger source has spoken. `origin` names it in an error. */
static hx_status offer(parser *in, hx_option option, hx_option_source source, const char *origin, const char *text)
{
    const hx_option_spec *spec = &hx_option_table[option];
    hx_option_value *value = &in->options->values[option];
    uint64_t number = spec->type == HX_TYPE_PATHS;
    if (parse_value(spec, text, &number) != HX_OK)
        return HX_FAIL(HX_INVALID, "%s: %s", origin, hx_last_error());
    if (source < value->source || (source != HX_FROM_DEFAULT && !in->accepted[option]))
        return HX_OK;
    char *copy = copy_text(spec, text);
    if (!copy)
        return HX_OUT_OF_MEMORY();
    if (spec->type == HX_TYPE_PATHS && source == value->source)
        return append_item(in->options, option, copy);
    free(value->text);
    *value = (hx_option_value){source, copy, number};
    return HX_OK;
}

/* ---- Sources */

static hx_option find_option(const char *name, size_t length)
{
    for (hx_option option = HX_OPT_NONE + 1; option < HX_OPTION_COUNT; option++) {
        const char *known = hx_option_table[option].name;
        size_t same = 0;
        while (same < length && known[same] == (name[same] == '_' ? '-' : name[same]))
            same++;
        if (same == length && !known[same])
            return option;
    }
    return HX_OPT_NONE;
}

static bool is_long_flag(const char *argument)
{
    return !strncmp(argument, "--", 2);
}

/* `next` is the argument after `flag`, or NULL. */
static hx_status read_flag(parser *in, const char *flag, const char *next, bool *took_next_out)
{
    size_t length = strcspn(flag, "=");
    hx_option option = is_long_flag(flag) ? find_option(flag + 2, length - 2) : HX_OPT_NONE;
    if (option == HX_OPT_NONE)
        return HX_FAIL(HX_INVALID, "unknown option %.*s", (int)length, flag);
    const hx_option_spec *spec = &hx_option_table[option];
    char origin[64];
    snprintf(origin, sizeof origin, "--%s", spec->name);
    if (!in->accepted[option])
        return HX_FAIL(HX_INVALID, "%s is not an option of this command", origin);
    if (flag[length])
        return offer(in, option, HX_FROM_FLAG, origin, flag + length + 1);
    if (spec->type == HX_TYPE_SWITCH)
        return offer(in, option, HX_FROM_FLAG, origin, "true");
    if (!next || is_long_flag(next))
        return HX_FAIL(HX_INVALID, "%s needs a value, as in %s=%s", origin, origin, spec->placeholder);
    *took_next_out = true;
    return offer(in, option, HX_FROM_FLAG, origin, next);
}

static hx_status read_arguments(parser *in, char *const *arguments, size_t count)
{
    bool flags_ended = false;
    for (size_t i = 0; i < count && !in->options->help; i++) {
        const char *argument = arguments[i];
        bool took_next = false;
        if (flags_ended || argument[0] != '-') {
            if (in->options->operand)
                return HX_FAIL(HX_INVALID, "unexpected argument '%s'", argument);
            in->options->operand = argument;
        } else if (!strcmp(argument, "--")) {
            flags_ended = true;
        } else if (!strcmp(argument, "--help") || !strcmp(argument, "-h")) {
            in->options->help = true;
        } else {
            HX_TRY(read_flag(in, argument, i + 1 < count ? arguments[i + 1] : NULL, &took_next));
        }
        i += took_next;
    }
    return HX_OK;
}

static hx_status read_variable(parser *in, hx_option option)
{
    char name[64];
    snprintf(name, sizeof name, "HELIXKV_%s", hx_option_table[option].name);
    for (char *c = name; *c; c++)
        *c = (char)(*c == '-' ? '_' : toupper((unsigned char)*c));
    const char *text = getenv(name);
    hx_status status = HX_OK;
    while (status == HX_OK && text && *text) {
        size_t length = strcspn(text, hx_option_table[option].type == HX_TYPE_PATHS ? ":" : "");
        char *item = strndup(text, length);
        status = item ? offer(in, option, HX_FROM_VARIABLE, name, item) : HX_OUT_OF_MEMORY();
        free(item);
        text += length + (text[length] == ':');
    }
    return status;
}

static hx_status read_key(void *context, const char *key, const char *text, size_t item)
{
    parser *in = context;
    hx_option option = find_option(key, strlen(key));
    if (option == HX_OPT_NONE)
        return HX_FAIL(HX_INVALID, "unknown key '%s'; keys are the names of flags, like data-dir", key);
    if (option == HX_OPT_CONFIG)
        return HX_FAIL(HX_INVALID, "one config file cannot name another");
    if (item && hx_option_table[option].type != HX_TYPE_PATHS)
        return HX_FAIL(HX_INVALID, "'%s' must have one plain value, not a list", key);
    if (in->in_file[option] && item <= 1)
        return HX_FAIL(HX_INVALID, "'%s' is set twice; keep one", key);
    in->in_file[option] = true;
    return offer(in, option, HX_FROM_FILE, key, text);
}

static hx_status read_sources(parser *in, char *const *arguments, size_t argument_count)
{
    HX_TRY(read_arguments(in, arguments, argument_count));
    if (in->options->help)
        return HX_OK;
    for (hx_option option = HX_OPT_NONE + 1; option < HX_OPTION_COUNT; option++) {
        const hx_option_spec *spec = &hx_option_table[option];
        if (spec->default_text)
            HX_TRY(offer(in, option, HX_FROM_DEFAULT, spec->name, spec->default_text));
        if (in->accepted[option] && !hx_option_given(in->options, option))
            HX_TRY(read_variable(in, option));
    }
    const char *path = hx_option_text(in->options, HX_OPT_CONFIG);
    return path ? hx_config_file_read(path, read_key, in) : HX_OK;
}

hx_status hx_options_parse(const hx_option *accepted, char *const *arguments, size_t argument_count,
                           hx_options *options_out)
{
    hx_options options = {0};
    parser in = {.options = &options};
    for (; *accepted != HX_OPT_NONE; accepted++)
        in.accepted[*accepted] = true;
    hx_status status = read_sources(&in, arguments, argument_count);
    if (status == HX_OK)
        *options_out = options;
    else
        hx_options_free(&options);
    return status;
}

void hx_options_free(hx_options *options)
{
    for (size_t i = 0; i < HX_OPTION_COUNT; i++)
        free(options->values[i].text);
}

hx_status hx_options_one_of(const hx_options *options, const hx_option *alternatives, hx_option *chosen_out)
{
    hx_option best = HX_OPT_NONE, rival = HX_OPT_NONE;
    char names[256] = "";
    for (const hx_option *option = alternatives; *option != HX_OPT_NONE; option++) {
        if (options->values[*option].source > options->values[best].source)
            best = *option, rival = HX_OPT_NONE;
        else if (options->values[*option].source == options->values[best].source)
            rival = *option;
        const char *joint = option == alternatives ? "" : option[1] == HX_OPT_NONE ? " or " : ", ";
        size_t used = strlen(names);
        snprintf(names + used, sizeof names - used, "%s--%s", joint, hx_option_table[*option].name);
    }
    if (best == HX_OPT_NONE)
        return HX_FAIL(HX_INVALID, "give %s", names);
    if (rival != HX_OPT_NONE)
        return HX_FAIL(HX_INVALID, "give --%s or --%s, not both", hx_option_table[best].name,
                       hx_option_table[rival].name);
    *chosen_out = best;
    return HX_OK;
}
