/* helixkv tokenize: prints a prompt's token ids. */
#include "base/error.h"
#include "cli/command.h"
#include "cli/prompt.h"
#include "engine/hub.h"
#include "engine/tokenizer.h"

#include <stdio.h>
#include <stdlib.h>

static hx_status choose_source(const hx_options *options, hx_option *source_out)
{
    return hx_options_one_of(options, HX_OPTION_LIST(HX_OPT_PROMPT, HX_OPT_PROMPT_FILE), source_out);
}

static hx_status check(const hx_options *options)
{
    hx_option source;
    return choose_source(options, &source);
}

static hx_status encode(const char *model, const char *text, size_t text_bytes, uint32_t **tokens_out,
                        size_t *count_out)
{
    hx_path model_dir;
    hx_tokenizer *tokenizer = NULL;
    HX_TRY(hx_hub_resolve(model, HX_TOKENIZER_FILES, &model_dir));
    HX_TRY(hx_tokenizer_open(model_dir.text, &tokenizer));
    hx_status status = hx_tokenizer_encode(tokenizer, text, text_bytes, tokens_out, count_out);
    hx_tokenizer_close(tokenizer);
    return status;
}

/* Printed directly: a JSON tree of millions of ids would take ten times their memory. */
static void print_tokens(const uint32_t *tokens, size_t count, bool as_json)
{
    fputs(as_json ? "{\"token_ids\": [" : "[", stdout);
    for (size_t i = 0; i < count; i++)
        printf("%s%u", i ? ", " : "", tokens[i]);
    puts(as_json ? "]}" : "]");
}

static hx_status run(const hx_options *options)
{
    hx_option source;
    char *text = NULL;
    uint32_t *tokens = NULL;
    size_t text_bytes = 0, count = 0;
    HX_TRY(choose_source(options, &source));
    HX_TRY(hx_prompt_read(options, source, &text, &text_bytes));
    hx_status status = encode(hx_option_text(options, HX_OPT_MODEL), text, text_bytes, &tokens, &count);
    if (status == HX_OK)
        print_tokens(tokens, count, hx_option_number(options, HX_OPT_JSON));
    free(tokens);
    free(text);
    return status;
}

const hx_command hx_tokenize_command = {
    .name = "tokenize",
    .summary = "Print a prompt's token ids, in the form that --tokens and --prompt-ids read",
    .example = "tokenize --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt-file report.txt > tokens.json",
    .options = HX_OPTION_LIST(HX_OPT_MODEL, HX_OPT_PROMPT, HX_OPT_PROMPT_FILE, HX_COMMON_OPTIONS),
    .required = HX_OPTION_LIST(HX_OPT_MODEL),
    .check = check,
    .run = run,
};
