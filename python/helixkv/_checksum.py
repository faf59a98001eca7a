"""Checksums of torch tensors, taken on their own device at the speed of its memory."""

import hashlib
import math
from collections.abc import Iterable
from typing import Any

import torch

from ._errors import InvalidError

_WORD_BYTES = 8


def _order(tensor: Any) -> list[int]:
    """Its dimensions as they lie in memory, so that a transposed weight need not be copied."""
    order = list(range(tensor.ndim))
    return order if tensor.is_contiguous() else sorted(order, key=tensor.stride, reverse=True)


def _sums(tensor: Any) -> list[Any]:
    """Lays the bytes out as a square of 64-bit words, and sums each row and each column.

    A change goes unseen only if it cancels out in both, which takes the four corners of a rectangle.
    """
    if hasattr(tensor, "__tensor_flatten__"):  # a quantised tensor that wraps plain ones
        return [sums for name in tensor.__tensor_flatten__()[0] for sums in _sums(getattr(tensor, name))]
    if tensor.is_meta:
        raise InvalidError("some of its weights are not in memory")
    tensor = tensor.detach().as_subclass(torch.Tensor)
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    data = tensor.permute(_order(tensor)).contiguous().view(-1)
    if not data.numel():
        return []
    data = data.as_strided(data.shape, (1,)).view(torch.uint8)  # a single value may have any stride
    if data.storage_offset() % _WORD_BYTES:
        data = data.clone()
    words = len(data) // _WORD_BYTES
    width = math.isqrt(words) | 1  # odd, so that these rows do not line up with the tensor's own
    end = words // width * width * _WORD_BYTES
    if not end:
        return [data]
    square = data[:end].view(torch.int64).view(-1, width)
    return [square.sum(0).view(torch.uint8), square.sum(1).view(torch.uint8), data[end:]]


def checksums(tensors: Iterable[Any]) -> list[bytes]:
    """Of each one's dtype, shape, order and values. It waits for a device only when all the work has been launched."""
    launched = [(f"{tensor.dtype} {list(tensor.shape)} {_order(tensor)}", _sums(tensor)) for tensor in tensors]
    return [
        hashlib.sha256(kind.encode() + (torch.cat(sums).cpu().numpy().tobytes() if sums else b"")).digest()
        for kind, sums in launched
    ]
