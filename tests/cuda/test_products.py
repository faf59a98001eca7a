"""Matrix products in whole models on an emulated GPU: their accuracy, fp8 arithmetic, and cuBLASLt's loading."""

import numpy as np
import pytest
from cuda.test_device_buffers import CHAIN, Engine, random_blocks
from cuda.test_engine import BF16_TOLERANCE, CUDA, TOLERANCE, assert_close, short_request
from engine.test_generate import generate
from engine.test_timeline import TRACE, read_rows
from reference import continuation
from reference.tiny_models import MIXTURES, MODELS, TinyModel, write_model

# Where activations are rounded to fp8, as docs/reference/performance.md states it.
FP8_TOLERANCE = 2.5


def assert_follows(report, reference, tolerance):
    report = report | {"logits": report["logits"][:, reference.columns]}
    assert_close(report, {"token_ids": reference.token_ids, "logits": reference.logits}, tolerance)


@pytest.mark.parametrize("name", MODELS | MIXTURES)
def test_one_gpu_matches_transformers(helixkv, tiny_models, emulate, name):
    helixkv.env |= emulate(gpus=1)
    reference = continuation(name, 100)
    report = generate(helixkv, tiny_models[name], reference.prompt_ids, CUDA)
    assert_follows(report, reference, TOLERANCE if name == "qwen2" else BF16_TOLERANCE)


def fp8_model(experts):
    """In blocks of 128. With experts, only they are in fp8, and every token chooses both."""
    rule = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4, "quantization_config": rule}
    if not experts:
        return TinyModel(MODELS["qwen3"].config | sizes)
    rule["modules_to_not_convert"] = [f"model.layers.{n}.self_attn.{name}_proj" for n in (0, 1) for name in "qkvo"]
    sizes |= {"num_local_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    return TinyModel(MIXTURES["qwen3-moe-fp8"].config | sizes)


@pytest.mark.parametrize("experts", [False, True])
def test_fp8_arithmetic_is_used_where_the_gpu_has_it(helixkv, emulate, monkeypatch, tmp_path, experts):
    """Its rounding is what shows it. Without wgmma only cuBLASLt has it. With --tpa 3, shares cut through blocks."""
    monkeypatch.setitem(MODELS, "fp8", fp8_model(experts))
    request = (helixkv, write_model("fp8", tmp_path / "fp8"), continuation("qwen3", 100).prompt_ids[:96])
    on_cpu = generate(*request, tokens=2)

    def on_gpus(capability, *flags):
        helixkv.env |= emulate(capability=capability) | {"HX_CUDA_WGMMA": str(int(experts))}
        return generate(*request, CUDA, *flags, tokens=2)

    widened, in_fp8 = on_gpus(80), on_gpus(90)
    assert_close(widened, on_cpu)
    assert_close(in_fp8, on_cpu, FP8_TOLERANCE)
    errors = [np.abs(report["logits"][0] - on_cpu["logits"][0]).mean() for report in (widened, in_fp8)]
    assert errors[1] > 2 * errors[0], errors
    assert_close(on_gpus(90, "--tpa=3"), on_cpu, FP8_TOLERANCE)


def test_a_gpu_takes_larger_prefill_chunks(helixkv, tiny_models, emulate):
    def chunks(*flags):
        generate(helixkv, tiny_models["qwen3"], [7] * 260, TRACE, *flags, tokens=1)
        return [step.counts["tokens"] for step in read_rows(helixkv.directory / "timeline.json")["helixkv: steps"]]

    helixkv.env |= emulate(gpus=1)
    assert [chunks(), chunks(CUDA), chunks(CUDA, "--prefill-chunk=200")] == [[256, 4], [260], [200, 60]]


def test_only_a_model_needs_cublaslt(helixkv, build_dir, tiny_models, emulate, tmp_path):
    for library in (build_dir / "tests/cuda/emulated").glob("libcublasLt.so.*"):
        (tmp_path / library.name).touch()
    env = emulate()
    env["LD_LIBRARY_PATH"] = f"{tmp_path}:{env['LD_LIBRARY_PATH']}"
    error = helixkv.error(*short_request(tiny_models["qwen2"], CUDA), env=env)
    assert "cuBLASLt does not load" in error and "--device cpu" in error
    engine, blocks = Engine(env["LD_PRELOAD"], helixkv.serve(env=env)), random_blocks()
    engine.client.put(CHAIN, blocks)
    assert engine.get() and engine.holds_only(blocks)
