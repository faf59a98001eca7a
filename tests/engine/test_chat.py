"""From OpenAI's messages to prompt tokens, through a model's files."""

import json
from pathlib import Path
from typing import Any

import pytest
from engine.chat_tools import (
    ARGUMENTS,
    CONVERSATIONS,
    QUESTION,
    RESULT,
    TOOLS,
    Json,
    call,
    chat_probe,
    jinja2_text,
    published_templates,
    say,
    write_byte_tokenizer,
)
from engine.test_reply import BARE, MAYBE, NEVER, OPEN, PLAIN, TAGGED, parts_of
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

ECHO = "{{ messages|tojson }}"
PATTERN = '<tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call>'
SPECIAL = {"bos_token": "<|begin_of_text|>", "eos_token": "<|im_end|>"}


def in_brief(result: Json) -> Json:
    return (
        result | {"format": [result["format"]["calls"], result["format"]["thinking"]]} if "format" in result else result
    )


class Model:
    def __init__(self, build_dir: Path, folder: Path) -> None:
        self.build_dir, self.folder = build_dir, folder
        self.tokenizer = write_byte_tokenizer(
            folder, [*SPECIAL.values(), "<|eot_id|>"], ["<tool_call>", "</tool_call>"]
        )

    def write(self, name: str, content: str | Json) -> None:
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(content if isinstance(content, str) else json.dumps(content))

    def use(self, template: Any) -> None:
        self.write("tokenizer_config.json", {"chat_template": template, **SPECIAL})

    def encode(self, **fields: Any) -> Json:
        return in_brief(chat_probe(self.build_dir, [{"messages": [QUESTION], **fields}], "chat", self.folder)[0])

    def text(self, **fields: Any) -> str:
        result = self.encode(**fields)
        return result.get("error") or self.tokenizer.decode(result["tokens"], skip_special_tokens=False)


@pytest.fixture
def model(build_dir: Path, tmp_path: Path) -> Model:
    return Model(build_dir, tmp_path)


def test_smollm2_from_the_hub(build_dir: Path, smollm2: str) -> None:
    cases = [{"messages": messages, "prefix_only": prefix} for messages in CONVERSATIONS for prefix in (False, True)]
    *results, refusal = chat_probe(build_dir, [*cases, {"messages": [QUESTION], "tools": TOOLS}], "chat", smollm2)
    source = json.loads(Path(hf_hub_download(smollm2, "tokenizer_config.json")).read_text())["chat_template"]
    tokenizer = Tokenizer.from_file(hf_hub_download(smollm2, "tokenizer.json"))
    for case, result in zip(cases, results, strict=True):
        text = jinja2_text(source, case | {"add_generation_prompt": not case["prefix_only"]})
        assert in_brief(result) == {
            "tokens": tokenizer.encode(text, add_special_tokens=False).ids,
            "format": [PLAIN, NEVER],
        }
    assert refusal["unsupported"] and refusal["error"].startswith("tools are not supported")


THOUGHT = "<think>\nHm.\n\nSo.\n</think>\n\n"
QWEN_CALL = (
    f'<tool_call>\n{{"name": "weather", "arguments": {json.dumps(ARGUMENTS, ensure_ascii=False)}}}\n</tool_call>'
)
LLAMA_CALL = f'{{"name": "weather", "parameters": {json.dumps(ARGUMENTS, ensure_ascii=False)}}}<|eot_id|>'


