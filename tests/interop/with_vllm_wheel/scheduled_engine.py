"""vLLM's planner, scheduler and KV cache manager with both halves of the connector. The official wheel has no CPU
kernels, so the model is a stand-in."""

import collections
import contextlib
import copy
import pickle
import time
from functools import partial
from types import SimpleNamespace

import torch
from stand_in import PAGE, Attention, Rank, prefix_values, run_layers
from support.binary import PATIENCE_S
from vllm import ModelRegistry, SamplingParams
from vllm.config import CUDAGraphMode, KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.llama_eagle import EagleLlamaForCausalLM
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils as utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

_WRONG_TOKEN = 255

for known in (Qwen3ForCausalLM, LlamaForCausalLM, EagleLlamaForCausalLM):  # or vLLM starts a process to inspect it
    ModelRegistry.register_model(known.__name__, known)
# This step looks for the CPU's kernels, and none will run.
type(current_platform).check_and_update_config = classmethod(lambda *_: None)


def make_config(model, address, options=None, role="kv_both", **arguments):
    transfer = KVTransferConfig(
        kv_connector="HelixKVConnector",
        kv_connector_module_path="helixkv.vllm",
        kv_role=role,
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"server": address, "timeout": 60, **(options or {})},
    )
    sizes = {"block_size": PAGE, "max_model_len": 256, "max_num_batched_tokens": 128, "max_num_seqs": 4}
    arguments = {"dtype": "float32", "skip_tokenizer_init": True, "async_scheduling": False, **sizes, **arguments}
    return EngineArgs(str(model), kv_transfer_config=transfer, enforce_eager=True, **arguments).create_engine_config()


def plan_caches(config, layer_configs, pages):
    """As vLLM's engine does, from each worker's layers. Gives the scheduler's description and the workers'."""
    config.cache_config.num_gpu_blocks = config.cache_config.num_gpu_blocks_override = pages
    groups = planning.get_global_kv_cache_groups(config, layer_configs)
    whole, workers = planning.plan_kv_cache(config, layer_configs, [1 << 40] * len(layer_configs), groups)
    config.cache_config.block_size = min(group.block_size for group in groups if group.prefix_cacheable)
    sizes = utils.resolve_kv_cache_block_sizes(whole, config)
    for each in (whole, *workers):
        each.hash_block_size = sizes[1]
        each.cache_hit_alignment_tokens = utils.resolve_cache_hit_alignment_tokens(whole, config, *sizes)
    return whole, workers


class Worker:
    """As much of a worker and its model runner as the connector sees."""

    def __init__(self, config, cache_config, caches, model=None, connector=None):
        self.model_runner, self.caches, self.groups = self, caches, cache_config.kv_cache_groups
        self._model = model or torch.nn.Embedding.from_pretrained(torch.ones(1, 1))
        self.connector = connector or KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
        self.connector.register_kv_caches(caches)

    def get_model(self):
        return self._model

    def apply_model(self, function):
        return function(self._model)

    def reload_weights(self, value):
        self._model.weight.data.fill_(value)


def reply_to(prompt, tokens):
    return [position % 200 for position in range(len(prompt), len(prompt) + tokens)]


