"""Has vLLM build a model from its config alone, with no weights or kernels, and describe its cache as on a GPU."""

import contextlib
import os
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import torch
from scheduled_engine import Worker, make_config, plan_caches
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.platforms.interface import Platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends import utils as backends
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend
from vllm.v1.worker import workspace
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.utils import allocate_kv_cache

_PAGES = 1 << 16
_FOR_IMAGES = [
    "torchvision",
    *(f"torchvision.transforms{rest}" for rest in ("", ".functional", ".v2", ".v2.functional")),
]


def _gpu_backend(_platform, selected, attn_selector_config, **_):
    if attn_selector_config.use_mla:
        return (Backend.FLASHMLA_SPARSE if attn_selector_config.use_sparse else Backend.TRITON_MLA).get_path()
    return (selected or Backend.TRITON_ATTN).get_path()


@contextlib.contextmanager
def without_kernels(directory):
    for name in _FOR_IMAGES:  # multimodal models import these, and no image will come
        sys.modules.setdefault(name, mock.MagicMock(__spec__=ModuleSpec(name, None)))
    with (
        mock.patch.object(type(current_platform), "get_attn_backend_cls", classmethod(_gpu_backend)),
        mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),
        mock.patch.object(torch.accelerator, "current_device_index", lambda: 0),
        mock.patch.multiple(torch.cuda, Stream=mock.DEFAULT, Event=mock.DEFAULT),
        mock.patch.object(workspace, "_manager", mock.MagicMock()),
        mock.patch.object(experts, "select_unquantized_moe_backend", lambda **_: (None, None)),
        mock.patch.dict(os.environ, VLLM_KIMI_K3_GEMM_AR="0"),
    ):
        if not torch.distributed.is_initialized():
            parallel_state.init_distributed_environment(1, 0, f"file://{directory}/ranks", 0, "gloo")
        yield


def _plain(config):
    """Without what needs a GPU's kernels or the packages of vLLM's API server. The cache stays the same."""
    if config.architectures == ["Gemma4ForConditionalGeneration"]:
        config.architectures = ["Gemma4ForCausalLM"]
    for each in (config, config.get_text_config()):
        if hasattr(each, "quantization_config"):
            del each.quantization_config
    return config


def describe(model, address):
    """Gives vLLM's config, the scheduler's description of the cache, and a worker whose tensors take no memory."""
    sizes = {"block_size": None, "max_model_len": 16384, "max_num_batched_tokens": 8192, "dtype": "bfloat16"}
    arguments = {"load_format": "dummy", "language_model_only": True, "enable_prefix_caching": True, **sizes}
    config = make_config(model, address, {"model_id": model.name}, hf_overrides=_plain, **arguments)
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        parallel_state.ensure_model_parallel_initialized(1, 1)
        with torch.device("meta"):
            built = initialize_model(config)
        Platform.update_block_size_for_backend.__func__(type(current_platform), config)
        layers = get_kv_cache_layer_configs(config)
        modules = config.compilation_config.static_forward_context
        layouts = backends.get_supported_kv_cache_layouts({modules[name].get_attn_backend() for name in layers})
        layout = backends.resolve_kv_cache_layout(config, [[each.name for each in layouts]], layers.values())
        whole, (own,) = plan_caches(config, [layers], _PAGES)
    lazily = {"allocate": lambda size: torch.empty(size, dtype=torch.int8, device="meta")}
    caches = allocate_kv_cache(own, torch.device("meta"), layout, **lazily)
    with mock.patch.object(torch, "get_device_module", lambda _: torch.cpu):
        return config, whole, Worker(config, own, caches, built)
