"""Constrained decoding against Python's jsonschema and re: what the masks let through is valid, and valid documents get
through. A model that chooses at random writes the replies."""

import itertools
import json
import random
import re
import subprocess
from decimal import Decimal

import pytest
from jsonschema import Draft202012Validator
from support.binary import PATIENCE_S
from support.schemas import INSTANCES, Home, Person, check, tool
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

SPECIAL = ["<|eos|>", "<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "[TOOL_CALLS]", "[ARGS]"]
SPECIAL += [
    '<|"|>',
    "<|python_tag|>",
    "<|tool_call_begin|>",
    "<｜tool▁calls▁begin｜>",
    "<|open|>",
    "<|close|>",
    "<|sep|>",
]
# Ways out of a value, and texts that a reader might take for something else.
PHRASES = [
    '"',
    '"',
    '"',
    '",',
    '":',
    "}",
    "}",
    "]",
    ",",
    "null",
    "None",
    "12",
    "True",
    "[1]",
    "{}",
    "\n",
    " ",
    "é",
    "\\",
]
PHRASES += ["</think>", "<tool_call>", "</tool_call>", "</parameter>", "</arg_value>"]


def spellings(value):
    yield json.dumps(value)
    yield json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    yield json.dumps(value, ensure_ascii=False, indent=4)
    yield "\n\n" + json.dumps(value, indent="\t")


@pytest.fixture(scope="module")
def probe(build_dir, tmp_path_factory):
    """Its tokens are not cut at words, so many of them end one value and begin another, or split a character."""
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    texts = [text for instance in INSTANCES for text in spellings(instance.model_dump(mode="json"))]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in ["<think>", "<tool_call>", "w" * 30]])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": SPECIAL[0]}))

    def run(*cases):
        command = [build_dir / "tests/grammar_probe", *[folder] * bool(cases)]
        given = json.dumps([{"phrases": PHRASES} | case for case in cases]).encode()
        result = subprocess.run(command, input=given, capture_output=True, timeout=10 * PATIENCE_S)
        assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")[-2000:]
        return json.loads(result.stdout)

    return run


def ended(result):
    assert "error" not in result, result["error"]
    replies = [reply for reply in result["replies"] if reply["ended"]]
    assert len(replies) > len(result["replies"]) / 3
    return replies


@pytest.mark.parametrize("instance", INSTANCES, ids=lambda instance: type(instance).__name__)
def test_pydantic_models(probe, instance, long):
    schema = instance.model_json_schema()
    texts = [*spellings(instance.model_dump(mode="json")), instance.model_dump_json(exclude={"rest", "nickname"})]
    [result] = probe({"schema": schema, "texts": texts, "seeds": 1000 if long else 25})
    replies = ended(result)
    assert all(result["passed"]), list(zip(result["passed"], texts, strict=True))
    assert len({reply["content"] for reply in replies}) > len(replies) / 2
    for reply in replies:
        check(schema, reply["content"])
        if isinstance(instance, Home):
            assert "kind" in json.loads(reply["content"])["pet"]


# ---- Random schemas, and all small values

VALUES = [None, True, False, 0, 1, -3, 6, 2.5, "", "a", "ab", "é😀c"]
VALUES += [
    [],
    [1],
    ["a"],
    [1, "a"],
    [1, 1, 1],
    [[]],
    {},
    {"a": 1},
    {"a": "a"},
    {"b": None},
    {"a": 1, "b": [1]},
    {"c": 0},
]


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    types = ["null", "boolean", "integer", "number", "string", "array", "object"]
    makers = {"type": lambda: rng.sample(types, rng.randint(1, 4)), "const": lambda: rng.choice(VALUES)}
    makers |= {"enum": lambda: rng.sample(VALUES, 9), "pattern": lambda: rng.choice(["^a", "b$", "^.?$"])}
    makers |= {"multipleOf": lambda: rng.choice([2, 3]), "minProperties": lambda: 1}
    for name in ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]:
        makers[name] = lambda: rng.choice([-3, 0, 1, 2.5, 6])
    for name in ["minLength", "maxLength", "minItems", "maxItems", "maxProperties"]:
        makers[name] = lambda: rng.randint(0, 2)
    if depth:
        makers |= {name: lambda: [inner(), inner()] for name in ["anyOf", "allOf", "oneOf", "prefixItems"]}
        makers |= {"items": inner, "additionalProperties": inner, "required": lambda: ["a"]}
        makers |= {"properties": lambda: {"a": inner(), "b": inner()}}
    if rng.random() < 0.05:
        return rng.random() < 0.5
    names = rng.sample(list(makers), rng.randint(1, 4)) + ["type"] * (rng.random() < 0.4)
    return {name: makers[name]() for name in names}


