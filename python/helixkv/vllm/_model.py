"""Which models can be stored, and under what namespace."""

import dataclasses
from typing import Any

from vllm.v1.kv_cache_interface import FullAttentionSpec, MLAAttentionSpec

from .._connector import Options, Space, digest
from .._errors import InvalidError
from .._model import check_storable
from ._messages import Format

# vLLM is known to rotate their keys as transformers does. Other families may order a head's values in another way.
_SHARED_FAMILIES = {"llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"}


def check_supported(config: Any, kv_cache_config: Any) -> None:
    check_storable(config.model_config.hf_text_config.to_dict())
    specs = [group.kv_cache_spec for group in kv_cache_config.kv_cache_groups]
    if len(specs) != 1 or type(specs[0]) not in (FullAttentionSpec, MLAAttentionSpec):
        kinds = ", ".join(type(spec).__name__ for spec in specs) or "none"
        raise InvalidError(f"helixkv stores one kind of full-attention cache, but this model has: {kinds}")
    spec, parallel = specs[0], config.parallel_config
    obstacles = {
        "sliding-window attention": spec.sliding_window,
        "chunked local attention": spec.attention_chunk_size,
        "attention that is not causal": spec.non_causal,
        "a cache that merges tokens": spec.tokens_per_state != 1,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "ranks that each have a scheduler": parallel.distributed_executor_backend == "external_launcher",
        "weights that are updated in place": config.weight_transfer_config,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise InvalidError(f"helixkv cannot store the cache of {obstacle}; run without the connector")
    if config.kv_transfer_config.kv_load_failure_policy != "recompute":
        raise InvalidError(
            'an evicted block or an absent store would fail requests; add "kv_load_failure_policy": "recompute" '
            "to --kv-transfer-config"
        )


def namespace(config: Any, options: Options, form: Format) -> Space:
    """The bundled engine's namespace, unless something besides the model's files shapes the bytes."""
    model = config.model_config
    if callable(model.hf_overrides) and not options.model_id:
        raise InvalidError("helixkv cannot tell what an hf_overrides function changes; set its model_id")
    differences = {
        "layout": form.layout,
        "family": model.hf_config.model_type not in _SHARED_FAMILIES,
        "hf_overrides": not callable(model.hf_overrides) and model.hf_overrides,
        "hf_config": model.hf_config_path and model.hf_config.to_dict(),
        "quantization": model.quantization and [model.quantization, model.quantization_config],
        "dummy weights": config.load_config.load_format == "dummy",
        "media options": model.multimodal_config and model.multimodal_config.mm_processor_kwargs,
    }
    fingerprint = options.fingerprint(model.model, model.revision)
    if differences := {name: value for name, value in differences.items() if value}:
        fingerprint = digest("helixkv vllm", fingerprint, differences)
    return Space.of(model.model, dataclasses.replace(form.spec, fingerprint=fingerprint))