@pytest.mark.parametrize(
    ("name", "kwargs", "reading", "reply"),
    [
        ("qwen2_5", {}, [TAGGED, NEVER], f" Let me see.\n\n{QWEN_CALL}\n{QWEN_CALL}<|im_end|>"),
        ("qwen2_5", {}, [TAGGED, NEVER], f"{QWEN_CALL}<|im_end|>"),
        ("qwen3", {}, [TAGGED, MAYBE], f"{THOUGHT}{QWEN_CALL}<|im_end|>"),
        ("qwen3", {}, [TAGGED, MAYBE], f"{THOUGHT}Well.\n\n{QWEN_CALL}<|im_end|>"),
        ("qwen3_thinking_2507", {}, [TAGGED, OPEN], f"{THOUGHT.removeprefix('<think>').lstrip()}{QWEN_CALL}<|im_end|>"),
        ("llama3_1", {}, [BARE, NEVER], LLAMA_CALL),
        ("llama3_2", {"date_string": "today"}, [BARE, NEVER], LLAMA_CALL),
    ],
)
def test_the_next_prompt_repeats_what_was_generated(
    model: Model, name: str, kwargs: Json, reading: list[int], reply: str
) -> None:
    source = published_templates(model.build_dir)[name]
    model.use(source)
    first = model.encode(tools=TOOLS, kwargs=kwargs)
    text = jinja2_text(
        source, {"messages": [QUESTION], "tools": TOOLS, "add_generation_prompt": True} | SPECIAL | kwargs
    )
    assert first == {"tokens": model.tokenizer.encode(text, add_special_tokens=False).ids, "format": reading}
    generated = model.tokenizer.encode(reply, add_special_tokens=False).ids
    case = {"tokens": generated, "calls": reading[0], "thinking": reading[1]}
    reasoning, content, calls = parts_of(chat_probe(model.build_dir, [case], "reply", model.folder)[0])
    assert calls
    answer = say(
        "assistant", content or None, reasoning_content=reasoning or None, tool_calls=[call(*c) for c in calls]
    )
    second = model.encode(messages=[QUESTION, answer, RESULT], tools=TOOLS, kwargs=kwargs)["tokens"]
    assert second[: len(first["tokens"]) + len(generated)] == first["tokens"] + generated


def test_how_a_reply_is_read_follows_the_prompt(model: Model) -> None:
    templates = published_templates(model.build_dir)
    model.use(templates["qwen3"])
    assert model.encode(tools=[], kwargs={"enable_thinking": False})["format"] == [PLAIN, NEVER]
    model.use(templates["deepseek_r1_distill"])
    assert model.encode()["format"] == [PLAIN, OPEN]
    for name, words in [("llama3", "never shows them"), ("lfm2", "unknown syntax")]:
        model.use(templates[name])
        assert words in model.encode(tools=TOOLS)["error"]


def test_the_call_syntax_is_that_which_the_template_renders(model: Model) -> None:
    def syntax(words: str, rendered: str) -> int:
        loop = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}" + rendered + "{% endfor %}"
        model.use("{{ tools|tojson }}" + words + loop + "<|im_end|>{% endfor %}")
        result = model.encode(tools=TOOLS)
        assert "format" in result or "unknown syntax" in result["error"]
        return result.get("format", [PLAIN])[0]

    whole, name, arguments = "{{ c.function|tojson }}", "{{ c.function.name }}", "{{ c.function.arguments|tojson }}"
    assert syntax("Never <function=f> or <invoke>.", "{{ '<tool' ~ '_call>' }}" + whole + "</tool_call>") == TAGGED
    assert syntax("", whole) == BARE
    assert syntax(PATTERN, f"<tool_calls>[{whole}]</tool_calls>") == "apriel"
    assert syntax(PATTERN, "") == TAGGED
    assert syntax('Not <tool_call></tool_call> but <calls>[{"name": N, "arguments": A}]</calls>', "") == PLAIN
    for rendered in [
        f"<calls>[{whole}]</calls>",
        f"<tool_call>[{whole}]</tool_call>",
        f"<tool_call>{name}\n{arguments}</tool_call>",
        f'<tool_call>{{"name": "{name}", "input": {arguments} }}</tool_call>',
        f"[CALL]{whole}",
    ]:
        assert syntax(PATTERN + ' ipython "parameters":', rendered) == PLAIN, rendered


