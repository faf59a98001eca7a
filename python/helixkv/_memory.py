"""The bytes of a caller's arrays, tensors and buffers."""

import numpy as np

from ._errors import InvalidError
from ._types import Bytes, Memory


def bytes_of(memory: Memory, writable: bool, in_place: bool = False) -> Bytes:
    """A flat view. Memory that is only read may be copied to get one, unless it must stay `in_place`."""
    if hasattr(memory, "data_ptr"):
        import torch

        if (writable or in_place) and not (memory.is_cpu and memory.is_contiguous()):
            raise InvalidError("the tensor must be contiguous and in host memory; use Client.empty, and copy it")
        memory = memory.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    elif not isinstance(memory, np.ndarray):
        try:
            memory = np.asarray(memoryview(memory))
        except TypeError:
            raise InvalidError(f"a {type(memory).__name__} holds no bytes; give an array, a tensor or bytes") from None
    if memory.dtype.hasobject or memory.dtype.byteorder == ">":
        raise InvalidError(f"an array of {memory.dtype} holds no little-endian values; convert it")
    if writable and not (memory.flags.c_contiguous and memory.flags.writeable):
        raise InvalidError("out must be contiguous and writable")
    if in_place and not memory.flags.c_contiguous:
        raise InvalidError("the memory must be contiguous")
    return np.ascontiguousarray(memory).reshape(-1).view(np.uint8)
