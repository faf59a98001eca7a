"""Which layer group each of a cache's tensors is stored in, and the copies to and from a transfer's bytes."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .._errors import InvalidError
from .._layout import GroupView
from .._types import Dtype, Group, GroupDtype, Spec
from ._layers import STATES, Place, Tensors

TORCH_DTYPES: dict[Dtype | None, Any] = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
BLOCK_TOKENS = 16
_MAX_BLOCK_BYTES, _MAX_GROUPS, _MAX_LAYERS = 64 << 20, 32, 1024


def dtype_name(dtype: Any) -> Dtype | None:
    return next((name for name, kind in TORCH_DTYPES.items() if kind == dtype), None)


def _one_layer(place: Place, tensors: tuple[Any, ...], kv_dtypes: Mapping[Any, Dtype]) -> Group:
    first = tensors[0]
    if place.name in STATES:  # never rounded, as the error would grow with every token
        stored: GroupDtype = dtype_name(first.dtype) or "bytes"
        size = first.nbytes if stored == "bytes" else first.numel()
        return Group("state", layers=1, kv_heads=1, head_dim=size, dtype=stored)
    dtype = kv_dtypes.get(first.dtype) or dtype_name(first.dtype)
    if dtype is None or any(each.ndim != 4 or each.shape[:3] != first.shape[:3] for each in tensors):
        shapes = [list(each.shape) for each in tensors]
        raise InvalidError(f"helixkv cannot store layer {place.layer}, whose cache holds {shapes} of {first.dtype}")
    value_dim = tensors[1].shape[3] if len(tensors) > 1 else 0
    return Group(
        "window" if place.name == "window" else "full",
        layers=1,
        kv_heads=first.shape[1],
        head_dim=first.shape[3],
        dtype=dtype,
        value_dim=value_dim,
        keys_only=not value_dim,
    )


def _layers_in_a_block(group: Group) -> int:
    entries = 1 if group.kind == "state" else group.block_tokens // group.compress_ratio
    value_bytes = {"bytes": 1, "fp32": 4}.get(group.dtype, 2)
    return _MAX_BLOCK_BYTES // (group.kv_heads * entries * (group.head_dim + group.value_dim) * value_bytes)


def _entries(blocks: Any, tensor: Any) -> Any:
    """A cache's [1, head, entry, dim], seen as the store's [block, head, entry, dim]."""
    return tensor[0].unflatten(1, (blocks.shape[0], blocks.shape[2])).transpose(0, 1)


def _empty_like(likes: list[Any], entries: int) -> Iterator[Any]:
    """Those on the CPU share one array: NumPy asks for huge pages, and faults on small ones cost more than the copy."""
    shapes = [(1, like.shape[1], entries, like.shape[3]) for like in likes]
    sizes = [math.prod(shape) * like.element_size() * like.is_cpu for like, shape in zip(likes, shapes, strict=True)]
    memory, start = np.empty(sum(sizes), np.uint8), 0
    for like, shape, size in zip(likes, shapes, sizes, strict=True):
        if size and not start % like.element_size():
            yield torch.from_numpy(memory[start : start + size]).view(like.dtype).view(shape)
        else:
            yield like.new_empty(shape)
        start += size


def _planes(view: GroupView) -> list[Any]:
    view, latent = view.torch(), view.layout.group.latent_dim
    if latent:
        return [view.keys[..., :latent], view.keys[..., latent:]]
    return [each for each in (view.keys, view.values, view.states) if each is not None]


@dataclasses.dataclass(frozen=True)
class Format:
    spec: Spec
    places: list[list[Place]]  # of each group's layers

    @classmethod
    def of_groups(
        cls, sample: Tensors, details: Mapping[Place, Mapping[str, Any]], kv_dtypes: Mapping[Any, Dtype]
    ) -> "Format":
        """`details` are the fields of a place's group that its tensors do not show."""
        step = math.lcm(BLOCK_TOKENS, *(each.get("compress_ratio", 1) for each in details.values()))
        alike: dict[Group, list[Place]] = {}
        for place, tensors in sample.items():
            group = _one_layer(place, tensors, kv_dtypes)
            alike.setdefault(dataclasses.replace(group, block_tokens=step, **details.get(place, {})), []).append(place)
        groups, places = [], []
        for group in sorted(alike, key=lambda group: group.kind != "full"):
            if not (most := min(_layers_in_a_block(group), _MAX_LAYERS)):
                raise InvalidError(f"one block of layer {alike[group][0].layer} has over the 64 MiB that helixkv takes")
            for first in range(0, len(alike[group]), most):
                places.append(alike[group][first : first + most])
                groups.append(dataclasses.replace(group, layers=len(places[-1])))
        if not 0 < len(groups) <= _MAX_GROUPS:
            raise InvalidError(f"this model's cache needs {len(groups)} layer groups; helixkv takes 1 to {_MAX_GROUPS}")
        return cls(Spec(groups=groups, block_tokens=step), places)

    def groups_of(self, kind: str) -> dict[Place, Group]:
        pairs = zip(self.spec.layer_groups, self.places, strict=True)
        return {place: group for group, places in pairs if group.kind == kind for place in places}

    @property
    def needs_points(self) -> bool:
        """Whether a cache forgets what it takes to resume at an earlier position."""
        return any(group.kind != "full" for group in self.spec.layer_groups)

    def check_shapes(self, tensors: Tensors, sample: Tensors) -> None:
        if odd := tensors.keys() ^ sample.keys():
            place = next(iter(odd))
            raise InvalidError(f"the cache is empty or another model's: layer {place.layer} differs in {place.name}")
        for place, own in tensors.items():
            free = {"conv_states": -1}.get(place.name, None if place.name in STATES else 2)
            for tensor, like in zip(own, sample[place], strict=True):
                wanted = list(like.shape)
                if free is not None and tensor.ndim == like.ndim:
                    wanted[free] = tensor.shape[free]
                if list(tensor.shape) != wanted:
                    raise InvalidError(f"the cache holds {list(tensor.shape)}, not one sequence as {wanted}")

    def pack(self, views: Mapping[int, GroupView], tensors: Tensors) -> None:
        """A window's tensors end where its blocks do, and a full group's start at the first token."""
        for number, view in views.items():
            group, tokens, planes = view.layout.group, view.layout.tokens, _planes(view)
            for slot, place in enumerate(self.places[number] if tokens else ()):
                for plane, tensor in zip(planes, tensors[place], strict=False):
                    blocks, tensor = plane[:, slot], tensor.detach()
                    if group.kind == "state":
                        flat = tensor.reshape(-1)
                        blocks.copy_(flat.view(torch.uint8) if group.dtype == "bytes" else flat)
                        continue
                    end = tensor.shape[2] if group.kind == "window" else tokens.stop // group.compress_ratio
                    tensor = tensor[:, :, end - len(tokens) // group.compress_ratio : end]
                    if blocks.dtype == torch.float16 != tensor.dtype:  # saturates, as the engine does
                        tensor = tensor.float().clamp(-torch.finfo(blocks.dtype).max, torch.finfo(blocks.dtype).max)
                    blocks.copy_(_entries(blocks, tensor))

    def unpack(self, views: Mapping[int, GroupView], sample: Tensors) -> Tensors:
        """New tensors, with the sample's dtypes and devices."""
        tensors: Tensors = {}
        for number, view in views.items():
            group, planes = view.layout.group, _planes(view)
            likes = [like for place in self.places[number] for like in sample[place]]
            new = _empty_like(likes, len(view.layout.tokens) // group.compress_ratio)
            for slot, place in enumerate(self.places[number]):
                if group.kind == "state":
                    like, flat = sample[place][0], planes[0][0, slot, 0].clone()
                    tensors[place] = (
                        (flat.view(like.dtype) if group.dtype == "bytes" else flat).view_as(like).to(like),
                    )
                    continue
                tensors[place] = tuple(next(new) for _ in sample[place])
                for plane, tensor in zip(planes, tensors[place], strict=False):
                    _entries(plane[:, slot], tensor).copy_(plane[:, slot])
        return tensors
