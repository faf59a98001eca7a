"""The events alone must rebuild what Lookup reports."""

import functools
import random
import socket
from pathlib import Path
from typing import Any

import grpc
import msgpack
import pytest
from support.binary import PATIENCE_S, Binary, wait_until
from support.groups import MIXED, RECURRENT, SLIDING, GroupClient, Model
from support.grpc_client import KIB, MIB, Client, context, failure, pb
from support.router import Router, View, replay
from support.sick_drive import limit_file_size
from support.tenants import client_of, serve_tenants, tenant, write_tenants

ANY_PORT = "--events-listen=127.0.0.1:0"
BLOCK_BYTES = 16 * KIB


def put(client: Client, tokens: list[int], **options: Any) -> None:
    client.put(tokens, bytes(len(tokens) // 16 * BLOCK_BYTES), **options)


def forest(chance: random.Random, count: int) -> list[list[int]]:
    """Contexts that branch off each other, with tokens of every width."""
    contexts: list[list[int]] = []
    for _ in range(count):
        stem = chance.choice([[], *contexts[-3:]])[: 16 * chance.randint(1, 12)]
        contexts.append(
            stem + [chance.getrandbits(chance.choice([7, 8, 17, 32])) for _ in range(16 * chance.randint(1, 24))]
        )
    return contexts


def churn(client: Client, chance: random.Random, contexts: list[list[int]], steps: int) -> None:
    for _ in range(steps):
        tokens, action = chance.choice(contexts), chance.random()
        cut = chance.randint(1, len(tokens) // 16)
        if action < 0.5:
            put(client, tokens)
        elif action < 0.6:
            put(client, tokens[: 16 * cut])
        elif action < 0.85:
            client.get(tokens)
        else:  # one block, which cuts off those after it
            client.call("Delete", chain=client.chain(tokens[: 16 * cut]), first_block=cut - 1)


@pytest.mark.parametrize(("dram", "disk"), [("1MiB", "0"), ("1MiB", "4MiB"), ("0", "4MiB")])
def test_events_follow_puts_evictions_promotions_and_deletes(helixkv: Binary, dram: str, disk: str, long: bool) -> None:
    server = helixkv.serve("--events=ns", ANY_PORT, dram=dram, disk=disk)
    client, router, chance = Client(server.address), Router(server.ready["events"][0]), random.Random(1)
    client.create(BLOCK_BYTES)
    contexts = forest(chance, 30)
    for _ in range(100 if long else 5):
        churn(client, chance, contexts, 20)
        router.follow(client.lookup, contexts)
    assert router.blocks and router.clears <= 2  # so it was changes that kept it right, and not snapshots
    assert client.stats()["dram_evicted_blocks" if disk == "0" else "disk_evicted_blocks"]
    assert router.topics == {f"kv@{socket.gethostname()}@ns".encode()}
    client.call("DeleteNamespace", name="ns")
    router.read_until(lambda: not router.blocks)


@pytest.mark.parametrize("groups", [SLIDING, RECURRENT, MIXED], ids=["sliding", "recurrent", "mixed"])
def test_with_groups_only_blocks_that_lead_to_a_resume_point_are_published(helixkv, groups, long):
    model, chance = Model(groups), random.Random(3)
    size = next(group.block_tokens for group in groups if group.kind == "full")
    contexts = forest(chance, 10)

    def agrees():
        paths = (tokens[: model.match(tokens)] for tokens in contexts)
        expected = {tuple(path[:end]) for path in paths for end in range(size, len(path) + 1, size)}
        found = [router.match(list(path), size) for path in expected]
        whole = all(len(blocks) * size == len(path) for blocks, path in zip(found, expected, strict=True))
        return router.clears and whole and len({blocks[-1] for blocks in found}) == len(router.blocks)

    for _ in range(2):
        server = helixkv.serve("--events=ns", ANY_PORT, disk="64MiB")
        client, router = GroupClient(server.address), Router(server.ready["events"][0])
        client.create_groups(model)
        router.read_until(agrees)
        for _ in range(60 if long else 8):
            for tokens in chance.sample(contexts, 3):
                end = chance.randint(0, len(tokens) // model.step) * model.step
                if end and chance.random() < 0.3:  # one step, which takes the windows after it too
                    client.call("Delete", chain=client.chain(tokens[:end]), first_block=end // model.step - 1)
                    model.delete(tokens[:end], end - model.step)
                else:
                    client.save(model, tokens[:end])
            router.read_until(agrees)
        assert router.blocks and router.clears <= 2
        server.stop()


def test_late_joiners_replay_and_restarts(helixkv: Binary) -> None:
    listener, chance = Router(), random.Random(2)
    serve = functools.partial(
        helixkv.serve, "--events=ns", ANY_PORT, f"--events-connect={listener.address}", disk="8MiB"
    )
    server, contexts = serve(), forest(chance, 8)
    client, place = Client(server.address), server.ready["events"][0]
    client.create(BLOCK_BYTES)
    for tokens in contexts:
        put(client, tokens, durable=True)
    client.call("Delete", chain=client.chain(contexts[0][:16]))
    Router(place).follow(client.lookup, contexts)
    listener.follow(client.lookup, contexts)

    view, batches = View(), replay(place, 0, first=[[b"x"], [b"", b"short"], [b"", bytes(8), bytes(8)]])
    assert replay(place, int.from_bytes(batches[1][0], "big"))[0] == batches[1]
    assert replay(place, 2**63) == []

    def replayed_all() -> bool:
        for batch in replay(place, view.sequence + 1):
            view.apply(*batch)
        return view.agrees(client.lookup, contexts)

    wait_until(replayed_all)
    server.kill()

    server = serve()
    client = Client(server.address)
    listener.follow(client.lookup, contexts)
    before = len(listener.blocks)
    put(client, contexts[0][:16])  # which makes its descendants on disk reachable again
    listener.follow(client.lookup, contexts)
    assert len(listener.blocks) > before + 1 > 1
    assert replay(server.ready["events"][0], 0)  # the numbers began at 0 again
    server.stop()


def test_what_tokens_alone_cannot_find_is_never_published(helixkv: Binary) -> None:
    serve = functools.partial(serve_tenants, helixkv, [tenant("a"), tenant("b")], "--events=a=ns,b=x@1", ANY_PORT)
    server = serve("--events-topic=kv@pod@{namespace}", disk="16MiB")
    assert [place["topic"] for place in server.ready["events"]] == ["kv@pod@ns", "kv@pod@x_1"]
    a, b = client_of(server, "a"), client_of(server, "b")
    tokens, data = context(5, BLOCK_BYTES)
    for client, name in [(a, "ns"), (a, "x@1"), (b, "ns"), (b, "x@1")]:
        client.create(BLOCK_BYTES, name)
    for client, name in [(a, "x@1"), (b, "ns")]:
        client.put(tokens, data, namespace=name)
    a.put(tokens, data, salt=b"private", durable=True)
    image = pb.Chain(namespace="ns", token_ids=tokens, extras=[pb.BlockExtra(block=2, value=b"image")])
    a.stub.Put(iter([pb.PutRequest(chain=image, total_bytes=len(data), data=data, durable=True)]), timeout=PATIENCE_S)
    for restart in [False, True]:
        if restart:
            server.stop()
            server = serve(disk="16MiB")
        of_a, of_b = map(Router, server.ready["events"])
        of_a.follow(client_of(server, "a").lookup, [tokens])
        of_b.read_until(lambda of_b=of_b: of_b.clears)
        assert (len(of_a.blocks), len(of_b.blocks)) == (2, 0)


def test_a_second_name_and_a_failing_drive(helixkv: Binary) -> None:
    server = helixkv.serve("--events=alias", ANY_PORT, disk="8MiB")
    client, router = Client(server.address), Router(server.ready["events"][0])
    client.create(BLOCK_BYTES)
    old, new = (context(5, 0, seed)[0] for seed in range(2))
    put(client, old, durable=True)
    client.call("CreateNamespace", name="alias", spec=client.call("GetNamespace", name="ns").namespace.spec)
    client.get(old)
    router.follow(client.lookup, [old])
    clears = router.clears
    with limit_file_size(server, 64 * KIB):  # which spares the catalog
        wait_until(lambda: failure(put, client, new, durable=True) and "setting a drive aside" in server.log)
        router.read_until(lambda: router.clears > clears)
        router.follow(client.lookup, [old, new])
    client.call("DeleteNamespace", name="alias")
    router.read_until(lambda: not router.blocks)
    assert client.lookup(old).matched_tokens == len(old)


class Flood:
    """Blocks of 4,096 tokens make 4 MB of events a put, with few bytes of KV."""

    def __init__(self, helixkv: Binary) -> None:
        self.server = helixkv.serve("--events=ns", ANY_PORT, "--stall-timeout=1", dram="8MiB")
        self.client, self.place = Client(self.server.address), self.server.ready["events"][0]
        spec = pb.NamespaceSpec(layers=1, kv_heads=1, head_dim=1, dtype=pb.DTYPE_FP16, block_tokens=4096)
        self.client.call("CreateNamespace", name="ns", spec=spec)
        self.contexts: list[list[int]] = []

    def put(self) -> None:
        token = self.contexts[-1][0] + 1 if self.contexts else 2**31
        self.contexts = [*self.contexts[-5:], [token] * 4096 * 200]
        request = pb.PutRequest(chain=self.client.chain(self.contexts[-1]), total_bytes=200 * 16 * KIB)
        request.data = bytes(request.total_bytes)
        self.client.stub.Put(iter([request]), timeout=PATIENCE_S)


@pytest.mark.plain_only
def test_a_stuck_subscriber_does_not_hold_the_store_up_and_is_put_right(helixkv: Binary) -> None:
    flood = Flood(helixkv)
    stuck = Router(flood.place, rcvhwm=1, rcvbuf=4096)
    stuck.read_until(lambda: stuck.clears)
    wait_until(lambda: flood.put() or "stopped reading" in flood.server.log)
    stuck.read_until(lambda: len(stuck.match(flood.contexts[-1], 4096)) == 200)
    stuck.follow(flood.client.lookup, flood.contexts, 4096)


@pytest.mark.long_only
def test_asking_for_batches_that_are_gone_brings_a_snapshot(helixkv: Binary) -> None:
    flood = Flood(helixkv)
    router = Router(flood.place)

    def publish(puts: int) -> None:
        for _ in range(puts):
            flood.put()
            router.follow(flood.client.lookup, flood.contexts, 4096)

    publish(10)
    clears, batches = router.clears, replay(flood.place, 0)
    assert 31 * MIB < sum(len(payload) for _, payload in batches) <= 33 * MIB
    assert msgpack.unpackb(batches[0][1])[1] == [["AllBlocksCleared"]]
    router.read_until(lambda: router.clears > clears)
    router.follow(flood.client.lookup, flood.contexts, 4096)

    while router.sequence < 2 * len(batches) + 2048:  # too many to stand in for
        publish(1)
    highest = router.sequence
    assert replay(flood.place, 0) == []
    router.read_until(lambda: router.sequence < highest)
    router.follow(flood.client.lookup, flood.contexts, 4096)
    late = View()
    for batch in replay(flood.place, 0):
        late.apply(*batch)
    assert late.agrees(flood.client.lookup, flood.contexts, 4096)


def test_the_engines_blocks_are_published(helixkv: Binary, tiny_models: dict[str, Path]) -> None:
    model = tiny_models["llama3"]
    server = helixkv.serve(f"--model={model}", "--threads=1", "--device-mem=4MiB", f"--events={model.name}", ANY_PORT)
    client, router = Client(server.address), Router(server.ready["events"][0])
    engine_pb, services = grpc.protos_and_services("helixkv/v1/engine.proto")
    request = engine_pb.GenerateRequest(prompt={"token_ids": range(40)}, max_tokens=20, ignore_eos=True)
    responses = services.EngineStub(client.channel).Generate(request, timeout=PATIENCE_S)
    tokens = [*range(40), *(response.token.id for response in responses if response.HasField("token"))]
    router.follow(functools.partial(client.lookup, namespace=model.name), [tokens])
    router.read_until(lambda: [mediums for *_, mediums in router.blocks.values()] == [{"GPU", "CPU"}] * 3)


def test_events_are_off_by_default_and_bad_options_are_refused(helixkv: Binary) -> None:
    assert "events" not in helixkv.serve().ready
    serve = ["serve", "--listen=127.0.0.1:0", "--dram=1MiB", "--disk=0"]
    for flags, cause in [
        (["--events=a,,b"], "name is 1 to 128"),
        (["--events=a,default=a"], "twice"),
        (["--events=a,b", "--events-listen=127.0.0.1:65533"], "two ports"),
        (["--events=a", "--events-listen=unix:x"], "HOST:PORT"),
        (["--events=a", "--events-connect=127.0.0.1:0"], "HOST:PORT"),
        (["--events=a", "--events-topic=" + "x" * 512], "at most 511"),
    ]:
        assert cause in helixkv.error(*serve, *flags, status=2)
    assert "no tenant 'who'" in helixkv.error(*serve, "--events=who=a")
    tenants = write_tenants(helixkv, f"tenants: {[tenant('a')]}")
    assert "TENANT=ns" in helixkv.error(*serve, "--events=ns", "--tenants", tenants)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert "choose another --events-listen" in helixkv.error(*serve, "--events=a", f"--events-listen={address}")
