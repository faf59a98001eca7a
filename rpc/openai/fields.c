/* Which fields a body may have, and of what type. */
#include "rpc/openai/call.h"

#include <math.h>

enum { CHAT = HX_API_CHAT, TEXT = HX_API_COMPLETION, BOTH = CHAT | TEXT, KEEP = HX_API_CONTEXT, ALL = BOTH | KEEP };

typedef enum field_type { ANY, FLAG, NUMBER, INTEGER, STRING, NAME, OBJECT, ONLY } field_type;

static const char *const TYPE_NAMES[] = {
    [FLAG] = "true or false", [NUMBER] = "a number",           [INTEGER] = "an integer",
    [STRING] = "a string",    [NAME] = "a string without NUL", [OBJECT] = "an object"};

/* Most rows have no neutral value. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

static const struct field {
    const char *name;
    unsigned bodies;
    field_type type;
    const char *neutral; /* for ONLY: the values that ask for nothing, as a JSON array */
} fields[] = {
    {"model", ALL, NAME},
    {"messages", CHAT, ANY},
    {"tools", CHAT, ANY},
    {"tool_choice", CHAT, ONLY, "[\"auto\", \"none\"]"},
    {"parallel_tool_calls", CHAT, FLAG},
    {"chat_template_kwargs", CHAT, OBJECT},
    {"prompt", TEXT | KEEP, ANY},
    {"context", ALL, NAME},
    {"cache_salt", ALL, STRING},
    {"max_tokens", BOTH, INTEGER},
    {"max_completion_tokens", BOTH, INTEGER},
    {"temperature", BOTH, NUMBER},
    {"top_p", BOTH, NUMBER},
    {"top_k", BOTH, INTEGER},
    {"min_p", BOTH, NUMBER},
    {"seed", BOTH, INTEGER},
    {"presence_penalty", BOTH, NUMBER},
    {"frequency_penalty", BOTH, NUMBER},
    {"repetition_penalty", BOTH, NUMBER},
    {"stop", BOTH, ANY},
    {"stop_token_ids", BOTH, ANY},
    {"skip_special_tokens", BOTH, FLAG},
    {"ignore_eos", BOTH, FLAG},
    {"logprobs", CHAT, FLAG},
    {"logprobs", TEXT, ANY},
    {"top_logprobs", CHAT, INTEGER},
    {"stream", BOTH, FLAG},
    {"stream_options", BOTH, OBJECT},

    {"name", KEEP, NAME},
    {"chat", KEEP, FLAG},
    {"pin", KEEP, ONLY, "[\"disk\", \"dram\", \"device\", \"object\"]"},
    {"ttl_seconds", KEEP, INTEGER},

    /* Labels, which ask nothing of the reply. */
    {"user", BOTH, STRING},
    {"metadata", BOTH, OBJECT},
    {"safety_identifier", BOTH, STRING},
    {"prompt_cache_key", BOTH, STRING},

    {"n", BOTH, ONLY, "[1]"},
    {"best_of", BOTH, ONLY, "[1]"},
    {"echo", BOTH, ONLY, "[false]"},
    {"suffix", TEXT, ONLY, "[\"\"]"},
    {"logit_bias", BOTH, ONLY, "[{}]"},
    {"response_format", BOTH, ONLY, "[{\"type\": \"text\"}]"},
    {"modalities", CHAT, ONLY, "[[\"text\"]]"},
    {"functions", CHAT, ONLY, "[[]]"},
    {"function_call", CHAT, ONLY, "[\"auto\", \"none\"]"},
    {"store", BOTH, ONLY, "[false]"},
    {"service_tier", BOTH, ONLY, "[\"auto\", \"default\"]"},
    {"verbosity", CHAT, ONLY, "[\"medium\"]"},
    /* vLLM's and llama.cpp's. */
    {"min_tokens", BOTH, ONLY, "[0]"},
    {"include_stop_str_in_output", BOTH, ONLY, "[false]"},
    {"add_generation_prompt", CHAT, ONLY, "[true]"},
    {"cache_prompt", BOTH, ONLY, "[true]"},
};

static const struct field *find_field(const char *name, size_t length, unsigned bodies)
{
    for (const struct field *row = fields; row < fields + HX_COUNT(fields); row++)
        if ((row->bodies & bodies) && strlen(row->name) == length && !memcmp(row->name, name, length))
            return row;
    return NULL;
}

bool hx_api_is_field(const char *name, size_t length)
{
    return find_field(name, length, ALL) != NULL;
}

