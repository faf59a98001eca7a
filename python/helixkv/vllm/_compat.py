"""All that the connector imports from vLLM, and all that differs between its releases."""

import contextlib
import inspect
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import vllm

from .._errors import InvalidError
from .._types import GroupKind

VERSION: str = vllm.__version__
_RELEASE = tuple(int(number) for number in re.findall(r"\d+", VERSION)[:2])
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
if (0, 1) < _RELEASE < _OLDEST:
    raise InvalidError(f"vLLM {VERSION} is too old for the connector. {_WAY_OUT}")

with naming_the_release():
    from vllm.config import kv_transfer
    from vllm.distributed.kv_transfer.kv_connector.v1.base import (
        CacheHitSource,
        KVConnectorBase_V1,
        KVConnectorHandshakeMetadata,
        KVConnectorMetadata,
        KVConnectorTransferResults,
        KVConnectorWorkerMetadata,
        SupportsHMA,
    )
    from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats
    from vllm.platforms import current_platform
    from vllm.v1.core import single_type_kv_cache_manager as managers
    from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec
    from vllm.v1.request import RequestStatus

    _KINDS: dict[type, GroupKind] = {
        managers.FullAttentionManager: "full",
        managers.SlidingWindowManager: "window",
        managers.ChunkedLocalAttentionManager: "window",
        managers.MambaManager: "state",
    }

__all__ = ["KVConnectorBase_V1", "KVConnectorHandshakeMetadata", "KVConnectorMetadata", "KVConnectorWorkerMetadata"]
__all__ += ["CacheHitSource", "KVConnectorPromMetrics", "KVConnectorStats", "KVConnectorTransferResults", "SupportsHMA"]
__all__ += ["AttentionSpec", "MLAAttentionSpec", "current_platform"]

# vLLM's front end finds stop strings, and ends their requests by aborting them.
ENDED_WELL = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ABORTED)
# A manager that replaces one of these keeps other pages than its base class does.
_KEEPS_PAGES = """
    remove_skipped_blocks get_num_skipped_tokens allocate_external_computed_blocks _num_unbacked_leading_blocks
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a table of pages, as vLLM's blocks are called here, to tell them from the store's."""

    number: int  # vLLM's
    kind: GroupKind
    specs: dict[str, Any]  # of this process's layers, by name
    page_tokens: int  # over all ranks
    is_split: bool  # context parallelism gives each rank some of a page's tokens
    window_tokens: int = 0  # whole pages, unless it is chunked
    chunked: bool = False
    last_chunk_tokens: int = 1  # the fewest with which a prefill can end

    def first_needed(self, position: int) -> int:
        """The first of the pages that it takes to resume there."""
        if self.chunked:
            return (position - position % self.window_tokens) // self.page_tokens
        reach = {"full": position, "window": self.window_tokens, "state": self.page_tokens}[self.kind]
        return max(position - reach, 0) // self.page_tokens


def _policy(group: Any) -> tuple[dict[str, Any], type, Any]:
    """A group's specs, the class that manages its pages, and what has that class's settings."""
    if hasattr(group, "kv_cache_specs"):  # from 0.35, a spec gives the layout and a manager what is kept
        return dict(group.kv_cache_specs), group.manager_config.manager_cls, group.manager_config.params
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

    by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    first = next(iter(by_layer.values()), group.kv_cache_spec)
    specs = {name: by_layer.get(name, first) for name in group.layer_names}
    return specs, KVCacheSpecRegistry.get_manager_class(first, group.role) or type(first), first


def _refusal(cause: str, way_out: str = "run without the connector") -> InvalidError:
    return InvalidError(f"helixkv cannot store {cause}; {way_out}")


