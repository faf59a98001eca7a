#include "engine/text/tokenizer/tokenizer_config.h"

#include "base/arith.h"
#include "base/error.h"

#include <stdlib.h>

#define DECODER "added_tokens_decoder"
#define OLD_IDS "added_tokens.json" /* the key for that file's object */
#define EXTRA "extra_special_tokens"
#define OLD_EXTRA "additional_special_tokens"
#define NAMED_EXTRA "model_specific_special_tokens"

/* EXTRA may be a list or an object. This leaves only a list there. */
static hx_status move_named_extra(json_t *config)
{
    json_t *extra = hx_json_get(config, EXTRA);
    if (!json_is_object(extra))
        return HX_OK;
    if (!json_is_object(hx_json_get(config, NAMED_EXTRA)))
        HX_TRY(hx_json_put(config, NAMED_EXTRA, json_object()));
    if (json_object_update(hx_json_get(config, NAMED_EXTRA), extra) != 0)
        return HX_OUT_OF_MEMORY();
    json_object_del(config, EXTRA);
    return HX_OK;
}

/* The map's keys replace the config's, except that its list of EXTRA extends theirs. */
static hx_status merge_map(json_t *config, json_t *map)
{
    json_t *extra = hx_json_get(config, EXTRA), *more = hx_json_get(map, EXTRA);
    if (json_is_array(extra) && json_is_array(more)) {
        if (json_array_extend(extra, more) != 0)
            return HX_OUT_OF_MEMORY();
        json_object_del(map, EXTRA);
    }
    return json_object_update(config, map) == 0 ? move_named_extra(config) : HX_OUT_OF_MEMORY();
}

static hx_status merge_older_files(const char *model_dir, json_t *config)
{
    json_t *map = NULL, *ids = NULL;
    HX_TRY(hx_json_read_optional(model_dir, "special_tokens_map.json", &map));
    hx_status status = map ? merge_map(config, map) : HX_OK;
    json_decref(map);
    HX_TRY(status);
    HX_TRY(hx_json_read_optional(model_dir, OLD_IDS, &ids));
    return ids ? hx_json_put(config, OLD_IDS, ids) : HX_OK;
}

/* As AutoTokenizer chooses it. It does not trust the class that a Qwen 2 names. */
static const char *class_of(const json_t *config, const json_t *model)
{
    const char *family = hx_json_text(model, "model_type", "");
    bool is_qwen3 = !strncmp(family, "qwen3", strlen("qwen3"));
    const char *fallback = hx_json_text(model, "tokenizer_class", is_qwen3 ? "Qwen2Tokenizer" : "");
    return !strcmp(family, "qwen2") ? "Qwen2Tokenizer" : hx_json_text(config, "tokenizer_class", fallback);
}

/* Some classes of byte-level BPE have tokens that the files need not name. A null in the files turns one off. */
static hx_status add_class_defaults(const char *model_dir, json_t *config)
{
    static const char END[] = "<|endoftext|>";
    static const char *const KEYS[] = {"bos_token", "eos_token", "unk_token", "pad_token"};
    static const struct {
        const char *name, *tokens[HX_COUNT(KEYS)];
    } CLASSES[] = {{"Qwen2Tokenizer", {NULL, END, END, END}},
                   {"Qwen3_5Tokenizer", {NULL, END, END, END}},
                   {"GPT2Tokenizer", {END, END, END, NULL}},
                   {"GPTNeoXTokenizer", {END, END, END, "<|padding|>"}}};
    json_t *model = NULL;
    (void)hx_json_read_optional(model_dir, "config.json", &model); /* whoever loads the model reports a bad one */
    hx_text name = hx_text_from(class_of(config, model));
    hx_status status = HX_OK;
    for (size_t i = 0; i < HX_COUNT(CLASSES); i++) {
        if (!hx_text_starts(name, hx_text_from(CLASSES[i].name))) /* "Fast" may follow */
            continue;
        for (size_t key = 0; key < HX_COUNT(KEYS) && status == HX_OK; key++)
            if (CLASSES[i].tokens[key] && !json_object_get(config, KEYS[key]))
                status = hx_json_put(config, KEYS[key], json_string(CLASSES[i].tokens[key]));
    }
    json_decref(model);
    return status;
}

static hx_status complete(const char *model_dir, json_t *config)
{
    json_t *extra = hx_json_get(config, EXTRA), *old = json_object_get(config, OLD_EXTRA);
    if (old && !json_array_size(extra) && !json_object_size(extra)) {
        HX_TRY(hx_json_put(config, EXTRA, json_incref(old)));
        json_object_del(config, OLD_EXTRA);
    }
    HX_TRY(move_named_extra(config));
    if (!hx_json_get(config, DECODER)) /* that key marks a config that needs no other file */
        HX_TRY(merge_older_files(model_dir, config));
    return add_class_defaults(model_dir, config);
}

hx_status hx_tokenizer_config_read(const char *model_dir, json_t **config_out)
{
    json_t *config = NULL;
    HX_TRY(hx_json_read_optional(model_dir, "tokenizer_config.json", &config));
    config = config ? config : json_object();
    hx_status status = config ? complete(model_dir, config) : HX_OUT_OF_MEMORY();
    if (status == HX_OK)
        *config_out = config;
    else
        json_decref(config);
    return status;
}

/* A token is written as its text, or as an object with flags. NULL for anything else. */
static json_t *content_of(json_t *token)
{
    json_t *content = json_is_object(token) ? hx_json_get(token, "content") : token;
    return json_is_string(content) ? content : NULL;
}

static bool names_a_token(const char *key)
{
    const char *ending = strrchr(key, '_');
    return ending && !strcmp(ending, "_token");
}

