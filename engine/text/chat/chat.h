/* Turns a conversation in OpenAI's shape into a prompt, through the model's own chat template. Only the template's
 * text gives control tokens; what a caller typed stays text. Any thread. */
#ifndef HX_ENGINE_TEXT_CHAT_CHAT_H
#define HX_ENGINE_TEXT_CHAT_CHAT_H

#include "base/text/json.h"
#include "engine/text/reply/reply.h"

typedef struct hx_chat hx_chat;

/* `model` is a directory, or a hub id, whose template is downloaded if the cache lacks it. The tokenizer is borrowed.
 * A model whose template is missing or unusable opens all the same, since raw prompts need none. `template_file` is
 * NULL, or the path of a template that replaces the model's, and must be usable. */
hx_status hx_chat_open(const char *model, const char *template_file, const hx_tokenizer *tokenizer, hx_chat **chat_out);
/* Takes NULL. */
void hx_chat_close(hx_chat *chat);
/* HX_UNSUPPORTED, with the reason, if every conversation will be refused. */
hx_status hx_chat_check(const hx_chat *chat);

/* The values are as the client sent them, and are only read. Each may be NULL or null. */
typedef struct hx_conversation {
    const json_t *messages, *tools, *template_kwargs;
    bool prefix_only;  /* leaves out the opening of the assistant's turn */
    size_t max_tokens; /* this and the next are as in hx_encoding */
    hx_cancel cancel;
    /* NULL, or from "none" to "max". It sets the template's own switches, unless `template_kwargs` does. */
    const char *reasoning_effort;
    bool continues_last; /* the reply goes on with the last message, which is the assistant's */
} hx_conversation;

typedef struct hx_chat_prompt {
    uint32_t *tokens; /* the caller frees them */
    size_t token_count;
    hx_reply_format format; /* how to read the reply; it borrows the tools, and without any `calls` is NULL */
} hx_chat_prompt;

/* A bad conversation is HX_INVALID or HX_UNSUPPORTED. An error that one field caused starts with its path, as in
 * "messages[2].content must be ...". */
hx_status hx_chat_encode(const hx_chat *chat, const hx_conversation *conversation, hx_chat_prompt *prompt_out);

#endif