def test_random_schemas(probe, long):
    rng = random.Random(1)
    schemas = [random_schema(rng, 2) for _ in range(6000 if long else 150)]
    texts = [json.dumps(value) for value in VALUES]
    results = probe(*[{"schema": schema, "texts": texts, "seeds": 3} for schema in schemas])
    assert sum("error" not in result for result in results) > len(schemas) / 2
    for schema, result in zip(schemas, results, strict=True):
        if '"oneOf"' in result.get("error", ""):
            continue
        valid = list(map(Draft202012Validator(schema).is_valid, VALUES))
        if "error" in result:
            assert "fits this schema" in result["error"] and not any(valid), (schema, result)
            continue
        for value, passed, is_valid in zip(VALUES, result["passed"], valid, strict=True):
            has_order = isinstance(value, dict) and len(value) > 1
            assert passed == is_valid or (has_order and is_valid), (schema, value)
        for reply in result["replies"]:
            if reply["ended"]:
                check(schema, reply["content"])


def test_numbers_at_their_bounds(probe):
    bounds = [0, 1, -1, 0.1, -0.25, 99, 100.5, 1e-07, -1234.001, 2**53 + 1, 10**15]
    steps = [Decimal(step) * sign for step in ["0", "1", "0.1", "0.0001", "1e-24", "900"] for sign in [1, -1]]
    cases = [
        {
            "schema": {"type": kind, keyword: bound},
            "texts": [f"{(Decimal(repr(bound)) + step).normalize():f}" for step in steps],
            "seeds": 3,
        }
        for kind in ["integer", "number"]
        for keyword in ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
        for bound in bounds
    ]
    for case, result in zip(cases, probe(*cases), strict=True):
        for text, passed in zip(case["texts"], result["passed"], strict=True):
            is_valid = Draft202012Validator(case["schema"]).is_valid(json.loads(text))
            is_blurred = "." in text and len(text) > 16  # more digits than a double has
            assert passed == is_valid or (is_valid and is_blurred), (case["schema"], text)
        for reply in ended(result):
            check(case["schema"], reply["content"])


PATTERNS = [
    r"a",
    r"^a|b$",
    r"^(a|b1)*$",
    r"^[^a-b]{2,3}$",
    r"\d\.?$",
    r"^\w+?\s\S$",
    r"^(?:a?){2}[-.\]]",
    r"^(a*)*b",
    r"a{$",
]
PATTERNS += [
    r"^(?=.*1)(?=.*a).{3,}$",
    r"^(?!^[-+.]*$)-?1*\.?1*$",
    r"a(?!b)",
    r"^(?P<x>\x61|\u0062)[\d.]+$",
    r"^$",
    r"(^a)?1",
]


def test_patterns(probe):
    words = ["".join(word) for size in range(4) for word in itertools.product("ab1. -{", repeat=size)]
    cases = [{"type": "string", "pattern": pattern} for pattern in PATTERNS]
    cases += [{"type": "string", "pattern": r"^(aaa|b)+1$", "minLength": 3, "maxLength": 5}]
    cases += [{"type": "string", "pattern": r"^[^@]+$", "maxLength": 40}]
    cases += [{"type": "string", "pattern": r"^\D\W\S[^\w\s].$"}]
    results = probe(*[{"schema": case, "texts": list(map(json.dumps, words)), "seeds": 8} for case in cases])
    for case, result in zip(cases, results, strict=True):
        assert result["passed"] == list(map(Draft202012Validator(case).is_valid, words)), case
        for reply in result["replies"]:
            assert not reply["ended"] or re.search(case["pattern"], json.loads(reply["content"])), case


