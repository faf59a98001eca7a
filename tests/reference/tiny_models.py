"""Writes tiny random models of each family, as Hugging Face would publish them: `tiny_models.py DIRECTORY`.

The bytes are the same on every machine and numpy version, so only the reference logits need to be committed.
"""

import hashlib
import json
import math
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

VOCAB = 301  # a few more than the tokenizer has, as in Qwen's models
PROMPT_LENGTHS = (1, 17, 100, 600)
SPECIAL_TOKENS = ("<|start|>", "<|end|>")
MERGES = (
    "Ġ t,Ġ a,h e,i n,r e,o n,Ġt he,e r,Ġ s,a t,Ġ w,Ġ o,e n,Ġ c,i t,i s,a n,o r,e s,Ġ b,"
    "e d,Ġ f,in g,Ġ p,o u,Ġa n,a l,a r,Ġt o,Ġ m,Ġo f,Ġ in,Ġ d,Ġ h,Ġan d,i c,a s,l e,Ġ Ġ,Ċ Ċ"
)
START_TOKEN = 256 + len(MERGES.split(","))
END_TOKEN = START_TOKEN + 1
SAFETENSORS_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "fp8": "F8_E4M3"}
# The E4M3 values from 0 to 448, by their bits.
FP8_VALUES = np.array([(bits % 8 + 8 * (bits > 7)) * 2.0 ** (max(bits // 8, 1) - 10) for bits in range(127)])
FP8_DEVIATION = 200


@dataclass(frozen=True)
class TinyModel:
    config: dict[str, Any]
    shards: int = 1
    fused_experts: bool = False


def _config(family: str, dtype: str, layers: int, hidden: int, ffn: int, heads: int, **more: Any) -> dict[str, Any]:
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "torch_dtype": dtype,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "vocab_size": VOCAB,
        "max_position_embeddings": 4096,
        "bos_token_id": START_TOKEN,
        "eos_token_id": END_TOKEN,
        **more,
    }


# The short original context puts frequencies in each of the scaling's three bands.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
QWEN2_OPTIONS = {"tie_word_embeddings": True, "rope_theta": 1e6, "sliding_window": 32, "use_sliding_window": False}
QWEN3_OPTIONS = {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 50000}}
MODELS = {
    "llama3": TinyModel(
        _config("Llama", "bfloat16", 3, 144, 200, 9, num_key_value_heads=3, rope_scaling=LLAMA3_ROPE), shards=3
    ),
    "llama-bias": TinyModel(
        _config("Llama", "float32", 2, 72, 116, 3, head_dim=24, attention_bias=True, mlp_bias=True, rms_norm_eps=1e-5)
    ),
    "qwen2": TinyModel(_config("Qwen2", "float16", 2, 128, 176, 8, num_key_value_heads=4, **QWEN2_OPTIONS)),
    "qwen3": TinyModel(_config("Qwen3", "bfloat16", 2, 88, 150, 4, num_key_value_heads=2, **QWEN3_OPTIONS)),
}

# Models with experts, which have tests of their own. Each YaRN puts frequencies in all three of its bands.
MIXTURE_PROMPT_LENGTHS = (1, 17, 100)
QWEN3_MOE = _config("Qwen3Moe", "bfloat16", 4, 48, 70, 4, model_type="qwen3_moe", num_key_value_heads=2) | {
    "head_dim": 16,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 21,
    "norm_topk_prob": True,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [3],
    "max_position_embeddings": 80,  # shorter than a prompt, which YaRN makes room for
    "rope_scaling": {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 64, "beta_fast": 2},
}
QWEN3_MOE_FP8 = _config("Qwen3Moe", "bfloat16", 2, 96, 64, 4, model_type="qwen3_moe", num_key_value_heads=2) | {
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "quantization_config": {
        "quant_method": "fp8",
        "weight_block_size": [16, 32],
        "modules_to_not_convert": ["lm_head", "model.layers.1.self_attn.k_proj"],
    },
}
DEEPSEEK = _config("DeepseekV3", "bfloat16", 3, 56, 90, 5, model_type="deepseek_v3", num_key_value_heads=5) | {
    "q_lora_rank": 27,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 13,
    "qk_rope_head_dim": 12,
    "v_head_dim": 19,
    "attention_bias": True,
    "rms_norm_eps": 0.01,  # which the latents' norms must not use
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 3,
    "rope_scaling": {
        "type": "yarn",
        "factor": 8,
        "original_max_position_embeddings": 512,
        "mscale": 1.0,
        "mscale_all_dim": 0.6,
    },
}
DEEPSEEK_FP8 = _config("DeepseekV3", "bfloat16", 2, 72, 50, 3, model_type="deepseek_v3", num_key_value_heads=3) | {
    "q_lora_rank": None,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "rope_interleave": False,
    "first_k_dense_replace": 0,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 45,
    "norm_topk_prob": False,
    "routed_scaling_factor": 0.8,
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [25, 32]},  # dividing nothing
}
MIXTURES = {
    "qwen3-moe": TinyModel(QWEN3_MOE, shards=2, fused_experts=True),
    "qwen3-moe-fp8": TinyModel(QWEN3_MOE_FP8),
    "deepseek": TinyModel(DEEPSEEK),
    "deepseek-fp8": TinyModel(DEEPSEEK_FP8, fused_experts=True),
}

# Llama configs for which only the RoPE frequencies are recorded.
LONG_ROPE = LLAMA3_ROPE | {"original_max_position_embeddings": 8192}
ROPE_CONFIGS: dict[str, dict[str, Any]] = {
    "default": {"head_dim": 96},
    "theta": {"rope_theta": 1000000},
    "linear": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama3.1": {"rope_theta": 500000.0, "rope_scaling": LONG_ROPE, "max_position_embeddings": 131072},
    "llama3.2": {
        "rope_parameters": LONG_ROPE | {"rope_theta": 500000.0, "factor": 32.0},
        "head_dim": 64,
        "max_position_embeddings": 131072,
    },
}


# Whole configs, for which the frequencies and the scales of the rotation and of the scores are recorded.
QWEN_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
YARN_CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3": {"model_type": "qwen3", "rope_theta": 1e6, "max_position_embeddings": 40960, "rope_scaling": QWEN_YARN},
    "qwen2": {"model_type": "qwen2", "rope_parameters": {"type": "yarn", "factor": 2.5, "rope_theta": 1e6}},
    "untruncated": {"model_type": "qwen3", "rope_parameters": QWEN_YARN | {"truncate": False, "beta_slow": 2.0}},
    "given factor": {"model_type": "qwen3", "rope_scaling": QWEN_YARN | {"attention_factor": 0.9, "beta_fast": 0}},
    "one mscale": {"model_type": "qwen3", "rope_scaling": QWEN_YARN | {"mscale": 0.7, "mscale_all_dim": 0}},
    "two mscales": {"model_type": "qwen3", "rope_scaling": QWEN_YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
    "null factor": {
        "model_type": "qwen3",
        "max_position_embeddings": 99999,
        "rope_scaling": QWEN_YARN | {"factor": None},
    },
    "no ramp": {"model_type": "llama", "rope_scaling": QWEN_YARN | {"original_max_position_embeddings": 6}},
    "outer context": {"model_type": "llama", "original_max_position_embeddings": 512, "rope_scaling": QWEN_YARN},
    "deepseek": {"model_type": "deepseek_v3"},
    "deepseek-r1": {
        "model_type": "deepseek_v3",
        "max_position_embeddings": 163840,
        "rope_scaling": QWEN_YARN
        | {"factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
}


def random_words(seed: str, count: int) -> NDArray[np.uint32]:
    """SHAKE-128's output is fixed by a standard, where numpy's generators may change between versions."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(4 * count), dtype="<u4")


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0
    dtype: str | None = None  # or else the model's

    def encode(self, seed: str, dtype: str) -> bytes:
        uniform = random_words(f"{seed}/{self.name}", math.prod(self.shape)) / 2.0**31 - 1
        values = (uniform * (self.deviation * math.sqrt(3)) + self.mean).astype("<f4")
        dtype = self.dtype or dtype
        if dtype == "fp8":
            return bytes((np.searchsorted(FP8_VALUES, np.abs(values)) + 128 * (values < 0)).astype("u1").tobytes())
        if dtype == "bfloat16":
            return bytes((values.view("<u4") >> 16).astype("<u2").tobytes())
        return bytes(values.astype("<f2" if dtype == "float16" else "<f4").tobytes())


def _linear(name: str, rows: int, columns: int, bias: bool, gain: float = 1.0) -> Iterator[Tensor]:
    yield Tensor(f"{name}.weight", (rows, columns), gain / math.sqrt(columns))
    if bias:
        yield Tensor(f"{name}.bias", (rows,), 0.3)


def _norm(name: str, width: int, mean: float = 1.0) -> Tensor:
    return Tensor(f"{name}.weight", (width,), 0.25, mean)


def _attention(config: dict[str, Any], prefix: str) -> Iterator[Tensor]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    kv_width = config.get("num_key_value_heads", heads) * head_dim
    output_bias = config.get("attention_bias", False)
    qkv_bias = output_bias or config["model_type"] == "qwen2"
    sharpness = 1.6  # of queries and of keys: scores then spread over several units, far from uniform attention
    if config.get("rope_scaling", {}).get("rope_type") == "yarn":
        sharpness = 1.25  # YaRN adds the rest, and any more would magnify the rounding of K past the tolerance
    yield from _linear(f"{prefix}.self_attn.q_proj", heads * head_dim, hidden, qkv_bias, sharpness)
    yield from _linear(f"{prefix}.self_attn.k_proj", kv_width, hidden, qkv_bias, sharpness)
    yield from _linear(f"{prefix}.self_attn.v_proj", kv_width, hidden, qkv_bias)
    yield from _linear(f"{prefix}.self_attn.o_proj", hidden, heads * head_dim, output_bias)
    if config["model_type"].startswith("qwen3"):
        yield _norm(f"{prefix}.self_attn.q_norm", head_dim, sharpness)
        yield _norm(f"{prefix}.self_attn.k_norm", head_dim, sharpness)


def _latent_attention(config: dict[str, Any], prefix: str) -> Iterator[Tensor]:
    hidden, heads, bias = config["hidden_size"], config["num_attention_heads"], config.get("attention_bias", False)
    latent, query_latent = config["kv_lora_rank"], config["q_lora_rank"]
    plain, rotated, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    sharpness = 2.0
    if query_latent:
        yield from _linear(f"{prefix}.self_attn.q_a_proj", query_latent, hidden, bias, 0.3)
        yield _norm(f"{prefix}.self_attn.q_a_layernorm", query_latent)
    queries = f"{prefix}.self_attn.{'q_b_proj' if query_latent else 'q_proj'}"
    yield from _linear(queries, heads * (plain + rotated), query_latent or hidden, False, sharpness)
    yield from _linear(f"{prefix}.self_attn.kv_a_proj_with_mqa", latent + rotated, hidden, bias, 0.7)
    yield _norm(f"{prefix}.self_attn.kv_a_layernorm", latent)
    yield from _linear(f"{prefix}.self_attn.kv_b_proj", heads * (plain + value), latent, False)
    yield from _linear(f"{prefix}.self_attn.o_proj", hidden, heads * value, bias)


def _ffn(name: str, hidden: int, width: int, bias: bool = False) -> Iterator[Tensor]:
    yield from _linear(f"{name}.gate_proj", width, hidden, bias)
    yield from _linear(f"{name}.up_proj", width, hidden, bias)
    yield from _linear(f"{name}.down_proj", hidden, width, bias)


def _experts(config: dict[str, Any], name: str, fused: bool) -> Iterator[Tensor]:
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    count = next(config[key] for key in ("num_experts", "num_local_experts", "n_routed_experts") if key in config)
    yield from _linear(f"{name}.gate", count, hidden, False, 1.5)
    if "n_shared_experts" in config:
        yield Tensor(f"{name}.gate.e_score_correction_bias", (count,), 0.2, dtype="float32")
        yield from _ffn(f"{name}.shared_experts", hidden, width * config["n_shared_experts"])
    if fused:
        yield Tensor(f"{name}.experts.gate_up_proj", (count, 2 * width, hidden), 1 / math.sqrt(hidden))
        yield Tensor(f"{name}.experts.down_proj", (count, hidden, width), 1 / math.sqrt(width))
    for expert in range(0 if fused else count):
        yield from _ffn(f"{name}.experts.{expert}", hidden, width)


def _has_experts(config: dict[str, Any], layer: int) -> bool:
    sparse = (layer + 1) % config.get("decoder_sparse_step", 1) == 0 and layer not in config.get("mlp_only_layers", [])
    return "moe_intermediate_size" in config and sparse and layer >= config.get("first_k_dense_replace", 0)


def _layer(config: dict[str, Any], layer: int, fused_experts: bool) -> Iterator[Tensor]:
    hidden, prefix = config["hidden_size"], f"model.layers.{layer}"
    yield _norm(f"{prefix}.input_layernorm", hidden)
    yield from (_latent_attention if "kv_lora_rank" in config else _attention)(config, prefix)
    yield _norm(f"{prefix}.post_attention_layernorm", hidden)
    if _has_experts(config, layer):
        yield from _experts(config, f"{prefix}.mlp", fused_experts)
    else:
        yield from _ffn(f"{prefix}.mlp", hidden, config["intermediate_size"], config.get("mlp_bias", False))


def quantized(config: dict[str, Any], tensors: Iterator[Tensor]) -> Iterator[Tensor]:
    """Projections go to fp8, with scales that differ widely from block to block."""
    rule = config.get("quantization_config")
    for tensor in tensors:
        module = tensor.name.removesuffix(".weight")
        if not rule or "_proj" not in module or module in rule.get("modules_to_not_convert", []):
            yield tensor
            continue
        blocks = (
            math.ceil(size / block) for size, block in zip(tensor.shape[-2:], rule["weight_block_size"], strict=True)
        )
        scale = tensor.deviation / FP8_DEVIATION
        yield replace(tensor, deviation=FP8_DEVIATION, dtype="fp8")
        yield Tensor(f"{tensor.name}_scale_inv", (*tensor.shape[:-2], *blocks), scale / 3, scale, "float32")


def tensors_of(config: dict[str, Any], fused_experts: bool = False) -> Iterator[Tensor]:
    hidden = config["hidden_size"]
    # Small beside what the layers add, or a tied model would only repeat its last token.
    yield from _linear("model.embed_tokens", config["vocab_size"], hidden, False, 1.5)
    for layer in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
        yield from _layer(config, layer, fused_experts)
    yield _norm("model.norm", hidden)
    if not config.get("tie_word_embeddings"):
        yield from _linear("lm_head", config["vocab_size"], hidden, False, 2.0)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False), encoding="utf-8")


def _write_safetensors(path: Path, tensors: list[Tensor], seed: str, dtype: str) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    data = b""
    for tensor in tensors:
        begin = len(data)
        data += tensor.encode(seed, dtype)
        offsets = [begin, len(data)]
        header[tensor.name] = {
            "dtype": SAFETENSORS_DTYPES[tensor.dtype or dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def _tokenizer() -> dict[str, object]:
    """Token n is byte n, for n below 256. Nothing is added to a prompt."""
    stand_ins = iter(range(256, 512))
    pieces = [chr(b if 33 <= b <= 126 or (b >= 161 and b != 173) else next(stand_ins)) for b in range(256)]
    merges = MERGES.split(",")
    pieces += [merge.replace(" ", "") for merge in merges]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": START_TOKEN + i, "content": text, **flags} for i, text in enumerate(SPECIAL_TOKENS)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": merges},
    }


def write_model(name: str, directory: Path) -> Path:
    model = (MODELS | MIXTURES)[name]
    directory.mkdir(parents=True, exist_ok=True)
    _write_json(directory / "config.json", model.config)
    _write_json(directory / "tokenizer.json", _tokenizer())
    tensors = list(quantized(model.config, tensors_of(model.config, model.fused_experts)))
    weight_map = {}
    for shard in range(model.shards):
        file = f"model-{shard + 1:05}-of-{model.shards:05}.safetensors" if model.shards > 1 else "model.safetensors"
        share = tensors[shard :: model.shards]
        _write_safetensors(directory / file, share, name, model.config["torch_dtype"])
        weight_map.update({tensor.name: file for tensor in share})
    if model.shards > 1:
        _write_json(directory / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    return directory


def write_all(root: Path) -> dict[str, Path]:
    return {name: write_model(name, root / name) for name in MODELS | MIXTURES}


def fingerprint(directory: Path) -> str:
    """The model's fingerprint, from its description in docs/reference/models.md."""
    files = [directory / "config.json", *sorted(directory.glob("*.safetensors"))]
    digests = b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"helixkv model 1\0" + digests).hexdigest()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: tiny_models.py DIRECTORY")
    for written in write_all(Path(sys.argv[1])).values():
        print(written)
