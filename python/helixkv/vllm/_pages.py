"""Some of a worker's paged KV tensors, read and written in the store's order on whatever device they are."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._device import Paged, Plane, Tensors
from .._errors import InvalidError
from .._types import Chain, Part
from ._messages import Format


@dataclass(frozen=True)
class Share:
    """A rank's heads among those that are stored."""

    first_head: int
    heads: int
    all_heads: int
    is_writer: bool  # slices must not overlap, so of the ranks that have these heads only one is


def mark(device: Any) -> Any:
    """An event that follows all the work that this thread has launched so far."""
    event = torch.get_device_module(device).Event()
    event.record()
    return event


def _primes(number: int) -> list[int]:
    """Its factors, with the largest first."""
    factor = next((each for each in range(2, number + 1) if number % each == 0), 0)
    return [*_primes(number // factor), factor] if factor else []


def _as_strides(places: Any) -> tuple[list[int], list[int], int] | None:
    """The shape, strides and offset that give these places, [token][dim], if any do."""
    shape = [*_primes(places.shape[0]), *_primes(places.shape[1])]
    places, start = places.reshape(shape), int(places[0, 0])
    strides = [int(places.select(axis, 1).flatten()[0]) - start for axis in range(len(shape))]
    if min(strides) < 0 or start + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) != places.max():
        return None
    is_exact = torch.equal(torch.arange(int(places.max()) + 1).as_strided(shape, strides, start), places)
    return (shape, strides, start) if is_exact else None


def _joined(axes: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """The fewest of (count, stride) that give the same places."""
    joined: list[tuple[int, int]] = []
    for count, stride in axes:
        joined.append((count * joined.pop()[0] if joined and joined[-1][1] == count * stride else count, stride))
    return joined


class Pages:
    """Layers that are alike and have one table of pages. Each cache is [page][kernel block][head][token][value]."""

    def __init__(self, form: Format, caches: list[Any], share: Share, tokens: int, packing: Any) -> None:
        """`packing` says where in a head of a kernel block each value is, unless the strides do."""
        self.format, self.share, self.tokens, self._caches = form, share, tokens, caches
        self.device = caches[0].device
        self.count, self.address = len(caches[0]), caches[0].data_ptr()
        self.page_blocks = tokens // form.group.block_tokens  # of the store's
        self.bytes: int = len(caches) * caches[0][0].numel() * caches[0].element_size()
        self._places, self._origins = packing, None if packing is None else packing.argsort()
        # Strides move the values many times faster than an index of them does.
        self._planes: list[Any] = []
        _, pieces, _, piece_tokens, _ = caches[0].shape
        if packing is not None and pieces == 1 and all(cache[0, 0, 0].is_contiguous() for cache in caches):
            planes = [_as_strides(plane) for plane in packing.view(piece_tokens, 2, -1).unbind(1)]
            self._planes = planes if all(planes) else []

    @property
    def on_gpu(self) -> bool:
        return bool(self.device.type == "cuda")

    def _byte_strides(self) -> list[int]:
        return [stride * self._caches[0].element_size() for stride in self._caches[0].stride()]

    def tensors(self) -> Tensors | Paged:
        """The store's order as strides, if they can express it."""
        first, strides = self._caches[0], self._byte_strides()
        _, pieces, heads, tokens, width = first.shape
        _, piece_stride, head_stride, token_stride, value_bytes = strides
        alike = all((cache.shape, cache.stride()) == (first.shape, first.stride()) for cache in self._caches)
        block_tokens = self.format.group.block_tokens
        blocks_fit = block_tokens == self.tokens or tokens % block_tokens == 0
        if not (alike and blocks_fit and first.stride(4) == 1 and (self._places is None or self._planes)):
            raise InvalidError("the KV tensors' blocks do not lie at regular strides")
        size = value_bytes + sum((count - 1) * stride for count, stride in zip(first.shape, strides, strict=True))
        if self._planes:
            return Paged([self._plane(plane, size) for plane in range(2)], heads, self.page_blocks)
        if self.format.layout:
            run = width * value_bytes
            axes = [(heads, head_stride), (pieces, piece_stride), (tokens, token_stride)]
        else:
            run = width // 2 * value_bytes
            in_block = [(max(block_tokens // tokens, 1), piece_stride), (min(block_tokens, tokens), token_stride)]
            axes = [(heads, head_stride), (2, run), *in_block]
        return Tensors([cache.data_ptr() for cache in self._caches], size, axes, run)

    def _plane(self, number: int, size: int) -> Plane:
        """The K or the V of packed pages."""
        page_stride, _, head_stride, _, value_bytes = self._byte_strides()
        places = self._places.view(self.page_blocks, self.format.group.block_tokens, 2, -1)[:, :, number]
        starts, in_block = places[:, 0, 0], _as_strides(places[0])
        block_stride = int(starts[-1] - starts[0]) // max(self.page_blocks - 1, 1)
        shifts = torch.arange(self.page_blocks).view(-1, 1, 1) * block_stride
        if not in_block or not torch.equal(places, places[0] + shifts):
            raise InvalidError("the KV tensors' blocks are not packed alike")
        shape, strides, start = in_block
        *axes, (run, _) = _joined(
            [*zip(shape, (each * value_bytes for each in strides), strict=True), (value_bytes, 1)]
        )
        addresses = [cache.data_ptr() + start * value_bytes for cache in self._caches]
        strides_between = {"head_stride": head_stride, "page_stride": page_stride}
        return Plane(
            addresses, size - start * value_bytes, axes, run, **strides_between, block_stride=block_stride * value_bytes
        )

    def blocks(self, page_ids: list[int]) -> list[int]:
        """The store's blocks of these pages, as `tensors` has them named: by number, or by offset."""
        if self._planes:
            return [page_id * self.page_blocks + block for page_id in page_ids for block in range(self.page_blocks)]
        page_stride, piece_stride, _, token_stride, _ = self._byte_strides()
        places = (
            divmod(token, self._caches[0].shape[3]) for token in range(0, self.tokens, self.format.group.block_tokens)
        )
        in_page = [piece * piece_stride + token * token_stride for piece, token in places]
        return [page_id * page_stride + offset for page_id in page_ids for offset in in_page]

    def _blocks(self, rows: Any) -> Any:
        """Bytes, [page][...], as [layer][page][head][block][token][K, V][dim] or [layer][page][head][...]."""
        layers, heads, group = len(self._caches), self.share.heads, self.format.group
        if self.format.layout:
            return rows.view(len(rows), layers, heads, -1).transpose(0, 1)
        shape = (len(rows), -1, layers, heads, 2, group.block_tokens, group.head_dim)
        return rows.view(self._caches[0].dtype).view(shape).permute(2, 0, 3, 1, 5, 4, 6)

    def _packed_pairs(self, page_ids: list[int], rows: Any) -> Iterator[tuple[Any, Any]]:
        """The K, and the V, of each layer and page: in the cache, and in the rows."""
        for cache, blocks in zip(self._caches, self._blocks(rows), strict=True):
            for plane, (shape, strides, start) in enumerate(self._planes):
                outer, outer_strides = [len(cache), cache.shape[2]], [cache.stride(0), cache.stride(2)]
                packed = cache.as_strided(outer + shape, outer_strides + strides, cache.storage_offset() + start)
                plain = blocks.select(4, plane).view(*blocks.shape[:2], *shape)
                yield from zip((packed[page_id] for page_id in page_ids), plain, strict=True)

    def read(self, page_ids: list[int], out: Any) -> None:
        """Into a row of bytes for each page, on the same device."""
        if self._planes:
            for packed, plain in self._packed_pairs(page_ids, out):
                plain.copy_(packed)
            return
        index = torch.tensor(page_ids, device=self.device)
        for cache, blocks in zip(self._caches, self._blocks(out), strict=True):
            pages = cache.index_select(0, index)
            if self._places is not None:
                pages = pages.flatten(3).index_select(3, self._places)
            blocks.copy_(pages.transpose(1, 2).reshape(blocks.shape))

    def write(self, page_ids: list[int], rows: Any) -> None:
        if self._planes:
            for packed, plain in self._packed_pairs(page_ids, rows):
                packed.copy_(plain)
            return
        index = torch.tensor(page_ids, device=self.device)
        for cache, blocks in zip(self._caches, self._blocks(rows), strict=True):
            _, pieces, heads, tokens, width = cache.shape
            pages = blocks.reshape(len(rows), heads, pieces, tokens * width)
            if self._origins is not None:
                pages = pages.index_select(3, self._origins)
            cache[index] = pages.unflatten(3, (tokens, width)).transpose(1, 2)


@dataclass(frozen=True)
class Piece:
    """What one call moves."""

    pages: Pages
    chain: Chain
    part: Part
    page_ids: list[int]
    part_tokens: int  # from the part's first block to the chain's end

    def found(self, matched_tokens: int) -> int:
        """How many of its pages a get has brought. An earlier resume point of a window or a state is of no use."""
        if matched_tokens == self.part_tokens:
            return len(self.page_ids)
        return matched_tokens // self.pages.tokens if self.pages.format.group.kind == "full" else 0
