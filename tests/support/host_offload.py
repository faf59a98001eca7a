"""Lets vLLM's own offloading run on a CPU, where it refuses to. Only the GPU's copy engine is replaced, by memmove.

Name a class of this module as `spec_name`, and the module as `spec_module_path`.
"""

import ctypes
from types import SimpleNamespace

import numpy as np
from vllm.platforms import current_platform
from vllm.v1.kv_offload import base, cpu
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec


class _Stream:
    """As vLLM 0.36 has them. Its copies are over when they have been submitted."""

    def submit(self, batch, count):
        for copy in zip(
            *(each[:count].tolist() for each in (batch.dst_ptrs, batch.src_ptrs, batch.sizes)), strict=True
        ):
            ctypes.memmove(*copy)

    def done(self):
        return True

    def __getattr__(self, name):
        return lambda *_: None


def _copy_engine(*, device_to_cpu, **_):
    from vllm.v1.kv_offload.cpu.engines.base import CopyBatch

    def new_batch(count):
        return CopyBatch(*(np.empty(count, kind) for kind in (np.uint64, np.uint64, np.int64)))

    return SimpleNamespace(device_to_cpu=device_to_cpu, new_stream=_Stream, new_batch=new_batch, close=lambda: None)


class _Handler:
    """In place of vLLM 0.32's, which has CUDA's streams built in. A chunk must be one block."""

    def __init__(self, gpu_tensors, cpu_tensors, blocks_per_chunk, layer_refs_per_group, gpu_to_cpu, **_):
        assert blocks_per_chunk == 1
        self._ends = (cpu_tensors, gpu_tensors) if gpu_to_cpu else (gpu_tensors, cpu_tensors)
        self._groups, self._is_store, self._finished = layer_refs_per_group, gpu_to_cpu, []

    def transfer_async(self, job_id, source, target):
        blocks = zip(target.block_ids.tolist(), source.block_ids.tolist(), strict=True)
        for layers, count in zip(self._groups, (source if self._is_store else target).group_sizes, strict=True):
            pairs = [next(blocks) for _ in range(count)]
            for layer in layers:
                tensors = [end[layer.tensor_idx] for end in self._ends]
                (to, to_stride), (start, stride) = ((each.data_ptr(), each.stride(0)) for each in tensors)
                for to_block, block in pairs:
                    ctypes.memmove(to + to_block * to_stride, start + block * stride, layer.page_size_bytes)
        self._finished.append(base.TransferResult(job_id=job_id, success=True))
        return True

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        pass

    def shutdown(self):
        self._ends = ()


class _OnHost:
    def get_worker(self, kv_caches):
        assert current_platform.is_cpu()
        if hasattr(cpu, "gpu_worker"):
            cpu.gpu_worker.SingleDirectionOffloadingHandler = _Handler
        else:
            type(self._runtime).create_copy_engine = staticmethod(_copy_engine)
        return self.create_worker(kv_caches)


class Offloading(_OnHost, CPUOffloadingSpec):
    pass


class Tiering(_OnHost, TieringOffloadingSpec):
    pass
