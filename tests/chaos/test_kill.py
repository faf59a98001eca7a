"""kill -9 at random moments under concurrent load, round after round on one data directory."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from support.binary import Binary, wait_until
from support.grpc_client import KIB, Client, context

BLOCK_BYTES = 12 * KIB
seeds = itertools.count(1)


def context_of(seed: int) -> tuple[list[int], bytes]:
    return context(1 + seed % 24, BLOCK_BYTES, seed)


def blocks_found(client: Client, seed: int) -> int:
    return client.exact_prefix(*context_of(seed))


def is_whole(client: Client, seed: int) -> bool:
    return blocks_found(client, seed) == 1 + seed % 24


class Worker:
    """Takes steps until its server dies, and after the restart checks what it had been told."""

    steps = 0

    def step(self, client: Client) -> None:
        raise NotImplementedError

    def audit(self, client: Client) -> None:
        raise NotImplementedError

    def work(self, address: str) -> None:
        client = Client(address, [("grpc.use_local_subchannel_pool", 1)])
        with client.channel:
            try:
                while True:
                    self.step(client)
                    self.steps += 1
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.UNAVAILABLE, error


class Replacer(Worker):
    """Puts a context, and deletes the ones before."""

    def __init__(self, durable: bool) -> None:
        self.durable = durable
        self.kept: int | None = None
        self.unsure: list[int] = []
        self.deleted: list[int] = []

    def step(self, client: Client) -> None:
        self.unsure.append(next(seeds))
        client.put(*context_of(self.unsure[-1]), durable=self.durable)
        if self.durable:
            self.kept, self.unsure[-1] = self.unsure[-1], self.kept or next(seeds)
        assert is_whole(client, self.kept if self.durable else self.unsure[-1])
        while len(self.unsure) > 1 - self.durable:
            client.call("Delete", chain=client.chain(context_of(self.unsure[0])[0]))
            self.deleted.append(self.unsure.pop(0))

    def audit(self, client: Client) -> None:
        assert self.kept is None or is_whole(client, self.kept), "a durable put is lost"
        assert not any(blocks_found(client, seed) for seed in self.deleted[-10:] + self.deleted[:2]), (
            "a delete is undone"
        )
        for seed in self.unsure:
            blocks_found(client, seed)


class Renamer(Worker):
    """Gives one name to one context after another."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.may_be: list[int | None] = [None]

    def step(self, client: Client) -> None:
        seed = next(seeds)
        self.may_be.append(seed)
        requests = list(client.put_requests(*context_of(seed)))
        requests[0].context.name = self.name
        client.stub.Put(iter(requests))
        self.may_be = [seed]

    def audit(self, client: Client) -> None:
        seed = None
        if self.name in [each.name for each in client.call("ListContexts").contexts]:
            tokens = [token for part in client.call("GetContext", name=self.name) for token in part.chain.token_ids]
            (seed,) = [each for each in self.may_be if each is not None and context_of(each)[0] == tokens]
            assert is_whole(client, seed), "a named context is short"
        assert seed in self.may_be
        self.may_be = [seed]


class Flooder(Worker):
    """Fills the disk over and over, and reads what may still be there."""

    def __init__(self) -> None:
        self.recent: list[int] = []

    def step(self, client: Client) -> None:
        self.recent = [*self.recent[-20:], next(seeds)]
        client.put(*context_of(self.recent[-1]))
        blocks_found(client, self.recent[0])

    def audit(self, client: Client) -> None:
        for seed in self.recent:
            blocks_found(client, seed)


@pytest.mark.parametrize(
    "disk_is_full", [False, True], ids=["durable puts and deletes", "named contexts on a full disk"]
)
def test_what_was_acknowledged_outlives_every_kill(helixkv: Binary, long: bool, disk_is_full: bool) -> None:
    workers = [Replacer(True), Replacer(True), Replacer(True), Replacer(False), Renamer("a")]
    if disk_is_full:
        workers = [Renamer("a"), Renamer("b"), Renamer("c"), Flooder(), Flooder()]
    rounds, delays = 100 if long else 3, random.Random(0)
    for number in range(rounds + 1):
        io = "threads" if number % 3 == 1 else "auto"
        server = helixkv.serve("--io", io, dram="4MiB", disk="4MiB" if disk_is_full else "32MiB")
        client = Client(server.address)
        client.create(BLOCK_BYTES)
        for worker in workers:
            worker.audit(client)
        assert client.stats()["corrupt_blocks"] == 0, "the catalog names bytes that are not there"
        if number == rounds:
            break
        with ThreadPoolExecutor(len(workers)) as pool:
            enough = workers[0].steps + 2
            jobs = [pool.submit(worker.work, server.address) for worker in workers]
            try:
                wait_until(lambda: workers[0].steps >= enough or any(job.done() for job in jobs))  # noqa: B023
                time.sleep(delays.uniform(0, 0.15))
            finally:
                server.kill()
            for job in jobs:
                job.result()
