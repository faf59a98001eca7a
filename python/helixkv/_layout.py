"""Which blocks a position needs, and where they lie in a transfer's bytes; see docs/reference/groups.md."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ._errors import InvalidError
from ._memory import bytes_of
from ._types import Bytes, Group, GroupPart, Memory, Part, Spec

# NumPy has neither bf16 nor fp8, so it gets their bits.
_NUMPY = {"fp16": "<f2", "bf16": "<u2", "fp32": "<f4", "fp8": "u1", "bytes": "u1"}
_TORCH = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp8": "float8_e4m3fn", "bytes": "uint8"}
_VALUE_BYTES = {name: np.dtype(code).itemsize for name, code in _NUMPY.items()}
_SCALE_BYTES = 4


def _entries(group: Group) -> int:
    return 1 if group.kind == "state" else group.block_tokens // group.compress_ratio


def _head_bytes(group: Group) -> int:
    scale_bytes = _SCALE_BYTES * (2 if group.value_dim else 1) if group.dtype == "fp8" else 0
    return _entries(group) * (_VALUE_BYTES[group.dtype] * (group.head_dim + group.value_dim) + scale_bytes)


def _reach(group: Group, tokens: int) -> int:
    """How many tokens before a position the group needs."""
    if group.kind == "window":
        return tokens % group.window_tokens if group.chunked else group.window_tokens
    return tokens if group.kind == "full" else group.block_tokens


def _range(what: str, number: int, first: int, count: int, total: int) -> range:
    if not (0 <= first < total and 0 <= count <= total - first):
        raise InvalidError(f"the part goes past group {number}'s {total} {what}, which count from 0")
    return range(first, first + count if count else total)


def _selected(spec: Spec, part: Part) -> list[GroupPart]:
    count, sliced = len(spec.layer_groups), part.first_layer or part.layers or part.first_head or part.heads
    if sliced and (part.groups or count > 1):
        raise InvalidError("the namespace has layer groups; choose layers and heads in the part's groups")
    chosen = part.group_parts or [
        GroupPart(
            number, first_layer=part.first_layer, layers=part.layers, first_head=part.first_head, heads=part.heads
        )
        for number in range(count)
    ]
    numbers = [each.group for each in chosen]
    if numbers != sorted(set(numbers)) or numbers[0] < 0 or numbers[-1] >= count:
        raise InvalidError(f"the part names the groups {numbers}; give some of 0 to {count - 1}, in rising order")
    return chosen


@dataclass(frozen=True, slots=True)
class GroupLayout:
    """One group's share of a transfer. Its bytes run [block][layer][head]."""

    group: Group = field(repr=False)  # with every default filled in
    blocks: range  # in the group's own blocks, from the chain's start
    layers: range  # within the group
    heads: range
    offset: int  # in the transfer's bytes
    head_bytes: int  # of one head in one layer of one block

    @property
    def tokens(self) -> range:
        """Those that the blocks cover. A snapshot is the state after the last of them."""
        return range(self.blocks.start * self.group.block_tokens, self.blocks.stop * self.group.block_tokens)

    @property
    def block_bytes(self) -> int:
        return len(self.layers) * len(self.heads) * self.head_bytes

    @property
    def size_bytes(self) -> int:
        return len(self.blocks) * self.block_bytes


