"""The template interpreter against jinja2."""

import math
import random
import struct
from itertools import product
from pathlib import Path

import pytest
from engine.chat_tools import CONVERSATIONS, TOOLS, Json, chat_probe, jinja2_text, published_templates
from engine.jinja_cases import BAD, GOOD, VARIABLES

PROMISED = ["smollm2", "llama3", "llama3_1", "llama3_2", "deepseekv3", "deepseek_r1_distill"]
PROMISED += ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507"]


def render(build_dir: Path, source: str, variables: Json | None = None, **limits: int) -> Json:
    case = {"template": source, "variables": variables or {}, "limits": limits or None}
    return chat_probe(build_dir, [case], "render")[0]


def compare(build_dir: Path, cases: list[tuple[str, Json]]) -> list[str | None]:
    """Returns the texts, with None where both fail."""
    before = [jinja2_text(*case) for case in cases]
    results = chat_probe(build_dir, [{"template": source, "variables": given} for source, given in cases], "render")
    wrong = [
        (case[0][:200], result, expected)
        for case, result, expected in zip(cases, results, before, strict=True)
        if result.get("text") != expected and result.get("text") != jinja2_text(*case)  # the date may have changed
    ]
    assert not wrong
    return before


def test_the_language(build_dir: Path) -> None:
    texts = compare(build_dir, [(source, VARIABLES) for source in GOOD + BAD])
    assert [source for source, text in zip(GOOD + BAD, texts, strict=True) if text is None] == BAD


def test_white_space_around_tags(build_dir: Path, long: bool) -> None:
    rng = random.Random(1)
    signs = ["", "", "-", "+"]
    tags = [f"{{%{a} set x = 1 {b}%}}" for a, b in product(signs, signs)]
    tags += [f"{{#{a} c {b}#}}" for a, b in product(signs, signs)]
    tags += [f"{{{{{a} 1 {b}}}}}" for a, b in product(signs, signs[:3])]
    tags += [f"{{%{a} raw %}} \n {{%{a} endraw {b}%}}" for a, b in product(signs, signs)]
    pieces = tags + [" ", "\t", "\n", "\n", "\r\n", "\xa0", "x"] * 16
    sources = ["".join(rng.choices(pieces, k=12)) for _ in range(5000 if long else 300)]
    assert None not in compare(build_dir, [(source, {}) for source in sources])


def test_floats_print_as_in_python(build_dir: Path) -> None:
    values = [struct.unpack("d", random.Random(seed).randbytes(8))[0] for seed in range(1000)]
    values += [2.0**power for power in range(-1074, 1024)] + [1.25 * 10.0**power for power in range(-9, 24)]
    values = [value for value in values if math.isfinite(value)]
    assert render(build_dir, "{{ values|join(' ') }}", {"values": values})["text"].split() == list(map(repr, values))


def test_published_templates(build_dir: Path, long: bool) -> None:
    templates = published_templates(build_dir)
    common = {"bos_token": "<s>", "eos_token": "</s>", "documents": None}
    options = [{"add_generation_prompt": False}, {"add_generation_prompt": True, "enable_thinking": False}]
    options += [{"add_generation_prompt": True, "tools_in_user_message": False, "builtin_tools": ["weather", "x"]}]
    inputs = [common | {"messages": m, "tools": t} | o for m, t, o in product(CONVERSATIONS, [None, TOOLS], options)]
    for name in templates if long else PROMISED:
        texts = compare(build_dir, [(templates[name], variables) for variables in inputs])
        assert name not in PROMISED or texts.count(None) < len(texts) / 2


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{% include 'x' %}", "the tag 'include'"),
        ("{% call m() %}{% endcall %}", "the tag 'call'"),
        ("{% for x in y recursive %}{% endfor %}", "a recursive loop"),
        ("{{ [1]|groupby('a') }}", "the filter or test 'groupby'"),
        ("{{ 'a'.zfill(2) }}", "the method 'zfill'"),
        ("{{ lipsum() }}", "the function 'lipsum'"),
        ("{{ 2 ** 64 }}", "an integer beyond 64 bits"),
        ("{{ '%5d' % 1 }}", "a format other than"),
        ("{{ [1]|select }}", "printing a generator"),
    ],
)
def test_what_is_missing_is_named_with_its_line(build_dir: Path, source: str, words: str) -> None:
    result = render(build_dir, "{{ 'a\n' -}}\n{# \n #}" + source)
    assert result["unsupported"] and result["error"].startswith(f"line 4: {words}")


def test_errors_give_the_line(build_dir: Path) -> None:
    assert render(build_dir, "\n{% if 1 %}\n\n")["error"] == "line 2: this block lacks its endif"
    assert render(build_dir, "\n{{ 1 +\n a.b }}")["error"] == "line 3: 'a' is undefined"
    assert render(build_dir, "{{ raise_exception('No ' ~ 1) }}")["error"] == "line 1: No 1"
    assert render(build_dir, "{{ raise_exception('é' * 999) }}")["error"].endswith("éé")


DOUBLING = "{% set o = namespace(x=START) %}{% for i in range(99) %}{% set o.x = NEXT %}{% endfor %}"
SHARED = DOUBLING.replace("START", "1").replace("NEXT", "[o.x, o.x]")
HOSTILE = {
    "loops": ("{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "steps"),
    "comparing": (SHARED + "{{ o.x == o.x }}", "steps"),
    "printing": (SHARED + "{{ o.x }}", "limit"),
    "doubling": (DOUBLING.replace("START", "'x'").replace("NEXT", "o.x ~ o.x"), "memory"),
    "repeating": ("{{ 'x' * 9000000000000000000 }}", "limit"),
    "writing": ("{% for a in range(9999) %}{{ 'abc' }}{% endfor %}", "writes more"),
    "recursion": ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "nests"),
    "deep value": (DOUBLING.replace("START", "1").replace("NEXT", "[[[[[[[o.x]]]]]]]") + "{{ o.x|tojson }}", "nests"),
    "brackets": ("{{" + "(" * 9999 + "}}", "nests"),
    "signs": ("{{ " + "not " * 9999 + "1 }}", "nests"),
    "blocks": ("{% if 1 %}" * 9999, "nests"),
    "chain": ("{{ 1" + "|abs" * 9999 + " }}", "nests"),
    "source": ("x" * (2**20 + 1), "longer"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_limits(build_dir: Path, name: str) -> None:
    source, words = HOSTILE[name]
    assert words in render(build_dir, source, steps=10**6, memory=4 << 20, output=10**4)["error"]


def test_a_text_that_is_added_to_takes_linear_room(build_dir: Path) -> None:
    source = (
        "{% set o = namespace(x='') %}{% for i in range(20000) %}{% set o.x = o.x + 'abcde' %}{% endfor %}{{ o.x }}"
    )
    assert render(build_dir, source, steps=10**6, memory=4 << 20, output=10**6)["text"] == "abcde" * 20000
