#include "engine/text/reply/syntax.h"

#include "base/arith.h"

/* hx_slot's values, to be joined to literals. */
#define NAME "\1"
#define ARGUMENTS "\2"
#define ID "\3"
#define NUMBER "\4"
#define KEY "\5"
#define VALUE "\6"
#define IS_STRING "\7"
#define TYPE "\10"
#define OBJECT "\16"

#define JSON_CALL(key) "{\"name\": \"" NAME "\", \"" key "\": " ARGUMENTS "}"
#define JSON_CALL_WITH_ID "{\"name\": \"" NAME "\", \"arguments\": " ARGUMENTS ", \"id\": \"" ID "\"}"
#define RAW(pattern) HX_VALUES_RAW, pattern, ""
#define PYTHON HX_VALUES_PYTHON, KEY "=" VALUE, ", "

/* Calls that each stand between their own tags. */
#define EACH(tag, body) "<" tag ">", "", body "</" tag ">", "\n<" tag ">", ""
#define XML_FUNCTION "\n<function=" NAME ">\n" ARGUMENTS "</function>\n"
#define KEY_AND_VALUE(before, after, space)                                                                            \
    RAW("<" before "arg_key" after ">" KEY "</" before "arg_key" after ">" space "<" before "arg_value" after          \
        ">" VALUE "</" before "arg_value" after ">" space)
#define INVOKE(prefix) "<" prefix "invoke name=\"" NAME "\">\n" ARGUMENTS "</" prefix "invoke>"
#define PARAMETER(prefix, more) RAW("<" prefix "parameter name=\"" KEY "\"" more ">" VALUE "</" prefix "parameter>\n")
#define DSML(prefix, section)                                                                                          \
    "<" prefix section ">", "\n", INVOKE(prefix), "\n", "\n</" prefix section ">",                                     \
        PARAMETER(prefix, " string=\"" IS_STRING "\"")

