/* Loads a tokenizer, and turns its tokens back into text. */
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "engine/text/tokenizer/tokenizer_config.h"
#include "engine/text/tokenizer/tokenizer_state.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool is_type(const json_t *description, const char *type)
{
    return !strcmp(hx_json_text(description, "type", ""), type);
}

static bool has_text(const json_t *description, const char *key, const char *text)
{
    return hx_text_is(hx_json_string(hx_json_get(description, key)), text);
}

/* The vocabulary has already done the work of these steps, but for the last. */
static hx_status load_decoder(hx_tokenizer *tokenizer, const json_t *description)
{
    const char *type = hx_json_text(description, "type", tokenizer->vocabulary.is_byte_level ? "ByteLevel" : "none");
    if (tokenizer->vocabulary.is_byte_level)
        return !strcmp(type, "ByteLevel")
                   ? HX_OK
                   : HX_FAIL(HX_UNSUPPORTED, "decoder %s after ByteLevel is not supported", type);
    if (is_type(description, "Metaspace") && has_text(description, "replacement", HX_SPACE_MARK)) {
        tokenizer->strips_first_space =
            hx_json_flag(description, "add_prefix_space", true) && !has_text(description, "prepend_scheme", "never");
        return HX_OK;
    }
    const json_t *steps = hx_json_get(description, "decoders"), *first = json_array_get(steps, 0),
                 *strip = json_array_get(steps, 3);
    bool is_known = is_type(first, "Replace") && has_text(hx_json_get(first, "pattern"), "String", HX_SPACE_MARK) &&
                    has_text(first, "content", " ") && is_type(json_array_get(steps, 1), "ByteFallback") &&
                    is_type(json_array_get(steps, 2), "Fuse");
    tokenizer->vocabulary.decodes_bytes = true;
    tokenizer->strips_first_space = is_type(strip, "Strip") && has_text(strip, "content", " ") &&
                                    json_integer_value(hx_json_get(strip, "start")) == 1 &&
                                    !json_integer_value(hx_json_get(strip, "stop"));
    if (!is_known || json_array_size(steps) != 3U + tokenizer->strips_first_space)
        return HX_FAIL(HX_UNSUPPORTED, "decoder %s without ByteLevel is supported only as SentencePiece's", type);
    return HX_OK;
}

static hx_status append_template_token(const json_t *description, const json_t *part, hx_buffer *tokens)
{
    const char *name = hx_json_text(hx_json_get(part, "SpecialToken"), "id", "");
    const json_t *ids = hx_json_get(hx_json_get(hx_json_get(description, "special_tokens"), name), "ids");
    if (!json_is_array(ids))
        return HX_FAIL(HX_INVALID, "the post_processor has no ids for its token '%.60s'", name);
    for (size_t i = 0; i < json_array_size(ids); i++) {
        uint64_t id = 0;
        if (!hx_json_unsigned(json_array_get(ids, i), HX_MAX_TOKEN_ID, &id))
            return HX_FAIL(HX_INVALID, "the post_processor has a bad id for its token '%.60s'", name);
        HX_TRY(hx_buffer_append(tokens, &(uint32_t){(uint32_t)id}, sizeof(uint32_t)));
    }
    return HX_OK;
}

static hx_status load_template(hx_tokenizer *tokenizer, const json_t *description)
{
    if (tokenizer->has_template)
        return HX_FAIL(HX_UNSUPPORTED, "a second TemplateProcessing is not supported");
    tokenizer->has_template = true;
    const json_t *parts = hx_json_get(description, "single");
    size_t texts = 0;
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_array_get(parts, i);
        if (hx_json_get(part, "Sequence"))
            texts++;
        else
            HX_TRY(append_template_token(description, part,
                                         texts ? &tokenizer->trailing_tokens : &tokenizer->leading_tokens));
    }
    return texts == 1 ? HX_OK : HX_FAIL(HX_UNSUPPORTED, "a template with the text %zu times is not supported", texts);
}

static hx_status load_post_processor(hx_tokenizer *tokenizer, const json_t *description)
{
    const char *type = hx_json_text(description, "type", "unnamed");
    if (!description || !strcmp(type, "ByteLevel")) /* which only moves offsets */
        return HX_OK;
    if (!strcmp(type, "TemplateProcessing"))
        return load_template(tokenizer, description);
    if (strcmp(type, "Sequence") != 0)
        return HX_FAIL(HX_UNSUPPORTED, "post_processor %s is not supported", type);
    const json_t *parts = hx_json_get(description, "processors");
    for (size_t i = 0; i < json_array_size(parts); i++)
        HX_TRY(load_post_processor(tokenizer, json_array_get(parts, i)));
    return HX_OK;
}

