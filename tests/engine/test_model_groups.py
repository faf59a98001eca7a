"""Layer groups from a model's config. The expected shapes were worked out from transformers' and vLLM's layers."""

import json
import subprocess

import pytest
from support.public_data import public_data

BASE = {"model_type": "new", "num_hidden_layers": 4, "hidden_size": 96, "num_attention_heads": 6}
GQA = BASE | {"num_key_value_heads": 2, "head_dim": 32}
MLA = BASE | {"kv_lora_rank": 40, "qk_rope_head_dim": 8, "v_head_dim": 24, "head_dim": 8, "num_key_value_heads": 6}
WINDOW = GQA | {"sliding_window": 48}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
}
MAMBA2 = {"mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2, "mamba_n_heads": 8, "mamba_n_groups": 2}
ALL = [0, 1, 2, 3]
VALUE_BYTES = {"fp16": 2, "bf16": 2, "fp32": 4}


def group(kind, layers, kv_heads, head_dim, **rest):
    plain = {"dtype": "fp16", "block_tokens": 16, "value_dim": head_dim, "latent_dim": 0, "compress_ratio": 1}
    shape = {"kind": kind, "layers": layers, "kv_heads": kv_heads, "head_dim": head_dim}
    return shape | plain | {"window_tokens": 0, "chunked": 0} | rest


def full(layers, kv_heads=2, head_dim=32, **rest):
    return group("full", layers, kv_heads, head_dim, **rest)


def window(layers, kv_heads=2, head_dim=32, **rest):
    return group("window", layers, kv_heads, head_dim, **{"window_tokens": 48} | rest)


def keys(layers, head_dim, **rest):
    return full(layers, 1, head_dim, value_dim=0, **rest)


def latent(layers):
    return keys(layers, 48, latent_dim=40)


def state(layers, heads, values, dtype="bf16"):
    return group("state", layers, heads, values // heads, value_dim=0, dtype=dtype)


@pytest.fixture
def probe(build_dir, tmp_path):
    def run(config, dtype="fp16", block_tokens=16):
        if isinstance(config, dict):
            (tmp_path / "config.json").write_text(json.dumps(config))
            config = tmp_path / "config.json"
        command = [build_dir / "tests/groups_probe", config, dtype, str(block_tokens)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode in (0, 1), done.stderr
        return done.stderr if done.returncode else [json.loads(line) for line in done.stdout.splitlines()]

    return run


SHAPES = {
    "no head_dim": (BASE | {"compression_config": {"format": "float-quantized"}}, [full(ALL, 6, 16)]),
    "nested, with numbers that are not JSON": (
        {"thinker_config": {"text_config": GQA | {"a": [float("-inf"), 'x\\"NaN', float("nan")], "b": float("inf")}}},
        [full(ALL)],
    ),
    "the engine's defaults": ({"model_type": "qwen3", "num_hidden_layers": 4}, [full(ALL, 32, 128)]),
    "a window that the engine ignores": (WINDOW | {"model_type": "llama"}, [full(ALL)]),
    "one KV head": (BASE | {"multi_query": True}, [full(ALL, 1, 16)]),
    "window everywhere": (WINDOW, [window(ALL)]),
    "window switched off": (WINDOW | ALTERNATING | {"use_sliding_window": False}, [full(ALL)]),
    "window as long as any context": (WINDOW | {"max_position_embeddings": 48}, [full(ALL)]),
    "window in later layers": (
        WINDOW | {"use_sliding_window": True, "max_window_layers": 3},
        [full([0, 1, 2]), window([3])],
    ),
    "window by interval": (WINDOW | {"sliding_window_pattern": 3}, [full([2]), window([0, 1, 3])]),
    "window by letters": (WINDOW | {"sliding_window_pattern": "GLL"}, [full([0, 3]), window([1, 2])]),
    "window by family": (WINDOW | {"model_type": "gemma2"}, [full([1, 3]), window([0, 2])]),
    "window by layer": (GQA | {"sliding_window": [None, 48, 48, None]}, [full([0, 3]), window([1, 2])]),
    "a draft layer in the list": (
        WINDOW | {"layer_types": ["full_attention"] * 4 + ["sliding_attention"]},
        [full(ALL)],
    ),
    "chunks": (
        GQA | {"attention_chunk_size": 48, "no_rope_layers": [1, 0, 1, 1]},
        [full([1]), window([0, 2, 3], chunked=1)],
    ),
    "wider global layers": (
        WINDOW | ALTERNATING | {"global_head_dim": 64, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
        [full([1, 3], 1, 64), window([0, 2])],
    ),
    "narrower V, and more window heads": (
        WINDOW
        | {"hybrid_layer_pattern": [0, 1, 1, 0], "v_head_dim": 16, "swa_num_key_value_heads": 3, "swa_v_head_dim": 8},
        [full([0, 3], value_dim=16), window([1, 2], 3, value_dim=8)],
    ),
    "shared KV": (WINDOW | ALTERNATING | {"num_kv_shared_layers": 2}, [full([1]), window([0])]),
    "a config for one layer": (GQA | {"per_layer_config": {"02": {"head_dim": 8}}}, [full([0, 1, 3]), full([2], 2, 8)]),
    "pruned layers": (
        BASE
        | {
            "block_configs": [
                {"attention": attention}
                for attention in (
                    {"n_heads_in_group": 3},
                    {"no_op": True},
                    {"replace_with_linear": True},
                    {"n_heads_in_group": 6, "window_length": 48},
                )
            ]
        },
        [full([0], 2, 16), window([3], 1, 16)],
    ),
    "MLA": (MLA, [latent(ALL)]),
    "indexer": (MLA | {"index_head_dim": 12}, [latent(ALL), keys(ALL, 12)]),
    "shared indexer": (
        MLA | {"index_head_dim": 12, "indexer_types": ["full", "shared", "shared", "full"]},
        [latent(ALL), keys([0, 3], 12)],
    ),
    "indexer by frequency": (MLA | {"index_head_dim": 12, "index_topk_freq": 2}, [latent(ALL), keys([0, 1, 3], 12)]),
    "indexer beside K and V": (
        GQA | {"sparse_attention_config": {"sparse_index_dim": 12, "sparse_attention_freq": [0, 1, 1, 1]}},
        [full(ALL), keys([1, 2, 3], 12)],
    ),
    "compressed KV": (
        WINDOW | {"num_key_value_heads": 1, "compress_ratios": [0, 4, 128, 4, 0], "index_head_dim": 12},
        [
            keys([1, 3], 32, compress_ratio=4),
            keys([1, 3], 12, compress_ratio=4),
            keys([2], 32, compress_ratio=128, block_tokens=128),
            window(ALL, 1, value_dim=0),
            state([1, 3], 1, 4 * 4 * 32, "fp32"),
            state([1, 3], 1, 4 * 4 * 12, "fp32"),
        ],
    ),
    "gated delta rule": (
        GQA | DELTA | {"full_attention_interval": 4, "mamba_ssm_dtype": "float32", "dtype": "float16"},
        [full([3]), state([0, 1, 2], 4, 4 * 8 * 16, "fp32"), state([0, 1, 2], 2, 3 * (16 + 16 + 64), "fp16")],
    ),
    "KDA": (
        MLA
        | {
            "linear_attn_config": {
                "kda_layers": [1, 2, 4],
                "full_attn_layers": [3],
                "num_heads": 4,
                "head_dim": 8,
                "short_conv_kernel_size": 4,
            }
        },
        [latent([2]), state([0, 1, 3], 4, 4 * 64, "fp32"), state([0, 1, 3], 4, 3 * 3 * 32)],
    ),
    "Mamba 1": (
        GQA | {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 16, "mamba_d_conv": 4, "expand": 2},
        [full([1, 3]), state([0, 2], 64, 192 * 16), state([0, 2], 64, 192 * 3)],
    ),
    "Mamba 2": (
        GQA | MAMBA2 | {"hybrid_override_pattern": "M-*E", "mamba_head_dim": 10},
        [full([2]), state([0], 8, 80 * 16), state([0], 2, 3 * (80 + 2 * 2 * 16))],
    ),
    "Mamba 2 beside attention": (
        GQA | MAMBA2 | {"model_type": "falcon_h1", "mamba_d_head": "auto", "mamba_d_ssm": 64},
        [full(ALL), state(ALL, 8, 64 * 16), state(ALL, 2, 3 * (64 + 2 * 2 * 16))],
    ),
    "a hybrid's keys, unused": (GQA | MAMBA2 | {"layer_types": ["attention"] * 4}, [full(ALL)]),
    "lightning attention": (GQA | {"attn_type_list": [0, 0, 0, 1]}, [full([3]), state([0, 1, 2], 6, 6 * 32 * 32)]),
    "short convolutions": (
        GQA | {"full_attn_idxs": [2], "conv_L_cache": 3},
        [full([2]), state([0, 1, 3], 32, 96 * 2)],
    ),
    "a state of 96 MiB": (
        GQA | DELTA | {"full_attention_interval": 4, "linear_key_head_dim": 2048, "linear_value_head_dim": 2048},
        [full([3]), state([0, 1], 4, 1 << 24), state([0, 1, 2], 2, 3 * 8 * 2048), state([2], 4, 1 << 24)],
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_shape(probe, name):
    config, expected = SHAPES[name]
    assert probe(config) == expected


def test_the_users_dtype_is_for_kv_only_and_the_block_is_for_all(probe):
    groups = probe(SHAPES["compressed KV"][0], "fp8", 6)
    assert [(each["dtype"], each["block_tokens"]) for each in groups] == [
        *[("fp8", 8), ("fp8", 8), ("fp8", 128), ("fp8", 6)],
        *[("fp32", 6), ("fp32", 6)],
    ]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({}, "num_hidden_layers"),
        (GQA | {"num_hidden_layers": 2000}, "num_hidden_layers"),
        (GQA | {"head_dim": float("inf")}, "head_dim"),
        (GQA | {"head_dim": 2**31 - 1}, "head_dim"),
        (GQA | {"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"text_config": BASE}, "num_key_value_heads"),
        (GQA | {"layer_types": ["full_attention"] * 3}, "layer_types"),
        (GQA | {"layer_types": ["full_attention", "retention"] * 2}, "retention"),
        (GQA | {"layer_types": ["linear_attention"] * 4}, "linear_num_value_heads"),
        (BASE | {"layer_types": ["moe"] * 4}, "no layer"),
        (GQA | ALTERNATING, "sliding_window"),
        (WINDOW | {"cache_implementation": "hybrid"}, "sliding_window"),
        (GQA | {"attention_chunk_size": 48}, "no_rope_layer_interval"),
        (GQA | {"hybrid_override_pattern": "M*"}, "hybrid_override_pattern"),
        (GQA | MAMBA2, "mamba_d_state"),
        (GQA | DELTA | {"full_attention_interval": 4, "mamba_ssm_dtype": "int8"}, "mamba_ssm_dtype"),
        (WINDOW | {"compress_ratios": [0, 2, 2, 2]}, "compress_ratios"),
        (BASE | {"kv_lora_rank": 40}, "qk_rope_head_dim"),
        (GQA | {"index_head_dim": 12}, "index_head_dim"),
        (MLA | {"index_head_dim": 12, "index_kpool": 4}, "index_kpool"),
        (GQA | {"cross_attention_layers": [1]}, "cross_attention_layers"),
        (GQA | {"per_layer_config": {"1": {"kv_pool": 2}}}, "kv_pool"),
        (GQA | {"is_causal": False}, "is_causal"),
    ],
)
def test_what_is_unsure_is_refused_by_name(probe, config, named):
    error = probe(config)
    assert isinstance(error, str) and named in error and "config.json" in error


def mamba2_bytes(heads, head_dim, state_size, groups):
    return heads * head_dim * state_size * 4 + (heads * head_dim + 2 * groups * state_size) * 3 * 2


# Bytes for each token, and at one resume point.
PUBLISHED = {
    "DeepSeek-V3.2": (61 * (576 + 128) * 2, 0),
    "DeepSeek-V4-Flash": (21 * 640 * 2 / 4 + 20 * 512 * 2 / 128, 43 * 128 * 512 * 2 + 21 * 4 * 4 * 640 * 4),
    "GLM-5.2": ((78 * 576 + 21 * 128) * 2, 0),
    "Kimi-K2-Instruct": (61 * 576 * 2, 0),
    "Kimi-K2.5": (61 * 576 * 2, 0),
    "Kimi-K3": (24 * 576 * 2, 69 * (96 * 128 * 128 * 4 + 3 * 96 * 128 * 3 * 2)),
    "Llama-3_3-Nemotron-Super-49B-v1": (49 * 8 * 128 * 4, 0),
    "Llama-4-Scout-17B-16E-Instruct": (12 * 8 * 128 * 4, 8192 * 36 * 8 * 128 * 4),
    "MiMo-V2-Flash": (9 * 4 * 320 * 2, 128 * 39 * 8 * 320 * 2),
    "MiniMax-M2.5": (62 * 8 * 128 * 4, 0),
    "MiniMax-M3": (60 * 4 * 128 * 4 + 57 * 128 * 2, 0),
    "Mixtral-8x7B-v0.1": (32 * 8 * 128 * 4, 0),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (6 * 2 * 128 * 4, 23 * mamba2_bytes(64, 64, 128, 8)),
    "Qwen3-235B-A22B-NVFP4": (94 * 4 * 128 * 4, 0),
    "Qwen3-32B-FP8-Static-PerTensor": (64 * 8 * 128 * 4, 0),
    "Qwen3-VL-8B-Instruct": (36 * 8 * 128 * 4, 0),
    "Qwen3.5-35B-A3B": (10 * 2 * 256 * 4, 30 * (32 * 128 * 128 * 4 + 8192 * 3 * 2)),
    "Step-3.7-Flash": (12 * 8 * 128 * 4, 512 * 33 * 8 * 128 * 4),
    "gemma-4-26B-A4B": (5 * 2 * 512 * 4, 1024 * 25 * 8 * 256 * 4),
    "gpt-oss-20b": (12 * 8 * 64 * 4, 128 * 12 * 8 * 64 * 4),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_model(probe, name):
    token_bytes = resume_bytes = 0
    for each in probe(public_data(f"published-models/{name}/config.json")):
        values = len(each["layers"]) * each["kv_heads"] * (each["head_dim"] + each["value_dim"])
        size = values * VALUE_BYTES[each["dtype"]]
        if each["kind"] == "full":
            token_bytes += size / each["compress_ratio"]
        else:
            resume_bytes += size * (each["window_tokens"] or 1)
    assert (token_bytes, resume_bytes) == PUBLISHED[name]
