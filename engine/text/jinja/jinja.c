#include "engine/text/jinja/evaluate.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/size.h"

#include <stdlib.h>

static const hx_jinja_limits USUAL_LIMITS = {
    .steps = 100000000, .memory_bytes = 512 * HX_MIB, .output_bytes = 64 * HX_MIB};

struct hx_jinja {
    jj_render compilation; /* owns the rest */
    const jj_node *body;
    jj_buffer variables;
};

typedef struct template_call {
    hx_jinja *compiled;
    const hx_jinja *template;
    const json_t *variables;
    const hx_jinja_trace *trace; /* may be NULL */
    hx_text text;                /* the source, or the result */
} template_call;

static void compile(jj_render *render, void *context)
{
    template_call *work = context;
    jj_parser parser = {.render = render, .token = jj_lex(render, work->text)};
    work->compiled->body = jj_parse(&parser);
    work->compiled->variables = parser.variables;
}

hx_status hx_jinja_compile(hx_text source, hx_jinja **template_out)
{
    if (source.size > HX_JINJA_MAX_SOURCE_BYTES)
        return HX_FAIL(HX_INVALID, "it is longer than the limit of %s", hx_size_format(HX_JINJA_MAX_SOURCE_BYTES).text);
    if (hx_utf8_valid_bytes(source) < source.size)
        return HX_FAIL(HX_INVALID, "it is not UTF-8 at byte %zu", hx_utf8_valid_bytes(source));
    hx_jinja *template = calloc(1, sizeof *template);
    if (!template)
        return HX_OUT_OF_MEMORY();
    template->compilation.limits = USUAL_LIMITS;
    hx_status status =
        jj_attempt(&template->compilation, compile, &(template_call){.compiled = template, .text = source});
    if (status == HX_OK)
        *template_out = template;
    else
        hx_jinja_free(template);
    return status;
}

void hx_jinja_free(hx_jinja *template)
{
    if (template)
        jj_render_free(&template->compilation);
    free(template);
}

bool hx_jinja_mentions(const hx_jinja *template, const char *name)
{
    const hx_text *names = template->variables.bytes;
    for (size_t i = 0; i < template->variables.size / sizeof *names; i++) {
        if (hx_text_is(names[i], name))
            return true;
    }
    return false;
}

static void render_body(jj_render *render, void *context)
{
    template_call *work = context;
    for (hx_origin origin = HX_FROM_TEMPLATE; work->trace && origin < HX_FROM_CALLER; origin++)
        for (size_t i = 0; i < json_array_size(work->trace->strings[origin]); i++)
            jj_set_origin(render, hx_json_string(json_array_get(work->trace->strings[origin], i)), origin);
    jj_scope *scope = jj_new_scope(render, NULL);
    jj_items variables = jj_from_json(render, work->variables).items;
    jj_append(render, &scope->variables, variables.at, variables.count * sizeof *variables.at);
    work->text = jj_capture(render, scope, work->template->body);
}

static hx_status deliver(jj_render *render, template_call *work, hx_buffer *output)
{
    HX_TRY(jj_attempt(render, render_body, work));
    HX_TRY(hx_buffer_append(output, work->text.bytes, work->text.size));
    if (!work->trace)
        return HX_OK;
    hx_buffer *origins = work->trace->origins;
    HX_TRY(hx_buffer_append(origins, NULL, work->text.size));
    jj_copy_origins(render, work->text, (uint8_t *)origins->bytes + origins->size - work->text.size);
    return HX_OK;
}

hx_status hx_jinja_render(const hx_jinja *template, const json_t *variables, const hx_jinja_limits *limits,
                          hx_buffer *output)
{
    jj_render render = {.limits = limits ? *limits : USUAL_LIMITS};
    hx_status status = deliver(&render, &(template_call){.template = template, .variables = variables}, output);
    jj_render_free(&render);
    return status;
}

hx_status hx_jinja_render_traced(const hx_jinja *template, const json_t *variables, const hx_jinja_trace *trace,
                                 hx_buffer *output)
{
    jj_render render = {.limits = USUAL_LIMITS, .cancel = trace->cancel, .traces = true};
    hx_status status =
        deliver(&render, &(template_call){.template = template, .variables = variables, .trace = trace}, output);
    jj_render_free(&render);
    return status;
}
