/* The one request that Chat Completions, Responses and Messages all make: a conversation, what the reply must look
 * like, and how to sample it. An API reads its body into this, and writes the reply in its own shape. The request's
 * thread. */
#ifndef HX_RPC_HTTP_API_CALL_TURN_H
#define HX_RPC_HTTP_API_CALL_TURN_H

#include "rpc/http_api/call/call.h"

typedef enum hx_api_tool_choice { HX_API_TOOLS_AUTO, HX_API_TOOLS_NONE, HX_API_TOOLS_REQUIRED } hx_api_tool_choice;

/* Zeroed at first. It owns the two lists, the prompt and the constraint, and borrows the rest. */
typedef struct hx_api_turn {
    hx_api_body kind;
    json_t *messages, *tools; /* in the shape of Chat Completions; a plain completion has neither */
    bool continues_last;      /* the reply goes on from the last message */
    const char *reasoning_effort;
    hx_api_tool_choice tool_choice;
    const char *tool_name; /* the one that is required, or NULL for any */
    bool wants_json;
    const json_t *schema;    /* of that JSON, or NULL for any object */
    const char *schema_path; /* for errors */
    hx_constraint *constraint;
    hx_generation generation;
    hx_served_prompt prompt;
} hx_api_turn;

/* Parses the body, and reads the fields that all APIs share. Close the turn even if this fails. */
hx_status hx_api_turn_open(hx_api_call *call, hx_api_body kind, hx_api_turn *turn);
/* Once the API has read its own fields: makes the prompt, and what holds the reply to its format. */
hx_status hx_api_turn_prepare(hx_api_call *call, hx_api_turn *turn);
/* Whether a reply ended before its time: at its length, or at a stop string where it had to have a format. */
bool hx_api_turn_was_cut(const hx_api_turn *turn, const hx_ending *ending);
/* Before a failure is reported. */
void hx_api_turn_close(hx_api_call *call, hx_api_turn *turn);

/* ---- For an API whose conversation has another shape. These keep a reference to the JSON that they are given. */

/* Adds a message, or with `joins` gives the last one if it has this role. The system messages at the start always join,
 * as many templates take only one. NULL when out of memory, which the next two report. */
json_t *hx_api_add_message(hx_api_turn *turn, const char *role, bool joins);
/* Adds the string that `holder` has under `key` to the message's content. An error starts with ".key". */
hx_status hx_api_add_text(json_t *message, const json_t *holder, const char *key);
/* The same for the assistant's reasoning, which opens a message. */
hx_status hx_api_add_reasoning(hx_api_turn *turn, const json_t *holder, const char *key);
hx_status hx_api_add_call(hx_api_turn *turn, const json_t *id, const json_t *name, const json_t *arguments);
/* Gives the message for a call's result, whose id `holder` has under `key`. */
hx_status hx_api_add_result(hx_api_turn *turn, const json_t *holder, const char *key, json_t **message_out);
/* `tool` has the description and `strict`, and its schema under `schema_key`. */
hx_status hx_api_add_tool(hx_api_turn *turn, const json_t *name, const json_t *tool, const char *schema_key);

/* The id that the model gave the call, or else a new one that starts with `prefix`. */
json_t *hx_api_call_id(const hx_reply_event *event, const char *prefix);

#endif
