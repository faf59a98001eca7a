"""The class that vLLM loads, once in its scheduler and once in each worker. It passes each call to that half."""

from typing import Any

from .._connector import Options
from .._errors import InvalidError
from ._compat import KVConnectorBase_V1, cache_access, calling_worker, naming_the_release, only_group
from ._messages import Format, Plan, Report
from ._model import check_supported, namespace
from ._pages import Pages
from ._scheduler import Scheduler
from ._weights import WeightWatcher
from ._worker import Worker


class HelixKVConnector(KVConnectorBase_V1):
    _scheduler: Scheduler
    _worker: Worker
    _format: Format

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = Options.read(vllm_config.kv_transfer_config.kv_connector_extra_config)
        with naming_the_release():
            check_supported(vllm_config, kv_cache_config)
        self._half: Scheduler | Worker | None = None
        self._weights: WeightWatcher | None = None

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """By default vLLM may allocate the cache in a way that CUDA IPC cannot export."""
        return cache_access(is_exported=Options.read(kv_transfer_config.kv_connector_extra_config).cuda_ipc)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        if self._half:
            self._half.close()

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.shutdown()
        with naming_the_release():
            self._weights = self._weights or WeightWatcher(calling_worker())
            pages = Pages(self._vllm_config, self._kv_cache_config, kv_caches)
        self._half = self._worker = Worker(pages, self._options, self._weights)

    def bind_connector_metadata(self, connector_metadata: Plan) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._weights:
            self._weights.check(connector_metadata)

    def get_handshake_metadata(self) -> Format:
        return self._worker.pages.format

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """All layers are saved together, which leaves vLLM free to capture the forward pass as one graph."""

    def wait_for_save(self) -> None:
        if self.has_connector_metadata():
            self._worker.start_saves(self._get_connector_metadata())

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        return None, self._worker.take_ended_loads()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_failed_pages()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report()

    # In the scheduler.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._block_pool = gpu_block_pool

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Format]) -> None:
        form, *others = metadata.values()
        if any(other != form for other in others):
            raise InvalidError("vLLM's workers lay out their KV in different ways; choose one --attention-backend")
        # vLLM does this again when it wakes. The files may be others by then, and the epoch must go on.
        if self._half:
            if form != self._format:
                raise InvalidError("vLLM's workers have changed the layout of their KV; restart it")
            return
        with naming_the_release():
            config, page_tokens = self._vllm_config, only_group(self._kv_cache_config).spec.block_size
            self._format, space = form, namespace(config, self._options, form)
            self._half = self._scheduler = Scheduler(config, self._options, space, page_tokens, self._block_pool)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.track(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.loadable_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        return self._scheduler.take_plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.kv_connector_worker_meta:
            self._scheduler.hear_workers(connector_output.kv_connector_worker_meta)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self._scheduler.finished(request, block_ids)
        return False, None

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.is_saving

    def has_pending_push_work(self) -> bool:
        return self._scheduler.is_saving

    def reset_cache(self) -> bool:
        self._scheduler.start_epoch()
        return True
