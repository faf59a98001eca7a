/* What a chat template takes and how its model replies. It is learned by having the template render made-up
 * conversations. Any thread. */
#ifndef HX_ENGINE_TEXT_CHAT_CHAT_TRAITS_H
#define HX_ENGINE_TEXT_CHAT_CHAT_TRAITS_H

#include "engine/text/jinja/jinja.h"
#include "engine/text/reply/reply.h"

enum { HX_EFFORT_COUNT = 7 };
/* The values of reasoning_effort, from "none" to "max". */
extern const char *const HX_EFFORTS[HX_EFFORT_COUNT];

/* Zeroed is a template that takes a conversation as it comes. */
typedef struct hx_chat_traits {
    bool knows_developer, shows_tools;
    bool needs_tool_list;   /* it does not show them, but takes hx_chat_tool_list_add's messages */
    bool needs_whole_tools; /* it fails on a tool without a description or parameters */
    bool needs_reasoning;   /* it fails on a message from the assistant that has none */
    /* Of a message with calls. */
    hx_id_style ids;
    bool needs_text_arguments, needs_null_content, refuses_content_with_reasoning;
    const hx_call_syntax *calls; /* NULL unless its calls can be read */
    unsigned newlines_before_calls;
    const hx_reasoning_syntax *reasoning;      /* NULL if the model does not reason */
    bool has_enable_thinking, has_thinking;    /* variables that switch reasoning */
    bool thinks_by_default;                    /* as if enable_thinking were true */
    const char *effort_names[HX_EFFORT_COUNT]; /* the nearest that it takes to each; NULL if it takes none */
} hx_chat_traits;

/* `named` has the template's bos_token and the like. */
hx_chat_traits hx_chat_traits_learn(const hx_tokenizer *tokenizer, const hx_jinja *template, hx_text source,
                                    const json_t *named);

#endif
