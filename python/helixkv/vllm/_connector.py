"""The class that vLLM loads, once in its scheduler and once in each worker. It passes each call to that half."""

from typing import Any

from .._connector import Options
from .._errors import InvalidError
from ._compat import (
    CacheHitSource,
    KVConnectorBase_V1,
    KVConnectorTransferResults,
    SupportsHMA,
    cache_access,
    cache_groups,
    calling_scheduler,
    calling_worker,
    calls_each_layer,
    current_platform,
    naming_the_release,
)
from ._host_cache import HostCache
from ._layouts import read_layouts
from ._messages import Format, Formats, Plan, Report
from ._metrics import PromMetrics, Stats
from ._model import check_failure_policy, check_supported, namespace
from ._scheduler import Scheduler
from ._weights import WeightWatcher
from ._worker import Worker


class HelixKVConnector(KVConnectorBase_V1, SupportsHMA):
    _scheduler: Scheduler
    _worker: Worker
    _formats: list[Format]

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = Options.read(vllm_config.kv_transfer_config.kv_connector_extra_config)
        with naming_the_release():
            check_supported(vllm_config)
            check_failure_policy(vllm_config)
            self._groups = cache_groups(vllm_config, kv_cache_config)
            self._owner = calling_scheduler()
        # vLLM can go on from the first page that a load did not get only if there is one table, and it has them all.
        self._keeps_part_of_a_load = len(kv_cache_config.kv_cache_groups) == 1 and self._groups[0].kind == "full"
        self._host_cache = HostCache()
        self._failed_pages: set[int] = set()
        self._half: Scheduler | Worker | None = None
        self._weights: WeightWatcher | None = None

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """By default vLLM may allocate the cache in a way that CUDA IPC cannot export."""
        return cache_access(is_exported=Options.read(kv_transfer_config.kv_connector_extra_config).cuda_ipc)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def get_kv_connector_stats(self) -> Stats | None:
        counts = self._half and self._half.counters.take()
        return Stats(counts) if counts else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **options: Any) -> PromMetrics:
        return PromMetrics(*arguments, **options)

    def shutdown(self) -> None:
        if self._half:
            self._half.close()

    # In a worker.

    def get_mem_pool_context(self) -> HostCache | None:
        return self._host_cache if self._options.cuda_ipc and current_platform.is_cpu() else None

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.shutdown()
        with naming_the_release():
            worker = calling_worker()
            self._weights = self._weights or WeightWatcher(worker)
            model = worker and worker.model_runner.get_model()
            layers = list(read_layouts(self._vllm_config, self._kv_cache_config, self._groups, kv_caches, model))
        self._half = self._worker = Worker(layers, self._groups, self._options, self._weights, self._host_cache.buffers)

    def handle_preemptions(self, kv_connector_metadata: Plan) -> None:
        """The first that a worker hears of a step."""
        if self._half:
            self._worker.begin_step(kv_connector_metadata)

    def bind_connector_metadata(self, connector_metadata: Plan) -> None:
        super().bind_connector_metadata(connector_metadata)
        self.handle_preemptions(connector_metadata)

    def get_handshake_metadata(self) -> Formats:
        return self._worker.formats

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata(), calls_each_layer(forward_context))

    def wait_for_layer_load(self, layer_name: str) -> None:
        self._worker.arrivals.before_layer(layer_name)

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """All layers are saved together, which leaves vLLM free to capture the forward pass as one graph."""

    def wait_for_save(self) -> None:
        if self.has_connector_metadata():
            self._worker.start_saves(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended = self._worker.take_ended_loads(finished_req_ids)
        if self._keeps_part_of_a_load:
            self._failed_pages.update(*ended.values())
            return KVConnectorTransferResults(finished_recving=set(ended))
        failed = {request_id for request_id, missing in ended.items() if missing}
        return KVConnectorTransferResults(finished_recving=set(ended), failed_recving=failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._failed_pages = self._failed_pages, set()
        return failed

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Formats]) -> None:
        stages = {stage: metadata[stage, rank] for stage, rank in sorted(metadata)}
        if any(own != stages[stage] for (stage, _), own in metadata.items()):
            raise InvalidError("vLLM's workers lay out their KV in different ways; choose one --attention-backend")
        formats = [form for stage in stages.values() for form in stage.items]
        # vLLM does this again when it wakes. The files may be others by then, and the epoch must go on.
        if self._half:
            if formats != self._formats:
                raise InvalidError("vLLM's workers have changed the layout of their KV; restart it")
            return
        with naming_the_release():
            config, manager = self._vllm_config, self._kv_cache_manager
            self._formats, target = formats, namespace(config, self._options, formats)
            owner = self._owner if self._owner and self._owner.connector is self else None  # not so beside others
            self._half = self._scheduler = Scheduler(config, self._options, target, self._groups, manager, owner)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.track(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        return self._scheduler.loadable_tokens(request, num_computed_tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        sources = {"pool": CacheHitSource.P2P, "disk": CacheHitSource.DISK, "dram": CacheHitSource.HOST}
        return {sources[tier]: tokens for tier, tokens in self._scheduler.tiers(request, num_external_tokens).items()}

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        return self._scheduler.take_plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.kv_connector_worker_meta:
            self._scheduler.hear_workers(connector_output.kv_connector_worker_meta)
        for request_id in connector_output.failed_recving:
            self._scheduler.load_failed(request_id)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.finished(request)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished(request, block_ids)

    def has_pending_block_frees(self) -> bool:
        """vLLM asks when it is out of pages, before it preempts a request."""
        return self._scheduler.holds.make_room()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.holds.is_saving

    def reset_cache(self) -> bool:
        self._scheduler.start_epoch()
        return True