/* Languages with one type of number may write 100.0. */
static bool is_integer(const json_t *value)
{
    double real = json_real_value(value);
    return json_is_integer(value) || (json_is_real(value) && fabs(real) < 0x1p63 && real == (double)(int64_t)real);
}

static bool has_type(const json_t *value, field_type type)
{
    switch (type) {
    case FLAG:
        return json_is_boolean(value);
    case NUMBER:
        return json_is_number(value);
    case INTEGER:
        return is_integer(value);
    case STRING:
        return json_is_string(value);
    case NAME:
        return json_is_string(value) && strlen(json_string_value(value)) == json_string_length(value);
    case OBJECT:
        return json_is_object(value);
    default:
        return true;
    }
}

static hx_status check_neutral(const struct field *field, const json_t *value)
{
    json_t *allowed = json_loads(field->neutral, 0, NULL);
    bool found = false;
    for (size_t i = 0; i < json_array_size(allowed); i++) {
        const json_t *one = json_array_get(allowed, i);
        found = found || json_equal(one, value) ||
                (json_is_number(one) && json_is_number(value) && json_number_value(one) == json_number_value(value));
    }
    json_decref(allowed);
    return found ? HX_OK
                 : HX_FAIL(HX_UNSUPPORTED, "%s is not supported with this value; leave it out, or give %.*s",
                           field->name, (int)strlen(field->neutral) - 2, field->neutral + 1);
}

static hx_status check_field(hx_api_call *call, hx_api_body kind, const char *name, const json_t *value)
{
    const struct field *field = find_field(name, strlen(name), kind);
    if (json_is_null(value))
        return HX_OK;
    if (!field) {
        call->param = name;
        return HX_FAIL(HX_UNSUPPORTED, "%.200s is not supported%s; leave it out", name,
                       hx_api_is_field(name, strlen(name)) ? " on this path" : "");
    }
    if (!has_type(value, field->type))
        return HX_FAIL(HX_INVALID, "%s must be %s", name, TYPE_NAMES[field->type]);
    return field->type == ONLY ? check_neutral(field, value) : HX_OK;
}

hx_status hx_api_check_model(hx_api_call *call, const char *name)
{
    const hx_served_model *model = call->caller.model;
    if (!strcmp(name, model->name.text) || !strcmp(name, model->given_name))
        return HX_OK;
    call->code = "model_not_found";
    return HX_FAIL(HX_NOT_FOUND, "model '%.200s' is not served here; ask for '%s'", name, model->name.text);
}

hx_status hx_api_read_body(hx_api_call *call, hx_api_body kind)
{
    hx_span text;
    json_error_t error;
    HX_TRY(hx_http_body(call->http, &text));
    HX_TRY(hx_api_check_body_size(call, text, kind == HX_API_CHAT ? "messages" : "prompt"));
    call->body = json_loadb((const char *)text.bytes, text.size, JSON_ALLOW_NUL | JSON_DECODE_ANY, &error);
    if (!call->body)
        return HX_FAIL(HX_INVALID, "the body is not JSON in UTF-8: %s, at byte %d", error.text, error.position);
    if (!json_is_object(call->body))
        return HX_FAIL(HX_INVALID, "the body must be a JSON object");
    for (void *at = json_object_iter(call->body); at; at = json_object_iter_next(call->body, at))
        HX_TRY(check_field(call, kind, json_object_iter_key(at), json_object_iter_value(at)));
    return hx_api_check_model(call, hx_json_text(call->body, "model", call->caller.model->name.text));
}

double hx_api_number(const hx_api_call *call, const char *name, double fallback)
{
    const json_t *value = hx_json_get(call->body, name);
    return value ? json_number_value(value) : fallback;
}

hx_status hx_api_count(const hx_api_call *call, const char *name, int64_t least, int64_t most, int64_t *count)
{
    const json_t *value = hx_json_get(call->body, name);
    if (!value)
        return HX_OK;
    if (is_integer(value))
        *count = json_is_integer(value) ? json_integer_value(value) : (int64_t)json_real_value(value);
    if (is_integer(value) && *count >= least && *count <= most)
        return HX_OK;
    if (most == INT64_MAX)
        return HX_FAIL(HX_INVALID, "%s must be an integer, at least %lld", name, (long long)least);
    return HX_FAIL(HX_INVALID, "%s must be an integer from %lld to %lld", name, (long long)least, (long long)most);
}

hx_text hx_api_text(const json_t *string)
{
    return (hx_text){json_string_value(string), json_string_length(string)};
}
