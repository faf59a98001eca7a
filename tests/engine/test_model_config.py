import json
from typing import Any

import numpy as np
import pytest
from engine.model_tools import answer, complaint, probe
from reference import rope_frequencies, yarn
from reference.tiny_models import ROPE_CONFIGS, YARN_CONFIGS


@pytest.fixture
def read(build_dir, tmp_path):
    def run(**config):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
        return probe(build_dir, "config", tmp_path)

    return run


SHARED = {"layers": 32, "hidden": 4096, "heads": 32, "norm_epsilon": 1e-6, "tied": 0, "output_bias": 0, "ffn_bias": 0}
QWEN = {"ffn": 22016, "vocab": 151936, "max_positions": 32768, "eos": []}
MOE, DEEPSEEK = {"model_type": "qwen3_moe"}, {"model_type": "deepseek_v3"}
YARN = {"type": "yarn", "factor": 4.0}
FP8 = {"quant_method": "fp8"}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, {**SHARED, "ffn": 11008, "vocab": 32000, "max_positions": 2048, "eos": [2], "qkv_bias": 0, "qk_norm": 0}),
        ({"model_type": "qwen2"}, {**SHARED, **QWEN, "qkv_bias": 1, "qk_norm": 0}),
        ({"model_type": "qwen3"}, {**SHARED, **QWEN, "qkv_bias": 0, "qk_norm": 1}),
        ({"num_attention_heads": 64}, {"kv_heads": 64, "head_dim": 64}),
        ({"model_type": "qwen2", "num_attention_heads": 64}, {"kv_heads": 32, "head_dim": 64}),
        ({"model_type": "qwen3", "num_attention_heads": 64}, {"kv_heads": 32, "head_dim": 128}),
        ({"model_type": "qwen2", "num_attention_heads": 64, "num_key_value_heads": None}, {"kv_heads": 64}),
        ({"head_dim": None, "eos_token_id": None, "rope_scaling": None}, {"head_dim": 128, "eos": []}),
        ({"attention_bias": True, "mlp_bias": True}, {"qkv_bias": 1, "output_bias": 1, "ffn_bias": 1}),
        ({"model_type": "qwen2", "attention_bias": True, "mlp_bias": True}, {"output_bias": 0, "ffn_bias": 0}),
        ({"model_type": "qwen3", "attention_bias": True}, {"qkv_bias": 1, "output_bias": 1}),
        ({"tie_word_embeddings": True, "rms_norm_eps": 1e-5}, {"tied": 1, "norm_epsilon": 1e-5}),
        ({"eos_token_id": [7, -1, 32000, 9]}, {"eos": [7, 9]}),
        (MOE, {"kv_heads": 4, "head_dim": 64, "qk_norm": 1, "experts": [128, 8, 768, 0], "weighting": [0, 0, 1]}),
        (MOE | {"decoder_sparse_step": 5, "mlp_only_layers": [9, -1, 99]}, {"sparse": [4, 14, 19]}),
        (MOE | {"num_experts": 0}, {"sparse": []}),
        (DEEPSEEK, {"kv_heads": 1, "head_dim": 576, "value_dim": 128, "latent": [512, 1536, 128, 1], "eos": [1]}),
        (
            DEEPSEEK,
            {"experts": [256, 8, 2048, 2048], "groups": [8, 4], "weighting": [1, 1, 2.5], "sparse": [*range(3, 61)]},
        ),
        (DEEPSEEK | {"q_lora_rank": None, "rope_interleave": None}, {"latent": [512, 0, 128, 0]}),
        (DEEPSEEK | {"num_hidden_layers": 3, "n_routed_experts": 2}, {"experts": [0, 0, 0, 0]}),
        ({"quantization_config": FP8}, {"fp8_block": [128, 128]}),
        (YARN_CONFIGS["qwen3"], {"max_positions": 131072}),
        ({"model_type": "qwen2", "rope_scaling": YARN}, {"max_positions": 131072}),
        ({"rope_scaling": YARN | {"original_max_position_embeddings": 16}}, {"max_positions": 2048}),
        ({"rope_scaling": YARN | {"factor": 1e30}}, {"max_positions": 2**24}),
    ],
)
def test_each_family_has_its_own_defaults(read, config, expected):
    found = answer(read(**config))
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize("name", ROPE_CONFIGS)
def test_rope_frequencies_are_those_of_transformers(read, name):
    found = np.array(answer(read(**ROPE_CONFIGS[name]))["rope"], np.float32)
    np.testing.assert_array_max_ulp(found, rope_frequencies(name), maxulp=1)


