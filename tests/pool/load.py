"""Clients that keep a pool busy while it fails, and remember what it has promised them."""

import collections
import contextlib
import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator

import grpc
from pool.samples import Code, sample
from support.binary import PATIENCE_S, wait_until
from support.pool import Node, get_context, put_context

KEPT = range(4)  # contexts that nobody changes
# "Try again." Never NOT_FOUND or DATA_LOSS for a context that is there.
PASSING = {Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.RESOURCE_EXHAUSTED}
ABSENT = None
Sample = Callable[[int], tuple[list[int], bytes]]


def may_pass(error: grpc.RpcError) -> bool:
    """Also a put whose bytes were damaged on their way to every owner."""
    return error.code() in PASSING or (error.code() == Code.DATA_LOSS and "the network damaged" in error.details())


class Name:
    """One that a single client changes. A version is a seed."""

    def __init__(self, text: str, sample: Sample) -> None:
        self.text, self.sample = text, sample
        self.promised: int | None = ABSENT
        self.doubtful: set[int | None] = set()  # a change that failed may have been made
        self.history: list[int] = []

    def read(self, node: Node) -> int | None:
        try:
            found = get_context(node.client, self.text)
        except grpc.RpcError as error:
            if error.code() == Code.NOT_FOUND:
                return ABSENT
            raise
        for seed in reversed(self.history):
            if found == self.sample(seed):
                return seed
        raise AssertionError(f"{node.address} gave bytes that were never put as {self.text}")


class Worker(threading.Thread):
    def __init__(self, load: "Load", number: int) -> None:
        super().__init__(daemon=True)
        self.load, self.random, self.turn = load, random.Random(number), threading.Lock()
        self.names = [Name(f"worker{number}-{i}", load.sample) for i in range(2)]
        self.seeds = itertools.count(10**6 * (number + 1))
        self.cached = [next(self.seeds)]

    def run(self) -> None:
        steps = [self.put_named] * 3 + [self.get_named, self.get_kept, self.put_cache, self.get_cache] * 2
        while not self.load.ending.wait(self.load.pause_s):
            with self.turn:
                step, start = self.random.choice([*steps, self.delete_named]), time.monotonic()
                try:
                    step(self.random.choice(self.load.targets))
                    self.load.done[step.__name__] += 1
                except grpc.RpcError as error:
                    self.load.refused[step.__name__] += 1
                    if not may_pass(error):
                        self.load.faults.append(f"{step.__name__}: {error.code()}: {error.details()}")
                except Exception as error:
                    self.load.faults.append(f"{step.__name__}: {error!r}")
                self.load.longest_s = max(self.load.longest_s, time.monotonic() - start)

    @contextlib.contextmanager
    def change(self, version: int | None) -> Iterator[str]:
        name = self.random.choice(self.names)
        name.history += [version] * (version is not ABSENT)
        try:
            yield name.text
        except grpc.RpcError:
            name.doubtful.add(version)
            raise
        name.promised, name.doubtful = version, set()

    def put_named(self, node: Node) -> None:
        seed = next(self.seeds)
        with self.change(seed) as name:
            put_context(node.client, name, *self.load.sample(seed))

    def delete_named(self, node: Node) -> None:
        with self.change(ABSENT) as name:
            try:
                node.client.call("DeleteContext", name=name)
            except grpc.RpcError as error:
                if error.code() != Code.NOT_FOUND:
                    raise

    def get_named(self, node: Node) -> None:
        """Any version will do, as a node that has lost etcd gives the last one that it knows."""
        self.random.choice(self.names).read(node)

    def get_kept(self, node: Node) -> None:
        seed = self.random.choice(KEPT)
        assert self.load.holds(node, seed), f"wrong bytes from {node.address}"

    def put_cache(self, node: Node) -> None:
        self.cached.append(next(self.seeds))
        node.client.put(*self.load.sample(self.cached[-1]), durable=self.random.random() < 0.5)

    def get_cache(self, node: Node) -> None:
        node.client.exact_prefix(*self.load.sample(self.random.choice(self.cached[-4:])))


def patiently(call, *arguments):
    """With timeouts this short, a busy machine can make a healthy node look silent."""
    for _ in range(20):
        try:
            return call(*arguments)
        except grpc.RpcError as error:
            if not may_pass(error):
                raise
            time.sleep(0.25)
    return call(*arguments)


class Load:
    def __init__(self, nodes: list[Node], pause_s: float, sample: Sample = sample) -> None:
        self.sample = sample
        for seed in KEPT:
            patiently(put_context, nodes[0].client, f"c{seed}", *sample(seed))
        self.targets, self.pause_s = nodes, pause_s
        self.done, self.refused = collections.Counter(), collections.Counter()
        self.faults: list[str] = []
        self.longest_s = 0.0
        self.ending = threading.Event()
        self.workers = [Worker(self, number) for number in range(3)]

    def __enter__(self) -> "Load":
        for worker in self.workers:
            worker.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.ending.set()
        for worker in self.workers:
            worker.join()
        print(f"done: {dict(self.done)}\nrefused: {dict(self.refused)}\nthe longest call: {self.longest_s:.1f} s")
        assert not self.faults and self.longest_s < PATIENCE_S, self.faults

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with contextlib.ExitStack() as turns:
            for worker in self.workers:
                turns.enter_context(worker.turn)
            yield

    def await_more(self, step: str = "put_named", count: int = 2) -> None:
        goal = self.done[step] + count
        wait_until(lambda: self.faults or self.done[step] >= goal)
        assert not self.faults, self.faults

    def holds(self, node: Node, seed: int) -> bool:
        return get_context(node.client, f"c{seed}") == self.sample(seed)

    def check_kept(self, nodes: list[Node]) -> None:
        for node, seed in zip(itertools.cycle(nodes), KEPT):
            assert patiently(self.holds, node, seed)

    def check_all(self, nodes: list[Node]) -> None:
        """Through nodes that have etcd: every name is as its last acknowledged change left it."""
        with self.paused():
            self.check_kept(nodes)
            for node, name in zip(itertools.cycle(nodes), (name for each in self.workers for name in each.names)):
                wait_until(lambda node=node: node.status().etcd_reachable)
                assert patiently(name.read, node) in {name.promised, *name.doubtful}, f"{name.text} at {node.address}"