def test_formats(probe):
    examples = {
        "date": (["2024-02-29", "0001-12-31"], ["1900-02-29", "2023-04-31", "0000-01-01"]),
        "time": (["23:59:59.5+01:00"], ["24:00:00Z", "12:00:00"]),
        "duration": (["P1Y2M", "PT5S", "P2W"], ["P", "PT", "P1S"]),
        "base64": (["", "YQ==", "YWJj"], ["Y", "Y==="]),
        "email": (["a.b+c@mail.example.org"], ["a@b", "a..b@c.de"]),
        "hostname": (["a-b.example"], ["-a.b", "a" * 64, ".".join(["a" * 63] * 4)]),
        "ipv6": (["::", "1:2:3:4:5:6:7:8", "::ffff:1.2.3.4"], ["1::2::3", "1:2:3:4::5:6:7:8"]),
        "uri": (["urn:isbn:1", "file:///a/b", "http://10.0.0.1/"], ["a b:c", "/path", "http://a/%g"]),
    }
    for name, (good, bad) in examples.items():
        schema = {"type": "string", "format": name}
        [result] = probe({"schema": schema, "texts": list(map(json.dumps, good + bad)), "seeds": 6})
        assert result["passed"] == [True] * len(good) + [False] * len(bad), name
        for reply in result["replies"]:
            if reply["ended"]:
                check(schema, reply["content"])


def test_what_is_never_written(probe):
    deep = "[" * 65 + "]" * 65
    bad = [
        "[" + deep + "]",
        "{  }",
        "{\n" + " " * 65 + "}",
        "{} ",
        '"\\ud800"',
        '"\n"',
        "01",
        "1e400",
        "NaN",
        "[1,]",
        "",
    ]
    named = {"properties": {"é": {"type": "null"}}}
    any_value, an_object, twice = probe(
        {"schema": True, "texts": [deep, *bad]},
        {"json_object": True, "texts": ['{"a": [1e5]}', "[]"], "seeds": 20},
        {"schema": named, "texts": ['{"é": null, "e": 1}', '{"é": null, "é": 1}', '{"\\u00E9": 1}']},
    )
    assert any_value["passed"] == [True] + [False] * len(bad)
    assert an_object["passed"] == [True, False]
    assert twice["passed"] == [True, False, False]
    for reply in ended(an_object):
        check({"type": "object"}, reply["content"])


def test_long_and_ambiguous_documents(probe):
    """The first outgrows a matcher's cache. In the second, 2^40 readings are open at the deepest point."""
    sides = [{"properties": {"left": {"$ref": "#"}, "op": {"const": op}}, "required": ["op"]} for op in "+*"]
    nested = {"op": "+"}
    for level in range(40):
        nested = {"left": nested, "op": "+*"[level % 2]}
    texts = [json.dumps([["ab é" * 500, "w" * size]]) for size in [2000, 2001]]
    strings, unions = probe(
        {"schema": {"items": {"items": {"maxLength": 2000}}}, "texts": texts},
        {"schema": {"anyOf": sides}, "texts": [json.dumps(nested), json.dumps(nested).replace("*", "-", 1)]},
    )
    assert strings["passed"] == unions["passed"] == [True, False]


def test_a_pattern_with_a_limit_far_away(probe):
    """Masks are shared until the limit comes within a token's reach."""
    schema = {"type": "string", "pattern": "^[^@]*-[0-9]{9}$", "maxLength": 70}
    words = ["nickname" * 9, "w" * 72]
    texts = [json.dumps(word[:size] + "-123456789") for word in words for size in range(45, 66)]
    [result] = probe(
        {"schema": schema, "texts": texts, "seeds": 10, "phrases": ["nickname", "children", "1", "-", '"']}
    )
    assert result["passed"] == [len(text) <= 72 for text in texts]
    for reply in ended(result):
        check(schema, reply["content"])


