#include "engine/text/chat/chat_files.h"

#include "base/file.h"
#include "engine/text/jinja/jinja.h"
#include "engine/text/tokenizer/tokenizer_config.h"

#include <stdlib.h>
#include <unistd.h>

static hx_status read_template(const char *path, const char *name, json_t *templates)
{
    char *text = NULL;
    size_t size = 0;
    HX_TRY(hx_file_read(path, HX_JINJA_MAX_SOURCE_BYTES, &text, &size));
    hx_status status = hx_json_put(templates, name, json_stringn_nocheck(text, size)); /* the compiler checks it */
    free(text);
    return status;
}

hx_status hx_chat_files_replace(const char *path, json_t *templates)
{
    json_object_clear(templates);
    return read_template(path, "default", templates);
}

static hx_status add_template_file(const char *model_dir, const char *file, const char *name, json_t *templates)
{
    hx_path path;
    HX_TRY(hx_path_format(&path, "%s/%s", model_dir, file));
    return access(path.text, F_OK) == 0 ? read_template(path.text, name, templates) : HX_OK;
}

static hx_status add_templates_in(const json_t *config, json_t *templates)
{
    json_t *given = hx_json_get(config, "chat_template");
    if (json_is_string(given))
        return hx_json_put(templates, "default", json_incref(given));
    bool valid = !given || json_is_array(given);
    for (size_t i = 0; valid && i < json_array_size(given); i++) {
        const char *name = hx_json_text(json_array_get(given, i), "name", NULL);
        json_t *source = hx_json_get(json_array_get(given, i), "template");
        valid = name && json_is_string(source);
        if (valid)
            HX_TRY(hx_json_put(templates, name, json_incref(source)));
    }
    return valid ? HX_OK : HX_FAIL(HX_INVALID, "chat_template must be a string, or a list of names and templates");
}

typedef struct files {
    json_t *config, *processor;
} files;

static hx_status read_all(const char *model_dir, files *read, json_t *templates, json_t *special_tokens)
{
    HX_TRY(hx_tokenizer_config_read(model_dir, &read->config));
    HX_TRY(hx_tokenizer_config_named_tokens(read->config, special_tokens));
    HX_TRY(add_template_file(model_dir, "chat_template.jinja", "default", templates));
    HX_TRY(add_template_file(model_dir, "additional_chat_templates/tool_use.jinja", "tool_use", templates));
    if (!json_object_size(templates))
        HX_TRY(add_templates_in(read->config, templates));
    if (!json_object_size(templates))
        HX_TRY(hx_json_read_optional(model_dir, "chat_template.json", &read->processor));
    return add_templates_in(read->processor, templates);
}

hx_status hx_chat_files_read(const char *model_dir, json_t *templates, json_t *special_tokens)
{
    files read = {0};
    hx_status status = read_all(model_dir, &read, templates, special_tokens);
    json_decref(read.processor);
    json_decref(read.config);
    return status;
}
