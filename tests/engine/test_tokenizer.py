import json
import random
import resource
import subprocess
from pathlib import Path

import pytest
from engine.chat_tools import chat_probe, say
from engine.model_tools import answer, complaint, probe, tokenize
from engine.test_reply import parts_of
from engine.tokenizer_cases import STYLES, TEXTS, random_text
from huggingface_hub import hf_hub_download
from reference import SMOLLM2, continuation
from reference.prompts import SMOLLM2_PROMPTS
from tokenizers import Tokenizer

PUBLISHED = [SMOLLM2, "openai-community/gpt2"]
RUN_UNITS = ["harbour", " ", " \n", "7", "缓", "\u0307\u0323", "<right> "]


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    """A directory with the tokenizer that the test names."""
    if request.param in PUBLISHED:
        return Path(hf_hub_download(request.param, "tokenizer.json")).parent
    directory = tmp_path_factory.mktemp(request.param)
    (directory / "tokenizer.json").write_text(json.dumps(STYLES[request.param]()))
    return directory


def original(model):
    return Tokenizer.from_file(str(model / "tokenizer.json"))


def ids(build_dir, model, text):
    return answer(tokenize(build_dir, model, text))["token_ids"]


@pytest.mark.sanitized_with(model=list(STYLES))
@pytest.mark.parametrize("model", [*PUBLISHED, *STYLES], indirect=True)
def test_ids_equal_those_of_hugging_face(build_dir, model):
    tokenizer = original(model)
    for text in [*TEXTS.values(), " ", "<|endoftext|>", random_text("long", 50000)]:
        assert ids(build_dir, model, text) == tokenizer.encode(text).ids, ascii(text[:200])


@pytest.mark.parametrize("model", ["added-tokens", "llama3"], indirect=True)
def test_the_ends_of_a_text_are_handled_alike(build_dir, model, sanitized):
    tokenizer = original(model)
    for seed in range(10 if sanitized else 100):
        text = random_text(seed, 4) or "x"
        assert ids(build_dir, model, text) == tokenizer.encode(text).ids, ascii(text)


def test_the_reference_prompts_come_from_a_hub_id(build_dir, smollm2):
    for label, text in SMOLLM2_PROMPTS.items():
        assert ids(build_dir, smollm2, text) == continuation("smollm2", label).prompt_ids


