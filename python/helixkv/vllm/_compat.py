"""All that the connector imports from vLLM, and all that differs between its releases."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import vllm

from .._errors import InvalidError

VERSION: str = vllm.__version__
_OLDEST, _NEWEST = (0, 32), (0, 36)
_WAY_OUT = "helixkv works with vLLM {}.{} to {}.{}; install one of those".format(*_OLDEST, *_NEWEST)


@contextlib.contextmanager
def naming_the_release() -> Iterator[None]:
    """Around the first use of vLLM's internals."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise InvalidError(f"the connector cannot work with vLLM {VERSION}: {error}. {_WAY_OUT}") from error


# A build from source without tags calls itself 0.0 or 0.1.
if (0, 1) < tuple(int(number) for number in re.findall(r"\d+", VERSION)[:2]) < _OLDEST:
    raise InvalidError(f"vLLM {VERSION} is too old for the connector. {_WAY_OUT}")

with naming_the_release():
    from vllm.config import kv_transfer
    from vllm.distributed.kv_transfer.kv_connector.v1.base import (
        KVConnectorBase_V1,
        KVConnectorHandshakeMetadata,
        KVConnectorMetadata,
        KVConnectorWorkerMetadata,
    )
    from vllm.model_executor.models.utils import extract_layer_index
    from vllm.platforms import current_platform
    from vllm.v1.request import RequestStatus

__all__ = ["KVConnectorBase_V1", "KVConnectorHandshakeMetadata", "KVConnectorMetadata", "KVConnectorWorkerMetadata"]
__all__ += ["current_platform", "extract_layer_index"]

# vLLM's front end finds stop strings, and ends their requests by aborting them.
ENDED_WELL = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ABORTED)


@dataclass(frozen=True)
class Group:
    """Layers of full attention whose caches are alike."""

    layer_names: list[str]
    spec: Any
    is_latent: bool


def _kinds(group: Any) -> tuple[list[Any], set[str]]:
    """A group's specs, and what it is other than full attention."""
    if hasattr(group, "kv_cache_specs"):  # from 0.35, a spec gives the layout and a manager what is kept
        specs, plain = list(group.kv_cache_specs.values()), ("AttentionSpec", "FullAttentionManager")
        names = {group.manager_config.manager_cls.__name__}
    else:
        specs, plain = [group.kv_cache_spec], ("FullAttentionSpec", "FullAttentionSpec")
        names = {
            name for name in ("sliding_window", "attention_chunk_size", "non_causal") if getattr(specs[0], name, 0)
        }
    return specs, (names | {type(spec).__name__ for spec in specs}) - {*plain, "MLAAttentionSpec"}


def only_group(kv_cache_config: Any) -> Group:
    groups = [_kinds(group) for group in kv_cache_config.kv_cache_groups]
    specs = [spec for specs, _ in groups for spec in specs]
    kinds = ", ".join(sorted(kind for _, kinds in groups for kind in kinds))
    if kinds or len(groups) != 1 or any(spec != specs[0] for spec in specs):
        raise InvalidError(
            f"helixkv stores one kind of full-attention cache, but this model has {kinds or 'none, or several'}; "
            "run it without the connector"
        )
    is_latent = type(specs[0]).__name__ == "MLAAttentionSpec"
    return Group(kv_cache_config.kv_cache_groups[0].layer_names, specs[0], is_latent)


def cache_access(is_exported: bool) -> Any:
    """From 0.34."""
    return kv_transfer.KVCacheAccess.LEGACY_IPC if is_exported else kv_transfer.KVCacheAccess.IN_PROCESS


def skips_external_kv(request: Any) -> bool:
    name = "skip_reading_external_kv"  # from 0.34
    return bool(getattr(request, name) if hasattr(request, name) else request.skip_reading_prefix_cache)


def start_time_ns(config: Any) -> int | None:
    """When vLLM made its config, which is before it loads weights."""
    found = re.match(r"\d{19}", config.instance_id or "")
    return int(found[0]) if found else None


def calling_worker() -> Any:
    """The worker that is registering its caches. vLLM gives a connector no other way to the model."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        if hasattr(type(caller), "apply_model") and hasattr(caller, "model_runner"):
            return caller
    return None


def adapter_loader(runner: Any) -> tuple[Any, str] | None:
    """The object and the method that read a LoRA adapter's files."""
    return (runner.lora_manager, "_load_adapter") if hasattr(runner, "lora_manager") else None
