"""Has jinja2 render tool calls as a model would write them, reads them back, and renders the next turn."""

import json
import re
from dataclasses import dataclass, field
from os.path import commonprefix
from pathlib import Path

from engine.chat_tools import Json, chat_probe, jinja2_text, say, write_byte_tokenizer
from engine.test_reply import CALL, MAYBE, parts_of

NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
THINKING = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
KINDS = {
    "count": {"type": "integer"},
    "digits": {"type": "string"},
    "flag": {"type": "boolean"},
    "items": {"type": "array", "items": {"type": "string"}},
    "text": {"type": "string"},
}
PROPERTIES = {key: schema | {"description": "Says."} for key, schema in KINDS.items()}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Does it.",
            "parameters": {"type": "object", "properties": properties, "required": list(properties)},
        },
    }
    for name, properties in [("write-file_2", PROPERTIES), ("now", {})]
]
CALLS = [
    ("write-file_2", {"count": -3, "digits": "12", "flag": True, "items": ["a", "]"], "text": " if a < b:\n\t{é😀}\n"}),
    ("now", {}),
]
QUESTION = say("user", "What now?")


@dataclass
class RoundTrip:
    syntax: str | None = None
    error: str = ""
    reply: str = ""
    reading: Json = field(default_factory=dict)
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)
    expected_calls: list = field(default_factory=list)
    prompt_is_exact: bool = False
    next_turn_repeats: bool = False


def turn_with(calls: list, ids: list[str], as_text: bool, content: str | None, reasoning: str) -> Json:
    made = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for (name, values), id in zip(calls, ids, strict=False)
        for arguments in [json.dumps(values, ensure_ascii=False) if as_text else values]
    ]
    thoughts = {"reasoning_content": reasoning, "thinking": reasoning} if reasoning else {}
    return say("assistant", content, tool_calls=made, **thoughts)


def result_of(turn: Json) -> Json:
    call = turn["tool_calls"][0]
    return say("tool", "THE RESULT", tool_call_id=call["id"], name=call["function"]["name"])


def round_trip(build_dir: Path, folder: Path, source: str, turn_ends: list[str]) -> RoundTrip:
    """The reply is the template's own text, from the opening of the turn up to the first of `turn_ends` after the
    calls."""
    tokenizer = write_byte_tokenizer(folder, list(NAMED.values()))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": source, **NAMED}))

    def encode(*messages: Json) -> Json:
        (result,) = chat_probe(build_dir, [{"messages": messages, "tools": TOOLS, "kwargs": THINKING}], "chat", folder)
        return result | {"text": tokenizer.decode(result.get("tokens", []), skip_special_tokens=False)}

    def render(*messages: Json) -> str:
        variables = {"messages": list(messages), "tools": TOOLS, "documents": None, "add_generation_prompt": True}
        return jinja2_text(source, variables | NAMED | THINKING) or ""

    first = encode(QUESTION)
    if "error" in first:
        return RoundTrip(error=first["error"])
    syntax = first["format"]["calls"]
    made = RoundTrip(syntax, prompt_is_exact=first["text"] == render(QUESTION))
    ids = [f"functions.{name}:{i}" if syntax == "kimi-k2" else f"abcdefgh{i}" for i, (name, _) in enumerate(CALLS)]
    ways = [
        turn_with(CALLS[:count], ids, as_text, content, "I think.")
        for as_text in (False, True)
        for count in (2, 1)
        for content in ("Wait.", "", None)
    ]
    history = next(filter(lambda text: "é😀" in text, (render(QUESTION, turn, result_of(turn)) for turn in ways)), "")
    opening, history = (text.rpartition(QUESTION["content"])[2] for text in (first["text"], history))
    same = commonprefix([opening, history])  # noqa: RUF071
    same = same if same == opening else re.sub("<[^>]*$", "", same)  # a prompt may end in tags that the history lacks
    reply = history[len(same) :].partition("THE RESULT")[0]
    last = reply.find("é😀")
    has_second = "now" in reply[last:]
    last = reply.index("now", last) if has_second else last
    made.reply = reply[: min([reply.index(end, last) for end in turn_ends if end in reply[last:]], default=0)]
    made.expected_calls = CALLS[: 1 + has_second]

    tokens = tokenizer.encode(made.reply, add_special_tokens=False).ids
    made.reading = first["format"] | ({} if same == opening else {"thinking": MAYBE})
    (read,) = chat_probe(build_dir, [{"tokens": tokens, "tools": TOOLS, **made.reading}], "reply", folder)
    made.reasoning, made.content, calls = parts_of(read)
    made.calls = [(name, json.loads(arguments)) for name, arguments in calls]
    if calls:
        given_ids = [event[5] or f"call_{event[4]}" for event in read["events"] if event[1] == CALL]
        turn = turn_with(made.calls, given_ids, True, made.content or None, made.reasoning)
        second = encode(QUESTION, turn, result_of(turn))["text"].rpartition(QUESTION["content"])[2]
        made.next_turn_repeats = second.startswith(history[: history.index(made.reply) + len(made.reply)])
    return made
