"""An engine's paged KV, in emulated GPU memory or in a memfd. NumPy's indexing says where each byte belongs."""

import ctypes
import mmap

import numpy as np
from helixkv import Client
from helixkv._device import DeviceBuffer, Paged, Plane, describe
from helixkv._shared import Buffer
from support.binary import PATIENCE_S, wait_until

_adopted = []  # the emulator never forgets memory, so that must stay mapped


def adopt(library, array, gpu):
    _adopted.append(array)
    ctypes.CDLL(library).hx_emulated_adopt(ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes), gpu)


def _plane(view):
    """Of [layer][page][block][head][...]."""
    axes = list(zip(view.shape, view.strides, strict=True))
    size = view.itemsize + sum((count - 1) * stride for count, stride in axes[1:])
    strides = dict(zip(("page_stride", "block_stride", "head_stride"), view.strides[1:], strict=False))
    return Plane([layer.ctypes.data for layer in view], size, axes[4:], view.itemsize, **strides)


class PagedEngine:
    """Each plane is (order, dtype): how it lies in memory, in the letters of layer, page, block, head, token and dim.

    With the emulator's `library` it is on that GPU.
    """

    def __init__(self, server, planes, sizes, library=None, gpu=0):
        shapes = [[sizes[axis] for axis in order] for order, _ in planes]
        lengths = [
            int(np.prod(shape)) * np.dtype(dtype).itemsize for shape, (_, dtype) in zip(shapes, planes, strict=True)
        ]
        shared = None if library else Buffer(sum(lengths))
        self.memory = np.frombuffer(mmap.mmap(-1, sum(lengths)) if library else shared, np.uint8)
        if library:
            adopt(library, self.memory, gpu)
        self.views, self.page_blocks = [], sizes["b"]
        for piece, shape, (order, dtype) in zip(
            np.split(self.memory, np.cumsum(lengths)[:-1]), shapes, planes, strict=True
        ):
            usual = "".join(axis for axis in "lpbhtd" if axis in order)
            self.views.append(np.einsum(f"{order}->{usual}", piece.view(dtype).reshape(shape)))
        self.described = describe(Paged([_plane(view) for view in self.views], sizes["h"], sizes["b"]), shared)
        self.client, self.shared = Client(server.address, timeout=PATIENCE_S, local=False), shared
        self.buffer = DeviceBuffer(self.client, self.described, shared)
        assert self.buffer.offer(), self.buffer.refusal
        if library:
            wait_until(lambda: self.stat("rpc_pinned_bytes"))

    def stat(self, name):
        return self.client.stats()[name]

    def rows(self, blocks):
        """As the store orders them: [block][layer][head][byte]."""
        pages, places = np.divmod(np.array(blocks, int), self.page_blocks)
        planes = [np.ascontiguousarray(view[:, pages, places].swapaxes(0, 1)) for view in self.views]
        return np.concatenate([plane.reshape(*plane.shape[:3], -1).view(np.uint8) for plane in planes], axis=3)

    def randomize(self, seed=0):
        """Every byte is odd, so none looks untouched."""
        self.memory[:] = np.frombuffer(np.random.default_rng(seed).bytes(self.memory.size), np.uint8) | 1

    def holds_only(self, blocks, rows):
        return np.array_equal(self.rows(blocks), rows) and np.count_nonzero(self.memory) == rows.size
