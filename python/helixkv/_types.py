"""Arguments and results. Later releases add fields, with defaults."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._errors import InvalidError

Dtype = Literal["fp16", "bf16", "fp32", "fp8"]
GroupDtype = Literal["fp16", "bf16", "fp32", "fp8", "bytes"]
GroupKind = Literal["full", "window", "state"]
Tier = Literal["disk", "dram", "device", "object"]
File = str | os.PathLike[str]
Bytes = NDArray[np.uint8]
# Any buffer or torch tensor. torch is optional, so no annotation may name it.
Memory = Any

_DEFAULT_BLOCK_TOKENS = 16


@dataclass(frozen=True, kw_only=True)
class Tls:
    """PEM files. Without `ca`, the server's certificate must come from a public authority."""

    ca: File | None = None
    cert: File | None = None
    key: File | None = None


@dataclass(frozen=True)
class Group:
    """Layers that share a kind of cache and a geometry; see docs/reference/groups.md."""

    kind: GroupKind
    _: KW_ONLY
    layers: int
    kv_heads: int
    head_dim: int  # the values in a key, or in one head's whole state
    dtype: GroupDtype
    block_tokens: int = 0  # 0 asks for the spec's
    value_dim: int = 0  # 0 asks for `head_dim`, in a group that has V
    latent_dim: int = 0  # MLA: one head, and no V
    keys_only: bool = False
    compress_ratio: int = 1  # tokens that share one entry
    window_tokens: int = 0
    chunked: bool = False  # the window starts at the last multiple of its size, and does not slide


def _filled(group: Group, number: int, block_tokens: int) -> Group:
    for name, choices in (("kind", get_args(GroupKind)), ("dtype", get_args(GroupDtype))):
        if (value := getattr(group, name)) not in choices:
            raise InvalidError(f"groups[{number}].{name} is {value!r}; give one of {', '.join(choices)}")
    for name, value in vars(group).items():
        least = int(name == "window_tokens" and group.kind == "window")
        if name not in ("kind", "dtype") and not (isinstance(value, int | np.integer) and least <= value < 1 << 32):
            raise InvalidError(f"groups[{number}].{name} is {value!r}; give a whole number, from {least} up")
    has_values = not (group.keys_only or group.latent_dim or group.kind == "state")
    return replace(
        group,
        block_tokens=group.block_tokens or block_tokens,
        value_dim=group.value_dim or group.head_dim * has_values,
        compress_ratio=group.compress_ratio or 1,
    )


@dataclass(frozen=True, kw_only=True)
class Spec:
    """One kind of KV. Equal specs share their blocks, whose bytes run [layer][kv head][K, V][token][dim].

    With `opaque_block_bytes` and no geometry, blocks are plain bytes, and chains name them by `keys`. With `groups`
    and no geometry, it is a model that mixes kinds of layer. `block_tokens` is then their default, and reads back as
    the step.
    """

    layers: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    dtype: Dtype | None = None
    block_tokens: int = 0  # 0 asks for 16
    fingerprint: bytes = b""  # of the model; if empty, the namespace shares with no other
    latent_dim: int = 0  # MLA: one plane in place of K and V
    opaque_block_bytes: int = 0
    groups: Sequence[Group] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", tuple(self.groups))

    @cached_property
    def layer_groups(self) -> tuple[Group, ...]:
        """The groups with every default filled in. A spec without groups has one full group."""
        block_tokens = self.block_tokens or _DEFAULT_BLOCK_TOKENS
        geometry = ("layers", "kv_heads", "head_dim", "dtype", "latent_dim")
        if self.groups and (given := [name for name in (*geometry, "opaque_block_bytes") if getattr(self, name)]):
            raise InvalidError(f"a spec with groups has no {given[0]} of its own; set the geometry in each group")
        if size := self.opaque_block_bytes:
            return (Group("full", layers=1, kv_heads=1, head_dim=size, dtype="bytes", block_tokens=1, keys_only=True),)
        groups = self.groups or [Group("full", **{name: getattr(self, name) for name in geometry})]
        return tuple(_filled(group, number, block_tokens) for number, group in enumerate(groups))

    @cached_property
    def step_tokens(self) -> int:
        """A model resumes only at multiples of this, which is the least that is whole blocks in every group."""
        return math.lcm(*(group.block_tokens for group in self.layer_groups))


@dataclass(frozen=True, kw_only=True)
class Namespace:
    name: str
    spec: Spec
    block_bytes: int  # with groups, what the full ones take for one step
    blocks: int  # cached now


@dataclass(frozen=True, eq=False)
class Chain:
    """The whole blocks of a token list. Leftover tokens are ignored."""

    namespace: str
    tokens: ArrayLike = field(default=(), repr=False)
    _: KW_ONLY
    salt: bytes | str = field(default=b"", repr=False)  # chains with different salts share no block
    extras: Mapping[int, bytes] = field(default_factory=dict, repr=False)  # by block: what else its KV depends on
    keys: Sequence[bytes] = field(default=(), repr=False)  # one a block, in an opaque namespace
    parent_key: bytes = field(default=b"", repr=False)
    context: str = ""  # set by `get_context`: a get then fails rather than come short


@dataclass(frozen=True)
class GroupPart:
    """Some of one group's bytes. Its layers and heads count within the group."""

    group: int
    _: KW_ONLY
    first_layer: int = 0
    layers: int = 0
    first_head: int = 0
    heads: int = 0
    first_token: int = 0  # leaves out this group's blocks before here too


@dataclass(frozen=True, kw_only=True)
class Part:
    """Some of a chain's bytes, in their usual order. A count of 0 is all from the first on.

    With layer groups the blocks here are steps, and `groups` chooses the layers and heads.
    """

    first_block: int = 0
    blocks: int = 0
    first_layer: int = 0
    layers: int = 0
    first_head: int = 0
    heads: int = 0
    groups: Sequence[GroupPart | int] = ()  # in rising order; a number is that group whole, and none is all of them

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", tuple(self.groups))

    @property
    def group_parts(self) -> list[GroupPart]:
        return [each if isinstance(each, GroupPart) else GroupPart(each) for each in self.groups]


@dataclass(frozen=True, kw_only=True)
class Match:
    """A cached prefix, and the same tokens by the fastest tier that holds them."""

    tokens: int
    device_tokens: int
    dram_tokens: int
    disk_tokens: int
    pool_tokens: int = 0  # those that are elsewhere in the server's pool
    object_tokens: int = 0  # those that only the server's bucket has
    full_tokens: int = 0  # how far the full groups alone reach, which is never short of the match

    def __post_init__(self) -> None:
        object.__setattr__(self, "full_tokens", max(self.full_tokens, self.tokens))


@dataclass(frozen=True, kw_only=True)
class Stored:
    tokens: int  # the chain's cached prefix now; short of the chain where the budgets are
    new_tokens: int
    local: bool  # the bytes went through shared memory


@dataclass(frozen=True, kw_only=True)
class Context:
    """A token list whose blocks are durable and never evicted. Times are Unix seconds."""

    name: str
    namespace: str
    tokens: int
    size_bytes: int
    pin: Tier
    created: float
    expires: float | None