def test_as_many_tools_as_agents_have(probe):
    def parameters(number):
        fields = {f"field_{number}_number_{i}": {"type": ["string", "integer"], "maximum": i} for i in range(12)}
        return {"type": "object", "properties": fields | {"more": {"type": "object", "properties": fields}}}

    tools = [tool(f"tool_{number}", parameters(number)) for number in range(200)]
    for result in probe(
        *[{"calls": name, "tools": tools, "requires_call": True, "seeds": 1} for name in ["hermes", "glm-4.5"]]
    ):
        assert result.get("error") is None and result["replies"][0]["calls"]


LOOP = {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}
REFUSALS = [
    ({"properties": {"a": {"items": [{"not": {}}]}}}, 'schema.properties.a.items[0]: "not" cannot be enforced'),
    *[({name: {}}, f'"{name}"') for name in ["if", "contains", "dependentRequired", "unevaluatedProperties"]],
    ({"type": "array", "uniqueItems": True}, '"uniqueItems"'),
    ({"multipleOf": 0.01}, '"multipleOf"'),
    ({"minProperties": 2}, '"minProperties"'),
    ({"format": "iri"}, '"format": "iri"'),
    ({"properties": {"a": {}}, "patternProperties": {"a": False}}, '"patternProperties"'),
    ({"required": ["a"], "propertyNames": {"maxLength": 0}}, '"propertyNames"'),
    ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, '"oneOf"'),
    *[
        ({"pattern": pattern}, '"pattern"')
        for pattern in [r"(a)\1", r"\bx", "(?i)a", "(?<=a)b", "(a", "[a", "a**", "(" * 99]
    ],
    *[({name: "x"}, f'"{name}" has a value') for name in ["type", "required", "minLength", "maximum", "anyOf"]],
    ({"$ref": "#/$defs/gone"}, '"$ref"'),
    ({"$ref": "other.json"}, '"$ref"'),
    ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, '"$ref" leads back'),
    ({"items": {"$id": "inner"}}, '"$id"'),
    *[(schema, "fits this schema") for schema in [False, LOOP, {"enum": []}, {"type": "string", "pattern": "^a$b"}]],
    ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "fits this schema"),
    ({"pattern": "a.{40}$"}, "too complex"),
    ({"minItems": 10**12}, "too complex"),
]


def test_refusals(probe):
    results = probe(*[{"schema": schema} for schema, _ in REFUSALS])
    for (schema, words), result in zip(REFUSALS, results, strict=True):
        assert words in result.get("error", ""), (schema, result)


# ---- Calls

LOOKALIKES = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "maxLength": 20},
        "maybe": {"anyOf": [{"type": "string", "minLength": 4}, {"type": "integer", "minimum": 50}, {"type": "null"}]},
        "digits": {"$ref": "#/$defs/digits"},
        "untyped": {"enum": ["12", "x", 13, [1]]},
        "list": {"type": "array", "items": {"properties": {"on": {"type": "boolean"}}, "additionalProperties": False}},
    },
    "required": ["text", "maybe", "digits"],
    "additionalProperties": False,
    "$defs": {"digits": {"type": "string", "pattern": r"^\d\d$"}},
}
PARAMETERS = {"find": LOOKALIKES, "find_person": Person.model_json_schema(), "wait": {"maxProperties": 0}}
TOOLS = [tool(name, parameters) for name, parameters in PARAMETERS.items()]


def check_calls(replies, case):
    for reply in replies:
        assert not case.get("requires_call") or (reply["calls"] and not reply["content"].strip()), (
            case["calls"],
            reply,
        )
        for name, arguments in reply["calls"]:
            check(PARAMETERS[name], arguments)


def test_every_syntax_of_calls(probe, long):
    syntaxes = probe()
    common = {"tools": TOOLS, "seeds": 300 if long else 5}
    cases = [
        common | {"calls": name, "reasoning": name if name in syntaxes["reasoning"] else "think"} | choice
        for name in syntaxes["calls"]
        for choice in [{"requires_call": True, "thinking": 2}, {"thinking": 1}]
    ]
    for case, result in zip(cases, probe(*cases), strict=True):
        check_calls(ended(result), case)


