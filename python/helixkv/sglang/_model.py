"""What identifies SGLang's model: its files, and each setting that is off its default and not known to be harmless.

So a setting that a later release adds can cost hits, but cannot give wrong KV.
"""

import json
import re
from pathlib import Path
from typing import Any

import msgspec
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.runtime_context import get_context, get_device, get_lora, get_model, get_spec

from .._connector import Options, adapter_digest, digest
from .._errors import InvalidError, NotFoundError
from .._model import check_reusable, file_digest, model_directory
from .._served_model import ServedModel, environment

# SGLang's own groups of settings. The parallel sizes and the pools' layouts are in the keys by their effects.
_HARMLESS_GROUPS = {"device", "disagg", "observability", "serving", "schedule", "parallel", "spec", "memory"}
_HARMLESS_GROUPS |= {"exec.graph", "exec.comm", "exec.overlap", "exec.offload", "exec.mamba", "exec.deterministic"}
_HARMFUL_IN_THOSE = {"enable_quant_communications", "weight_version", "engram_config"}
_HARMLESS = re.compile(
    """
    # In the keys in another way
    model_path|revision|load_format|trust_remote_code|json_model_override_args|quantization|quantization_param_path
    |dtype|lora_paths|_.*
    # How the files are read, and what is done with the model's output
    |model_loader_extra_config|download_dir|model_checksum|weight_loader_.*|startup_weight_load_mode
    |engine_info_bootstrap_port|context_length|is_embedding|disable_normalize_embedding|enable_fp32_lm_head
    |enable_memory_saver|enable_.*weights_cpu_backup|enable_custom_logit_processor|.*watermark.*|.*return_.*
    |aux_hidden_state_capture|enable_prefill_weight_versions|sampling_mask_max_tokens
    # Kernels, and where experts run
    |.*(attention|sampling|grammar|runner|gemm|a2a|lora)_backend|.*flashinfer_autotune.*|triton_attention_.*
    |flashinfer_mla_disable_ragged|enable_lean_attention|enable_fused_.*|enable_tf32_matmul|.*shared_experts_fusion
    |deepep_(v2_)?mode|deepep_config|ep_.*|.*eplb.*|init_expert_location|expert_(distribution|balancedness)_.*
    |.*elastic_e.*|mooncake_ib_device
    # Room for adapters and media, and where media may come from
    |enable_lora(_overlap_loading)?|max_.*lora.*|device_lora_eviction_policy|lora_(strict_loading|drain_wait_threshold)
    |(en|dis)able_multimodal|enable_broadcast_mm_inputs_process|mm_enable_dp_encoder|mm_.*worker_num|.*mm_.*cache.*
    |allow(ed)?_.*media.*|media_url_.*|limit_mm_data_per_request|mm_feature_transport
    """,
    re.VERBOSE,
)
# These two groups shape the pools beside KV, but for how drafts are checked and how many states are kept.
_GROUPS_BESIDE_KV = {"spec", "exec.mamba"}
_HARMLESS_BESIDE_KV = re.compile(
    "speculative_(num_.*|eagle_topk|accept_.*|use_.*|adaptive.*|ngram_.*|token_map|draft_model_(path|revision))"
    "|.*_backend|.*mamba_(cache_size|full_memory_ratio|max_states_per_path|radix_cache_strategy|track_interval)"
)
_DRAFT_FILES = ("*config.json", "*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")


def _changed_settings(harmless_groups: set[str] = _HARMLESS_GROUPS) -> dict[str, Any]:
    context = get_context()
    kind, values, changed = type(context.server_args), context.resolved_server_args_dict(), {}
    groups = namespace_of(kind)
    for field in msgspec.structs.fields(kind):
        name, value = field.name, values[field.name]
        if name not in _HARMFUL_IN_THOSE and (groups.get(name) in harmless_groups or _HARMLESS.fullmatch(name)):
            continue
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        if value != default and (value or default):
            changed[name] = sorted(value) if isinstance(value, set) else value
    return changed


def _read_config(served: ServedModel) -> dict[str, Any]:
    """A model without one needs a model_id, and is judged by its host pools alone."""
    directory = served.directory()
    path = directory and directory / served.config_name
    return dict(json.loads(path.read_bytes())) if path and path.exists() else {}


def identity(options: Options) -> list[object]:
    """SGLang's keys say nothing of the model, and the name that it gives is only the one that it serves under."""
    model, changed = get_model(), _changed_settings()
    if changed.get("dllm_algorithm"):
        raise InvalidError("helixkv cannot store the cache of a diffusion model; use another storage back end")
    served = ServedModel(
        name=model.model_path,
        revision=model.revision,
        model_id=options.model_id,
        load_format=model.load_format,
        config_name="params.json" if model.load_format == "mistral" else "config.json",
        runs_code=model.trust_remote_code,
        takes_media=True,
    )
    overrides = json.loads(model.json_model_override_args or "{}")
    config = _read_config(served) | overrides
    check_reusable(config.get("text_config") or config)
    scales = model.quantization_param_path and Path(model.quantization_param_path).read_text()
    # It keys these adapters by name and path, which stay when the files change. Those loaded later get random ids.
    adapters = [adapter_digest(each.lora_path) for each in get_lora().lora_paths or ()]
    if model.kv_cache_dtype != "auto":  # otherwise the pages have this dtype
        changed["dtype"] = model.dtype
    changed |= environment("SGLANG_")
    dummy = model.load_format == "dummy" and [get_device().random_seed]
    return [served.fingerprint(), [overrides, model.quantization, scales, dummy, adapters, *sorted(changed.items())]]


def _draft(options: Options) -> list[object]:
    """Its files, unless they are the model's own."""
    path = get_spec().speculative_draft_model_path
    if not path or path == get_model().model_path:
        return []
    try:
        directory = model_directory(path, get_spec().speculative_draft_model_revision)
        files = sorted(file for pattern in _DRAFT_FILES for file in directory.glob(pattern))
        if all(file.suffix == ".json" for file in files):
            raise NotFoundError(f"{directory} has no weights")
        return [digest([(file.name, file_digest(file)) for file in files])]
    except (NotFoundError, OSError) as error:
        if options.model_id:
            return [path]
        way_out = "set helixkv's model_id to a name for exactly the model's and the draft's weights"
        raise InvalidError(f"helixkv cannot identify the draft model: {error}; {way_out}") from None


def packed_draft(kv_pool: Any, options: Options) -> list[object]:
    """SGLang may keep a draft's layers in the KV pool's own pages."""
    return _draft(options) if kv_pool.layer_num > getattr(kv_pool, "target_layer_num", kv_pool.layer_num) else []


def identity_beside_kv(options: Options) -> list[object]:
    """What else the other pools depend on. Any of them may hold a draft's layers."""
    changed = _changed_settings(_HARMLESS_GROUPS - _GROUPS_BESIDE_KV)
    return [*_draft(options), *sorted(item for item in changed.items() if not _HARMLESS_BESIDE_KV.fullmatch(item[0]))]
