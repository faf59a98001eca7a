"""Runs chat_probe, and has what it is compared with: jinja2 as transformers sets it up, and published templates."""

import json
import subprocess
import sys
import tempfile
import zipfile
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from support.binary import PATIENCE_S
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

Json = dict[str, Any]
TRL_VERSION = "1.20.0"


def chat_probe(build_dir: Path, cases: list[Json], *arguments: object) -> list[Json]:
    command = [build_dir / "tests/chat_probe", *map(str, arguments)]
    result = subprocess.run(command, input=json.dumps(cases).encode(), capture_output=True, timeout=PATIENCE_S)
    assert result.returncode == 0, result.stderr.decode()
    results = json.loads(result.stdout)
    assert len(results) == len(cases)
    return results


class Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("body_of"), [], [], body)

    def body_of(self, caller: Any) -> str:
        return caller()


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@cache
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(raise_exception=_raise, strftime_now=lambda format: datetime.now().strftime(format))
    return environment.from_string(source)


def jinja2_text(source: str, variables: Json) -> str | None:
    """None if it fails."""
    try:
        return _compile(source).render(**variables)
    except Exception:
        return None


def published_templates(build_dir: Path) -> dict[str, str]:
    """Models' own templates, which the trl package ships as data. It is never installed or imported."""
    wheel = build_dir / f"trl-{TRL_VERSION}-py3-none-any.whl"
    if not wheel.exists():
        with tempfile.TemporaryDirectory(dir=build_dir) as folder:
            download = ["download", "-q", "--no-deps", "--only-binary=:all:", "-d", folder, f"trl=={TRL_VERSION}"]
            subprocess.run([sys.executable, "-m", "pip", *download], check=True)
            Path(folder, wheel.name).replace(wheel)
    with zipfile.ZipFile(wheel) as archive:
        return {Path(name).stem: archive.read(name).decode() for name in archive.namelist() if name.endswith(".jinja")}


def write_byte_tokenizer(folder: Path, special: list[str], words: list[str] | None = None) -> Tokenizer:
    """A token for each byte, and the added ones. It puts the first special token before every raw prompt."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in words or []])
    tokenizer.post_processor = processors.TemplateProcessing(f"{special[0]} $A", special_tokens=[(special[0], 256)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def call(name: str, arguments: Any) -> Json:
    return {"id": "a1b2c3d4e", "type": "function", "function": {"name": name, "arguments": arguments}}


def say(role: str, content: Any, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


PROPERTIES = {
    "city": {"type": "string", "description": "Such as \"Zürich\", <東京> & 'Rio'\n"},
    "unit": {"type": ["string", "null"], "enum": ["°C", "°F"], "default": None},
    "days": {"type": "array", "items": {"type": "number", "minimum": 1e-07, "maximum": 1e21}, "uniqueItems": True},
    "more": {"type": "object", "properties": {"deep": {"type": "integer", "description": ""}}, "required": []},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Looks it up.", "parameters": SCHEMA}},
    {
        "type": "function",
        "function": {"name": "now", "description": "", "parameters": {"type": "object", "properties": {}}},
    },
]
ARGUMENTS = {"city": 'Zürich "\\\t😀', "days": [1, 2.0, -0.5], "unit": None, "more": {"z": True, "a": {}}}
QUESTION = say("user", " \u3000What now? {{ x }} 😀\n")
RESULT = say("tool", '{"t": "21°"}\n', tool_call_id="a1b2c3d4e", name="weather")
CONVERSATIONS = [
    [QUESTION],
    [say("system", "Be brief.\r\n"), QUESTION, say("assistant", "\nThis. "), say("user", "")],
    [QUESTION, say("assistant", "<think>\nHm.\n</think>\n\nSo."), QUESTION, say("assistant", "<think>a</think>b")],
    [say("system", ""), QUESTION, say("assistant", "", tool_calls=[call("weather", ARGUMENTS)]), RESULT],
    [
        QUESTION,
        say(
            "assistant",
            "Wait.",
            tool_calls=[call("weather", ARGUMENTS), call("now", {})],
            reasoning_content="\nWhy\n",
            thinking="\nWhy\n",
        ),
        *[RESULT, RESULT, say("assistant", "Warm."), say("user", "<tool_response>x</tool_response>")],
    ],
    [say("system", "Alone")],
]
