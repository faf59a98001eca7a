"""What the tier needs to know of the engine around it, which vLLM does not hand to a tier."""

import dataclasses
import inspect
import os
import re
from dataclasses import dataclass
from typing import Any

from ..._connector import Options
from ..._errors import InvalidError
from .._compat import VERSION, current_platform, has_draft_cache
from .._model import check_supported, draft_identity, fingerprint

_WAY_OUT = "use HelixKVConnector in place of the tier"
# The settings that say which rank has which bytes of a chunk, and the variables that order those bytes.
_PLACES_BYTES = re.compile(r"(tensor|pipeline|.*_context)_parallel_size|.*interleave_size")
_ORDERS_BYTES = re.compile("VLLM_.*(LAYOUT|PARTITION|BACKEND|AITER)")


@dataclass(frozen=True)
class Engine:
    config: Any
    kv_cache_config: Any
    core: Any  # through which every call to the workers passes; None for a scheduler that runs alone


def calling_engine() -> Engine:
    """The one whose scheduler is making its tiers."""
    configs = core = None
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        names = frame.f_locals
        if not configs and "vllm_config" in names and "kv_cache_config" in names:
            configs = names["vllm_config"], names["kv_cache_config"]
        if hasattr(type(names.get("self")), "collective_rpc") and hasattr(names["self"], "model_executor"):
            core = core or names["self"]
    if not configs:
        raise InvalidError(f"helixkv cannot tell which model this tier is for, in vLLM {VERSION}; {_WAY_OUT}")
    return Engine(*configs, core)


def check_keys(config: Any) -> None:
    """Refuses a set-up in which vLLM's hashes of blocks do not stand for their KV in every process."""
    check_supported(config)
    algorithm, media = config.cache_config.prefix_caching_hash_algo, config.model_config.multimodal_config
    if not algorithm.startswith("sha256"):
        raise InvalidError(f"two prompts can have one {algorithm} hash; use --prefix-caching-hash-algo sha256")
    if config.lora_config:
        raise InvalidError(f"vLLM's hashes name a LoRA adapter by its path, and not by its weights; {_WAY_OUT}")
    if media and not (media.mm_processor_cache_gb or config.cache_config.enable_prefix_caching):
        raise InvalidError("with its caches off, vLLM numbers media and does not hash it; add --enable-prefix-caching")


def chunk_fingerprint(engine: Engine, options: Options, offloading: Any) -> bytes:
    """Of the model and of all that lays out a chunk. Only the workers see that layout, so this has its causes."""
    config, chunks = engine.config, offloading.config
    parallel = {name: value for name, value in vars(config.parallel_config).items() if _PLACES_BYTES.fullmatch(name)}
    facts = {
        "release": VERSION,
        "device": [current_platform.device_name, current_platform.get_device_capability()],
        "dtypes": [config.model_config.dtype, config.cache_config.cache_dtype, chunks.model.dtype],
        "groups": [chunks.groups, engine.kv_cache_config.kv_cache_groups],
        "tensors": [tensor.layers for tensor in engine.kv_cache_config.kv_cache_tensors],
        "attention": dataclasses.asdict(config.attention_config),
        "chunks": [chunks.cache, chunks.kv_cache_layout, chunks.canonical_layout, offloading.replicated_layout],
        "ranks": [parallel, offloading.cpu_page_size_per_worker],
        "variables": {name: value for name, value in os.environ.items() if _ORDERS_BYTES.match(name)},
        "draft": has_draft_cache(config) and draft_identity(config, options),
    }
    return fingerprint(config, options, facts)
