"""Writes tiny random models of each family, as Hugging Face would publish them: `tiny_models.py DIRECTORY`.

The bytes are the same on every machine and numpy version, so only the reference logits need to be committed.
"""

import hashlib
import json
import math
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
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
SAFETENSORS_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


@dataclass(frozen=True)
class TinyModel:
    config: dict[str, Any]
    shards: int = 1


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


def random_words(seed: str, count: int) -> NDArray[np.uint32]:
    """SHAKE-128's output is fixed by a standard, where numpy's generators may change between versions."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(4 * count), dtype="<u4")


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0

    def encode(self, seed: str, dtype: str) -> bytes:
        uniform = random_words(f"{seed}/{self.name}", math.prod(self.shape)) / 2.0**31 - 1
        values = (uniform * (self.deviation * math.sqrt(3)) + self.mean).astype("<f4")
        if dtype == "bfloat16":
            return bytes((values.view("<u4") >> 16).astype("<u2").tobytes())
        return bytes(values.astype("<f2" if dtype == "float16" else "<f4").tobytes())


def _linear(name: str, rows: int, columns: int, bias: bool, gain: float = 1.0) -> Iterator[Tensor]:
    yield Tensor(f"{name}.weight", (rows, columns), gain / math.sqrt(columns))
    if bias:
        yield Tensor(f"{name}.bias", (rows,), 0.3)


def _norm(name: str, width: int, mean: float = 1.0) -> Tensor:
    return Tensor(f"{name}.weight", (width,), 0.25, mean)


def _layer(config: dict[str, Any], prefix: str) -> Iterator[Tensor]:
    hidden, ffn, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    kv_width = config.get("num_key_value_heads", heads) * head_dim
    output_bias, ffn_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    qkv_bias = output_bias or config["model_type"] == "qwen2"
    sharpness = 1.6  # of queries and of keys: scores then spread over several units, far from uniform attention
    yield _norm(f"{prefix}.input_layernorm", hidden)
    yield from _linear(f"{prefix}.self_attn.q_proj", heads * head_dim, hidden, qkv_bias, sharpness)
    yield from _linear(f"{prefix}.self_attn.k_proj", kv_width, hidden, qkv_bias, sharpness)
    yield from _linear(f"{prefix}.self_attn.v_proj", kv_width, hidden, qkv_bias)
    yield from _linear(f"{prefix}.self_attn.o_proj", hidden, heads * head_dim, output_bias)
    if config["model_type"] == "qwen3":
        yield _norm(f"{prefix}.self_attn.q_norm", head_dim, sharpness)
        yield _norm(f"{prefix}.self_attn.k_norm", head_dim, sharpness)
    yield _norm(f"{prefix}.post_attention_layernorm", hidden)
    yield from _linear(f"{prefix}.mlp.gate_proj", ffn, hidden, ffn_bias)
    yield from _linear(f"{prefix}.mlp.up_proj", ffn, hidden, ffn_bias)
    yield from _linear(f"{prefix}.mlp.down_proj", hidden, ffn, ffn_bias)


def tensors_of(config: dict[str, Any]) -> Iterator[Tensor]:
    hidden = config["hidden_size"]
    # Small beside what the layers add, or a tied model would only repeat its last token.
    yield from _linear("model.embed_tokens", VOCAB, hidden, False, 1.5)
    for layer in range(config["num_hidden_layers"]):
        yield from _layer(config, f"model.layers.{layer}")
    yield _norm("model.norm", hidden)
    if not config.get("tie_word_embeddings"):
        yield from _linear("lm_head", VOCAB, hidden, False, 2.0)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False), encoding="utf-8")


def _write_safetensors(path: Path, tensors: list[Tensor], seed: str, dtype: str) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    data = b""
    for tensor in tensors:
        begin = len(data)
        data += tensor.encode(seed, dtype)
        offsets = [begin, len(data)]
        header[tensor.name] = {"dtype": SAFETENSORS_DTYPES[dtype], "shape": tensor.shape, "data_offsets": offsets}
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
    model = MODELS[name]
    directory.mkdir(parents=True, exist_ok=True)
    _write_json(directory / "config.json", model.config)
    _write_json(directory / "tokenizer.json", _tokenizer())
    tensors = list(tensors_of(model.config))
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
    return {name: write_model(name, root / name) for name in MODELS}


def fingerprint(directory: Path) -> str:
    """The model's fingerprint, from its description in docs/models.md."""
    files = [directory / "config.json", *sorted(directory.glob("*.safetensors"))]
    digests = b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"helixkv model 1\0" + digests).hexdigest()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: tiny_models.py DIRECTORY")
    for written in write_all(Path(sys.argv[1])).values():
        print(written)
