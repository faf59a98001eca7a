"""One worker's real connector over tensors that vLLM lays out, with no model. It can have a GPU back end's layout."""

import dataclasses
import mmap
import os
import signal
import time
from types import SimpleNamespace

import numpy as np
from emulated_gpu import pretend_gpu

PAGES = 16


class Rank:
    """KV goes in and out as float32 [layer][kv head][K, V][token][dim], for all layers and heads of the model."""

    def __init__(
        self,
        model,
        transfer,
        rank=0,
        tp=1,
        pp=1,
        backend="FLASH_ATTN",
        layout="LBNHC",
        page=32,
        piece=None,
        emulator=None,
    ):
        import torch
        from vllm.config import KVTransferConfig
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
        from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
        from vllm.engine.arg_utils import EngineArgs
        from vllm.v1 import kv_cache_interface as kv

        sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "max_model_len": 512}
        arguments = EngineArgs(str(model), dtype="float32", kv_transfer_config=KVTransferConfig(**transfer), **sizes)
        self._config = config = arguments.create_engine_config()
        config.parallel_config.rank = rank
        about, self._backend, self._page = config.model_config, backend, page
        self._layers = range(*about.get_layers_start_end_indices(config.parallel_config))
        heads = about.get_num_kv_heads(config.parallel_config)
        first_head = rank % tp * about.get_total_num_kv_heads() // tp
        self._heads = slice(first_head, first_head + heads)

        names = [f"model.layers.{layer}.self_attn.attn" for layer in self._layers]
        spec = kv.FullAttentionSpec(page, num_kv_heads=heads, head_size=about.get_head_size(), dtype=torch.float32)
        strides = kv.compute_layout_strides(spec, PAGES, len(names), kv.KVCacheLayout[layout])
        place = kv.KVCacheTensor(PAGES * len(names) * spec.page_size_bytes, names, *strides[:2])
        memory = torch.frombuffer(mmap.mmap(-1, place.size), dtype=torch.int8)
        if emulator:
            pretend_gpu(emulator, device=rank)
        self._caches = kv.create_kv_cache_views(memory, spec, PAGES, kv.KVCacheLayout[layout], place, piece)
        layer = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: backend))
        config.compilation_config.static_forward_context.update(dict.fromkeys(names, layer))
        cache_config = kv.KVCacheConfig(PAGES, [place], [kv.KVCacheGroupSpec(names, spec)])
        self._connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
        self._connector.register_kv_caches(dict(zip(names, self._caches, strict=True)))

    def _target(self, stages):
        """Other pipeline stages have the same format, with their own layers."""
        from helixkv._connector import Options
        from helixkv.vllm._model import namespace

        (form,) = self._connector.get_handshake_metadata().items
        stage = self._layers.start // len(self._layers)
        formats = [form if each == stage else dataclasses.replace(form, names=(str(each),)) for each in range(stages)]
        return namespace(self._config, Options(), formats)

    def share_of(self, kv):
        return kv[self._layers.start : self._layers.stop, self._heads]

    def _slots(self, cache, page_ids):
        """Indexes a cache as [token][head][K and V], as FlashAttention's own writes do."""
        slots = np.concatenate([np.arange(self._page) + page_id * self._page for page_id in page_ids])
        return slots // cache.shape[2], slice(None), slots % cache.shape[2]

    def fill(self, kv, page_ids):
        import torch
        from vllm.platforms import current_platform

        for cache, layer in zip(self._caches, self.share_of(kv), strict=True):
            cache[self._slots(cache, page_ids)] = torch.from_numpy(layer).permute(2, 0, 1, 3).flatten(2)
            if self._backend == "CPU_ATTN":
                current_platform.pack_kv_cache(cache, torch.tensor(page_ids))

    def contents(self, page_ids):
        layers = [cache[self._slots(cache, page_ids)].unflatten(2, (2, -1)) for cache in self._caches]
        return np.stack([layer.permute(1, 2, 0, 3).numpy() for layer in layers])

    def _step(self, plan, result):
        """Calls what vLLM's model runner does, until there is a result."""
        from helixkv.vllm._messages import Plan

        for _ in range(100_000):
            self._connector.bind_connector_metadata(plan)
            self._connector.start_load_kv(None)
            self._connector.wait_for_save()
            self._connector.clear_connector_metadata()
            if value := result():
                return value
            plan = Plan()
            time.sleep(0.002)
        raise TimeoutError

    def _transfer(self, tokens, page_ids):
        from helixkv import Chain
        from helixkv.vllm._messages import Save

        target = self._target(self._config.parallel_config.pipeline_parallel_size)
        return Save(target, Chain(target.space.name, tokens), {0: page_ids})

    def save(self, tokens, page_ids, write_id):
        from helixkv.vllm._messages import Plan

        plan = Plan(saves={write_id: self._transfer(tokens, page_ids)})
        assert self._step(plan, self._connector.build_connector_worker_meta).saves_done == {write_id: 1}

    def load(self, tokens, page_ids):
        """The pages that failed."""
        from helixkv.vllm._messages import Plan

        plan = Plan(loads={"request": self._transfer(tokens, page_ids)})
        assert self._step(plan, lambda: self._connector.get_transfer_results(set()).finished_recving) == {"request"}
        return self._connector.get_block_ids_with_load_errors()

    def stage_one_page_at_a_time(self):
        from helixkv import _connector

        _connector._STAGING_BYTES = 1

    def die_in_next_put(self):
        """When it has sent half of its slice of the first block."""
        from helixkv._transfer import Put
        from helixkv._wire import pb

        block_bytes = sum(cache[0].nbytes * 16 // cache.shape[2] for cache in self._caches)

        def run(put):
            def requests():
                yield put.request
                yield pb.PutRequest(data=put.data[: block_bytes // 2].tobytes())
                time.sleep(0.5)
                os.kill(os.getpid(), signal.SIGKILL)

            with put.channel.stream("Put", requests(), put.deadline) as responses:
                list(responses)

        Put.run = run
