"""Each family's tool calls: found from a template, read from replies, and rendered back."""

import json
import random
from pathlib import Path

import pytest
from engine.call_round_trip import CALLS, QUESTION, TOOLS, round_trip
from engine.chat_tools import Json, call, chat_probe, jinja2_text, say, write_byte_tokenizer
from engine.test_chat import Model, model
from engine.test_reply import CALL, END, MAYBE, NEVER, OPEN, Decode, bytewise, cut, decode, parts_of

__all__ = ["decode", "model"]  # fixtures


def template(
    each: str, around: tuple[str, str, str] = ("", "", ""), text: str = "{{ m.content }}", tools: bool = True
) -> str:
    """`each` writes a call `c` of the function `f`. `around` comes before, between and after the calls."""
    before, between, after = ("{{ " + json.dumps(part, ensure_ascii=False) + " }}" for part in around)
    each = each.replace("\n", "{{ '\\n' }}").replace("NAME", "{{ f.name }}").replace("JSON", "{{ f.arguments|tojson }}")
    return (
        "{{ tools|tojson }}" * tools
        + "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.tool_calls %}"
        + (text + before + "{% for c in m.tool_calls %}{% set f = c.function %}" + each)
        + ("{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + after)
        + "{% else %}{{ m.tool_call_id }}{{ m.content }}{% endif %}</s>{% endfor %}"
        + "{{ '<|turn|>assistant:' if add_generation_prompt }}"
    )


def arguments(each: str, between: str = "") -> str:
    each = each.replace("KEY", "{{ k }}").replace("RAW", "{{ v if v is string else v|tojson }}")
    return "{% for k, v in f.arguments|items %}" + each + "{{ '" + between + "' if not loop.last }}{% endfor %}"


THOUGHT = "<think>{{ m.reasoning_content }}</think>{{ m.content }}"
XML = (
    "<tool_call>\n<function=NAME>\n"
    + arguments("<parameter=KEY>\n{{ v }}\n</parameter>\n")
    + "</function>\n</tool_call>"
)
NINE = "{{ raise_exception('Bad id') if c.id|length != 9 }}"
DEEPSEEK = ("<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>")
DSML = '<｜DSML｜parameter name="KEY" string="{{ (v is string)|tojson }}">RAW</｜DSML｜parameter>\n'
GEMMA = """KEY:{{ '<|"|>' ~ v ~ '<|"|>' if v is string else v|tojson(separators=',:')|replace('"', '<|"|>') }}"""
ANALYSIS = (
    "{{ raise_exception('Not both') if m.content and m.thinking }}{% if not m.content and not m.thinking %}"
    "{# <|channel|>final<|message|> #}{% else %}<|channel|>analysis<|message|>{{ m.thinking or m.content }}"
    "<|end|><|start|>assistant{% endif %}"
)
TEMPLATES = {
    "hermes": template('\n<tool_call>\n{"name": "NAME", "arguments": JSON}\n</tool_call>', text=THOUGHT),
    "qwen3-coder": template(XML, ("\n\n", "\n", "")),
    "glm-4.5": template(
        "\n<tool_call>NAME\n" + arguments("<arg_key>KEY</arg_key>\n<arg_value>RAW</arg_value>\n") + "</tool_call>"
    ),
    "glm-4.7": template(
        "<tool_call>NAME" + arguments("<arg_key>KEY</arg_key><arg_value>RAW</arg_value>") + "</tool_call>", text=THOUGHT
    ),
    "llama3": template('{"name": "NAME", "parameters": JSON}', ("", "; ", ""), ""),
    "llama4": template('{"name": "NAME", "parameters": JSON}', text="<|python_start|>{{ m.content }}<|python_end|>"),
    "llama4-pythonic": template("NAME(" + arguments("KEY={{ ([v]|string)[1:-1] }}", ", ") + ")", ("[", ", ", "]"), ""),
    "mistral-v3": template(
        NINE + '{"name": "NAME", "arguments": JSON, "id": "{{ c.id }}"}', ("[TOOL_CALLS][", ", ", "]"), ""
    ),
    "mistral-v11": template(NINE + "[TOOL_CALLS]NAME[CALL_ID]{{ c.id }}[ARGS]JSON"),
    "mistral-v13": template("[TOOL_CALLS]NAME[ARGS]JSON", text="[THINK]{{ m.thinking }}[/THINK]{{ m.content }}"),
    "deepseek-v3": template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n{{ '' + f.arguments }}\n```<｜tool▁call▁end｜>",
        (DEEPSEEK[0], "\n", DEEPSEEK[2]),
    ),
    "deepseek-v3.1": template("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>JSON<｜tool▁call▁end｜>", DEEPSEEK),
    "deepseek-v3.2": template(
        '<｜DSML｜invoke name="NAME">\n' + arguments(DSML) + "</｜DSML｜invoke>\n",
        ("\n\n<｜DSML｜function_calls>\n", "", "</｜DSML｜function_calls>"),
        THOUGHT,
    ),
    "kimi-k2": template(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>JSON<|tool_call_end|>",
        ("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
    ),
    "gpt-oss": template(
        " to=functions.NAME<|channel|>commentary json<|message|>JSON", ("", "<|end|><|start|>assistant", ""), ANALYSIS
    ),
    "gemma4": template(
        "<|tool_call>call:NAME{{ '{' }}" + arguments(GEMMA, ",") + "}<tool_call|>",
        text="<|channel>thought\n{{ m.thinking }}\n<channel|>{{ m.content }}",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_writes_is_read_and_written_again(
    build_dir: Path, tmp_path: Path, decode: Decode, name: str, long: bool
) -> None:
    made = round_trip(build_dir, tmp_path, TEMPLATES[name], ["</s>"])
    assert (made.syntax, made.calls) == (name, CALLS)
    assert made.prompt_is_exact and made.next_turn_repeats
    assert (made.reasoning, made.content) == tuple(text * (text in made.reply) for text in ("I think.", "Wait."))

    rng, data = random.Random(name), made.reply.encode()
    texts = [data, *(data[: rng.randrange(len(data))] for _ in range(10))]
    for _ in range(1000 if long else 20):  # with a part left out or repeated
        texts.append(data[: rng.randrange(len(data))] + data[rng.randrange(len(data)) :])
    options = made.reading | {"tools": TOOLS}
    cases = [(pieces, options) for text in texts for pieces in ([text] * bool(text), bytewise(text), cut(text, rng))]
    results = list(map(parts_of, decode(cases)))
    assert results[0::3] == results[1::3] == results[2::3]
    assert all(isinstance(json.loads(text), dict) for _, _, calls in results for _, text in calls)
    for _, _, calls in results[: 11 * 3]:  # a reply that is cut gives whole calls or none
        assert [(name, json.loads(text)) for name, text in calls] == CALLS[: len(calls)]


def read(decode: Decode, text: str, **options: object) -> tuple[str, str, list]:
    whole, split = (
        parts_of(result) for result in decode([([text.encode()], options), (bytewise(text.encode()), options)])
    )
    assert whole == split
    return whole[0], whole[1], [(name, json.loads(text)) for name, text in whole[2]]


def xml_call(**values: str) -> str:
    each = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{each}</function>\n</tool_call>"


def test_the_schema_gives_a_raw_value_its_type(decode: Decode) -> None:
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    examples = [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, '\n "x"\\n\0\n', '\n "x"\\n\0\n'),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "a\n</parameter>\nb</tool_call>", "a\n</parameter>\nb</tool_call>"),
        (optional, "None", None),
        (optional, "5", "5"),
        ({"type": ["integer", "string"]}, "5", 5),
        ({"type": "integer"}, "123456789012345678901234567890", 123456789012345678901234567890),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "False", False),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "007", "007"),
        ({"$ref": "#/$defs/Code"}, "7", "7"),
        ({"$ref": "#/$defs/Loop"}, "7", 7),
        ({"type": "object"}, "{'a': (None, 'it\\'s \"\\xe9\\U0001f600\\d',), }", {"a": [None, "it's \"é😀\\d"]}),
        ({}, "[1, 2.5]", [1, 2.5]),
        ({}, "[1, 2", "[1, 2"),
    ]
    definitions = {"Code": {"type": "string"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}] * 2}}
    schema = {"properties": {f"k{i}": each[0] for i, each in enumerate(examples)}, "$defs": definitions}
    text = xml_call(**{f"k{i}": each[1] for i, each in enumerate(examples)})
    result = read(decode, text, calls="qwen3-coder", tools=[{"function": {"name": "f", "parameters": schema}}])
    assert result == ("", "", [("f", {f"k{i}": each[2] for i, each in enumerate(examples)})])


F = ("f", {"a": 1})
HARMONY = {"calls": "gpt-oss", "reasoning": "gpt-oss", "thinking": MAYBE}
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("options", "text", "parts"),
    [
        (HARMONY, f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>final<|message|>So <|.", ("Hm.", "So <|.", [])),
        (HARMONY, '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":1}', ("", "", [F])),
        (
            HARMONY,
            f'<|channel|>commentary<|message|>Wait.{NEXT}<|channel|>analysis to=functions.f<|message|>{{"a": 1}}',
            ("", "Wait.", [F]),
        ),
        (HARMONY, '<|channel|>final <|constrain|>json<|message|>{"a": 1}<|return|>', ("", '{"a": 1}', [])),
        (HARMONY, '<|channel|>commentary to=functions.f<|message|>{"a": ', ("", '{"a": ', [])),
        (HARMONY, f"<|channel|>analysis<|message|>Hm.{NEXT}<|chan", ("Hm.", "", [])),
        (HARMONY, " to be", ("", " to be", [])),
        ({"calls": "mistral-v11"}, 'So[TOOL_CALLS]f[ARGS]{"a": 1}', ("", "So", [F])),
        ({"calls": "mistral-v3"}, '[TOOL_CALLS] [{"arguments": {"a": 1}, "name": "f"}]\n\nDone', ("", "\n\nDone", [F])),
        ({"calls": "llama4-pythonic"}, "[a link](here) [f(a=1)]", ("", "[a link](here) [f(a=1)]", [])),
        ({"calls": "llama4-pythonic"}, "<|python_start|>[f(a = 1, )]<|python_end|>", ("", "", [F])),
        ({"calls": "qwen3-coder"}, "<tool_call><function=f><parameter=a>1</parameter></function>", ("", "", [F])),
        ({"calls": "qwen3-coder"}, xml_call(a="1")[:-25], ("", xml_call(a="1")[:-25], [])),
        (
            {"calls": "qwen3-coder", "thinking": OPEN},
            f"Say <tool_call><function=g><parameter=b></think>{xml_call(a='1')}",
            ("Say <tool_call><function=g><parameter=b>", "", [F]),
        ),
        (
            {"reasoning": "command-a", "thinking": NEVER},
            "<|START_RESPONSE|>So.<|END_RESPONSE|>",
            ("", "So.", []),
        ),
        ({"thinking": MAYBE, "constrained": True}, '{"a": "x</think>y"}', ("", '{"a": "x</think>y"}', [])),
        (
            {"calls": "qwen3-coder", "thinking": OPEN, "constrained": True},
            xml_call(a="1"),
            (xml_call(a="1"), "", []),
        ),
    ],
)
def test_what_models_write_besides(decode: Decode, options: Json, text: str, parts: tuple) -> None:
    assert read(decode, text, **options) == parts


def test_markers_may_be_special_tokens(build_dir: Path, tmp_path: Path) -> None:
    special = ["<s>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|start|>", "[TOOL_CALLS]", "[ARGS]"]
    tokenizer = write_byte_tokenizer(tmp_path, special)
    texts = [
        f"<|channel|>analysis<|message|>a<s>{NEXT}<|channel|>commentary to=functions.f<|constrain|>json<|message|>{{}}",
        "<|end|>[TOOL_CALLS]f[ARGS]{}",
    ]
    cases = [
        {"tokens": tokenizer.encode(text, add_special_tokens=False).ids, **options}
        for text, options in zip(texts, [HARMONY, {"calls": "mistral-v13"}], strict=True)
    ]
    results = chat_probe(build_dir, cases, "reply", tmp_path)
    assert list(map(parts_of, results)) == [("a", "", [("f", "{}")]), ("", "", [("f", "{}")])]


def test_a_reply_gives_its_ids_once_and_names_its_stop_string(decode: Decode) -> None:
    text = "".join(f"[TOOL_CALLS]f[CALL_ID]{id}[ARGS]{{}}" for id in ["aaaaaaaaa", "bbbbbbbbb", "aaaaaaaaa"])
    stops = {"stops": ["x", "abc", "bc", "<|end|>"]}
    ids, *stopped = decode([([text.encode()], {"calls": "mistral-v11"}), ([b"abcx"], stops), ([END], stops)])
    assert [event[5] for event in ids["events"] if event[1] == CALL] == ["aaaaaaaaa", "bbbbbbbbb", ""]
    assert [result["stop_string"] for result in [ids, *stopped]] == ["", "abc", "<|end|>"]


def test_past_calls_take_the_shape_that_the_template_needs(model: Model) -> None:
    def history(name: str, **fields: object) -> str:
        model.use(TEMPLATES[name])
        turn = say("assistant", "", tool_calls=[call("f", '{"a":1}') | {"id": "toolu_1"}]) | fields
        return model.text(messages=[QUESTION, turn, say("tool", "", tool_call_id="toolu_1")], tools=TOOLS)

    assert history("mistral-v11").count("call00000") == 2
    assert history("kimi-k2").count("functions.f:0") == 2
    assert '{"a":1}' in history("deepseek-v3") and '{"a": 1}' in history("deepseek-v3.1")
    assert "<|message|>Hm.\n\nSo.<|end|>" in history("gpt-oss", content="So.", reasoning_content="Hm.")
    model.use("{{ '>' + tools[0].function.description }}" + TEMPLATES["hermes"])
    assert '"description": "", "parameters": {' in model.text(tools=[{"function": {"name": "f"}}])


def test_tools_are_described_for_a_template_that_only_writes_calls(build_dir: Path, tmp_path: Path) -> None:
    tokenizer = write_byte_tokenizer(tmp_path, ["<s>"], [DEEPSEEK[0]])
    source = template("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>JSON<｜tool▁call▁end｜>", DEEPSEEK, tools=False)
    (tmp_path / "chat_template.jinja").write_text(source)
    tool = {"function": {"name": "lamp", "description": DEEPSEEK[0], "parameters": {"type": "object"}}}
    messages = [say("system", "Be brief."), QUESTION]
    given, none = chat_probe(
        build_dir, [{"messages": messages, "tools": [tool]}, {"messages": messages}], "chat", tmp_path
    )
    text = tokenizer.decode(given["tokens"])
    places = [text.index(part) for part in ["Be brief.", "lamp", '{"type": "object"}', "TOOL_NAME<｜", "What now?"]]
    assert places == sorted(places) and given["format"]["calls"] == "deepseek-v3.1"
    assert (text.count(DEEPSEEK[0]), given["tokens"].count(257)) == (2, 1)
    assert tokenizer.decode(none["tokens"]) == jinja2_text(
        source, {"messages": messages, "add_generation_prompt": True}
    )


def test_reasoning_effort_sets_the_templates_own_switches(model: Model) -> None:
    def texts(source: str) -> list[str]:
        model.use(source)
        return [model.text(effort=effort) for effort in [None, "none", "minimal", "medium", "max"]]

    assert texts(">{{ reasoning_effort }}") == [">", ">low", ">low", ">medium", ">high"]
    strict = "{{ raise_exception('No') if reasoning_effort|default('none') not in ['none', 'high'] }}"
    assert texts(strict + ">{{ reasoning_effort }}") == [">", ">none", ">high", ">high", ">high"]
    assert texts(">{{ enable_thinking }}{{ thinking }}")[:3] == [">", ">FalseFalse", ">TrueTrue"]
    assert model.text(effort="none", kwargs={"thinking": 1}) == ">False1"
    assert model.text(effort="much").startswith("reasoning_effort must be")


def test_a_reply_may_continue_the_last_message(model: Model) -> None:
    for content, text in [("m.content", "What now?|It is "), ("m.content|trim", "What now?|It is")]:
        model.use("{% for m in messages %}{{ " + content + " }}|{% endfor %}{{ '>' if add_generation_prompt }}")
        assert model.text(messages=[QUESTION, say("assistant", "It is ")], continues=True) == text
    assert model.text(continues=True).startswith("messages must end")


def test_a_file_replaces_the_models_templates(model: Model, tmp_path: Path) -> None:
    model.use([{"name": name, "template": "own"} for name in ("default", "tool_use")])
    (tmp_path / "other.jinja").write_text("{{ bos_token }}" + TEMPLATES["glm-4.7"])
    case = {"messages": [QUESTION], "tools": TOOLS}
    (result,) = chat_probe(model.build_dir, [case], "chat", model.folder, tmp_path / "other.jinja")
    assert (result["format"]["calls"], result["tokens"][0]) == ("glm-4.7", 256)
    (tmp_path / "other.jinja").write_text("{% if %}")
    with pytest.raises(AssertionError, match=r"other\.jinja was refused"):
        chat_probe(model.build_dir, [case], "chat", model.folder, tmp_path / "other.jinja")
