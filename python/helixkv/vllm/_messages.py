"""What vLLM carries between the scheduler's half of the connector and the workers'."""

from collections import Counter
from dataclasses import dataclass, field

from .._connector import Space
from .._types import Chain, Spec
from ._compat import KVConnectorHandshakeMetadata, KVConnectorMetadata, KVConnectorWorkerMetadata


@dataclass
class Format(KVConnectorHandshakeMetadata):
    """How a worker's KV is stored. Only workers know, since they choose the attention back end."""

    spec: Spec  # all but the fingerprint
    layout: str  # empty for helixkv's own order; otherwise all that the bytes depend on


@dataclass
class Transfer:
    """Consecutive pages, as vLLM's blocks are called here, to tell them from the store's. They end with the chain."""

    space: Space
    chain: Chain
    first_page: int
    page_ids: list[int]
    epoch: int = 0  # in which its keys were made
    adapter: tuple[int, bytes] | None = None  # vLLM's number for it, and the digest of the files that the keys name


@dataclass
class Plan(KVConnectorMetadata):
    loads: dict[str, Transfer] = field(default_factory=dict)  # by request id
    saves: dict[int, Transfer] = field(default_factory=dict)  # by write id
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
