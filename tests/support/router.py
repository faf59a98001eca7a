"""A strict reader of KV events that shares no code with helixkv. As the routers do, it knows a block by its tokens."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import msgpack
import zmq
from support.binary import PATIENCE_S

Prefix = tuple[int, ...]
MEDIUMS = ["GPU", "CPU", "DISK"]


class View:
    """Fails on any event that does not follow from those before it."""

    def __init__(self) -> None:
        self.blocks: dict[int, tuple[int | None, Prefix, set[str]]] = {}  # parent, tokens and mediums, by hash
        self.children: dict[int | None, dict[Prefix, int]] = {}
        self.sequence = -1
        self.clears = 0

    def apply(self, sequence_frame: bytes, payload: bytes) -> None:
        sequence = int.from_bytes(sequence_frame, "big")
        when, events, rank = msgpack.unpackb(payload)
        assert len(sequence_frame) == 8 and (sequence > self.sequence or events[0] == ["AllBlocksCleared"])
        assert isinstance(when, float) and abs(when - time.time()) < 3600 and rank is None
        follows, self.sequence = sequence == self.sequence + 1, sequence
        for kind, *fields in events:
            if kind == "AllBlocksCleared":
                assert not fields
                self.blocks, self.children, self.clears, follows = {}, {}, self.clears + 1, True
            elif follows and self.clears:
                {"BlockStored": self.store, "BlockRemoved": self.remove}[kind](*fields)
        if not follows:  # after a gap, only a snapshot will do
            self.blocks, self.children, self.clears = {}, {}, 0

    def store(
        self, hashes: list[int], parent: int | None, tokens: list[int], size: int, lora: None, medium: str
    ) -> None:
        assert len(tokens) == size * len(hashes) and lora is None and medium in MEDIUMS
        for i, block in enumerate(hashes):
            own = tuple(tokens[i * size : (i + 1) * size])
            assert parent is None or parent in self.blocks
            known = self.blocks.setdefault(block, (parent, own, set()))
            assert known[:2] == (parent, own) and medium not in known[2]
            assert self.children.setdefault(parent, {}).setdefault(own, block) == block
            known[2].add(medium)
            parent = block

    def remove(self, hashes: list[int], medium: str) -> None:
        for block in hashes:
            parent, own, mediums = self.blocks[block]
            mediums.remove(medium)
            if not mediums:
                assert not self.children.pop(block, None)
                del self.blocks[block], self.children[parent][own]

    def match(self, tokens: list[int], size: int) -> list[int]:
        found: list[int] = []
        for start in range(0, len(tokens), size):
            block = self.children.get(found[-1] if found else None, {}).get(tuple(tokens[start : start + size]))
            if block is None:
                break
            found.append(block)
        return found

    def agrees(self, lookup: Callable[[list[int]], Any], contexts: Iterable[list[int]], size: int = 16) -> bool:
        """Whether it has what Lookup finds of these, in the same tiers, and nothing else."""
        seen: set[int] = set()
        for tokens in contexts:
            found, truth = self.match(tokens, size), lookup(tokens)
            fastest = [min(self.blocks[block][2], key=MEDIUMS.index) for block in found]
            tiers = [truth.device_tokens, truth.dram_tokens, truth.disk_tokens]
            if [size * fastest.count(medium) for medium in MEDIUMS] != tiers:
                return False
            seen.update(found)
        return self.clears > 0 and seen == self.blocks.keys()


class Router(View):
    """Subscribes to one item of `serve`'s "events"; or without one, listens at `address`."""

    def __init__(self, place: dict[str, str] | None = None, **options: int) -> None:
        super().__init__()
        self.socket = zmq.Context.instance().socket(zmq.SUB)
        for name, value in {"linger": 0, **options}.items():
            setattr(self.socket, name, value)
        self.socket.subscribe(b"kv@")
        self.topics: set[bytes] = set()
        if place:
            self.socket.connect("tcp://" + place["listen"])
        else:
            self.address = f"127.0.0.1:{self.socket.bind_to_random_port('tcp://127.0.0.1')}"

    def read_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline, "the events never came to agree"
            while self.socket.poll(30):
                topic, sequence, payload = self.socket.recv_multipart()
                self.topics.add(topic)
                self.apply(sequence, payload)

    def follow(self, lookup: Callable[[list[int]], Any], contexts: list[list[int]], size: int = 16) -> None:
        self.read_until(lambda: self.agrees(lookup, contexts, size))


def replay(place: dict[str, str], start: int, first: Iterable[list[bytes]] = ()) -> list[list[bytes]]:
    """The sequence frames and payloads from `start` on. `first` are other requests to send before."""
    with zmq.Context.instance().socket(zmq.DEALER) as dealer:
        dealer.rcvtimeo, dealer.linger = PATIENCE_S * 1000, 0
        dealer.connect("tcp://" + place["replay"])
        for request in [*first, [b"", start.to_bytes(8, "big")]]:
            dealer.send_multipart(request)
        answers = list(iter(dealer.recv_multipart, [b"", b"", b"\xff" * 8, b""]))
    # llm-d discards a replay that lacks the topic or skips a number.
    heads = [[b"", place["topic"].encode(), (start + i).to_bytes(8, "big")] for i in range(len(answers))]
    assert [frames[:3] for frames in answers] == heads
    return [frames[2:] for frames in answers]
