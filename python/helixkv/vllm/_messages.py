"""What vLLM carries between the scheduler's half of the connector and the workers'."""

from collections import Counter
from dataclasses import dataclass, field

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


@dataclass
class Transfer:
    """For some of vLLM's groups, the consecutive pages that end with the chain."""

    target: Target
    chain: Chain
    page_ids: dict[int, list[int]]
    epoch: int = 0  # in which its keys were made
    adapter: tuple[int, bytes] | None = None  # vLLM's number for it, and the digest of the files that the keys name
    is_possible: bool = True


@dataclass
class Plan(KVConnectorMetadata):
    loads: dict[str, Transfer] = field(default_factory=dict)  # by request id
    saves: dict[int, Transfer] = field(default_factory=dict)  # by write id
    awaits_saves: bool = False  # the step's answer must not leave before every save has ended
    has_work: bool = False  # it computes or loads; in any other step the weights may be asleep
    step: int = 0  # counts those that have work
    epoch: int = 0  # counts the times that the weights may have changed
    follows_reset: bool = False  # vLLM's own prefix cache has just been emptied, as it must be after any such change


@dataclass
class Report(KVConnectorWorkerMetadata):
    """Which pages the workers still need, and whether their weights have changed."""

    saves_done: Counter[int]  # by write id: how many are done with its pages, whether or not they stored them
    lent: Counter[int]  # by page: how many have just found that a stalled server may yet touch it
    returned: Counter[int]  # and how many no longer fear that
    changed_at: int | None = None  # the step that was the first with new weights

    def aggregate(self, other: "Report") -> "Report":
        steps = [step for step in (self.changed_at, other.changed_at) if step is not None]
        counts = self.saves_done + other.saves_done, self.lent + other.lent, self.returned + other.returned
        return Report(*counts, max(steps, default=None))
