"""What vLLM carries between the scheduler's half of the connector and the workers'."""

import functools
import pickle
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._connector import Space
from .._types import Chain, Group
from ._compat import KVConnectorHandshakeMetadata, KVConnectorMetadata, KVConnectorWorkerMetadata


@dataclass(frozen=True)
class Format:
    """How some of a worker's layers are stored. Only workers know, since they choose the attention back end."""

    names: tuple[str, ...]
    cache_group: int  # vLLM's number
    group: Group  # with these layers, and the heads of all ranks
    layout: str  # empty for helixkv's own order; otherwise all that the bytes depend on
    is_whole_model: bool = False  # one for each of the worker's layers, all alike, so the namespace needs no groups


@dataclass
class Formats(KVConnectorHandshakeMetadata):
    items: list[Format]


@dataclass(frozen=True)
class Target:
    space: Space
    places: dict[str, tuple[int, int]]  # by a format's first name: its group in the namespace, and first layer there

    @functools.cached_property
    def pickled(self) -> bytes:
        return pickle.dumps((self.space, self.places))


@functools.lru_cache(1)
def _unpickle_target(pickled: bytes) -> Target:
    return Target(*pickle.loads(pickled))


@dataclass
class Transfer:
    """For some of vLLM's groups, the consecutive pages that end with the chain."""

    target: Target
    chain: Chain
    page_ids: dict[int, list[int]]
    epoch: int = 0  # in which its keys were made
    adapter: tuple[int, bytes] | None = None  # vLLM's number for it, and the digest of the files that the keys name
    is_possible: bool = True
    overlaps: bool = False  # the step that starts this load also computes from it


@dataclass
class Save(Transfer):
    """Its chain leaves out the tokens that the request's last save has brought the workers."""

    request_id: str = ""
    follows: int = 0  # that save's write id,
    sent_tokens: int = 0  # and how many of its tokens come first


@dataclass
class Plan(KVConnectorMetadata):
    loads: dict[str, Transfer] = field(default_factory=dict)  # by request id
    saves: dict[int, Save] = field(default_factory=dict)  # by write id
    awaits_saves: bool = False  # the step's answer must not leave before every save has ended
    has_work: bool = False  # it computes or loads; in any other step the weights may be asleep
    step: int = 0  # counts those that have work
    epoch: int = 0  # counts the times that the weights may have changed
    follows_reset: bool = False  # vLLM's own prefix cache has just been emptied, as it must be after any such change
    loads_early: bool = False  # an overlapping load need not wait for vLLM to prepare the step

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """As plain values, since each class costs the scheduler's thread more than all of its fields do."""
        loads = [_plain(key, each, protocol) for key, each in self.loads.items()] if self.loads else ()
        saves = [_plain(key, each, protocol) for key, each in self.saves.items()] if self.saves else ()
        return _unpickle_plan, (
            loads,
            saves,
            self.awaits_saves,
            self.has_work,
            self.step,
            self.epoch,
            self.follows_reset,
            self.loads_early,
        )


def _plain(key: object, transfer: Transfer, protocol: int) -> tuple[Any, ...]:
    target, chain, *rest = vars(transfer).values()
    tokens = pickle.PickleBuffer(chain.tokens) if protocol >= 5 else chain.tokens.tobytes()
    return key, target.pickled, tokens, chain.salt, chain.extras, rest


def _unpickle_plan(loads: list[Any], saves: list[Any], *rest: Any) -> Plan:
    def transfers(kind: type[Transfer], plain: list[Any]) -> Iterator[tuple[Any, Any]]:
        for key, pickled, tokens, salt, extras, others in plain:
            target = _unpickle_target(pickled)
            chain = Chain(target.space.name, np.frombuffer(tokens, np.uint32), salt=salt, extras=extras)
            yield key, kind(target, chain, *others)

    return Plan(dict(transfers(Transfer, loads)), dict(transfers(Save, saves)), *rest)


@dataclass
class Report(KVConnectorWorkerMetadata):
    """Which pages the workers still need, and whether their weights have changed."""

    saves_done: Counter[int]  # by write id: how many are done with its pages, whether or not they stored them
    lent: Counter[int]  # by page: how many have just found that a stalled server may yet touch it
    returned: Counter[int]  # and how many no longer fear that
    changed_at: int | None = None  # the step that was the first with new weights
    overlapped: int = 0  # how many had each layer of this step's overlapping load before the model read it

    def aggregate(self, other: "Report") -> "Report":
        steps = [step for step in (self.changed_at, other.changed_at) if step is not None]
        counts = self.saves_done + other.saves_done, self.lent + other.lent, self.returned + other.returned
        return Report(*counts, max(steps, default=None), self.overlapped + other.overlapped)
