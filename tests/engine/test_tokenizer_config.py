"""The files beside tokenizer.json. The expected ids are those of transformers 5.27's AutoTokenizer."""

import json
from pathlib import Path

import pytest
from engine.chat_tools import Json, write_byte_tokenizer
from engine.model_tools import answer, tokenize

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
]


def write_files(folder: Path, files: Json) -> None:
    write_byte_tokenizer(folder, ["<s>"], ["<w>"])
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


@pytest.mark.parametrize(("files", "ids"), CASES)
def test_tokens_that_only_those_files_declare(build_dir: Path, tmp_path: Path, files: Json, ids: list[int]) -> None:
    write_files(tmp_path, files)
    assert answer(tokenize(build_dir, tmp_path, TEXT))["token_ids"] == [START, *ids]