/* Of the rows that read a template's sample, the first that fits it best is taken. */
// clang-format off
const hx_call_syntax HX_CALL_SYNTAXES[] = {
    {.name = "hermes", EACH("tool_call", "\n" JSON_CALL("arguments") "\n"), .also = OBJECT "</tool_call>"},
    {.name = "qwen3-coder", EACH("tool_call", XML_FUNCTION), RAW("<parameter=" KEY ">\n" VALUE "\n</parameter>\n")},
    {.name = "seed-oss", EACH("seed:tool_call", XML_FUNCTION), RAW("<parameter=" KEY ">" VALUE "</parameter>\n")},
    {.name = "glm-4.5", EACH("tool_call", NAME "\n" ARGUMENTS), KEY_AND_VALUE("", "", "\n")},
    {.name = "glm-4.7", "<tool_call>", "", NAME ARGUMENTS "</tool_call>", "<tool_call>", "", KEY_AND_VALUE("", "", "")},

    {.name = "llama3", "", "", JSON_CALL("parameters"), "; ", "", .single = true, .also = OBJECT,
     .tags = {"<|python_tag|>"}},
    {.name = "llama4", "", "", JSON_CALL("parameters"), "", "", .also = OBJECT, .tags = {"<|python_start|>",
     "<|python_end|>"}},
    {.name = "llama4-pythonic", "", "[", NAME "(" ARGUMENTS ")", ", ", "]", PYTHON, .tags = {"<|python_start|>",
     "<|python_end|>"}},

    {.name = "mistral-v3", "[TOOL_CALLS]", "[", JSON_CALL_WITH_ID, ", ", "]", .ids = HX_IDS_NINE_CHARACTERS,
     .also = OBJECT},
    {.name = "mistral-v11", "[TOOL_CALLS]", "", NAME "[CALL_ID]" ID "[ARGS]" ARGUMENTS, "[TOOL_CALLS]", "",
     .ids = HX_IDS_NINE_CHARACTERS, .also = NAME "[ARGS]" ARGUMENTS},
    {.name = "mistral-v13", "[TOOL_CALLS]", "", NAME "[ARGS]" ARGUMENTS, "[TOOL_CALLS]", ""},

    {.name = "deepseek-v3", "<｜tool▁calls▁begin｜>", "",
     "<｜tool▁call▁begin｜>function<｜tool▁sep｜>" NAME "\n```json\n" ARGUMENTS "\n```<｜tool▁call▁end｜>", "\n",
     "<｜tool▁calls▁end｜>"},
    {.name = "deepseek-v3.1", "<｜tool▁calls▁begin｜>", "",
     "<｜tool▁call▁begin｜>" NAME "<｜tool▁sep｜>" ARGUMENTS "<｜tool▁call▁end｜>", "", "<｜tool▁calls▁end｜>"},
    {.name = "deepseek-v3.2", DSML("｜DSML｜", "function_calls")},
    {.name = "deepseek-v4", DSML("｜DSML｜", "tool_calls")},
    {.name = "deepseek-v4.1", DSML("｜DSML｜ ", "calls")},

    {.name = "kimi-k2", "<|tool_calls_section_begin|>", "",
     "<|tool_call_begin|>" HX_ID_PREFIX NAME ":" NUMBER "<|tool_call_argument_begin|>" ARGUMENTS "<|tool_call_end|>",
     "", "<|tool_calls_section_end|>", .ids = HX_IDS_NAME_AND_NUMBER},
    {.name = "kimi-k3", "<|open|>tools<|sep|>", "",
     "<|open|>call tool=\"" NAME "\" index=\"" NUMBER "\"<|sep|>" ARGUMENTS "<|close|>call<|sep|>", "",
     "<|close|>tools<|sep|>",
     RAW("<|open|>argument key=\"" KEY "\" type=\"" TYPE "\"<|sep|>" VALUE "<|close|>argument<|sep|>")},

    /* These two are written in channels, whose reader takes any form of the header. */
    {.name = "gpt-oss", " to=functions.", "", NAME "<|channel|>commentary json" HX_CHANNEL_BODY ARGUMENTS,
     "<|end|><|start|>assistant to=functions.", "", .single = true},
    {.name = "muse", " to=", "",
     NAME HX_CHANNEL_BODY "<atem:function_calls>\n" INVOKE("atem:") "\n</atem:function_calls>",
     "<|eom|><|start|>assistant to=", "", PARAMETER("atem:", "")},

    {.name = "gemma4", "<|tool_call>", "", "call:" NAME "{" ARGUMENTS "}<tool_call|>", "<|tool_call>", "",
     HX_VALUES_GEMMA, KEY ":" VALUE, ","},
    {.name = "minimax-m1", "<tool_calls>", "\n", JSON_CALL("arguments"), "\n", "\n</tool_calls>", .also = OBJECT},
    {.name = "minimax-m2", "<minimax:tool_call>", "\n", INVOKE(""), "\n", "\n</minimax:tool_call>", PARAMETER("", "")},
    {.name = "nemotron-nano", "<TOOLCALL>", "[", JSON_CALL("arguments"), ", ", "]</TOOLCALL>", .also = OBJECT},
    {.name = "apriel", "<tool_calls>", "[", JSON_CALL("arguments"), ", ", "]</tool_calls>", .also = OBJECT},
    {.name = "apertus", "<|tools_prefix|>", "[", "{\"" NAME "\": " ARGUMENTS "}", ", ", "]<|tools_suffix|>"},
    {.name = "command-r", "Action:\n```json", "\n[\n",
     "    {\n        \"tool_name\": \"" NAME "\",\n        \"parameters\": " ARGUMENTS "\n    }", ",\n", "\n]```",
     .also = OBJECT},
    {.name = "command-a", "<|START_ACTION|>", "[\n",
     "    {\"tool_call_id\": \"" NUMBER "\", \"tool_name\": \"" NAME "\", \"parameters\": " ARGUMENTS "}", ",\n",
     "\n]<|END_ACTION|>", .also = OBJECT},
    {.name = "functionary", "<function=", "", NAME ">" ARGUMENTS "</function>", "<function=", ""},
    {.name = "gigachat3", "<|message_sep|>\n\nfunction call<|role_sep|>", "\n", JSON_CALL("arguments"), "", "", .single = true,
     .also = OBJECT},
    {.name = "gigachat3.1", "<|function_call|>", "", JSON_CALL("arguments"), "", "", .single = true, .also = OBJECT},
    {.name = "hunyuan3", "<tool_calls:opensource>", "\n",
     "<tool_call:opensource>" NAME "<tool_sep:opensource>\n" ARGUMENTS "</tool_call:opensource>", "\n",
     "\n</tool_calls:opensource>", KEY_AND_VALUE("", ":opensource", "\n")},
    {.name = "k2-horizon", "<ifm|tool_calls>", "\n", "<ifm|tool_call>" NAME "\n" ARGUMENTS "</ifm|tool_call>", "\n",
     "\n</ifm|tool_calls>", KEY_AND_VALUE("ifm|", "", "\n")},
    {.name = "lfm2", "<|tool_call_start|>", "[", NAME "(" ARGUMENTS ")", ", ", "]<|tool_call_end|>", PYTHON},
    {.name = "olmo3", "<function_calls>", "", NAME "(" ARGUMENTS ")", "\n", "</function_calls>", PYTHON},
    {.name = "minicpm5", "<function name=\"", "", NAME "\">" ARGUMENTS "</function>", "\n<function name=\"", "",
     RAW("<param name=\"" KEY "\">" VALUE "</param>"), .has_cdata = true},
    {.name = "solar", "<|tool_calls|>", "",
     "<|tool_call:begin|>" ID "<|tool_call:name|>" NAME "<|tool_call:args|>" ARGUMENTS "<|tool_call:end|>", "", ""},
    {0},
};