@pytest.mark.parametrize("name", YARN_CONFIGS)
def test_yarn_is_that_of_transformers(read: Any, name: str) -> None:
    found, (frequencies, scales) = answer(read(**YARN_CONFIGS[name])), yarn(name)
    np.testing.assert_array_max_ulp(np.array(found["rope"], np.float32), frequencies, maxulp=2)
    rotation, scores = found["scales"]
    assert [rotation, scores or found["head_dim"] ** -0.5] == pytest.approx(scales, rel=1e-6)


def test_generation_config_overrides_eos_only_if_it_has_one(read, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert answer(read(eos_token_id=4))["eos"] == [5, 6]
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6}')
    assert answer(read(eos_token_id=4))["eos"] == [4]


WINDOW = {"model_type": "qwen2", "use_sliding_window": True}


@pytest.mark.parametrize(
    "change",
    [
        {"use_sliding_window": False},
        {"sliding_window": None},
        {"sliding_window": 32768},
        {"max_window_layers": 32},
        {"layer_types": ["full_attention"] * 32},
    ],
)
def test_a_window_with_no_effect_is_accepted(read, change):
    answer(read(**WINDOW | change))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"model_type": "deepseek_v2"}, "deepseek_v2"),
        (MOE | {"num_experts": 4}, "num_experts_per_tok (8) is more than the 4"),
        (MOE | {"num_experts": 1025}, "num_experts"),
        (MOE | {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        (MOE | {"mlp_only_layers": ["first"]}, "mlp_only_layers"),
        (MOE | {"use_sliding_window": True}, "sliding window"),
        (DEEPSEEK | {"n_group": 7}, "n_group (7) must divide"),
        (DEEPSEEK | {"n_group": 256}, "two experts in a group"),
        (DEEPSEEK | {"topk_group": 9}, "topk_group (9)"),
        (DEEPSEEK | {"n_group": 128, "topk_group": 3}, "more than the 6"),
        (DEEPSEEK | {"scoring_func": "softmax"}, "scoring_func softmax"),
        (DEEPSEEK | {"topk_method": "greedy"}, "topk_method greedy"),
        (DEEPSEEK | {"moe_layer_freq": 2}, "moe_layer_freq 2"),
        (DEEPSEEK | {"kv_lora_rank": 1024}, "kv_lora_rank"),
        (DEEPSEEK | {"qk_rope_head_dim": 128}, "together at most 576"),
        ({"quantization_config": FP8 | {"fmt": "e5m2"}}, "fmt e5m2"),
        ({"quantization_config": FP8 | {"activation_scheme": "static"}}, "activation_scheme static"),
        ({"quantization_config": FP8 | {"weight_block_size": [128, 0]}}, "weight_block_size"),
        ({"quantization_config": FP8 | {"weight_block_size": None}}, "weight_block_size"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": None}, "no model_type"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config (awq)"),
        ({"hidden_act": "gelu"}, "hidden_act gelu"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_scaling": {"type": "yarn"}}, "factor must be"),
        ({"rope_scaling": YARN | {"beta_fast": "32"}}, "beta_fast"),
        ({"rope_scaling": YARN, "rope_theta": 1}, "rope_theta"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE type dynamic"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "each layer type"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor must be"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.25}}, "partial_rotary_factor 0.25"),
        (WINDOW, "sliding window"),
        (WINDOW | {"max_window_layers": 32, "layer_types": ["sliding_attention"] * 32}, "sliding window"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": -1}, "num_hidden_layers"),
        ({"hidden_size": 2**32 + 64}, "hidden_size"),
        ({"vocab_size": "32000"}, "vocab_size"),
        ({"intermediate_size": 10.5}, "intermediate_size"),
        ({"num_key_value_heads": 5}, "multiple of num_key_value_heads"),
        ({"head_dim": 63}, "head_dim 63"),
        ({"head_dim": 512}, "head_dim 512"),
        ({"hidden_size": 8}, "head_dim 0"),
        ({"tie_word_embeddings": "yes"}, "tie_word_embeddings"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"eos_token_id": list(range(17))}, "17 ids"),
    ],
)
def test_what_cannot_run_is_refused_by_name(read, config, words):
    line = complaint(read(**config))
    assert "config.json" in line
    assert words in line


@pytest.mark.parametrize("text", [b"", b'{"model_type": "lla', b"[]", b"\xff\xfe{\x00"])
def test_a_malformed_file_is_refused(build_dir, tmp_path, text):
    (tmp_path / "config.json").write_bytes(text)
    assert "JSON" in complaint(probe(build_dir, "config", tmp_path))


def test_a_file_saved_on_windows_is_read(build_dir, tmp_path):
    (tmp_path / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n"model_type": "llama",\r\n"vocab_size": 99\r\n}\r\n')
    assert answer(probe(build_dir, "config", tmp_path))["vocab"] == 99