class Engine:
    def __init__(self, config, pages=32, layers=None, tp=1, pp=1, dcp=1, pcp=1, layout="LBNHC", allocate=None):
        """`allocate` gives a cache's bytes, or is "shared" to let the connector, as vLLM does."""
        about, parallel = config.model_config, config.parallel_config
        plain = Attention(about.get_total_num_kv_heads(), about.get_head_size(), dtype=about.dtype)
        layers = layers or [plain] * about.get_total_num_hidden_layers()
        self._layers = {f"model.layers.{number}.self_attn.attn": layer for number, layer in enumerate(layers)}
        parallel.tensor_parallel_size, parallel.pipeline_parallel_size, parallel.world_size = tp, pp, tp * pp * pcp
        parallel.prefill_context_parallel_size = pcp
        parallel.decode_context_parallel_size, config.cache_config.kv_cache_layout = dcp, layout
        self._drafts = config.num_speculative_tokens
        own = [(name, layer.config(tp, self._drafts)) for name, layer in self._layers.items()]
        stages = [dict(own[len(own) * stage // pp : len(own) * (stage + 1) // pp]) for stage in range(pp)]
        cache_config, by_worker = plan_caches(config, [stage for stage in stages for _ in range(tp * pcp)], pages)
        # vLLM splits the cache over the ranks of prefill context parallelism first.
        self._ranks = [Rank(n % tp, tp, dcp, (n // tp if dcp == pcp else n) % dcp) for n in range(tp * pcp * pp)]
        self._stage_ranks = tp * pcp
        self.workers = [self._start_worker(config, rank, each, allocate) for rank, each in enumerate(by_worker)]
        self.worker = self.workers[0]
        self._aggregator = KVOutputAggregator(len(self.workers))

        self._in_flight, self._depth = collections.deque(), int(config.scheduler_config.async_scheduling)
        sizes = utils.resolve_kv_cache_block_sizes(cache_config, config)
        kind = AsyncScheduler if self._depth else Scheduler
        self.scheduler = kind(config, cache_config, StructuredOutputManager(config), *sizes, collect_stats=True)
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.handshake()
        utils.init_none_hash(sha256)
        self._hasher = utils.get_request_block_hasher(sizes[1], sha256, config.num_hash_lookahead_tokens)
        self._sequences, self._values = {}, {}
        self.before_loads, self._aborts = None, False
        self.checks_kv = True
        self.graph_mode, self.silent_layers = CUDAGraphMode.PIECEWISE, set()  # vLLM announces only the others
        self._wrong = {}  # by request: what it has attended to wrongly since it last started
        self.preemptions = self._requests = 0
        self.outputs, self.stats = [], []

    def _start_worker(self, config, rank, cache_config, allocate):
        config = copy.copy(config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = rank
        model = torch.nn.Embedding.from_pretrained(torch.ones(1, 1))
        for number, (name, layer) in enumerate(self._layers.items()):
            block, backend = torch.nn.Module(), SimpleNamespace(get_name=lambda layer=layer: layer.backend)
            block.attn, block.qkv_proj = torch.nn.Module(), torch.nn.Module()
            block.attn.get_attn_backend = lambda backend=backend: backend
            block.qkv_proj.num_kv_head_replicas = max(self._ranks[0].count // (layer.heads or 1), 1)
            model.add_module(str(number), block)
            config.compilation_config.static_forward_context[name] = block.attn
        connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
        layout, is_shared = config.cache_config.get_resolved_kv_cache_layout(), allocate == "shared"
        with connector.get_mem_pool_context() if is_shared else contextlib.nullcontext():
            caches = allocate_kv_cache(
                cache_config, torch.device("cpu"), layout, allocate=None if is_shared else allocate
            )
        return Worker(config, cache_config, caches, model, connector)

    def handshake(self):
        """vLLM's engine does this when it starts, and when it wakes."""
        metadata = {
            (n // self._stage_ranks, rank.number): worker.connector.get_handshake_metadata()
            for n, (worker, rank) in enumerate(zip(self.workers, self._ranks, strict=True))
        }
        self.scheduler.get_kv_connector().set_xfer_handshake_metadata_pp_aware(metadata)

    def close(self):
        for worker in self.workers:
            worker.connector.shutdown()
        self.scheduler.get_kv_connector().shutdown()

    def _update_sequences(self, output):
        """A worker has only what the scheduler tells it, and its own count of the drafts that it accepted."""
        for new in output.scheduled_new_reqs:
            tables = [list(table) for table in new.block_ids]
            self._sequences[new.req_id] = SimpleNamespace(tables=tables, computed=new.num_computed_tokens)
            self._wrong.pop(new.req_id, None)
        cached = output.scheduled_cached_reqs
        for request_id, added in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, page_ids in zip(self._sequences[request_id].tables, added or (), strict=bool(added)):
                table += page_ids

    def _compute(self, request_id, tokens, drafts):
        """Returns those that are sampled."""
        request, sequence = self.scheduler.requests[request_id], self._sequences[request_id]
        prompt = list(request.prompt_token_ids or [0] * request.num_prompt_tokens)
        identity = self.worker.get_model().weight.item(), request.lora_request and request.lora_request.lora_path
        if (request_id, identity) not in self._values:
            self._values[request_id, identity] = prefix_values(
                identity, prompt + reply_to(prompt, request.max_tokens + 8)
            )
        start = sequence.computed
        accepted = start % (len(drafts) + 1) if start >= len(prompt) else 0
        sequence.computed = settled = start + tokens - len(drafts) + accepted
        step = self._values[request_id, identity], start, start + tokens, settled, bool(drafts)
        for worker, rank in zip(self.workers, self._ranks, strict=True):
            caches, announce = worker.caches, partial(self._announce, worker)
            if wrong := run_layers(self._layers, caches, worker.groups, sequence.tables, rank, *step, announce):
                self._wrong.setdefault(request_id, f"at token {start}, {wrong} attend to KV that is not their own")
        if self.checks_kv and request_id in self._wrong:  # so does all that it computes from here on
            self._spoil(sequence.tables, start, start + tokens)
        else:
            self._prefilled += max(min(start + tokens, len(prompt)) - start, 0)
        is_sampling = settled >= request.num_tokens
        sampled = [position % 200 for position in range(settled - accepted, settled + 1)] if is_sampling else []
        return [_WRONG_TOKEN] * len(sampled) if self.checks_kv and request_id in self._wrong else sampled

    def _announce(self, worker, name):
        if self.graph_mode != CUDAGraphMode.FULL and name not in self.silent_layers:
            worker.connector.wait_for_layer_load(name)

    def _spoil(self, tables, start, end):
        for worker in self.workers:
            for group, table in zip(worker.groups, tables, strict=True):
                for name in group.kv_cache_specs:
                    worker.caches[name][table[start // group.block_size : -(-end // group.block_size)]] = 77

    def _spoil_free_pages(self):
        """As their next owner could at any time."""
        free = [page.block_id for page in self.pool.blocks if not page.ref_cnt and page.block_hash is None]
        for worker in self.workers:
            for cache in worker.caches.values():
                cache[free] = 77

    def _step(self):
        output = self.scheduler.schedule()
        self.preemptions += len(output.preempted_req_ids or ())
        if self.before_loads and output.kv_connector_metadata.loads:
            self.before_loads()
        for worker in self.workers:
            plan = pickle.loads(pickle.dumps(output.kv_connector_metadata))
            worker.connector.handle_preemptions(plan)
            for cache in worker.caches.values():
                for copied in output.kv_cache_block_copies or ():
                    cache[copied.dst_block_id] = cache[copied.src_block_id]
            worker.connector.bind_connector_metadata(plan)
            if output.has_sync_kv_loads:
                context = SimpleNamespace(
                    attn_metadata=dict.fromkeys(worker.caches), cudagraph_runtime_mode=self.graph_mode
                )
                worker.connector.start_load_kv(context)
        self._update_sequences(output)
        ids, drafts = list(output.num_scheduled_tokens), output.scheduled_spec_decode_tokens
        sampled = [
            self._compute(name, count, drafts.get(name, ())) for name, count in output.num_scheduled_tokens.items()
        ]
        results = [
            ModelRunnerOutput(
                req_ids=ids, sampled_token_ids=sampled, kv_connector_output=self._end_step(worker, output)
            )
            for worker in self.workers
        ]
        if self._aborts:
            self.scheduler.finish_requests(ids, RequestStatus.FINISHED_ABORTED)
            self._aborts = False
        self._in_flight.append((output, self._aggregator.aggregate(results)))
        while len(self._in_flight) > (self._depth if ids else 0):
            for answer in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
                assert not any(_WRONG_TOKEN in each.new_token_ids for each in answer.outputs), self._wrong
                self.outputs += answer.outputs
                self.stats += filter(None, [answer.scheduler_stats])
        if self._drafts and not self._depth:
            self.scheduler.update_draft_token_ids(DraftTokenIds(ids, [[0] * self._drafts for _ in ids]))
        self._spoil_free_pages()
        time.sleep(0 if ids else 0.002)

    @staticmethod
    def _end_step(worker, output):
        connector = worker.connector
        if not output.has_sync_kv_loads:
            connector.start_load_kv(None)
        connector.wait_for_save()
        ended = connector.get_transfer_results(output.finished_req_ids)
        connector.clear_connector_metadata()
        return KVConnectorOutput(
            finished_recving=ended.finished_recving,
            failed_recving=ended.failed_recving,
            invalid_block_ids=connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
            kv_connector_stats=connector.get_kv_connector_stats(),
        )

    def _run_until(self, is_done):
        self._prefilled, deadline = 0, time.monotonic() + PATIENCE_S
        while not is_done():
            assert time.monotonic() < deadline, "the requests never got so far"
            self._step()

    def add(self, prompt, tokens, params=None, sampling=None, **inputs):
        self._requests += 1
        extra = {"extra_args": {"kv_transfer_params": params}} if params else {}
        parameters = SamplingParams(max_tokens=tokens, ignore_eos=True, **extra, **(sampling or {}))
        request = Request(str(self._requests), list(prompt), parameters, None, block_hasher=self._hasher, **inputs)
        self.scheduler.add_request(request)
        return request

    def abort_after(self, prompt, computed_tokens):
        """As vLLM's front end does at a stop string. No step follows. Returns the request's tokens."""
        request = self.add(prompt, 100)

        def has_got_there():
            for save in filter(None, self.worker.connector._worker._saves.values()):
                save.result()  # so that the next step reports it, however slow the machine is
            return request.num_computed_tokens >= computed_tokens

        self._run_until(has_got_there)
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
        return list(request.all_token_ids)

    def abort_in_step(self):
        """The requests of the step that is running, before vLLM has its output."""
        self._aborts = True

    def answer(self, prompt, params=None):
        """Stops at the step that gives the first token, and returns that answer's kv_transfer_params."""
        self._run_until(self.add(prompt, 1, params).is_finished)
        return self.outputs[-1].kv_transfer_params

    def computed(self, *prompts, tokens=1, forget=True, **options):
        """How many of the prompts' tokens were computed. With `forget`, vLLM's own prefix cache is then emptied."""
        for prompt in prompts:
            self.add(prompt, tokens, **options)
        self._run_until(lambda: not (self.scheduler.has_requests() or self._in_flight))
        assert not forget or self.scheduler.reset_prefix_cache(), "some page is still held"
        return self._prefilled
