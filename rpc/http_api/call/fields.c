/* Which fields a body may have, and of what type. */
#include "rpc/http_api/call/call.h"

#include <math.h>

enum {
    CHAT = HX_API_CHAT,
    TEXT = HX_API_COMPLETION,
    KEEP = HX_API_CONTEXT,
    RESPONSE = HX_API_RESPONSE,
    MESSAGE = HX_API_MESSAGE
};
enum {
    BOTH = CHAT | TEXT,
    OPENAI = BOTH | RESPONSE,
    TURNS = CHAT | RESPONSE | MESSAGE,
    REPLIES = TURNS | TEXT,
    ALL = REPLIES | KEEP
};

typedef enum field_type { ANY, FLAG, NUMBER, INTEGER, STRING, NAME, OBJECT, ARRAY, ONLY } field_type;

static const char *const TYPE_NAMES[] = {
    [FLAG] = "true or false",        [NUMBER] = "a number",  [INTEGER] = "an integer", [STRING] = "a string",
    [NAME] = "a string without NUL", [OBJECT] = "an object", [ARRAY] = "an array"};

/* Most rows have no neutral value. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

static const struct field {
    const char *name;
    unsigned bodies;
    field_type type;
    const char *neutral; /* for ONLY: the values that ask for nothing, as a JSON array */
} fields[] = {
    {"model", ALL, NAME},
    {"messages", CHAT | MESSAGE, ANY},
    {"tools", TURNS, ARRAY},
    {"tool_choice", TURNS, ANY},
    {"parallel_tool_calls", CHAT | RESPONSE, FLAG},
    {"chat_template_kwargs", TURNS, OBJECT},
    {"response_format", BOTH, OBJECT},
    {"reasoning_effort", CHAT, NAME},
    {"prompt", TEXT | KEEP, ANY},
    {"context", ALL, NAME},
    {"cache_salt", ALL, STRING},
    {"prompt_cache_retention", OPENAI, NAME},
    {"prompt_cache_options", OPENAI, OBJECT},
    {"n", BOTH, INTEGER},
    {"max_tokens", BOTH | MESSAGE, INTEGER},
    {"max_completion_tokens", BOTH, INTEGER},
    {"temperature", REPLIES, NUMBER},
    {"top_p", REPLIES, NUMBER},
    {"top_k", REPLIES, INTEGER},
    {"min_p", REPLIES, NUMBER},
    {"seed", REPLIES, INTEGER},
    {"presence_penalty", REPLIES, NUMBER},
    {"frequency_penalty", REPLIES, NUMBER},
    {"repetition_penalty", REPLIES, NUMBER},
    {"stop", OPENAI, ANY},
    {"stop_token_ids", REPLIES, ANY},
    {"skip_special_tokens", REPLIES, FLAG},
    {"ignore_eos", REPLIES, FLAG},
    {"logprobs", CHAT, FLAG},
    {"logprobs", TEXT, ANY},
    {"top_logprobs", CHAT, INTEGER},
    {"stream", REPLIES, FLAG},
    {"stream_options", OPENAI, OBJECT},

    {"input", RESPONSE, ANY},
    {"instructions", RESPONSE, STRING},
    {"previous_response_id", RESPONSE, NAME},
    {"max_output_tokens", RESPONSE, INTEGER},
    {"reasoning", RESPONSE, OBJECT},
    {"text", RESPONSE, OBJECT},
    {"include", RESPONSE, ARRAY},
    {"store", OPENAI, FLAG},

    {"system", MESSAGE, ANY},
    {"stop_sequences", MESSAGE, ARRAY},
    {"thinking", MESSAGE, OBJECT},
    {"output_config", MESSAGE, OBJECT},
    {"output_format", MESSAGE, OBJECT},
    {"cache_control", MESSAGE, OBJECT},

    {"name", KEEP, NAME},
    {"chat", KEEP, FLAG},
    {"pin", KEEP, ONLY, "[\"disk\", \"dram\", \"device\", \"object\"]"},
    {"ttl_seconds", KEEP, INTEGER},

    /* Labels, and hints on where or how fast to run, which ask nothing of the reply. */
    {"user", OPENAI, STRING},
    {"metadata", REPLIES, OBJECT},
    {"client_metadata", OPENAI, OBJECT},
    {"safety_identifier", OPENAI, STRING},
    {"prompt_cache_key", OPENAI, STRING},
    {"request_id", REPLIES, STRING},
    {"user_profile_id", MESSAGE, STRING},
    {"workspace_id", MESSAGE, STRING},
    {"service_tier", REPLIES, STRING},
    {"speed", MESSAGE, STRING},
    {"prediction", CHAT, OBJECT},
    {"max_tool_calls", RESPONSE, INTEGER}, /* of the tools that a server runs itself */

    {"best_of", BOTH, ONLY, "[1]"},
    {"echo", BOTH, ONLY, "[false]"},
    {"suffix", TEXT, ONLY, "[\"\"]"},
    {"logit_bias", BOTH, ONLY, "[{}]"},
    {"modalities", CHAT, ONLY, "[[\"text\"]]"},
    {"functions", CHAT, ONLY, "[[]]"},
    {"function_call", CHAT, ONLY, "[\"auto\", \"none\"]"},
    {"verbosity", CHAT, ONLY, "[\"medium\"]"},
    {"background", RESPONSE, ONLY, "[false]"},
    {"truncation", RESPONSE, ONLY, "[\"disabled\"]"},
    {"top_logprobs", RESPONSE, ONLY, "[0]"},
    {"context_management", RESPONSE, ONLY, "[[]]"},
    {"context_management", MESSAGE, ONLY,
     "[{}, {\"edits\": []}, {\"edits\": [{\"type\": \"clear_thinking_20251015\", \"keep\": \"all\"}]}]"},
    {"mcp_servers", MESSAGE, ONLY, "[[]]"},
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
    case ARRAY:
        return json_is_array(value);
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
    for (size_t i = 0; i < model->id_count; i++)
        if (!strcmp(name, model->ids[i].text))
            return HX_OK;
    if (!strcmp(name, model->name.text) || !strcmp(name, model->given_name))
        return HX_OK;
    call->code = "model_not_found";
    return HX_FAIL(HX_NOT_FOUND, "model '%.200s' is not served here; ask for '%s'", name, model->ids[0].text);
}

