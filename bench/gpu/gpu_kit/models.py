"""Random checkpoints with the shapes of published models. They are drawn on the GPU, which takes seconds."""

import json
import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from reference.tiny_models import Tensor, quantized, tensors_of
from safetensors.torch import save_file

from .ceilings import device_of, release_memory
from .worker import Session

FP8_BLOCK = 128
_SHARD_BYTES = 2 << 30
_DTYPES = {None: torch.bfloat16, "float32": torch.float32, "fp8": torch.float8_e4m3fn}


def _dense(family: str, vocab: int, layers: int, hidden: int, ffn: int, heads: tuple[int, int, int]) -> dict[str, Any]:
    sizes = {"vocab_size": vocab, "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": ffn}
    sizes |= dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return {"model_type": family, "torch_dtype": "bfloat16", "max_position_embeddings": 32768, **sizes}


def _experts(count: int, chosen: int, width: int, key: str = "num_experts") -> dict[str, Any]:
    return {key: count, "num_experts_per_tok": chosen, "moe_intermediate_size": width, "norm_topk_prob": True}


def _latent(vocab: int, layers: int, hidden: int, ffn: int, heads: int, latent: int, dim: int) -> dict[str, Any]:
    config = _dense("deepseek_v3", vocab, layers, hidden, ffn, (heads, heads, dim // 2)) | _FP8
    config |= {"q_lora_rank": None, "kv_lora_rank": latent, "qk_nope_head_dim": dim, "qk_rope_head_dim": dim // 2}
    return config | {
        "v_head_dim": dim,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
    }


_FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}}
# Llama 3.2 1B, Llama 3.1 8B, Qwen3 1.7B in FP8, and 4 layers each of Qwen3 30B-A3B and of DeepSeek V2 Lite in FP8.
_ON_CARD = {
    "1b": _dense("llama", 128256, 16, 2048, 8192, (32, 8, 64)),
    "8b": _dense("llama", 128256, 32, 4096, 14336, (32, 8, 128)),
    "fp8": _dense("qwen3", 151936, 28, 2048, 6144, (16, 8, 128)) | _FP8,
    "experts": _dense("qwen3_moe", 151936, 4, 2048, 6144, (32, 4, 128)) | _experts(128, 8, 768),
    "latent": _latent(102400, 4, 2048, 11008, 16, 512, 128) | _experts(64, 6, 1408, "n_routed_experts"),
}
_EMULATED = {
    "1b": _dense("llama", 400, 2, 64, 64, (2, 2, 64)),
    "8b": _dense("llama", 400, 2, 64, 64, (2, 1, 128)),
    "fp8": _dense("qwen3", 400, 2, 128, 128, (1, 1, 128)) | _FP8,
    "experts": _dense("qwen3_moe", 400, 2, 64, 64, (2, 1, 64)) | _experts(6, 4, 32),
    "latent": _latent(400, 2, 128, 128, 2, 64, 64) | _experts(5, 4, 128, "n_routed_experts"),
}


@dataclass(frozen=True)
class Model:
    config: dict[str, Any]
    directory: Path
    for_transformers: Path  # the same, or with FP8 weights multiplied out

    @property
    def experts(self) -> int:
        return int(self.config.get("num_experts") or self.config.get("n_routed_experts", 0))

    @property
    def is_fp8(self) -> bool:
        return "quantization_config" in self.config

    def _layer_weights(self, tokens: int) -> list[tuple[Tensor, float]]:
        """Each tensor of the layers, with the chance that a step of so many tokens reads it."""
        unused = 1 - self.config["num_experts_per_tok"] / self.experts if self.experts else 0
        tensors = (tensor for tensor in _tensors(self.config) if ".layers." in tensor.name)
        return [(tensor, 1 - unused**tokens if ".experts." in tensor.name else 1) for tensor in tensors]

    def step_bytes(self, tokens: int) -> float:
        """Of weights, for a decode step. The embedding is only looked up."""
        head: int = 2 * self.config["vocab_size"] * self.config["hidden_size"]
        weights = self._layer_weights(tokens)
        return head + sum(math.prod(each.shape) * _DTYPES[each.dtype].itemsize * chance for each, chance in weights)

    def prefill_flops(self, tokens: int) -> float:
        """Of the products and of causal attention. The last layer is left out, as the engine may skip most of it."""
        width: int = math.prod(self.config[key] for key in ("num_hidden_layers", "num_attention_heads", "head_dim"))
        weights = sum(math.prod(tensor.shape) * chance for tensor, chance in self._layer_weights(1))
        return 2 * tokens * (weights + width * tokens) * (1 - 1 / int(self.config["num_hidden_layers"]))


def _damped(tensor: Tensor, layers: int) -> Tensor:
    """All the layers together add about as much as the embedding has. With more, rounding would grow from layer to
    layer until it hid any mistake."""
    if "embed_tokens" in tensor.name:
        return replace(tensor, deviation=1)
    if "o_proj" in tensor.name or "down_proj" in tensor.name:
        return replace(tensor, deviation=tensor.deviation / math.sqrt(layers))
    return tensor


def _tensors(config: dict[str, Any]) -> list[Tensor]:
    return list(quantized(config, (_damped(each, config["num_hidden_layers"]) for each in tensors_of(config))))


def _draw(tensor: Tensor, device: Any) -> Any:
    reach = tensor.deviation * math.sqrt(3)
    values = torch.empty(tensor.shape, device=device).uniform_(tensor.mean - reach, tensor.mean + reach)
    return values.to(_DTYPES[tensor.dtype])


def _multiplied_out(tensors: dict[str, Any]) -> dict[str, Any]:
    plain = {name: values for name, values in tensors.items() if not name.endswith("_scale_inv")}
    for name, values in plain.items():
        if (scales := tensors.get(f"{name}_scale_inv")) is not None:
            scales = scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
            plain[name] = (values.float() * scales[: values.shape[0], : values.shape[1]]).bfloat16()
    return plain


def _write(directory: Path, config: dict[str, Any], tensors: dict[str, Any]) -> None:
    directory.mkdir(parents=True)
    files, written = {}, 0
    for name, values in tensors.items():
        files[name] = f"model-{written // _SHARD_BYTES:05}.safetensors"
        written += values.nbytes
    for file in set(files.values()):
        shard = {name: values.cpu() for name, values in tensors.items() if files[name] == file}
        save_file(shard, directory / file, {"format": "pt"})
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    # A token reads as its id and a comma, so that a reply's text gives its ids.
    vocabulary = {f"{token},": token for token in range(config["vocab_size"])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    tokenizer = {"pre_tokenizer": byte_level, "decoder": byte_level, "model": model}
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "config.json").write_text(json.dumps(config))


def model_of(session: Session, name: str) -> Model:
    """Whichever step needs it first writes it, in place of the one before."""
    config, directory = session.size(_ON_CARD, _EMULATED)[name], session.host.in_memory / "models" / name
    model = Model(config, directory, directory.with_suffix(".wide") if "quantization_config" in config else directory)
    if not (directory / "config.json").exists():
        shutil.rmtree(directory.parent, ignore_errors=True)
        torch.manual_seed(0)
        tensors = {tensor.name: _draw(tensor, device_of(session)) for tensor in _tensors(config)}
        if model.is_fp8:
            plain = {key: value for key, value in config.items() if key not in _FP8}
            _write(model.for_transformers, plain, _multiplied_out(tensors))
        _write(directory, config, tensors)
        del tensors
        release_memory()
    return model
