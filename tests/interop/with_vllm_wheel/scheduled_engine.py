"""vLLM's scheduler and KV cache manager with both halves of the connector. The official wheel has no CPU kernels, so
a stand-in computes each token's KV from the weights and the prefix, and checks all the KV that it attends to."""

import inspect
import time
import zlib
from types import SimpleNamespace

import torch
from support.binary import PATIENCE_S
from vllm import ModelRegistry, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

PAGE = 32
ModelRegistry.register_model("Qwen3ForCausalLM", Qwen3ForCausalLM)  # or vLLM starts a process to inspect it
# This step looks for the CPU's kernels, and none will run.
type(current_platform).check_and_update_config = classmethod(lambda *_: None)


def make_config(model, address, options=None, **arguments):
    transfer = KVTransferConfig(
        kv_connector="HelixKVConnector",
        kv_connector_module_path="helixkv.vllm",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"server": address, "timeout": 60, **(options or {})},
    )
    sizes = {"block_size": PAGE, "max_model_len": 256, "max_num_batched_tokens": 128, "max_num_seqs": 4}
    arguments = {"dtype": "float32", "skip_tokenizer_init": True, "async_scheduling": False, **sizes, **arguments}
    return EngineArgs(str(model), kv_transfer_config=transfer, enforce_eager=True, **arguments).create_engine_config()


def make_group(names, window=None, **shape):
    if not hasattr(kv, "KVCacheGroup"):  # before 0.35
        spec = kv.SlidingWindowSpec(sliding_window=window, **shape) if window else kv.FullAttentionSpec(**shape)
        return spec, kv.KVCacheGroupSpec(names, spec)
    spec = kv.AttentionSpec(**shape)
    layer = managers.FullAttentionManager.layer_config(spec)
    if window:
        layer = managers.SlidingWindowManager.layer_config(spec, sliding_window=window)
    return spec, kv.KVCacheGroup.from_layers(dict.fromkeys(names, layer))


class Worker:
    """As much of a worker and its model runner as the connector sees."""

    def __init__(self, config, cache_config, caches):
        self.model_runner, self._model = self, torch.nn.Embedding.from_pretrained(torch.ones(1, 1))
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
        self.connector.register_kv_caches(caches)

    def get_model(self):
        return self._model

    def apply_model(self, function):
        return function(self._model)

    def reload_weights(self, value):
        self._model.weight.data.fill_(value)


