"""Which models can be stored, and under what namespace."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

from .._connector import Options, Space, digest
from .._errors import InvalidError, NotFoundError
from .._model import check_storable, file_digest, model_directory
from .._served_model import ServedModel, environment
from ._compat import only_group, start_time_ns
from ._messages import Format
from ._settings import changed_settings

log = logging.getLogger("vllm.helixkv")

# vLLM is known to rotate their keys as transformers does. Other families may order a head's values in another way.
_SHARED_FAMILIES = {"llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"}
_DTYPE_NAMES = {"fp16": "torch.float16", "bf16": "torch.bfloat16", "fp32": "torch.float32"}


def check_supported(config: Any, kv_cache_config: Any) -> None:
    check_storable(config.model_config.hf_text_config.to_dict())
    spec, parallel = only_group(kv_cache_config).spec, config.parallel_config
    obstacles = {
        "attention that is not causal": config.attention_config.use_non_causal or config.diffusion_config,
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


def _has_consolidated_files(model: Any) -> bool:
    try:
        return any(model_directory(model.model, model.revision, "params.json").glob("consolidated*.safetensors"))
    except NotFoundError:
        return False


def _served_model(config: Any, options: Options) -> ServedModel:
    """Left to itself, vLLM prefers Mistral's files to Hugging Face's."""
    model, load_format = config.model_config, config.load_config.load_format
    is_mistral = _has_consolidated_files(model)
    has_params = is_mistral and (model_directory(model.model, model.revision, "params.json") / "params.json").exists()
    config_format = model.config_format if model.config_format != "auto" else "mistral" if has_params else "hf"
    return ServedModel(
        name=model.model,
        revision=model.revision,
        model_id=options.model_id,
        load_format="mistral" if load_format == "auto" and is_mistral else load_format,
        config_name="params.json" if config_format == "mistral" else "config.json",
        runs_code=model.trust_remote_code,
        takes_media=model.multimodal_config is not None,
    )


def _were_files_replaced(config: Any, served: ServedModel) -> bool:
    """Then vLLM may have loaded others. The hub's cache is filled as vLLM starts, but its files never change."""
    started = start_time_ns(config)
    if not started or not Path(served.name).is_dir() or config.model_config.model_weights:
        return False
    return any(path.stat().st_ctime_ns > started for path in served.files())


def namespace(config: Any, options: Options, form: Format) -> Space:
    """The bundled engine's namespace, unless something besides the model's files shapes the bytes."""
    model, served = config.model_config, _served_model(config, options)
    if callable(model.hf_overrides) and not options.model_id:
        raise InvalidError("helixkv cannot tell what an hf_overrides function changes; set its model_id")
    is_shared_family = model.hf_config.model_type in _SHARED_FAMILIES
    scales = model.multimodal_config and model.multimodal_config.mm_encoder_fp8_scale_path
    parallel = config.parallel_config
    differences = {
        "layout": form.layout,
        "family": not is_shared_family,
        "model_impl": not is_shared_family and model.model_impl == "transformers",
        "dtype": not form.layout and str(model.dtype) != _DTYPE_NAMES[str(form.spec.dtype)] and model.dtype,
        "hf_overrides": not callable(model.hf_overrides) and model.hf_overrides,
        "hf_config": (model.hf_config_path or model.config_format not in ("auto", "hf", "mistral"))
        and model.hf_config.to_dict(),
        "quantization": model.quantization and [model.quantization, model.quantization_config],
        "dummy weights": served.load_format == "dummy"
        and [model.seed, parallel.tensor_parallel_size, parallel.pipeline_parallel_size],
        "encoder scales": scales and file_digest(Path(scales)),
    }
    differences = {name: value for name, value in differences.items() if value}
    differences |= changed_settings(config) | environment("VLLM_")
    fingerprint = served.fingerprint()
    if _were_files_replaced(config, served):
        log.warning("helixkv: %s changed while vLLM started, so this process shares no blocks", model.model)
        differences["replaced files"] = os.urandom(16)
    if differences:
        log.info("helixkv: beside the model's files, the namespace depends on: %s", ", ".join(differences))
        fingerprint = digest("helixkv vllm", fingerprint, differences)
    return Space.of(model.model, dataclasses.replace(form.spec, fingerprint=fingerprint))
