#include "engine/text/jinja/builtin.h"

static const jj_builtin *find(jj_render *render, const jj_builtin *table, hx_text name)
{
    jj_spend(render, 2);
    for (; table && table->name && name.size; table++) {
        if (table->name[0] == name.bytes[0] && hx_text_is(name, table->name))
            return table;
    }
    return NULL;
}

const jj_builtin *jj_find_filter(jj_render *render, hx_text name)
{
    const jj_builtin *found = find(render, jj_value_filters, name);
    found = found ? found : find(render, jj_string_filters, name);
    return found ? found : find(render, jj_sequence_filters, name);
}

const jj_builtin *jj_find_test(jj_render *render, hx_text name)
{
    return find(render, jj_tests, name);
}

const jj_builtin *jj_find_function(jj_render *render, hx_text name)
{
    return find(render, jj_functions, name);
}

const jj_builtin *jj_find_method(jj_render *render, jj_kind kind, hx_text name)
{
    static const jj_builtin *const METHODS[JJ_BUILTIN + 1] = {
        [JJ_STRING] = jj_string_methods, [JJ_DICT] = jj_dict_methods, [JJ_LOOP] = jj_loop_methods};
    return find(render, METHODS[kind], name);
}

const jj_builtin *jj_implemented(jj_render *render, const jj_builtin *found, hx_text name)
{
    if (!found)
        JJ_LACKS(render, "the filter or test '%.*s'", JJ_SHOW(name));
    return found;
}

jj_value jj_argument(jj_render *render, jj_arguments arguments, size_t position, hx_text name)
{
    return position < arguments.positional.count ? arguments.positional.at[position]
                                                 : jj_find(render, arguments.keywords, jj_string(name));
}

void jj_check_all_used(jj_render *render, jj_arguments arguments, size_t used, hx_text callee)
{
    if (used < arguments.positional.count + arguments.keywords.count / 2)
        JJ_LACKS(render, "an argument given to '%.*s'", JJ_SHOW(callee));
}

static void bind(jj_call *call, const jj_builtin *builtin)
{
    size_t position = 0, used = 0;
    for (const char *rest = builtin->parameters; *rest; position++) {
        bool needed = *rest == '!';
        hx_text name = {rest + needed, strcspn(rest + needed, " ")};
        call->given[position] = jj_argument(call->render, call->arguments, position, name);
        if (call->given[position].kind)
            used++;
        else if (needed)
            JJ_FAIL(call->render, "'%s' needs its argument '%.*s'", builtin->name, JJ_SHOW(name));
        rest = name.bytes + name.size + (name.bytes[name.size] == ' ');
    }
    jj_check_all_used(call->render, call->arguments, used, hx_text_from(builtin->name));
}

jj_value jj_apply(jj_render *render, const jj_builtin *builtin, jj_value subject, jj_arguments arguments)
{
    jj_call call = {.render = render, .subject = subject, .arguments = arguments, .variant = builtin->variant};
    jj_enter(render);
    if (builtin->parameters)
        bind(&call, builtin);
    jj_value result = builtin->apply(&call);
    jj_leave(render);
    return result;
}