class Engine:
    def __init__(self, config, pages=32, window=None):
        about = config.model_config
        names = [f"model.layers.{layer}.self_attn.attn" for layer in range(about.get_total_num_hidden_layers())]
        shape = {"num_kv_heads": about.get_total_num_kv_heads(), "head_size": about.get_head_size()}
        spec, group = make_group(names, window, block_size=PAGE, dtype=about.dtype, **shape)
        layout = kv.KVCacheLayout.LBNHC
        strides = kv.compute_layout_strides(spec, pages, len(names), layout)
        place = kv.KVCacheTensor(pages * len(names) * spec.page_size_bytes, names, *strides[:2])
        memory = torch.zeros(place.size, dtype=torch.int8)
        self._caches = kv.create_kv_cache_views(memory, spec, pages, layout, place)
        layer = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: "FLASH_ATTN"))
        config.compilation_config.static_forward_context.update(dict.fromkeys(names, layer))
        config.cache_config.num_gpu_blocks = pages
        cache_config = kv.KVCacheConfig(pages, [place], [group])
        cache_config.hash_block_size = cache_config.cache_hit_alignment_tokens = PAGE
        self.worker = Worker(config, cache_config, dict(zip(names, self._caches, strict=True)))
        self.scheduler = Scheduler(config, cache_config, StructuredOutputManager(config), PAGE)
        self.handshake()
        init_none_hash(sha256)
        self.before_loads = None
        self.checks_kv = True
        self.preemptions = self._requests = 0

    def handshake(self):
        """vLLM's engine does this when it starts, and when it wakes."""
        metadata = {(0, 0): self.worker.connector.get_handshake_metadata()}
        self.scheduler.get_kv_connector().set_xfer_handshake_metadata_pp_aware(metadata)

    def close(self):
        self.worker.connector.shutdown()
        self.scheduler.get_kv_connector().shutdown()

    def _true_kv(self, request, end):
        """[token][layer][head][K and V]"""
        lora = request.lora_request and request.lora_request.lora_path
        state, states = zlib.crc32(repr((self.worker.get_model().weight.item(), lora)).encode()), []
        for token in request.all_token_ids[:end]:
            states.append((state := zlib.crc32(b"%d" % token, state)) % 2**20)
        _, heads, _, width = self._caches[0].shape
        places = torch.arange(len(self._caches) * heads * width).view(-1, heads, width)
        return (torch.tensor(states).view(-1, 1, 1, 1) + places).to(self._caches[0].dtype)

    def _compute(self, request_id, tokens):
        """The scheduler has already counted these tokens as computed. Returns those that are sampled."""
        request = self.scheduler.requests[request_id]
        end = request.num_computed_tokens
        true, positions, first = self._true_kv(request, end), torch.arange(end), end - tokens
        pages = torch.tensor(self.scheduler.kv_cache_manager.get_block_ids(request_id)[0])[positions // PAGE]
        for number, cache in enumerate(self._caches):
            cache[pages[first:], :, positions[first:] % PAGE] = true[first:, number]
            is_right = torch.equal(cache[pages, :, positions % PAGE], true[:, number])
            assert is_right or not self.checks_kv, "the request attends to KV that is not its own"
        return [end % 200] if end == request.num_tokens else []

    def _step(self):
        output, connector = self.scheduler.schedule(), self.worker.connector
        self.preemptions += len(output.preempted_req_ids or ())
        if self.before_loads and output.kv_connector_metadata.loads:
            self.before_loads()
        connector.bind_connector_metadata(output.kv_connector_metadata)
        ids = list(output.num_scheduled_tokens)
        sampled = [self._compute(*each) for each in output.num_scheduled_tokens.items()]
        connector.start_load_kv(None)
        connector.wait_for_save()
        results = KVConnectorOutput(
            finished_recving=connector.get_transfer_results(output.finished_req_ids).finished_recving,
            invalid_block_ids=connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        outputs = {"req_ids": ids, "sampled_token_ids": sampled, "kv_connector_output": results}
        if "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters:  # in older releases
            outputs["req_id_to_index"] = {request_id: index for index, request_id in enumerate(ids)}
        self.scheduler.update_from_output(output, ModelRunnerOutput(**outputs))
        return output.total_num_scheduled_tokens

    def _add(self, prompt, tokens, sampling, inputs):
        self._requests += 1
        parameters = SamplingParams(max_tokens=tokens, ignore_eos=True, **(sampling or {}))
        hasher = get_request_block_hasher(PAGE, sha256)
        request = Request(str(self._requests), list(prompt), parameters, None, block_hasher=hasher, **inputs)
        self.scheduler.add_request(request)
        return request

    def abort_after(self, prompt, computed_tokens):
        """As vLLM's front end does at a stop string. No step follows. Returns the request's tokens."""
        request, deadline = self._add(prompt, 100, None, {}), time.monotonic() + PATIENCE_S
        while request.num_computed_tokens < computed_tokens:
            assert time.monotonic() < deadline, "the request never got so far"
            time.sleep(0 if self._step() else 0.002)
            for save in filter(None, self.worker.connector._worker._saves.values()):
                save.result()  # so that the next step reports it, however slow the machine is
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
        return list(request.all_token_ids)

    def computed(self, *prompts, tokens=1, forget=True, sampling=None, **inputs):
        """How many of the prompts' tokens were computed. With `forget`, vLLM's own prefix cache is then emptied."""
        for prompt in prompts:
            self._add(prompt, tokens, sampling, inputs)
        total, deadline = 0, time.monotonic() + PATIENCE_S
        while self.scheduler.has_requests():
            assert time.monotonic() < deadline, "the requests never ended"
            total += (scheduled := self._step())
            time.sleep(0 if scheduled else 0.002)
        assert not forget or self.scheduler.reset_prefix_cache(), "some page is still held"
        return total - len(prompts) * (tokens - 1)