static hx_status add_named(json_t *holder, json_t *named)
{
    for (void *item = json_object_iter(holder); item; item = json_object_iter_next(holder, item)) {
        json_t *content = content_of(json_object_iter_value(item));
        if (content && names_a_token(json_object_iter_key(item)))
            HX_TRY(hx_json_put(named, json_object_iter_key(item), json_incref(content)));
    }
    return HX_OK;
}

hx_status hx_tokenizer_config_named_tokens(json_t *config, json_t *named)
{
    HX_TRY(add_named(config, named));
    return add_named(hx_json_get(config, NAMED_EXTRA), named);
}

typedef struct token_list {
    json_t *added;
    json_t *by_content;
    json_t *special; /* the tokens that the config calls special, by content */
} token_list;

/* Takes over `token`, an object with content. */
static hx_status add_token(token_list *list, json_t *token)
{
    if (json_array_append_new(list->added, token) != 0)
        return HX_OUT_OF_MEMORY();
    return hx_json_put(list->by_content, hx_json_text(token, "content", ""), json_incref(token));
}

static hx_status note_special(token_list *list, json_t *token)
{
    const char *content = json_string_value(content_of(token));
    return !content || hx_json_get(list->special, content) ? HX_OK
                                                           : hx_json_put(list->special, content, json_incref(token));
}

/* In the order in which those that are new get their ids. */
static hx_status find_special(json_t *config, token_list *list)
{
    static const char *const USUAL[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                        "pad_token", "cls_token", "mask_token"};
    for (size_t i = 0; i < HX_COUNT(USUAL); i++)
        HX_TRY(note_special(list, hx_json_get(config, USUAL[i])));
    for (void *item = json_object_iter(config); item; item = json_object_iter_next(config, item))
        if (names_a_token(json_object_iter_key(item)))
            HX_TRY(note_special(list, json_object_iter_value(item)));
    json_t *named = hx_json_get(config, NAMED_EXTRA);
    for (void *item = json_object_iter(named); item; item = json_object_iter_next(named, item))
        HX_TRY(note_special(list, json_object_iter_value(item)));
    json_t *extra = hx_json_get(config, json_object_get(config, EXTRA) ? EXTRA : OLD_EXTRA);
    for (size_t i = 0; i < json_array_size(extra); i++)
        HX_TRY(note_special(list, json_array_get(extra, i)));
    return HX_OK;
}

typedef struct numbered {
    long long id;
    const char *key;
    json_t *value;
} numbered;

static int by_id(const void *one, const void *other)
{
    const numbered *left = one, *right = other;
    return (left->id > right->id) - (left->id < right->id);
}

/* An entry of added_tokens_decoder, which overrides tokenizer.json's; or of added_tokens.json, which does not. */
static hx_status add_numbered(token_list *list, numbered entry)
{
    if (json_is_integer(entry.value)) {
        bool special = hx_json_get(list->special, entry.key);
        return hx_json_get(list->by_content, entry.key)
                   ? HX_OK
                   : add_token(list, json_pack("{ss sb}", "content", entry.key, "special", special));
    }
    const char *content = hx_json_text(entry.value, "content", NULL);
    if (!content)
        return HX_OK;
    json_t *known = hx_json_get(list->by_content, content);
    if (!known)
        return add_token(list, json_copy(entry.value));
    return json_object_update(known, entry.value) == 0 ? HX_OK : HX_OUT_OF_MEMORY();
}

static hx_status add_in_order_of_id(token_list *list, json_t *entries)
{
    size_t count = 0;
    numbered *sorted = calloc(json_object_size(entries) + 1, sizeof *sorted);
    if (!sorted)
        return HX_OUT_OF_MEMORY();
    for (void *item = json_object_iter(entries); item; item = json_object_iter_next(entries, item)) {
        const char *key = json_object_iter_key(item);
        json_t *value = json_object_iter_value(item);
        sorted[count++] =
            (numbered){json_is_integer(value) ? json_integer_value(value) : strtoll(key, NULL, 10), key, value};
    }
    qsort(sorted, count, sizeof *sorted, by_id);
    hx_status status = HX_OK;
    for (size_t i = 0; i < count && status == HX_OK; i++)
        status = add_numbered(list, sorted[i]);
    free(sorted);
    return status;
}

static hx_status add_all(json_t *config, token_list *list)
{
    for (size_t i = 0; i < json_array_size(list->added); i++) {
        json_t *token = json_array_get(list->added, i);
        HX_TRY(hx_json_put(list->by_content, hx_json_text(token, "content", ""), json_incref(token)));
    }
    HX_TRY(find_special(config, list));
    HX_TRY(add_in_order_of_id(list, hx_json_get(config, hx_json_get(config, DECODER) ? DECODER : OLD_IDS)));
    for (void *item = json_object_iter(list->special); item; item = json_object_iter_next(list->special, item)) {
        json_t *given = json_object_iter_value(item);
        if (hx_json_get(list->by_content, json_object_iter_key(item)))
            continue;
        json_t *token = json_is_object(given) ? json_copy(given) : json_pack("{sO}", "content", given);
        HX_TRY(add_token(list, token));
        HX_TRY(hx_json_put(token, "special", json_true()));
    }
    return HX_OK;
}

hx_status hx_tokenizer_config_add_tokens(json_t *config, json_t *added)
{
    token_list list = {added, json_object(), json_object()};
    hx_status status = list.by_content && list.special ? add_all(config, &list) : HX_OUT_OF_MEMORY();
    json_decref(list.special);
    json_decref(list.by_content);
    return status;
}