def test_each_file_takes_its_turn(model: Model) -> None:
    assert "has no chat template" in model.text()
    model.write("chat_template.json", {"chat_template": "processor {{ bos_token }}"})
    assert model.text() == "processor "
    named = {
        "default": "usual {{ bos_token }} {{ eos_token }}",
        "tool_use": PATTERN + "{{ tools|length }}",
        "rag": "{{",
    }
    config = {"chat_template": [{"name": name, "template": source} for name, source in named.items()]}
    config |= {"bos_token": {"content": "B"}, "eos_token": "E", "pad_token": None, "add_bos_token": True}
    model.write("tokenizer_config.json", config)
    assert (model.text(), model.text(tools=TOOLS)) == ("usual B E", PATTERN + "2")
    model.write("special_tokens_map.json", {"eos_token": {"content": "<|eot_id|>"}})
    assert model.text(kwargs={"bos_token": "given"}) == "usual given <|eot_id|>"
    model.write("tokenizer_config.json", config | {"added_tokens_decoder": {}})
    model.write("chat_template.jinja", "file {{ eos_token }} {{ tools }} {{ documents }}\n")
    assert model.text() == "file E None None"
    model.write("additional_chat_templates/tool_use.jinja", "\n{% include 'x' %}")
    assert "line 2: the tag 'include'" in model.text(tools=TOOLS)
    model.write("tokenizer_config.json", "{")
    assert "tokenizer_config.json is not valid JSON" in model.text()


def test_messages_are_normalized(model: Model) -> None:
    parts = [{"type": "text", "text": "a\0"}, {"type": "text", "text": "b", "cache_control": {}}]
    huge = '{"n": 123456789012345678901234567890}'
    pairs = [
        (say("developer", parts), say("system", "a\0\nb")),
        (say("user", [], name="me", own=1), say("user", "", name="me", own=1)),
        (say("assistant", None, tool_calls=[], audio=None, function_call=None), say("assistant", "")),
        (say("assistant", None, refusal="No"), say("assistant", "No", refusal="No")),
        (say("assistant", "", reasoning="r"), say("assistant", "", reasoning="r", thinking="r", reasoning_content="r")),
        (
            {
                "role": "assistant",
                "tool_calls": [call("f", given) for given in ('{"b": 1, "a": 2}', "", {"c": 3}, huge)],
            },
            say("assistant", "", tool_calls=[call("f", given) for given in ({"b": 1, "a": 2}, {}, {"c": 3}, huge)]),
        ),
    ]
    model.use(ECHO)
    assert json.loads(model.text(messages=[given for given, _ in pairs])) == [expected for _, expected in pairs]
    model.use("{{ messages[0].role == 'developer' }}")
    assert model.text(messages=[say("developer", "")]) == "True"


def test_an_error_starts_with_its_field(model: Model) -> None:
    messages = [
        ("hello", " must be an object"),
        (say("robot", ""), ".role "),
        (say("user", None), ".content "),
        (say("user", 1), ".content "),
        (say("user", ["a", {"type": "image_url"}]), ".content[1].type 'image_url' is not supported"),
        (say("user", [{"type": "text"}]), ".content[0].text "),
        (say("user", [1]), ".content[0] "),
        (say("user", "", tool_calls=[call("f", "")]), ".tool_calls "),
        (say("tool", "", tool_call_id=1), ".tool_call_id "),
        (say("assistant", "", reasoning_content=[]), ".reasoning_content "),
        (say("assistant", "", function_call={}), ".function_call "),
        (say("assistant", "", tool_calls={}), ".tool_calls "),
        (say("assistant", "", tool_calls=[call("", "")]), ".tool_calls[0].function.name "),
        (say("assistant", "", tool_calls=[call("f", "{")]), ".tool_calls[0].function.arguments "),
    ]
    cases = [({"messages": [QUESTION, message]}, f"messages[1]{start}") for message, start in messages]
    cases += [({"messages": given}, "messages must") for given in (None, [], "hi")]
    cases += [
        ({"tools": {}}, "tools must"),
        ({"tools": [TOOLS[0], {"type": "web_search"}]}, "tools[1].type 'web_search'"),
        ({"tools": [{"function": {"name": "f", "parameters": "x"}}]}, "tools[0].function.parameters "),
        ({"kwargs": []}, "chat_template_kwargs must"),
        ({"kwargs": {"tools": []}}, "chat_template_kwargs.tools "),
        ({"kwargs": {"why": "Take turns"}}, "messages failed in the model's chat template: line 1: Take turns"),
        ({}, "messages came out empty"),
    ]
    model.use("{{ raise_exception(why) if why }}")
    results = chat_probe(model.build_dir, [{"messages": [QUESTION]} | case for case, _ in cases], "chat", model.folder)
    assert [result["error"][: len(start)] for result, (_, start) in zip(results, cases, strict=True)] == [
        start for _, start in cases
    ]
