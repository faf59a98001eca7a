#include "engine/text/tokenizer/pretokenizer.h"

#include "base/error.h"
#include "engine/text/tokenizer/vocabulary.h"

#include <oniguruma.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_STEPS = 16 };

/* GPT-2's pattern, which ByteLevel implies and tokenizer.json does not spell out. */
static const char byte_level_pattern[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

/* Each step cuts the pieces that the one before it left. */
typedef struct step {
    OnigRegex pattern; /* NULL for a step that only rewrites a piece */
    bool drop_matches, drop_gaps;
    bool joins_previous, joins_next; /* a match goes with the gap on that side */
    /* Of a step without a pattern. */
    const char *space;                  /* what each space becomes */
    bool prefixes_first, prefixes_rest; /* the first piece of a text, or any other, gets a space if it has none */
} step;

struct hx_pretokenizer {
    step steps[MAX_STEPS];
    size_t step_count;
    bool byte_level;
};

static void start_oniguruma(void)
{
    onig_initialize((OnigEncoding[]){ONIG_ENCODING_UTF8}, 1);
}

static hx_status add_step(hx_pretokenizer *pretokenizer, const char *pattern, OnigSyntaxType *syntax, step added)
{
    if (pretokenizer->step_count == MAX_STEPS)
        return HX_FAIL(HX_UNSUPPORTED, "a pre_tokenizer of more than %d steps is not supported", MAX_STEPS);
    if (pattern) {
        OnigErrorInfo info;
        const OnigUChar *start = (const OnigUChar *)pattern;
        int result = onig_new(&added.pattern, start, start + strlen(pattern), ONIG_OPTION_NONE, ONIG_ENCODING_UTF8,
                              syntax, &info);
        if (result != ONIG_NORMAL) {
            OnigUChar cause[ONIG_MAX_ERROR_MESSAGE_LEN];
            onig_error_code_to_str(cause, result, &info);
            return HX_FAIL(HX_INVALID, "the pre_tokenizer's pattern is not valid: %s", (const char *)cause);
        }
    }
    pretokenizer->steps[pretokenizer->step_count++] = added;
    return HX_OK;
}

static hx_status add_split(hx_pretokenizer *pretokenizer, const json_t *description)
{
    const char *behavior = hx_json_text(description, "behavior", "unnamed");
    bool removed = !strcmp(behavior, "Removed"), invert = hx_json_flag(description, "invert", false);
    bool joins_previous = !invert && !strcmp(behavior, "MergedWithPrevious"),
         joins_next = !invert && !strcmp(behavior, "MergedWithNext");
    if (!removed && !joins_previous && !joins_next && strcmp(behavior, "Isolated") != 0)
        return HX_FAIL(HX_UNSUPPORTED, "Split with behavior %s is not supported", behavior);
    const json_t *pattern = hx_json_get(description, "pattern");
    const char *regex = hx_json_text(pattern, "Regex", NULL), *literal = hx_json_text(pattern, "String", NULL);
    if (!regex && !literal)
        return HX_FAIL(HX_INVALID, "the pre_tokenizer's Split has no pattern");
    return add_step(pretokenizer, regex ? regex : literal, regex ? ONIG_SYNTAX_DEFAULT : ONIG_SYNTAX_ASIS,
                    (step){.drop_matches = removed && !invert,
                           .drop_gaps = removed && invert,
                           .joins_previous = joins_previous,
                           .joins_next = joins_next});
}

/* The mapping of bytes to characters needs no step: the vocabulary undoes it instead. */
static hx_status add_byte_level(hx_pretokenizer *pretokenizer, const json_t *description)
{
    pretokenizer->byte_level = true;
    if (hx_json_flag(description, "add_prefix_space", true))
        HX_TRY(add_step(pretokenizer, NULL, NULL, (step){.space = " ", .prefixes_first = true, .prefixes_rest = true}));
    if (hx_json_flag(description, "use_regex", true))
        HX_TRY(add_step(pretokenizer, byte_level_pattern, ONIG_SYNTAX_DEFAULT, (step){0}));
    return HX_OK;
}

static hx_status add_metaspace(hx_pretokenizer *pretokenizer, const json_t *description)
{
    const char *scheme = hx_json_flag(description, "add_prefix_space", true)
                             ? hx_json_text(description, "prepend_scheme", "always")
                             : "never";
    if (strcmp(hx_json_text(description, "replacement", ""), HX_SPACE_MARK) != 0)
        return HX_FAIL(HX_UNSUPPORTED, "Metaspace with a replacement other than " HX_SPACE_MARK " is not supported");
    HX_TRY(add_step(pretokenizer, NULL, NULL,
                    (step){.space = HX_SPACE_MARK,
                           .prefixes_first = strcmp(scheme, "never") != 0,
                           .prefixes_rest = !strcmp(scheme, "always")}));
    return hx_json_flag(description, "split", true)
               ? add_step(pretokenizer, HX_SPACE_MARK, ONIG_SYNTAX_ASIS, (step){.joins_next = true})
               : HX_OK;
}

static hx_status add_described(hx_pretokenizer *pretokenizer, const json_t *description)
{
    const char *type = hx_json_text(description, "type", "unnamed");
    if (!strcmp(type, "Sequence")) {
        const json_t *parts = hx_json_get(description, "pretokenizers");
        for (size_t i = 0; i < json_array_size(parts); i++)
            HX_TRY(add_described(pretokenizer, json_array_get(parts, i)));
        return HX_OK;
    }
    if (pretokenizer->byte_level)
        return HX_FAIL(HX_UNSUPPORTED, "pre_tokenizer %s after ByteLevel is not supported", type);
    if (!strcmp(type, "ByteLevel"))
        return add_byte_level(pretokenizer, description);
    if (!strcmp(type, "Metaspace"))
        return add_metaspace(pretokenizer, description);
    if (!strcmp(type, "Split"))
        return add_split(pretokenizer, description);
    if (!strcmp(type, "Digits"))
        return add_step(pretokenizer, hx_json_flag(description, "individual_digits", false) ? "\\p{N}" : "\\p{N}+",
                        ONIG_SYNTAX_DEFAULT, (step){0});
    return HX_FAIL(HX_UNSUPPORTED, "pre_tokenizer %s is not supported", type);
}

hx_status hx_pretokenizer_open(const json_t *description, hx_pretokenizer **pretokenizer_out)
{
    static pthread_once_t started = PTHREAD_ONCE_INIT;
    pthread_once(&started, start_oniguruma);
    hx_pretokenizer *pretokenizer = calloc(1, sizeof *pretokenizer);
    if (!pretokenizer)
        return HX_OUT_OF_MEMORY();
    hx_status status = description ? add_described(pretokenizer, description) : HX_OK;
    if (status != HX_OK) {
        hx_pretokenizer_close(pretokenizer);
        return status;
    }
    *pretokenizer_out = pretokenizer;
    return HX_OK;
}

void hx_pretokenizer_close(hx_pretokenizer *pretokenizer)
{
    for (size_t i = 0; pretokenizer && i < pretokenizer->step_count; i++)
        onig_free(pretokenizer->steps[i].pattern);
    free(pretokenizer);
}

bool hx_pretokenizer_is_byte_level(const hx_pretokenizer *pretokenizer)
{
    return pretokenizer->byte_level;
}

typedef struct splitter {
    const hx_pretokenizer *pretokenizer;
    const hx_word_sink *sink;
    OnigRegion *match; /* shared by the steps, so each copies its result before the next runs */
    hx_buffer rewritten[MAX_STEPS];
    bool is_first; /* no piece has come before, not even one that was dropped */
} splitter;

static hx_status run_step(splitter *job, size_t index, hx_text text);

static hx_status cut_at_matches(splitter *job, size_t index, hx_text text)
{
    const step *rule = &job->pretokenizer->steps[index];
    const OnigUChar *first = (const OnigUChar *)text.bytes, *last = first + text.size;
    size_t done = 0;
    for (size_t from = 0; from < text.size;) {
        int found = onig_search(rule->pattern, first, last, first + from, last, job->match, ONIG_OPTION_NONE);
        if (found == ONIG_MISMATCH)
            break;
        if (found < 0)
            return HX_FAIL(HX_INVALID, "the tokenizer's pattern gave up on a very long run of like characters in the "
                                       "text; shorten the run");
        size_t begin = (size_t)found, end = (size_t)job->match->end[0];
        size_t cut = rule->joins_previous ? end : begin;
        if (!rule->drop_gaps)
            HX_TRY(run_step(job, index + 1, hx_text_slice(text, done, cut)));
        job->is_first &= !cut;
        done = rule->joins_next ? cut : end;
        if (!rule->drop_matches)
            HX_TRY(run_step(job, index + 1, hx_text_slice(text, cut, done)));
        job->is_first &= !done;
        from = end;
        if (begin == end && end < text.size)
            hx_utf8_next(text, &from);
    }
    return rule->drop_gaps ? HX_OK : run_step(job, index + 1, hx_text_slice(text, done, text.size));
}

static hx_status rewrite_spaces(splitter *job, size_t index, hx_text text)
{
    const step *rule = &job->pretokenizer->steps[index];
    hx_buffer *made = &job->rewritten[index];
    hx_text space = hx_text_from(rule->space);
    made->size = 0;
    if ((job->is_first ? rule->prefixes_first : rule->prefixes_rest) && *text.bytes != ' ' &&
        !hx_text_starts(text, space))
        HX_TRY(hx_buffer_append(made, space.bytes, space.size));
    for (const char *found; (found = memchr(text.bytes, ' ', text.size));) {
        HX_TRY(hx_buffer_append(made, text.bytes, (size_t)(found - text.bytes)));
        HX_TRY(hx_buffer_append(made, space.bytes, space.size));
        text = hx_text_slice(text, (size_t)(found - text.bytes) + 1, text.size);
    }
    HX_TRY(hx_buffer_append(made, text.bytes, text.size));
    if (made->size > INT32_MAX)
        return HX_FAIL(HX_INVALID, "the text is longer than 2 GiB once its spaces are marked; shorten it");
    return run_step(job, index + 1, hx_text_of(made));
}

static hx_status run_step(splitter *job, size_t index, hx_text text)
{
    if (!text.size)
        return HX_OK;
    if (index == job->pretokenizer->step_count)
        return job->sink->take(job->sink->context, text);
    return job->pretokenizer->steps[index].pattern ? cut_at_matches(job, index, text)
                                                   : rewrite_spaces(job, index, text);
}

hx_status hx_pretokenizer_split(const hx_pretokenizer *pretokenizer, hx_text text, bool is_first,
                                const hx_word_sink *sink)
{
    splitter job = {.pretokenizer = pretokenizer, .sink = sink, .match = onig_region_new(), .is_first = is_first};
    if (!job.match)
        return HX_OUT_OF_MEMORY();
    hx_status status = run_step(&job, 0, text);
    onig_region_free(job.match, 1);
    for (size_t i = 0; i < pretokenizer->step_count; i++)
        free(job.rewritten[i].bytes);
    return status;
}