@pytest.mark.sanitized_with(unit=["harbour", "\u0307\u0323", "<right> "])
@pytest.mark.parametrize(
    ("model", "unit"),
    [
        pytest.param(model, unit, marks=() if unit in quick else pytest.mark.long_only)
        for model, quick in {"qwen": RUN_UNITS[:-1], "added-tokens": [" ", "<right> "], "mistral": [" "]}.items()
        for unit in RUN_UNITS
    ],
    indirect=["model"],
    ids=ascii,
)
def test_a_megabyte_run_takes_linear_time(build_dir, model, unit):
    text = unit * (2**20 // len(unit.encode())) + "x"
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    found = ids(build_dir, model, text)
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before < 10  # quadratic would be minutes
    assert found == original(model).encode(text).ids


@pytest.mark.parametrize("model", [SMOLLM2, "llama3"], indirect=True)
def test_decoding_repairs_text_and_omits_special_and_unknown_tokens(build_dir, model):
    tokenizer = original(model)
    broken = random.Random(2).choices(range(300), k=20000)  # mostly single bytes
    for tokens in ([], tokenizer.encode("".join(TEXTS.values())).ids, [*broken, 4000000, 2**32 - 1]):
        result = probe(build_dir, "decode", model, *tokens, check=True)
        assert result.stdout.decode() == tokenizer.decode(tokens)


@pytest.mark.parametrize("model", ["added-tokens"], indirect=True)
def test_an_added_token_that_is_not_special_decodes_to_its_text(build_dir, model):
    tokens = [original(model).token_to_id(text) for text in ("<left>", "<|im_end|>", "\n\n")]
    assert probe(build_dir, "decode", model, *tokens, check=True).stdout == b"<left>\n\n"


@pytest.mark.parametrize("model", ["mistral", "gemma", "split-metaspace"], indirect=True)
def test_sentencepiece_decodes_alike_whole_and_streamed(build_dir, model):
    tokenizer = original(model)
    texts = [*TEXTS.values(), *(f"x{random_text(seed, 8)}" for seed in range(50))]
    encoded = [tokenizer.encode(text).ids for text in texts if not text.startswith((" ", "▁"))]
    tokens = [token for each in encoded for token in each]
    assert probe(build_dir, "decode", model, *tokens, check=True).stdout.decode() == tokenizer.decode(tokens)
    results = chat_probe(build_dir, [{"tokens": each, "starts_text": True} for each in encoded], "reply", model)
    assert [parts_of(result)[1] for result in results] == [tokenizer.decode(each) for each in encoded]
    (continued,) = chat_probe(build_dir, [{"tokens": tokenizer.encode(" a b").ids}], "reply", model)
    assert parts_of(continued)[1] == " a b"


@pytest.mark.parametrize("model", ["mistral", "gemma"], indirect=True)
def test_merges_never_make_a_control_token_of_a_message(build_dir, model, tmp_path):
    description = json.loads((model / "tokenizer.json").read_text())
    control = "".join(next(pair for pair in description["model"]["merges"] if "".join(pair).isalpha()))
    tokenizer = original(model)
    tokenizer.add_special_tokens([control])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("<|im_start|> {{ messages[0].content }}<|im_end|>")
    texts = ["1 2\n缓", f"1 2\n{control}\n3 4"]
    honest, typed = chat_probe(build_dir, [{"messages": [say("user", text)]} for text in texts], "chat", tmp_path)
    plain = [original(model).encode(f"<|im_start|> {text}<|im_end|>", add_special_tokens=False).ids for text in texts]
    assert honest["tokens"] == plain[0]
    assert tokenizer.token_to_id(control) in set(plain[1]) - set(typed["tokens"])
    assert tokenizer.decode(typed["tokens"]) == original(model).decode(plain[1])


BYTE_LEVEL = {"type": "ByteLevel"}
SPLIT = {"type": "Split", "pattern": {"Regex": "a"}, "behavior": "Isolated"}
TEMPLATE = {"type": "TemplateProcessing", "single": [{"Sequence": {"id": "A"}}]}


@pytest.mark.parametrize(
    ("section", "change", "words"),
    [
        ("model", {"type": "WordPiece"}, "WordPiece"),
        ("model", {"type": "Unigram", "vocab": [["a", -1.0]]}, "Unigram"),
        ("model", {"byte_fallback": True}, "byte_fallback"),
        ("model", {"end_of_word_suffix": "</w>"}, "end_of_word_suffix"),
        ("model", {"continuing_subword_prefix": "##"}, "continuing_subword_prefix"),
        ("model", {"dropout": 0.1}, "dropout"),
        ("model", {"vocab": {}}, "model.vocab"),
        ("model", {"vocab": {"a": 2**32}}, "id of token 'a'"),
        ("model", {"vocab": {"a": 0, "b": 0}}, "id of another"),
        ("model", {"merges": None}, "model.merges"),
        ("model", {"merges": ["ab"]}, "not a pair"),
        ("model", {"merges": [["q", "z"]]}, "lacks"),
        ("normalizer", {"type": "Sequence", "normalizers": [{"type": "Lowercase"}]}, "Lowercase"),
        ("normalizer", {"type": "Replace", "pattern": {"Regex": " +"}, "content": " "}, "Replace with a regex"),
        ("pre_tokenizer", {"type": "Metaspace", "replacement": "_"}, "Metaspace"),
        ("pre_tokenizer", SPLIT, "without ByteLevel"),
        ("pre_tokenizer", SPLIT | {"behavior": "Contiguous"}, "Contiguous"),
        ("pre_tokenizer", SPLIT | {"pattern": {"Regex": "(a"}}, "pattern is not valid"),
        ("pre_tokenizer", {"type": "Sequence", "pretokenizers": [BYTE_LEVEL, SPLIT]}, "after ByteLevel"),
        ("pre_tokenizer", {"type": "Sequence", "pretokenizers": [SPLIT] * 17}, "16 steps"),
        ("post_processor", {"type": "RobertaProcessing"}, "RobertaProcessing"),
        ("post_processor", TEMPLATE | {"single": [{"SpecialToken": {"id": "<s>"}}]}, "<s>"),
        ("post_processor", TEMPLATE | {"single": []}, "0 times"),
        ("post_processor", {"type": "Sequence", "processors": [TEMPLATE] * 2}, "second TemplateProcessing"),
        ("decoder", {"type": "Metaspace"}, "decoder Metaspace"),
    ],
)
def test_other_tokenizers_are_refused_by_name(build_dir, tiny_models, tmp_path, section, change, words):
    description = json.loads((tiny_models["qwen2"] / "tokenizer.json").read_bytes())
    description[section] = description.get(section, {}) | change
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    line = complaint(tokenize(build_dir, tmp_path, "text"))
    assert "tokenizer.json" in line
    assert words in line


def test_a_model_without_tokenizer_json_is_refused(build_dir, tmp_path):
    assert "has no tokenizer.json" in complaint(tokenize(build_dir, tmp_path, "text"))


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        (b"", "is empty"),
        (b"caf\xe9 noir", "byte 0xe9 at offset 3"),
        (b"cut \xe2\x82", "offset 4"),
        (b"\xed\xa0\x80", "not UTF-8"),
        (b"\xc0\x80", "not UTF-8"),
        ("text".encode("utf-16"), "-f UTF-16"),
    ],
)
def test_a_bad_prompt_is_refused(build_dir, tiny_models, prompt, words):
    assert words in complaint(tokenize(build_dir, tiny_models["qwen2"], prompt))


def test_the_prompt_is_given_once_as_a_flag_or_a_file(build_dir, tiny_models):
    def run(*flags):
        command = [build_dir / "helixkv", "tokenize", "--model", tiny_models["qwen2"], *flags]
        return subprocess.run(command, capture_output=True)

    assert answer(run("--prompt", " x\r\n")) == list(b" x\r\n")
    assert "--prompt is empty" in complaint(run("--prompt", ""))
    assert run().returncode == run("--prompt", "x", "--prompt-file", "x").returncode == 2
