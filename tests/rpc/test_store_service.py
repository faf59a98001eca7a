"""What the service promises a well-behaved client."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from grpc import StatusCode
from support.grpc_client import BLOCK_TOKENS, KIB, MIB, Client, context, failure, pb, spec_of


def serve(helixkv, block_bytes, *arguments, **options):
    server = helixkv.serve(*arguments, **options)
    client = Client(server.address)
    client.create(block_bytes)
    return server, client


def test_namespaces(helixkv):
    client = Client(helixkv.serve().address)
    for name in ["org/model:v1@a", "b", "b"]:
        client.create(4 * KIB, name)
    assert failure(client.create, 8 * KIB, "b")[0] == StatusCode.ALREADY_EXISTS
    assert [space.name for space in client.call("ListNamespaces").namespaces] == ["b", "org/model:v1@a"]

    tokens, data = context(3, 4 * KIB)
    client.put(tokens, data, namespace="b")
    space = client.call("GetNamespace", name="b").namespace
    assert (space.blocks, space.spec.block_tokens, space.spec.dtype) == (3, 16, pb.DTYPE_FP16)
    assert client.get(tokens, namespace="org/model:v1@a") == (0, b"")
    client.call("CreateNamespace", name="alias", spec=space.spec)
    assert client.exact_prefix(tokens, data, namespace="alias") == 3

    client.call("DeleteNamespace", name="b")
    assert failure(client.call, "GetNamespace", name="b")[0] == StatusCode.NOT_FOUND
    assert failure(client.get, tokens, namespace="b")[0] == StatusCode.NOT_FOUND


@pytest.mark.parametrize(
    ("block_bytes", "blocks"), [(4 * KIB, 1500), (360 * KIB, 40), (MIB, 9), (5 * MIB + 4 * KIB, 3), (64 * MIB, 2)]
)
def test_round_trip_through_dram_and_disk(helixkv, block_bytes, blocks):
    budgets = {"dram": "256MiB", "disk": "512MiB"}
    server, client = serve(helixkv, block_bytes, **budgets)
    tokens, data = context(blocks, block_bytes)
    stored = client.put(tokens, data, chunk=MIB + 13, durable=True)
    assert stored.stored_tokens == stored.new_tokens == len(tokens)
    assert client.lookup(tokens).dram_tokens == len(tokens)
    assert client.exact_prefix(tokens, data) == blocks
    server.stop()

    client = Client(helixkv.serve(**budgets).address)
    assert client.lookup(tokens).disk_tokens == len(tokens)
    assert client.exact_prefix(tokens, data) == blocks


@pytest.mark.parametrize(
    ("dram", "disk", "io"),
    [
        ("64MiB", "0", "auto"),
        ("0", "256MiB", "auto"),
        ("0", "256MiB", "threads"),
        ("4MiB", "256MiB", "auto"),
        ("4MiB", "256MiB", "threads"),
        ("1MiB", "256MiB", "auto"),  # one block: every lease must wait for the one before it
    ],
)
def test_every_mix_of_tiers_holds_a_context(helixkv, dram, disk, io):
    _, client = serve(helixkv, MIB, "--io", io, dram=dram, disk=disk)
    tokens, data = context(40, MIB)
    assert client.put(tokens, data).stored_tokens == len(tokens)
    assert [client.exact_prefix(tokens, data) for _ in range(2)] == [40, 40]


def test_longest_prefix(helixkv):
    _, client = serve(helixkv, 4 * KIB)
    tokens, data = context(5, 4 * KIB)
    assert client.get(tokens) == client.get([]) == (0, b"")
    assert client.put([*tokens, 1, 2, 3], data).stored_tokens == 80
    assert client.put(tokens[:15], b"").stored_tokens == 0
    for asked, blocks in [(tokens[:15], 0), (tokens[:33], 2), (tokens * 2, 5), ([*tokens[:47], 7, *tokens[48:]], 2)]:
        assert client.lookup(asked).matched_tokens == blocks * BLOCK_TOKENS
        assert client.get(asked) == (blocks * BLOCK_TOKENS, data[: blocks * 4 * KIB])
    assert client.get(tokens[16:]) == (0, b"")


def test_a_million_tokens(helixkv):
    client = Client(helixkv.serve(dram="512MiB").address)
    spec = pb.NamespaceSpec(layers=1, kv_heads=1, head_dim=4, dtype=pb.DTYPE_FP16, block_tokens=256)
    client.call("CreateNamespace", name="ns", spec=spec)
    tokens, data = list(range(2**32 - 2**20, 2**32)), random.Random(0).randbytes(16 * MIB)
    assert client.put(tokens, data).stored_tokens == 2**20
    assert client.exact_prefix(tokens, data) == 2**20 // BLOCK_TOKENS


def test_first_write_wins_and_salts_stay_apart(helixkv):
    _, client = serve(helixkv, 4 * KIB)
    (tokens, first), (_, second) = context(4, 4 * KIB, seed=1), context(4, 4 * KIB, seed=2)
    client.put(tokens[:32], first[: 8 * KIB])
    stored = client.put(tokens, second)
    assert (stored.stored_tokens, stored.new_tokens) == (64, 32)
    assert client.get(tokens) == (64, first[: 8 * KIB] + second[8 * KIB :])

    client.put(tokens, first, salt=b"a\0b")
    assert client.get(tokens, salt=b"a\0b") == (64, first)
    assert client.get(tokens, salt=b"a\0c") == client.get(tokens, salt=b"a") == (0, b"")


def test_durable_puts_and_deletes_outlive_kill_9(helixkv):
    server, client = serve(helixkv, 64 * KIB, disk="128MiB")
    kept, cut = context(20, 64 * KIB, seed=1), context(20, 64 * KIB, seed=2)
    client.create(64 * KIB, "gone")
    for namespace, pair in [("ns", kept), ("ns", cut), ("gone", kept)]:
        client.put(*pair, namespace=namespace, durable=True)
    assert client.call("Delete", chain=client.chain(cut[0]), first_block=2**63).deleted_blocks == 0
    assert client.call("Delete", chain=client.chain(cut[0]), first_block=5).deleted_blocks == 15
    client.call("DeleteNamespace", name="gone")
    assert client.exact_prefix(*cut) == 5
    server.kill()

    client = Client(helixkv.serve(disk="128MiB").address)
    assert (client.exact_prefix(*kept), client.exact_prefix(*cut)) == (20, 5)
    assert [space.name for space in client.call("ListNamespaces").namespaces] == ["ns"]
    client.create(64 * KIB, "gone")
    assert client.exact_prefix(*kept, namespace="gone") == 0


def test_sigterm_flushes_what_was_only_cached(helixkv):
    server, client = serve(helixkv, MIB, disk="256MiB")
    tokens, data = context(32, MIB)
    client.put(tokens, data)
    server.stop()
    assert Client(helixkv.serve(disk="256MiB").address).exact_prefix(tokens, data) == 32


def test_a_durable_put_needs_a_disk_that_holds_it(helixkv):
    _, client = serve(helixkv, 4 * KIB)
    code, text = failure(client.put, *context(2, 4 * KIB), durable=True)
    assert code != StatusCode.INTERNAL and "disk" in text


def test_a_flipped_bit_gives_a_shorter_exact_prefix(helixkv):
    server, client = serve(helixkv, 256 * KIB, disk="128MiB")
    tokens, data = context(60, 256 * KIB)
    client.put(tokens, data, durable=True)
    server.stop()
    helixkv.flip_bit(data[21 * 256 * KIB + 100 :][:32])

    client = Client(helixkv.serve(disk="128MiB").address)
    assert client.exact_prefix(tokens, data) == 21
    assert client.lookup(tokens).matched_tokens == 21 * BLOCK_TOKENS
    client.put(tokens, data)
    assert client.exact_prefix(tokens, data) == 60


def test_budgets_hold(helixkv):
    server, client = serve(helixkv, MIB, dram="16MiB", disk="128MiB")
    _, data = context(16, MIB)
    chains = [context(16, 0, seed)[0] for seed in range(16)]
    for tokens in chains:
        client.put(tokens, data, durable=True)
        stats = client.stats()
        assert 0 < stats["dram_used_bytes"] <= 16 * MIB and 0 < stats["disk_used_bytes"] <= 128 * MIB
    assert (client.exact_prefix(chains[0], data), client.exact_prefix(chains[-1], data)) == (0, 16)
    server.stop()
    assert sum(path.stat().st_blocks * 512 for path in helixkv.data_dir.rglob("*")) <= 128 * MIB


def test_a_context_larger_than_the_store_keeps_its_head(helixkv):
    _, client = serve(helixkv, MIB, dram="8MiB")
    tokens, data = context(20, MIB)
    stored_blocks = client.put(tokens, data).stored_tokens // BLOCK_TOKENS
    assert 0 < stored_blocks <= 8
    assert client.exact_prefix(tokens, data) == stored_blocks


def test_concurrent_clients_share_a_small_dram(helixkv):
    server, client = serve(helixkv, 256 * KIB, dram="8MiB", disk="256MiB")
    contexts = [context(24, 256 * KIB, seed) for seed in range(4)]

    def work(index):
        own = Client(server.address, [("grpc.use_local_subchannel_pool", 1)])
        tokens, data = contexts[index % len(contexts)]
        assert own.put(tokens, data, durable=True).stored_tokens == len(tokens)
        return [own.exact_prefix(tokens, data) for _ in range(3)]

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(work, range(12))) == [[24] * 3] * 12
    assert client.stats()["rpc_calls_failed"] == 0


def test_an_idle_server_sleeps(helixkv):
    server, client = serve(helixkv, 4 * KIB, disk="128MiB")
    client.put(*context(4, 4 * KIB), durable=True)

    def wakeups():
        statuses = (path.read_text() for path in Path(f"/proc/{server.process.pid}/task").glob("*/status"))
        return sum(int(line.split()[1]) for status in statuses for line in status.splitlines() if "ctxt_sw" in line)

    time.sleep(0.5)
    before = wakeups()
    time.sleep(1)
    assert wakeups() - before < 20


def test_specs_at_the_limits(helixkv):
    client = Client(helixkv.serve().address)
    bad_specs = [
        None,
        pb.NamespaceSpec(),
        pb.NamespaceSpec(layers=0, kv_heads=1, head_dim=1, dtype=pb.DTYPE_FP16),
        pb.NamespaceSpec(layers=1, kv_heads=1, head_dim=1, dtype=99),
        pb.NamespaceSpec(layers=1, kv_heads=1, head_dim=64, dtype=pb.DTYPE_FP16, fingerprint=b"short"),
        pb.NamespaceSpec(layers=2**32 - 1, kv_heads=2**32 - 1, head_dim=2**32 - 1, dtype=pb.DTYPE_FP32),
        spec_of(64 * MIB + 4 * KIB),
    ]
    for spec in bad_specs:
        assert failure(client.call, "CreateNamespace", name="ns", spec=spec)[0] == StatusCode.INVALID_ARGUMENT
    for name in ["", "a b", "x" * 129, "line\nbreak", "é", "a\0b"]:
        assert failure(client.create, 4 * KIB, name)[0] == StatusCode.INVALID_ARGUMENT
    assert not client.call("ListNamespaces").namespaces