/* Hugging Face ignores the id in the file: a token that `spellings` lacks joins it, with the next free id. */
static hx_status load_added_token(hx_tokenizer *tokenizer, const json_t *description, json_t *spellings,
                                  hx_normalizer_scratch *scratch)
{
    const char *content = hx_json_text(description, "content", NULL);
    if (!content || strlen(content) != json_string_length(hx_json_get(description, "content")))
        return HX_FAIL(HX_INVALID, "the content of an added token must be text without NUL");
    if (!*content)
        return HX_OK;
    hx_added_token token = {.id = hx_token_spelled(spellings, content),
                            .single_word = hx_json_flag(description, "single_word", false),
                            .strip_left = hx_json_flag(description, "lstrip", false),
                            .strip_right = hx_json_flag(description, "rstrip", false)};
    if (token.id == HX_NO_TOKEN) {
        token.id = (uint32_t)json_object_size(spellings);
        if (json_object_set_new(spellings, content, json_integer(token.id)) != 0)
            return HX_OUT_OF_MEMORY();
    }
    hx_text text = {content, strlen(content)};
    bool special = hx_json_flag(description, "special", false);
    token.stays_text = special && tokenizer->splits_special_tokens;
    HX_TRY(hx_vocabulary_add(&tokenizer->vocabulary, token.id, text, special));
    HX_TRY(hx_buffer_append(&tokenizer->added_ids, &token.id, sizeof token.id));
    if (!hx_json_flag(description, "normalized", !special))
        return hx_added_tokens_insert(&tokenizer->raw_tokens, text, token);
    HX_TRY(hx_normalize(&tokenizer->normalizer, &(hx_cancel){0}, scratch, &text, &(const uint8_t *){NULL}));
    return text.size ? hx_added_tokens_insert(&tokenizer->normalized_tokens, text, token) : HX_OK;
}

static hx_status load_added_tokens(hx_tokenizer *tokenizer, json_t *root, json_t *config, json_t *spellings)
{
    if (!json_is_array(hx_json_get(root, "added_tokens")))
        HX_TRY(hx_json_put(root, "added_tokens", json_array()));
    json_t *added = hx_json_get(root, "added_tokens"), *named = json_object();
    hx_normalizer_scratch scratch = {0};
    tokenizer->splits_special_tokens = hx_json_flag(config, "split_special_tokens", false);
    hx_status status = hx_tokenizer_config_add_tokens(config, added);
    for (size_t i = 0; i < json_array_size(added) && status == HX_OK; i++)
        status = load_added_token(tokenizer, json_array_get(added, i), spellings, &scratch);
    if (status == HX_OK)
        status = hx_tokenizer_config_named_tokens(config, named);
    tokenizer->eos_token = hx_token_spelled(spellings, hx_json_text(named, "eos_token", ""));
    json_decref(named);
    hx_normalizer_scratch_free(&scratch);
    return status;
}

static hx_status load(hx_tokenizer *tokenizer, json_t *root, json_t *config)
{
    const json_t *model = hx_json_get(root, "model");
    HX_TRY(hx_bpe_check(model));
    HX_TRY(hx_normalizer_load(&tokenizer->normalizer, hx_json_get(root, "normalizer")));
    HX_TRY(hx_pretokenizer_open(hx_json_get(root, "pre_tokenizer"), &tokenizer->pretokenizer));
    HX_TRY(load_post_processor(tokenizer, hx_json_get(root, "post_processor")));
    tokenizer->vocabulary.is_byte_level = hx_pretokenizer_is_byte_level(tokenizer->pretokenizer);
    HX_TRY(load_decoder(tokenizer, hx_json_get(root, "decoder")));
    json_t *spellings = hx_json_get(model, "vocab");
    HX_TRY(hx_vocabulary_load(&tokenizer->vocabulary, spellings));
    HX_TRY(hx_bpe_load(&tokenizer->bpe, model, &tokenizer->vocabulary));
    return load_added_tokens(tokenizer, root, config, spellings);
}

