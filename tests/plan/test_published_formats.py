"""What a plan takes from a model's quantisation files, and from a trace in other units."""

import json
import random
from contextlib import closing

import pytest
from engine.mock_hub import MODEL as HUB_ID
from engine.mock_hub import MockHub
from plan.test_capacity import MODEL, Planner

from plan import traces

FOUR_BITS = {"config_groups": {"experts": {"weights": {"num_bits": 4}}, "rest": {"weights": {"num_bits": 8}}}}
MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4"}},
}


def modelopt(**settings):
    return {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": settings}}


def in_config(method, **settings):
    return {"config.json": MODEL | {"quantization_config": {"quant_method": method} | settings}}


def write_model(plan, files):
    (plan.directory / "model").mkdir()
    for name, content in ({"config.json": MODEL} | files).items():
        (plan.directory / "model" / name).write_text(json.dumps(content))
    return plan.directory / "model"


def formats(answer):
    """A token has 64 values, and in fp8 also four scales of 4 bytes."""
    return answer["site"]["weights"], {128: "fp16", 80: "fp8"}[answer["site"]["kv_bytes_per_token"]]


@pytest.fixture
def plan(helixkv):
    return Planner(helixkv)


@pytest.mark.parametrize(
    ("files", "weights", "kv"),
    [
        ({}, "bf16", "fp16"),
        (modelopt(quant_algo="NVFP4", kv_cache_quant_algo="FP8"), "fp4", "fp8"),
        (modelopt(quant_algo="FP8", kv_cache_quant_algo=None), "fp8", "fp16"),
        (modelopt(quant_algo="W4A8_AWQ"), "fp4", "fp16"),
        (modelopt(quant_algo=None, kv_cache_quant_algo="FP8"), "bf16", "fp8"),
        (modelopt(**MIXED), "fp4", "fp16"),
        (in_config("modelopt") | modelopt(quant_algo="NVFP4"), "fp4", "fp16"),
        ({"quantize_config.json": {"bits": 8, "group_size": 128}}, "fp8", "fp16"),
        ({"quant_config.json": {"w_bit": 4, "version": "GEMM"}}, "fp4", "fp16"),
        (in_config("fp8"), "fp8", "fp16"),
        ({"config.json": in_config("fp8")["config.json"] | {"expert_dtype": "fp4"}}, "fp4", "fp16"),
        ({"quantization_config.json": {"quant_method": "exl3", "bits": 3.5}}, "fp4", "fp16"),
        (in_config("mxfp4"), "fp4", "fp16"),
        (in_config("gptq", bits=3), "fp4", "fp16"),
        (in_config("bitsandbytes", load_in_8bit=True, bnb_4bit_quant_type="fp4"), "fp8", "fp16"),
        (in_config("compressed-tensors", **FOUR_BITS), "fp4", "fp16"),
        (in_config("compressed-tensors", kv_cache_scheme={"num_bits": 8}), "bf16", "fp8"),
        (in_config("quark", global_quant_config={"weight": {"dtype": "fp4"}}), "fp4", "fp16"),
        ({"config.json": MODEL | {"compression_config": FOUR_BITS}}, "fp4", "fp16"),
    ],
)
@pytest.mark.sanitized_with(kv=["fp8"])
def test_weights_and_kv_are_as_published(plan, files, weights, kv):
    write_model(plan, files)
    assert formats(plan(model="model")) == formats(plan(model="model/config.json")) == (weights, kv)
    assert formats(plan(model="model", precision="bf16")) == ("bf16", "fp16")
    assert formats(plan(model="model", kv_dtype="fp16")) == (weights, "fp16")


def test_bits_that_cannot_be_told_are_not_guessed(plan):
    write_model(plan, in_config("next-year"))
    assert "'next-year'" in (refusal := plan.error(model="model")) and "--precision" in refusal
    assert formats(plan(model="model", precision="fp4")) == ("fp4", "fp8")
    plan.model(quantization_config={"scheme": "new"})
    assert "--precision" in plan.error()


def test_a_hub_id_whose_config_is_cached_already_still_gets_its_other_files(helixkv, plan):
    with closing(MockHub(write_model(plan, modelopt(quant_algo="NVFP4")))) as hub:
        helixkv.env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(plan.directory / "hub")}
        helixkv.run("namespace", "create", "ns", "--model", HUB_ID, "--server=unix:none", status=1)
        assert formats(plan(model=HUB_ID)) == ("fp4", "fp16")
        hub.requests.clear()
        assert formats(plan(model=HUB_ID)) == ("fp4", "fp16") and not hub.requests


def hashed(prompts, id_tokens):
    """Each id stands for all tokens up to the end of its block."""
    return [
        (len(prompt), [hash(tuple(prompt[: start + id_tokens])) for start in range(0, len(prompt), id_tokens)])
        for prompt in prompts
    ]


@pytest.mark.parametrize("id_tokens", [16, 64, 256])
def test_ids_for_fewer_tokens_are_refused_or_regrouped(helixkv, plan, id_tokens):
    chance = random.Random(id_tokens)
    prompts = [list(range(3000))]
    for number in range(30):
        base = chance.choice(prompts)
        prompts.append(base[: chance.randrange(len(base))] + [10_000 + number] * chance.randrange(600, 2000))
    plan.trace(hashed(prompts, 512))
    right = plan()
    plan.trace(hashed(prompts, id_tokens), range(len(prompts)))
    replay = ("replay", "trace.jsonl", "--capacity-blocks=1000")
    assert f"--trace-block-tokens {id_tokens}," in helixkv.error(*replay)
    assert f"--trace-block-tokens {id_tokens}," in plan.error()
    assert "--trace-time-unit" in plan.error(trace_block_tokens=id_tokens)
    answer = plan(trace_block_tokens=id_tokens, trace_time_unit="s")
    assert answer["site"]["requests_per_s"] == right["site"]["requests_per_s"] == 1
    assert 0.2 < answer["unbounded_hit_rate"] == right["unbounded_hit_rate"]
    assert helixkv.json(*replay, f"--trace-block-tokens={id_tokens}")["hit_rate"] == right["unbounded_hit_rate"]


def test_ids_for_more_tokens_and_for_the_reply(helixkv, plan):
    replay = ("replay", "trace.jsonl", "--capacity-blocks=1000")
    plan.trace([(4096, [1, 2, 3, 4]), (3072, [1, 2, 5])])
    assert "--trace-block-tokens 1024," in helixkv.error(*replay)
    assert helixkv.json(*replay, "--trace-block-tokens=1024")["hit_tokens"] == 2048
    line = json.dumps({"input_length": 600, "output_length": 1000, "hash_ids": [1, 2, 3, 4]})
    (plan.directory / "trace.jsonl").write_text(f"{line}\n{line}\n")
    assert "--trace-block-tokens" in helixkv.error(*replay)
    assert helixkv.json(*replay, "--trace-block-tokens=512")["hit_tokens"] == 512


@pytest.mark.parametrize(("unit", "per_second"), [("s", 1), ("ms", 10**3), ("us", 10**6), ("ns", 10**9)])
def test_unix_time_in_any_unit(plan, unit, per_second):
    plan.trace(traces.of_contexts([[1]] * 10), [(1_800_000_000 + 2 * second) * per_second for second in range(10)])
    if unit != "ms":
        assert "--trace-time-unit" in plan.error()
    answer = plan(trace_time_unit=None if unit == "ms" else unit)
    assert answer["site"]["requests_per_s"] == pytest.approx(0.5)