def _cache_group(config: Any, number: int, group: Any) -> CacheGroup:
    specs, manager, settings = _policy(group)
    base = next((each for each in manager.__mro__ if each in _KINDS), None)
    if not base or any(getattr(manager, name, None) is not getattr(base, name, None) for name in _KEEPS_PAGES):
        raise _refusal(f"the cache of vLLM's {manager.__name__}, which keeps its blocks by rules of its own")
    if any(getattr(spec, "non_causal", False) for spec in specs.values()):
        raise _refusal("the cache of attention that is not causal")
    sized = getattr(group, "kv_cache_spec", group)
    ranks = config.parallel_config.decode_context_parallel_size if sized.dcp_sharded else 1
    page = sized.block_size * ranks
    common = number, _KINDS[base], specs, page, ranks > 1
    if base is managers.SlidingWindowManager:
        reach = settings.sliding_window - 1 + settings.extra_retained_tokens
        return CacheGroup(*common, window_tokens=max(-(-reach // page), 1) * page)
    if base is managers.ChunkedLocalAttentionManager:
        return CacheGroup(*common, window_tokens=settings.attention_chunk_size, chunked=True)
    keeps_states = getattr(settings, "enable_prefix_caching", getattr(settings, "mamba_cache_mode", "") == "align")
    if base is managers.MambaManager and not keeps_states:
        raise _refusal("recurrent state that vLLM only updates in place", "add --enable-prefix-caching")
    return CacheGroup(*common, last_chunk_tokens=min(getattr(settings, "prefill_chunk_alignment", 1), 2))


def cache_groups(config: Any, kv_cache_config: Any) -> list[CacheGroup]:
    """Those that a request needs to resume. vLLM rebuilds the others after any hit."""
    groups, numbers = kv_cache_config.kv_cache_groups, kv_cache_config.prefix_cacheable_group_ids
    if any(group.host_resident for group in groups):
        raise _refusal("a cache that HiSparse keeps on the host")
    if not numbers:
        raise _refusal("a model that keeps no cache of its prefix")
    return [_cache_group(config, number, groups[number]) for number in numbers]


def state_components(spec: Any, cache: Any) -> dict[str, tuple[Any, int | None]]:
    """From 0.35, if the layer says how ranks share its state: each part's view, and the most shards that it has."""

    def limits(spec: Any) -> list[int | None]:
        parts = getattr(spec, "components", None)
        return [limit for part in parts.values() for limit in limits(part)] if parts else [spec.max_tp_shards]

    if not getattr(spec, "component_specs", None) or isinstance(spec, AttentionSpec):
        return {}
    views = spec.slice_for_tp_transfer(cache)
    return dict(zip(views, zip(views.values(), limits(spec), strict=True), strict=True))


def head_replicas(model: Any) -> dict[int, int]:
    """By the id of an attention layer, how many ranks have each of its KV heads. Only its projection knows."""
    replicas: dict[int, int] = {}
    for module in model.modules() if model else ():
        counts = [child.num_kv_head_replicas for child in module.children() if hasattr(child, "num_kv_head_replicas")]
        if len(counts) == 1:
            replicas |= dict.fromkeys(map(id, module.children()), counts[0])
    return replicas


def lookahead_tokens(config: Any) -> int:
    """How many later tokens a draft model's KV depends on."""
    return int(getattr(config, "num_hash_lookahead_tokens", config.num_prefill_lookahead_tokens))


def has_draft_cache(config: Any) -> bool:
    """vLLM sets slots aside only for a draft that has attention."""
    return bool(config.num_lookahead_tokens)


def allow_another_load(request: Any) -> None:
    """Later releases give a request only one."""
    if hasattr(request, "has_failed_kv_load"):
        request.has_failed_kv_load = False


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


def _caller(method: str, attribute: str) -> Any:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        if hasattr(type(caller), method) and hasattr(caller, attribute):
            return caller
    return None


def calling_worker() -> Any:
    """The worker that is registering its caches. vLLM gives a connector no other way to the model."""
    return _caller("apply_model", "model_runner")


def calling_scheduler() -> Any:
    """The one that is making its connector, in a release for which `restart` is known to be right."""
    return _caller("_preempt_request", "vllm_config") if _OLDEST <= _RELEASE <= _NEWEST else None


def before_each_output(scheduler: Any, action: Callable[[Any, Any], None]) -> None:
    """It gets a step, and the workers' report of it. vLLM tells a connector only once it has taken the tokens."""
    update = scheduler.update_from_output

    def watched(step: Any, output: Any) -> Any:
        action(step, output.kv_connector_output and output.kv_connector_output.kv_connector_worker_meta)
        return update(step, output)

    scheduler.update_from_output = watched


def restart(scheduler: Any, request: Any) -> None:
    """Preempts a request and drops its steps in flight, as a reset of vLLM's prefix cache does."""
    if request.status == RequestStatus.RUNNING:
        scheduler.running.remove(request)
        scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
        getattr(scheduler, "prev_step_scheduled_req_ids", set()).discard(request.request_id)
    elif request.status == RequestStatus.PREEMPTED:
        request.drop_stale_output = True


def page_ids_from(scheduler: Any, request: Any, token: int) -> list[int]:
    """Of all groups, from the page that has that token on."""
    coordinator = scheduler.kv_cache_manager.coordinator
    tables = zip(coordinator.get_blocks(request.request_id), coordinator.single_type_managers, strict=True)
    return [page.block_id for table, manager in tables for page in table[token // manager.block_size :]]


def writes_pages_first(step: Any) -> bool:
    """Whether vLLM zeroes or copies any as it prepares the step."""
    return bool(step.new_block_ids_to_zero or step.kv_cache_block_copies)


def calls_each_layer(forward_context: Any) -> bool:
    """Not so in a step that replays one CUDA graph, whose context may also be an empty one."""
    return (
        bool(forward_context and forward_context.attn_metadata)
        and forward_context.cudagraph_runtime_mode.name != "FULL"
    )


def adapter_loader(runner: Any) -> tuple[Any, str] | None:
    """The object and the method that read a LoRA adapter's files."""
    return (runner.lora_manager, "_load_adapter") if hasattr(runner, "lora_manager") else None