const char *hx_api_prompt_field(hx_api_body kind)
{
    return kind == HX_API_RESPONSE ? "input" : kind == HX_API_CHAT || kind == HX_API_MESSAGE ? "messages" : "prompt";
}

hx_status hx_api_read_body(hx_api_call *call, hx_api_body kind)
{
    hx_span text;
    json_error_t error;
    HX_TRY(hx_http_body(call->http, &text));
    HX_TRY(hx_api_check_body_size(call, text, hx_api_prompt_field(kind)));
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

static bool is_among(hx_text word, const char *known)
{
    for (size_t length; *known; known += length + (known[length] == '|')) {
        length = strcspn(known, "|");
        if (hx_text_equal(word, (hx_text){known, length}))
            return true;
    }
    return false;
}

hx_status hx_api_check_keys(const json_t *object, const char *path, const char *known)
{
    if (object && !json_is_object(object))
        return HX_FAIL(HX_INVALID, "%s must be an object", path);
    for (void *at = json_object_iter((json_t *)object); at; at = json_object_iter_next((json_t *)object, at))
        if (!json_is_null(json_object_iter_value(at)) && !is_among(hx_text_from(json_object_iter_key(at)), known))
            return HX_FAIL(HX_UNSUPPORTED, "%s.%.200s is not supported; leave it out", path, json_object_iter_key(at));
    return HX_OK;
}

hx_status hx_api_check_word(const json_t *object, const char *path, const char *key, const char *known)
{
    const json_t *value = hx_json_get(object, key + (*key == '.'));
    const char *dot = *path ? "." : "";
    if (!value || is_among(hx_json_string(value), known))
        return HX_OK;
    if (!json_is_string(value))
        return HX_FAIL(HX_INVALID, "%s%s%s must be one of %s", path, dot, key, known);
    return HX_FAIL(HX_UNSUPPORTED, "%s%s%s '%.60s' is not supported; give one of %s", path, dot, key,
                   json_string_value(value), known);
}

bool hx_api_is(const json_t *object, const char *key, const char *word)
{
    const json_t *value = hx_json_get(object, key);
    return json_is_string(value) && hx_text_is(hx_json_string(value), word);
}

hx_status hx_api_read_query(const hx_api_call *call, const char *allowed, const char **value_out)
{
    const char *query = hx_http_input_of(call->http)->query;
    bool leads = allowed && !strncmp(query, allowed, strlen(allowed));
    const char *other = !leads ? query : strchr(query, '&') ? strchr(query, '&') + 1 : "";
    if (*other)
        return HX_FAIL(HX_UNSUPPORTED, "the query parameter '%.*s' is not supported; leave it out",
                       (int)strcspn(other, "=&"), other);
    *value_out = leads ? query + strlen(allowed) : "";
    return HX_OK;
}