/* A template gets the first whose tags it has, so the commonest is last. */
const hx_reasoning_syntax HX_REASONING_SYNTAXES[] = {
    {.name = "gpt-oss", "<|channel|>analysis" HX_CHANNEL_BODY, "<|end|><|start|>assistant",
     "<|channel|>final" HX_CHANNEL_BODY, "<|end|><|start|>assistant", "", .has_channels = true},
    {.name = "muse", " to=self" HX_CHANNEL_BODY, "<|eom|><|start|>assistant", " to=user" HX_CHANNEL_BODY,
     "<|eom|><|start|>assistant", "", .has_channels = true},
    {.name = "kimi-k3", "<|open|>think<|sep|>", "<|close|>think<|sep|>", "<|open|>response<|sep|>",
     "<|close|>response<|sep|>", "<|close|>message<|sep|>"},
    {.name = "command-a", "<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", "<|END_RESPONSE|>", ""},
    {.name = "command-a-text", "<|START_THINKING|>", "<|END_THINKING|>", "<|START_TEXT|>", "<|END_TEXT|>", ""},
    {.name = "solar", "<|think|>", "<|end|><|begin|>assistant", "<|content|>", "<|end|>", "<|begin|>assistant"},
    {.name = "gemma4", "<|channel>thought", "<channel|>", "", "", ""},
    {.name = "mistral", "[THINK]", "[/THINK]", "", "", ""},
    {.name = "seed-oss", "<seed:think>", "</seed:think>", "", "", ""},
    {.name = "minimax-m3", "<mm:think>", "</mm:think>", "", "", ""},
    {.name = "hunyuan3", "<think:opensource>", "</think:opensource>", "", "", ""},
    {.name = "k2-horizon", "<ifm|think>", "</ifm|think>", "", "", ""},
    {.name = "think", HX_THINK, HX_THINK_END, "", "", ""},
    {0},
};
// clang-format on

const hx_call_syntax *hx_call_syntax_named(const char *name)
{
    for (const hx_call_syntax *row = HX_CALL_SYNTAXES; row->name; row++)
        if (!strcmp(row->name, name))
            return row;
    return NULL;
}

const hx_reasoning_syntax *hx_reasoning_syntax_named(const char *name)
{
    for (const hx_reasoning_syntax *row = HX_REASONING_SYNTAXES; row->name; row++)
        if (!strcmp(row->name, name))
            return row;
    return NULL;
}

static bool is_in_any(hx_text text, const char *const *texts, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (texts[i] && memmem(texts[i], strlen(texts[i]), text.bytes, text.size))
            return true;
    return false;
}

bool hx_syntax_writes(const hx_call_syntax *calls, const hx_reasoning_syntax *reasoning, hx_text text)
{
    if (calls) {
        const char *texts[] = {
            calls->marker,  calls->opening, calls->call,     calls->closing,
            calls->tags[0], calls->tags[1], calls->argument, calls->values == HX_VALUES_GEMMA ? HX_GEMMA_QUOTE : NULL};
        if (is_in_any(text, texts, HX_COUNT(texts)))
            return true;
    }
    if (!reasoning)
        return false;
    const char *texts[] = {reasoning->opening,        reasoning->closing,
                           reasoning->answer_opening, reasoning->answer_closing,
                           reasoning->ending,         reasoning->has_channels ? "<|constrain|>" : NULL};
    return is_in_any(text, texts, HX_COUNT(texts));
}
