/* helixkv tokenize: prints a prompt's token ids. */
#include "base/error.h"
#include "cli/common/command.h"
#include "cli/common/prompt.h"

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
    hx_tokenizer *tokenizer = NULL;
    uint32_t *tokens = NULL;
    size_t count = 0;
    HX_TRY(choose_source(options, &source));
    hx_status status = hx_prompt_encode(hx_prompt_from(options, source), hx_option_text(options, HX_OPT_MODEL),
                                        &tokenizer, &tokens, &count);
    if (status == HX_OK)
        print_tokens(tokens, count, hx_option_number(options, HX_OPT_JSON));
    free(tokens);
    hx_tokenizer_close(tokenizer);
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
