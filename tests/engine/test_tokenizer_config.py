"""The files beside tokenizer.json. The expected ids are those of transformers 5.27's AutoTokenizer."""

import json
from pathlib import Path

import pytest
from engine.chat_tools import Json, chat_probe, say, write_byte_tokenizer
from engine.model_tools import answer, tokenize

EXTRA, OLD = "extra_special_tokens", "additional_special_tokens"
TEXT = "<a> <b> <c> <w>"
START, SPACE, WORD = 256, 220, 257
A, B, C = ([27, letter, 29] for letter in (64, 65, 66))  # as text
PLAIN = [*A, SPACE, *B, SPACE, *C, SPACE, WORD]


def token(content: str, **flags: bool) -> Json:
    return {"content": content, "special": True, "normalized": False, "lstrip": False, "rstrip": False} | flags


CASES: list[tuple[Json, list[int]]] = [
    ({"tokenizer_config": {"bos_token": "<s>", "add_bos_token": False, "add_eos_token": True}}, PLAIN),
    (
        {"tokenizer_config": {"pad_token": "<a>", "eos_token": {"__type": "AddedToken", **token("<b>", rstrip=True)}}},
        [259, SPACE, 258, *C, SPACE, WORD],
    ),
    (
        {"tokenizer_config": {"added_tokens_decoder": {"259": token("<a>"), "258": token("<c>")}}},
        [259, SPACE, *B, SPACE, 258, SPACE, WORD],
    ),
    ({"tokenizer_config": {"added_tokens_decoder": {"257": token("<w>", lstrip=True)}}}, [*PLAIN[:-2], WORD]),
    ({"tokenizer_config": {"extra_special_tokens": ["<c>", "<a>"]}}, [259, SPACE, *B, SPACE, 258, SPACE, WORD]),
    ({"tokenizer_config": {"extra_special_tokens": {"image_token": "<a>"}}}, [258, *PLAIN[3:]]),
    (
        {
            "tokenizer_config": {"eos_token": "<a>"},
            "special_tokens_map": {"eos_token": token("<b>"), "additional_special_tokens": ["<c>"]},
        },
        [*A, SPACE, 258, SPACE, 259, SPACE, WORD],
    ),
    ({"tokenizer_config": {"added_tokens_decoder": {}}, "special_tokens_map": {"eos_token": "<a>"}}, PLAIN),
    ({"tokenizer_config": {}, "added_tokens": {"<a>": 259, "<b>": 258}}, [259, SPACE, 258, SPACE, *C, SPACE, WORD]),
    *[
        ({"tokenizer_config": config, "special_tokens_map": {key: ["<b>"]}}, [*ids, *PLAIN[7:]])
        for config, key, ids in [
            ({OLD: ["<a>"]}, OLD, [258, SPACE, *B]),
            ({OLD: ["<a>"]}, EXTRA, [258, SPACE, 259]),
            ({EXTRA: ["<a>"]}, OLD, [258, SPACE, *B]),
            ({EXTRA: ["<a>"]}, EXTRA, [258, SPACE, 259]),
            ({EXTRA: ["<a>"], OLD: ["<c>"]}, EXTRA, [258, SPACE, 259]),
            ({EXTRA: {"image_token": "<a>"}}, OLD, [258, SPACE, 259]),
            ({EXTRA: {"image_token": "<a>"}}, EXTRA, [258, SPACE, 259]),
            ({EXTRA: []}, OLD, [*A, SPACE, *B]),
        ]
    ],
    ({"tokenizer_config": {"eos_token": "<a>", "split_special_tokens": True}}, PLAIN),
]


def write_files(folder: Path, files: Json) -> None:
    write_byte_tokenizer(folder, ["<s>"], ["<w>"])
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


@pytest.mark.parametrize(("files", "ids"), CASES)
def test_tokens_that_only_those_files_declare(build_dir: Path, tmp_path: Path, files: Json, ids: list[int]) -> None:
    write_files(tmp_path, files)
    assert answer(tokenize(build_dir, tmp_path, TEXT))["token_ids"] == [START, *ids]


DEFAULTS: list[tuple[Json, str, str]] = [
    ({"tokenizer_class": "Qwen2Tokenizer"}, "llama", "/<|endoftext|>"),
    ({"tokenizer_class": "GPT2TokenizerFast"}, "llama", "<|endoftext|>/<|endoftext|>"),
    ({"tokenizer_class": "GPTNeoXTokenizer", "bos_token": None}, "llama", "/<|endoftext|>"),
    ({"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<s>"}, "llama", "/<s>"),
    ({"tokenizer_class": "PreTrainedTokenizerFast"}, "qwen2", "/<|endoftext|>"),
    ({"tokenizer_class": "PreTrainedTokenizerFast"}, "qwen3", "/"),
    ({}, "qwen3", "/<|endoftext|>"),
]


@pytest.mark.parametrize(("config", "family", "text"), DEFAULTS)
def test_a_class_has_default_tokens(build_dir: Path, tmp_path: Path, config: Json, family: str, text: str) -> None:
    template = {"chat_template": "{{ bos_token }}/{{ eos_token }}"}
    write_files(tmp_path, {"tokenizer_config": config | template, "config": {"model_type": family}})
    tokenizer = write_byte_tokenizer(tmp_path, ["<s>", "<|endoftext|>"])
    (result,) = chat_probe(build_dir, [{"messages": [say("user", "")]}], "chat", tmp_path)
    assert result["tokens"] == tokenizer.encode(text, add_special_tokens=False).ids
