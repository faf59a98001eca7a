"""Which of vLLM's settings go into the keys: each one that is off its default, unless it is known here to be harmless.

So a setting that a later release adds can cost hits, but cannot give wrong KV.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from pydantic.fields import FieldInfo

# Whole sections. A draft model counts if it has KV, and quant_config follows from the files and `quantization`.
_HARMLESS_SECTIONS = """
    (parallel|scheduler|device|offload|aux_output|kernel|speculative|watermark|structured_outputs|observability|logging
    |quant|compilation|profiler|kv_transfer|kv_events|ec_transfer|ec_manager|ec_events|reasoning|watchdog|model_share
    |mamba)_config
    |instance_id|optimization_level|performance_mode|shutdown_timeout|num_hash_lookahead_tokens
"""
# By section. Those that choose files, or the cache's dtype and layout, are in the namespace by what they chose.
_HARMLESS = {
    "model_config": """
        model|revision|config_format|trust_remote_code|hf_config|hf_text_config|hf_config_path|hf_overrides|hf_token
        |dtype|quantization|quantization_config|allow_deprecated_quantization|model_impl|runner|convert|pooler_config
        |tokenizer.*|skip_tokenizer_init|seed|served_model_name|allowed_.*|.*max_model_len|enforce_eager
        |word_embeddings_untied_by_checkpoint|disable_sliding_window|disable_cascade_attn|enable_prompt_embeds
        |return_sampling_mask|max_logprobs|logprobs_mode|use_fp64_gumbel|enable_trace_replay|masked_token_ids
        |.*generation_config|logits_processors|io_processor_plugin|renderer_num_workers|.*sleep_.*
        |enable_nccl_comm_suspend|enable_cumem_allocator|checkpoint_prepare_on_startup
    """,
    "multimodal_config": """
        language_model_only|limit_per_prompt|enable_mm_embeds|allow_missing_mm_embeddings|interleave_mm_strings
        |mm_processor_cache_.*|mm_shm_.*|mm_hasher_algorithm|mm_encoder_tp_mode|mm_encoder_attn_backend
        |skip_mm_profiling|mm_tensor_ipc|mm_ipc_gpu_memory_gb|mm_device_do_normalize
    """,
    "cache_config": """
        .*block_size.*|num_.*blocks.*|.*prefix_.*|cache_dtype|kv_cache_layout|gpu_memory_utilization|.*mamba_.*
        |kv_cache_(size_tokens|max_concurrency|memory_bytes)|cache_hit_alignment_tokens|kv_offloading_.*
        |simple_cpu_offload_num_blocks|.*extensible_kv_cache.*|.*page_size_padded|.*sliding_window.*
        |swa_bounded_replay|use_kda_recoverssm
    """,
    "load_config": """
        load_format|download_dir|safetensors_.*|shuffle_safetensors_files|device|use_tqdm_on_load|pt_load_map_location
        |release_weight_page_cache|model_loader_extra_config
    """,
    "attention_config": """
        .*backend.*|flash_attn_.*|flex_attn_.*|use_trtllm_attention|tokenspeed_mla_min_split_kv
        |tq_max_kv_splits_for_cuda_graph|.*workspace.*
    """,
    "lora_config": """
        max_(lora_rank|expert_lora_rank|loras|cpu_loras|lora_cls_labels)|fully_sharded_loras|specialize_active_lora
        |split_k_reduction|default_mm_loras
    """,
    "": _HARMLESS_SECTIONS + "|lora_config",  # which is in the keys of only the requests that use an adapter
}


def _default(field: dataclasses.Field[Any]) -> object:
    if isinstance(field.default, FieldInfo):
        return field.default.get_default(call_default_factory=True)
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _plain(value: Any) -> object:
    """The same in every process."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else value


def changed_settings(config: Any, section: str = "") -> dict[str, object]:
    harmless = re.compile(_HARMLESS.get(section, ""), re.VERBOSE)
    changed: dict[str, object] = {}
    for field in dataclasses.fields(config):
        if harmless.fullmatch(field.name):
            continue
        value = getattr(config, field.name, None)
        if dataclasses.is_dataclass(value):
            changed |= {f"{field.name}.{name}": each for name, each in changed_settings(value, field.name).items()}
        elif value != (default := _default(field)) and (value or default):
            changed[field.name] = _plain(value)
    return changed