def test_answers_after_every_syntax_of_reasoning(probe, long):
    schema = {"type": "array", "items": {"type": "string"}, "minItems": 3, "maxItems": 3}
    cases = [
        {"schema": schema, "reasoning": name, "thinking": thinking, "seeds": 200 if long else 4}
        for name in probe()["reasoning"]
        for thinking in [0, 1, 2]
    ]
    for case, result in zip(cases, probe(*cases), strict=True):
        for reply in ended(result):
            assert reply["content"].strip().startswith("["), (case, reply)
            check(schema, reply["content"])


def test_choices_of_tool(probe):
    common = {"calls": "hermes", "tools": TOOLS, "seeds": 20}
    named, single, many, beside = probe(
        common | {"tool_name": "find"},
        common | {"requires_call": True, "single_call": True},
        common | {"requires_call": True},
        common | {"schema": {"type": "string"}},
    )
    assert {tuple(name for name, _ in reply["calls"]) for reply in ended(named)} == {("find",)}
    assert {len(reply["calls"]) for reply in ended(single)} == {1}
    assert max(len(reply["calls"]) for reply in ended(many)) > 1
    assert {bool(reply["calls"]) for reply in ended(beside)} == {False, True}
    check_calls(ended(beside), common)
    for reply in ended(beside):
        assert reply["calls"] or isinstance(json.loads(reply["content"]), str)


def test_calls_as_models_write_them(probe):
    tools = [
        tool("f", {"properties": {"a": {"type": ["string", "null"]}, "b": {"type": "boolean"}}, "required": ["a"]})
    ]
    written = {
        "hermes": '<think>\nHm.\n</think>\n\nSo:\n<tool_call>\n{"name": "f", "arguments": {"a": "1"}}\n</tool_call>',
        "qwen3-coder": "<tool_call>\n<function=f>\n<parameter=a>\n{1\n<b>\n</parameter>\n<parameter=b>\nTrue\n"
        "</parameter>\n</function>\n</tool_call>",
        "glm-4.5": "\n<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
        "minimax-m1": '<tool_calls>{"name":"f","arguments":{"a":null}}</tool_calls>',
        "llama3": '<|python_tag|>{"name": "f", "parameters": {"a": null}}',
        "mistral-v13": '[TOOL_CALLS]f[ARGS]{"a": ""}[TOOL_CALLS]f[ARGS]{"a": ""}',
        "gpt-oss": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.f "
        '<|constrain|>json<|message|>{"a":""}',
    }
    for name, text in written.items():
        texts = [text, re.sub(r"\ba\b", "c", text)]
        case = {"calls": name, "reasoning": name if name == "gpt-oss" else "think", "thinking": 1}
        assert probe(case | {"tools": tools, "texts": texts})[0]["passed"] == [True, False], name


def test_tools_that_are_not_strict(probe):
    advice = {"properties": {"a": {"type": "array", "uniqueItems": True}}, "required": ["a"]}
    common = {"calls": "hermes", "requires_call": True, "seeds": 6}
    free, lenient, broken, strict, unknown = probe(
        {"calls": "hermes", "tools": [tool("f", advice, False)]},
        common | {"tools": [tool("f", advice, False)]},
        common | {"tools": [tool(name, {"properties": {"a": {"pattern": r"\b"}}}, False) for name in "fg"]},
        common | {"tools": [TOOLS[0], tool("f", advice)]},
        common | {"tools": TOOLS, "tool_name": "f"},
    )
    assert free == {}
    assert all(isinstance(json.loads(reply["calls"][0][1])["a"], list) for reply in ended(lenient))
    assert all(reply["calls"] for reply in ended(broken))
    assert strict["error"].startswith('tools[1].function.parameters.properties.a: "uniqueItems"')
    assert unknown["error"].startswith("tool_choice")
