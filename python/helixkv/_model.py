"""A model's namespace, derived from its files exactly as the helixkv command does; see docs/reference/models.md."""

import contextlib
import hashlib
import json
import os
import re
import time
from pathlib import Path
from typing import Any

from ._errors import BusyError, InvalidError, NotFoundError
from ._types import Dtype, File, Spec

_CHUNK_BYTES = 1 << 20
_SETTLED_S = 3
_NAME_BYTES = 119  # leaves room for a suffix


def _version(info: os.stat_result) -> str:
    times = (f"{ns // 10**9}.{ns % 10**9:09}" for ns in (info.st_mtime_ns, info.st_ctime_ns))
    return f"{info.st_size} {' '.join(times)}\n"


def file_digest(path: Path) -> bytes:
    """SHA-256. That of a large file is remembered, in the cache that the command uses."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "helixkv/digests"
    start = time.time()
    with path.open("rb") as file:
        info = os.fstat(file.fileno())
        record, version = cache / f"{info.st_dev:x}-{info.st_ino:x}", _version(info)
        with contextlib.suppress(OSError, ValueError):
            if known := re.fullmatch(re.escape(version) + "([0-9a-f]{64})", record.read_text()):
                return bytes.fromhex(known[1])
        digest = hashlib.sha256()
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
        if _version(os.fstat(file.fileno())) != version:
            raise BusyError(f"{path} changed while it was read; try again once it is complete")
    if info.st_size > _CHUNK_BYTES and info.st_ctime + _SETTLED_S <= start:
        with contextlib.suppress(OSError):
            cache.mkdir(0o700, parents=True, exist_ok=True)
            draft = record.with_suffix(f".{os.getpid()}")
            draft.write_text(version + digest.hexdigest())
            draft.replace(record)
    return digest.digest()


def model_directory(model: File, revision: str | None = None, config_name: str = "config.json") -> Path:
    """A directory as it is; for a hub id, its files in the Hugging Face cache. It downloads nothing."""
    if Path(model).is_dir():
        return Path(model)
    try:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(str(model), config_name, revision=revision)
    except (ImportError, ValueError):
        config = None
    if not isinstance(config, str):
        raise NotFoundError(f"{model} is no directory, and huggingface_hub has not downloaded it; load the model first")
    return Path(config).parent


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise InvalidError(f"{path} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidError(f"{path} holds no JSON object")
    return value


def indexed_files(index: Path) -> list[str]:
    if not (names := set(_read_json(index).get("weight_map", {}).values())):
        raise InvalidError(f"{index} has no weight_map; download the model again")
    return sorted(names, key=os.fsencode)


def weight_files(directory: Path) -> list[str]:
    """Those that transformers and the helixkv command load."""
    single, index = directory / "model.safetensors", directory / "model.safetensors.index.json"
    return indexed_files(index) if index.exists() and not single.exists() else [single.name]


def fingerprint(directory: Path) -> bytes:
    try:
        digests = [file_digest(directory / name) for name in ["config.json", *weight_files(directory)]]
    except OSError as error:
        raise NotFoundError(f"cannot read {error.filename}: {error.strerror}; helixkv needs safetensors") from None
    return hashlib.sha256(b"".join([b"helixkv model 1\0", *digests])).digest()


def _refuse_layers(kinds: set[str]) -> None:
    if kinds:
        raise InvalidError(f"helixkv cannot store the cache of this model's {' and '.join(sorted(kinds))} layers")


def check_reusable(config: dict[str, Any]) -> None:
    """Refuses a model unless what it caches for a prefix depends on that prefix alone."""
    kinds = {"cross-attention" for key in ("is_encoder_decoder", "cross_attention_layers") if config.get(key)}
    if config.get("is_causal") is False or config.get("use_bidirectional_attention") is True:
        kinds.add("non-causal")
    _refuse_layers(kinds)
    ropes = config.get("rope_parameters") or config.get("rope_scaling") or {}
    for rope in [ropes, *(each for each in ropes.values() if isinstance(each, dict))]:  # by kind of layer
        if (kind := rope.get("rope_type") or rope.get("type")) in ("dynamic", "longrope"):
            raise InvalidError(
                f"with {kind} RoPE a token's keys depend on the prompt's length, so no prefix can be reused"
            )


def check_storable(config: dict[str, Any]) -> None:
    """Also refuses one unless every layer keeps keys and values for every token, as a spec without groups has it."""
    check_reusable(config)
    kinds = set(config.get("layer_types") or config.get("layers_block_type") or []) - {"full_attention", "attention"}
    if not config.get("layer_types") and config.get("sliding_window") and config.get("use_sliding_window", True):
        kinds.add("sliding_attention")
    kinds |= {"state-space" for key in config if re.search("mamba|ssm|state_size|hybrid_|linear_attn", key)}
    _refuse_layers(kinds)


def geometry(config: dict[str, Any]) -> dict[str, Any]:
    try:
        layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
        if latent := config.get("kv_lora_rank"):
            width = latent + config["qk_rope_head_dim"]
            return {"layers": layers, "kv_heads": 1, "head_dim": width, "latent_dim": latent}
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
    except KeyError as error:
        raise InvalidError(f"the model's config has no {error}; give create_namespace a Spec of your own") from None
    return {"layers": layers, "kv_heads": config.get("num_key_value_heads") or heads, "head_dim": head_dim}


def model_spec(model: File, dtype: Dtype = "fp16", *, revision: str | None = None) -> Spec:
    """The spec of a model's KV, from its directory or the hub id of a model that has been downloaded."""
    directory = model_directory(model, revision)
    digest = fingerprint(directory)
    config = _read_json(directory / "config.json")
    config = config.get("text_config") or config
    check_storable(config)
    return Spec(**geometry(config), dtype=dtype, block_tokens=16, fingerprint=digest)


def namespace_name(model: File) -> str:
    name = Path(model).resolve().name if Path(model).is_dir() else str(model)
    return re.sub(r"[^A-Za-z0-9._/-]", "_", name)[:_NAME_BYTES] or "model"
