"""What a model's tokenizer and generation files declare."""

import json
import shutil
from pathlib import Path
from typing import Any

import pytest
from support.binary import Binary
from support.served import SAYING, TEMPLATE, Served, serve_model, write_scripted


def copy_with(source: Path, helixkv: Binary, **files: Any) -> Path:
    model = shutil.copytree(source, helixkv.directory / "model")
    for name, content in files.items():
        (model / f"{name}.json").write_text(json.dumps(content))
    return model


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"eos_token": " 3 "}, "generation_config": {"eos_token_id": [0]}},
        {"tokenizer_config": {"eos_token": "<|say|>"}, "special_tokens_map": {"eos_token": {"content": " 3 "}}},
    ],
)
def test_a_reply_ends_at_the_tokenizers_eos_token(helixkv: Binary, scripted_model: Path, files: Any) -> None:
    model = copy_with(scripted_model, helixkv, **files)
    served = serve_model(helixkv, model)
    choice = served.chat(max_tokens=9).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("It costs", "stop")
    assert served.complete("<|say|>").choices[0].text == "It costs"
    assert "".join(response.text for response in served.generate(prompt={"text": "<|say|>"})) == "It costs"
    assert served.chat(max_tokens=6, extra={"ignore_eos": True}).choices[0].message.content == SAYING
    result = helixkv.json("generate", f"--model={model}", "--prompt=<|say|>", "--device=cpu", "--threads=1")
    assert (len(result["token_ids"]), result["finish_reason"]) == (2, "stop")


def test_a_request_may_name_stop_tokens_and_see_special_ones(scripted: Served) -> None:
    choice = scripted.chat(extra={"stop_token_ids": ["€".encode()[0]], "ignore_eos": True}).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("It costs 3 ", "stop")
    shown = scripted.chat(max_tokens=7, extra={"ignore_eos": True, "skip_special_tokens": False})
    assert shown.choices[0].message.content.removeprefix(SAYING).startswith("<|")


def test_sampling_defaults_come_from_the_model(helixkv: Binary, random_model: Path, random_server: Served) -> None:
    declared = {"temperature": 1.7, "top_k": 40, "top_p": 0.8, "min_p": 0.3, "repetition_penalty": 1.5}
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    config = declared | {"max_new_tokens": 48, "frequency_penalty": 9, "do_sample": True}
    model = copy_with(random_model, helixkv, generation_config=config)
    served = serve_model(helixkv, model)
    assert "frequency_penalty is 9" in served.server.log

    def replies(server: Served, **fields: Any) -> list[Any]:
        answers = [server.chat(seed=seed, extra={"ignore_eos": True} | fields) for seed in range(3)]
        return [(answer.choices[0].message.content, answer.usage.completion_tokens) for answer in answers]

    assert replies(served) == replies(random_server, **declared, max_tokens=48)
    for name in declared:  # each alone, since one may hide another
        others = {key: value for key, value in neutral.items() if key != name} | {"max_tokens": 60}
        alone = replies(served, **others)
        assert alone == replies(random_server, **others, **{name: declared[name]}) != replies(random_server, **others)
    assert served.complete("a", {"ignore_eos": True}).usage.completion_tokens == 16
    flags = ["--prompt=a", "--device=cpu", "--threads=1", "--max-tokens=20"]
    first, second = (helixkv.json("generate", f"--model={each}", *flags)["token_ids"] for each in (model, random_model))
    assert first == second


@pytest.mark.parametrize("has_switch", [False, True])
def test_reasoning_that_was_never_opened(helixkv: Binary, tiny_models: dict[str, Path], has_switch: bool) -> None:
    scripts: list[list[str | int]] = [
        ["<|say|>", "Hm.\n", "</think>", "\n\nYes."],
        ["<|ponder|>", "No", " way."],
        ["<think>"],
    ]
    model = write_scripted(tiny_models["qwen3"], helixkv.directory / "model", scripts)
    (model / "chat_template.jinja").write_text(TEMPLATE + "{{ '</think>' if enable_thinking is false }}" * has_switch)
    served = serve_model(helixkv, model)

    def streamed(**variables: Any) -> list[str]:
        deltas = [each.choices[0].delta for each in served.chat(stream=True, extra={"chat_template_kwargs": variables})]
        return ["".join(getattr(each, key, None) or "" for each in deltas) for key in ("reasoning_content", "content")]

    message = served.chat().choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")
    assert streamed() == (["Hm.", "Yes."] if has_switch else ["", "Hm.\nYes."])
    assert streamed(ponder=True) == ["", "No way."]


def test_stop_strings_where_reasoning_may_come_without_its_opening_tag(
    helixkv: Binary, tiny_models: dict[str, Path]
) -> None:
    scripts: list[list[str | int]] = [
        ["<|ponder|>", "So, Q: 2+2.", "</think>", "Four."],
        ["<|say|>", "Five. Q:", " and", " so on"],
    ]
    model = write_scripted(tiny_models["qwen3"], helixkv.directory / "model", scripts)
    (model / "chat_template.jinja").write_text("{# </think> #}{% if enable_thinking %}{% endif %}" + TEMPLATE)
    served = serve_model(helixkv, model)
    for ponder, limit, content in [(True, 9, "Four."), (False, 9, "Five. "), (False, 2, "Five. ")]:
        options = {"stop": "Q:", "max_tokens": limit, "extra": {"chat_template_kwargs": {"ponder": ponder}}}
        choice = served.chat(**options).choices[0]
        assert (choice.message.content, choice.finish_reason) == (content, "stop")
        choices = [chunk.choices[0] for chunk in served.chat(stream=True, **options)]
        assert ("".join(each.delta.content or "" for each in choices), choices[-1].finish_reason) == (content, "stop")