@dataclass(frozen=True, slots=True, eq=False)
class GroupView:
    """One group's blocks, as arrays that share the transfer's memory. What the group lacks is None.

    NumPy has neither bf16 nor fp8, so those come as uint16 and uint8. After `torch()`, each has its true dtype.
    """

    layout: GroupLayout
    data: Bytes = field(repr=False)  # all of its bytes, flat
    as_tensors: bool = False

    def torch(self) -> "GroupView":
        return replace(self, as_tensors=True)

    def _array(self, start: int, dtype: str, *inner: int) -> Any:
        layout, size = self.layout, _VALUE_BYTES[dtype]
        shape = (len(layout.blocks), len(layout.layers), len(layout.heads), *inner)
        strides = [layout.block_bytes, len(layout.heads) * layout.head_bytes, layout.head_bytes]
        strides += [size * width for width in inner[1:]] + [size]
        array: Any = np.ndarray(shape, _NUMPY[dtype], self.data, start if layout.blocks else 0, strides)
        if not self.as_tensors:
            return array
        import torch

        bits = array.view("<i2") if dtype == "bf16" else array  # older releases of torch have no uint16
        return torch.from_numpy(bits).view(getattr(torch, _TORCH[dtype]))

    def _scales(self, plane: int) -> Any:
        group = self.layout.group
        if group.dtype != "fp8" or (plane and not group.value_dim):
            return None
        entries = _entries(group)
        return self._array(entries * (group.head_dim + group.value_dim + plane * _SCALE_BYTES), "fp32", entries)

    @property
    def keys(self) -> Any:
        """[block, layer, head, entry, dim], where an entry is a token unless it is compressed. For MLA, the latents."""
        group = self.layout.group
        return None if group.kind == "state" else self._array(0, group.dtype, _entries(group), group.head_dim)

    @property
    def values(self) -> Any:
        """[block, layer, head, entry, dim]"""
        group = self.layout.group
        start = _entries(group) * group.head_dim * _VALUE_BYTES[group.dtype]
        return self._array(start, group.dtype, _entries(group), group.value_dim) if group.value_dim else None

    @property
    def states(self) -> Any:
        """[block, layer, head, dim], with at most one block."""
        group = self.layout.group
        return self._array(0, group.dtype, group.head_dim) if group.kind == "state" else None

    @property
    def key_scales(self) -> Any:
        """In fp8, [block, layer, head, entry], of the keys or the states."""
        return self._scales(0)

    @property
    def value_scales(self) -> Any:
        return self._scales(1)


class Layout:
    """The bytes that it takes to resume after `tokens`, or a part of them. A spec without groups is one full group.

    A put of that many tokens takes exactly `size_bytes`. A get may match fewer tokens, and needs at most `max_bytes`.
    """

    __slots__ = ("groups", "max_bytes", "size_bytes", "tokens")

    def __init__(self, spec: Spec, tokens: int, part: Part | None = None) -> None:
        part, step = part or Part(), spec.step_tokens
        if min(tokens, part.first_block, part.blocks) < 0:
            raise InvalidError("tokens, first_block and blocks must not be negative")
        first = min(part.first_block, tokens // step)
        self.tokens = min(tokens // step, first + (part.blocks or tokens)) * step  # the position, from the start
        self.groups: dict[int, GroupLayout] = {}  # by number, in the order of their bytes
        self.size_bytes = self.max_bytes = 0
        for chosen in _selected(spec, part):
            self._add(spec.layer_groups[chosen.group], chosen, first * step)

    def _add(self, group: Group, chosen: GroupPart, first_token: int) -> None:
        number, block_tokens = chosen.group, group.block_tokens
        if chosen.first_token % block_tokens:
            raise InvalidError(
                f"first_token in group {number} must be a multiple of its block of {block_tokens} tokens"
            )
        end = self.tokens // block_tokens
        available = max(end - max(first_token, chosen.first_token) // block_tokens, 0)
        count = min(-(-_reach(group, self.tokens) // block_tokens), available)
        self.groups[number] = own = GroupLayout(
            group,
            range(end - count, end),
            _range("layers", number, chosen.first_layer, chosen.layers, group.layers),
            _range("KV heads", number, chosen.first_head, chosen.heads, group.kv_heads),
            self.size_bytes,
            _head_bytes(group),
        )
        # A chunked window is the only kind that can need more at an earlier position.
        most = min(-(-group.window_tokens // block_tokens), available) if group.chunked else count
        self.size_bytes += count * own.block_bytes
        self.max_bytes += most * own.block_bytes

    def views(self, memory: Memory) -> dict[int, GroupView]:
        """Each group's blocks at the start of `memory`, to read them or to fill them for a put."""
        data = bytes_of(memory, writable=False, in_place=True)
        if data.size < self.size_bytes:
            raise InvalidError(f"these blocks need {self.size_bytes} bytes, but the memory has {data.size}")
        return {n: GroupView(own, data[own.offset : own.offset + own.size_bytes]) for n, own in self.groups.items()}

    def __repr__(self) -> str:
        return f"Layout(tokens={self.tokens}, size_bytes={self.size_bytes}, groups={self.groups})"


@dataclass(frozen=True, kw_only=True, eq=False)
class Fetched:
    tokens: int  # counted from the part's first block
    data: Bytes = field(repr=False)  # exactly their blocks; a view of `out`, if that was given
    spec: Spec
    local: bool
    part: Part = field(default=Part(), repr=False)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.spec, self.part.first_block * self.spec.step_tokens + self.tokens, self.part)

    @cached_property
    def groups(self) -> dict[int, GroupView]:
        """`data`, by the number of the group."""
        return self.layout.views(self.data)
