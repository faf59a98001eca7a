"""Which models can be stored, and under what namespace."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

from .._connector import Options, Space, digest
from .._errors import InvalidError, NotFoundError
from .._model import check_reusable, file_digest, model_directory
from .._served_model import ServedModel, environment
from .._types import Spec
from ._compat import has_draft_cache, lookahead_tokens, start_time_ns
from ._groups import join_formats
from ._messages import Format, Target
from ._settings import changed_settings

log = logging.getLogger("vllm.helixkv")

# vLLM is known to rotate their keys as transformers does. Other families may order a head's values in another way.
_SHARED_FAMILIES = {"llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"}
_DTYPE_NAMES = {"fp16": "torch.float16", "bf16": "torch.bfloat16", "fp32": "torch.float32"}
_DRAFT_FILES = (".json", ".safetensors", ".bin", ".pt", ".py")


def check_supported(config: Any) -> None:
    check_reusable(config.model_config.hf_text_config.to_dict())
    obstacles = {
        "attention that is not causal": config.attention_config.use_non_causal or config.diffusion_config,
        "ranks that each have a scheduler": config.parallel_config.distributed_executor_backend == "external_launcher",
        "weights that are updated in place": config.weight_transfer_config,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise InvalidError(f"helixkv cannot store the cache of {obstacle}; run without the connector")


def check_failure_policy(config: Any) -> None:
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


def draft_identity(config: Any, options: Options) -> object:
    """All that a draft model's KV depends on. MTP has its weights in the model's own files."""
    speculation = config.speculative_config
    model = speculation.draft_model_config
    files: object = options.model_id and model.model
    if not files and model.model != config.model_config.model:
        directory = model_directory(model.model, model.revision)
        paths = sorted(path for path in directory.iterdir() if path.suffix in _DRAFT_FILES)
        files = [(path.name, file_digest(path)) for path in paths]
    settings = [model.dtype, model.quantization, changed_settings(model, "model_config")]
    return [speculation.method, lookahead_tokens(config), files, settings]


def namespace(config: Any, options: Options, formats: list[Format]) -> Target:
    """From the formats of one worker in each pipeline stage, in order."""
    groups = join_formats(formats)
    first, model = groups[0][0], config.model_config
    stored = [dataclasses.replace(each[0].group, layers=sum(form.group.layers for form in each)) for each in groups]
    facts: dict[str, object]
    if len(groups) == 1 and all(form.is_whole_model for form in formats):
        geometry = ("layers", "kv_heads", "head_dim", "dtype", "block_tokens")
        spec = Spec(**{name: getattr(stored[0], name) for name in geometry})
        is_converted = not first.layout and str(model.dtype) != _DTYPE_NAMES[first.group.dtype]
        facts = {"layout": first.layout, "dtype": is_converted and model.dtype}
    else:
        spec = Spec(groups=stored)
        layers = [[each[0].layout, *(name for form in each for name in form.names)] for each in groups]
        facts = {
            "layers": layers,
            "dtype": model.dtype,
            "draft": has_draft_cache(config) and draft_identity(config, options),
        }
    places = {
        form.names[0]: (number, sum(earlier.group.layers for earlier in each[:index]))
        for number, each in enumerate(groups)
        for index, form in enumerate(each)
    }
    spec = dataclasses.replace(spec, fingerprint=fingerprint(config, options, facts))
    return Target(Space.of(model.model, spec), places)


def fingerprint(config: Any, options: Options, facts: dict[str, object]) -> bytes:
    """The bundled engine's, unless something besides the model's files shapes the bytes."""
    model, served = config.model_config, _served_model(config, options)
    if callable(model.hf_overrides) and not options.model_id:
        raise InvalidError("helixkv cannot tell what an hf_overrides function changes; set its model_id")
    is_shared_family = model.hf_config.model_type in _SHARED_FAMILIES
    scales = model.multimodal_config and model.multimodal_config.mm_encoder_fp8_scale_path
    parallel = config.parallel_config
    differences = facts | {
        "family": not is_shared_family,
        "model_impl": not is_shared_family and model.model_impl == "transformers",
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
    identity = served.fingerprint()
    if _were_files_replaced(config, served):
        log.warning("helixkv: %s changed while vLLM started, so this process shares no blocks", model.model)
        differences["replaced files"] = os.urandom(16)
    if differences:
        log.info("helixkv: beside the model's files, the namespace depends on: %s", ", ".join(differences))
        identity = digest("helixkv vllm", identity, differences)
    return identity