hx_status hx_tokenizer_open(const char *model_dir, hx_tokenizer **tokenizer_out)
{
    hx_path path;
    HX_TRY(hx_path_format(&path, "%s/tokenizer.json", model_dir));
    if (access(path.text, F_OK) != 0)
        return HX_FAIL(HX_NOT_FOUND, "%s has no tokenizer.json; tokenizer.model and vocab.json alone are not supported",
                       model_dir);
    json_t *root = NULL, *config = NULL;
    HX_TRY(hx_json_read(path.text, &root));
    if (hx_tokenizer_config_read(model_dir, &config) != HX_OK)
        hx_log(HX_LOG_WARNING, "the tokenizer goes by tokenizer.json alone: %s", hx_last_error());
    hx_tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    hx_status status = tokenizer ? load(tokenizer, root, config) : HX_OUT_OF_MEMORY();
    json_decref(config);
    json_decref(root);
#ifdef __GLIBC__
    malloc_trim(0); /* the tree was up to 100 MiB of small blocks, which glibc would keep */
#endif
    if (status != HX_OK) {
        hx_tokenizer_close(tokenizer);
        return HX_FAIL(
            status, "%s: %s%s", path.text, hx_last_error(),
            status == HX_UNSUPPORTED ? "; use a model whose tokenizer is BPE, such as Llama 3, Mistral or Qwen" : "");
    }
    *tokenizer_out = tokenizer;
    return HX_OK;
}

void hx_tokenizer_close(hx_tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    free(tokenizer->added_ids.bytes);
    free(tokenizer->leading_tokens.bytes);
    free(tokenizer->trailing_tokens.bytes);
    hx_pretokenizer_close(tokenizer->pretokenizer);
    hx_added_tokens_free(&tokenizer->normalized_tokens);
    hx_added_tokens_free(&tokenizer->raw_tokens);
    hx_bpe_free(&tokenizer->bpe);
    hx_vocabulary_free(&tokenizer->vocabulary);
    free(tokenizer);
}

size_t hx_tokenizer_size(const hx_tokenizer *tokenizer)
{
    return hx_vocabulary_size(&tokenizer->vocabulary);
}

const uint32_t *hx_tokenizer_added(const hx_tokenizer *tokenizer, size_t *count_out)
{
    *count_out = tokenizer->added_ids.size / sizeof(uint32_t);
    return tokenizer->added_ids.bytes;
}

bool hx_tokenizer_eos(const hx_tokenizer *tokenizer, uint32_t *token_out)
{
    *token_out = tokenizer->eos_token;
    return tokenizer->eos_token != HX_NO_TOKEN;
}

bool hx_tokenizer_strips_first_space(const hx_tokenizer *tokenizer)
{
    return tokenizer->strips_first_space;
}

const char *hx_tokenizer_special(const hx_tokenizer *tokenizer, uint32_t token, size_t *bytes_out)
{
    hx_text spelling = hx_vocabulary_special(&tokenizer->vocabulary, token);
    *bytes_out = spelling.size;
    return spelling.bytes;
}

const char *hx_tokenizer_piece(const hx_tokenizer *tokenizer, uint32_t token, size_t *bytes_out)
{
    hx_text piece = hx_vocabulary_piece(&tokenizer->vocabulary, token);
    *bytes_out = piece.size;
    return piece.bytes;
}

hx_status hx_tokenizer_decode(const hx_tokenizer *tokenizer, const uint32_t *tokens, size_t count, char **text_out,
                              size_t *bytes_out)
{
    hx_buffer joined = {0}, text = {0};
    hx_status status = HX_OK;
    for (size_t i = 0; i < count && status == HX_OK; i++) {
        hx_text piece = hx_vocabulary_piece(&tokenizer->vocabulary, tokens[i]);
        status = hx_buffer_append(&joined, piece.bytes, piece.size);
    }
    if (tokenizer->strips_first_space && hx_text_starts(hx_text_of(&joined), hx_text_from(" ")))
        hx_buffer_drop_front(&joined, 1);
    if (status == HX_OK)
        status = hx_utf8_repair(hx_text_of(&joined), &text);
    if (status == HX_OK)
        status = hx_buffer_append(&text, "", 1);
    free(joined.bytes);
    if (status != HX_OK) {
        free(text.bytes);
        return status;
    }
    *text_out = text.bytes;
    *bytes_out = text.size - 1;
    return HX_OK;
}
