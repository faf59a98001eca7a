"""Named contexts through the real binary, checked with a stock gRPC client."""

import json
import re
import shutil
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
from grpc import StatusCode
from support.binary import PATIENCE_S, Binary, Server, wait_until
from support.grpc_client import KIB, MIB, Client, context, failure, part_of, pb
from support.tenants import client_of, serve_tenants, tenant

BLOCK_BYTES = 64 * KIB
WHOLE, DATA = context(48, BLOCK_BYTES)
TOKENS = [*WHOLE, 7, 8, 9]
# The same start, and 8 blocks of its own.
BRANCH, BRANCH_DATA = context(8, BLOCK_BYTES, seed=1)
FORK, FORK_DATA = WHOLE[: 40 * 16] + BRANCH, DATA[: 40 * BLOCK_BYTES] + BRANCH_DATA
WAYS = [
    (),
    ("--grpc-only",),
    ("--grpc-only", "--connections=3"),
    ("--by-layer",),
    ("--by-layer", "--grpc-only", "--connections=3"),
]


def serve(helixkv: Binary, **options: str) -> tuple[Server, Client]:
    server = helixkv.serve(**{"disk": "64MiB", **options})
    helixkv.env["HELIXKV_SERVER"] = server.address
    client = Client(server.address)
    client.create(BLOCK_BYTES)
    return server, client


def chain(helixkv: Binary, tokens: list[int], data: bytes | None = None) -> list[str]:
    """Writes the files, and gives the flags that name them."""
    (helixkv.directory / "tokens.json").write_text(json.dumps(tokens))
    (helixkv.directory / "kv.bin").write_bytes(data or b"")
    return ["--namespace=ns", "--tokens=tokens.json", *([] if data is None else ["--data=kv.bin"])]


def put(client: Client, name: str, tokens: list[int], data: bytes, **keep: Any) -> Any:
    requests = list(client.put_requests(tokens, data))
    requests[0].context.CopyFrom(pb.ContextOptions(name=name, **keep))
    return client.stub.Put(iter(requests), timeout=PATIENCE_S)


def resolve(client: Client, name: str) -> Any:
    whole = pb.GetContextResponse()
    for piece in client.call("GetContext", name=name):
        whole.MergeFrom(piece)
    return whole


def read(client: Client, found: Any) -> bytes:
    return b"".join(response.data for response in client.call("Get", chain=found.chain))


def holds(client: Client, name: str, tokens: list[int], data: bytes) -> bool:
    found = resolve(client, name)
    return list(found.chain.token_ids) == tokens and read(client, found) == data


def names(client: Client) -> list[str]:
    return [each.name for each in client.call("ListContexts").contexts]


def expected(data: bytes, way: tuple[str, ...]) -> bytes:
    blocks = len(data) // BLOCK_BYTES
    return part_of(data, range(blocks), range(4), range(4), (blocks, 4, 4), "--by-layer" in way)


def test_a_fetch_by_name_after_kill_9_has_all_that_is_needed(helixkv: Binary) -> None:
    server, _ = serve(helixkv)
    made = helixkv.json("put", *chain(helixkv, TOKENS, DATA), "--name=a/b", "--salt=s", "--pin=dram", "--ttl=7d")
    assert made == {"name": "a/b", "tokens": 771, "stored_tokens": 768, "new_tokens": 768}
    server.kill()
    _, client = serve(helixkv)
    assert holds(client, "a/b", TOKENS, DATA)
    space, out = helixkv.json("namespace", "show", "ns"), helixkv.directory / "out.bin"
    for way in WAYS:
        got = helixkv.json("get", "--name=a/b", "--out", out, *way)
        exact = out.read_bytes() == expected(DATA, way)
        assert exact and (got["matched_tokens"], got["token_ids"], got["salt_hex"]) == (768, TOKENS, b"s".hex())
    assert all(got[key] == space[key] for key in space.keys() - {"name", "blocks"})
    assert got["pin"] == "dram" and abs(got["expires_unix_ms"] - got["created_unix_ms"] - 7 * 86400e3) < 60e3
    helixkv.run("get", "--name=a/b", "--namespace=ns", "--out", out, "--block-range=2:4", "--layer-range=1:2")
    assert out.read_bytes() == part_of(DATA, range(2, 4), range(1, 2), range(4), (48, 4, 4))
    assert "in the namespace 'ns'" in helixkv.error("get", "--name=a/b", "--namespace=other", "--out", out)
    assert "another salt" in helixkv.error("get", "--name=a/b", "--salt=t", "--out", out)
    assert "no context 'a'" in helixkv.error("get", "--name=a", "--out", out)
    assert "has named contexts" in helixkv.error("namespace", "delete", "ns")


def test_a_fork_costs_its_new_blocks_and_outlives_its_parent(helixkv: Binary) -> None:
    _, client = serve(helixkv)
    put(client, "parent", TOKENS, DATA)
    before = client.stats()["disk_written_bytes"]
    made = helixkv.json("context", "create", "fork", *chain(helixkv, FORK, BRANCH_DATA), "--block-range=40:")
    assert made["new_tokens"] == len(BRANCH)
    assert client.stats()["disk_pinned_bytes"] == len(DATA) + len(BRANCH_DATA)
    assert client.stats()["disk_written_bytes"] - before < 1.5 * len(BRANCH_DATA)
    assert "named context" in helixkv.error("delete", *chain(helixkv, FORK))
    assert helixkv.json("context", "delete", "parent") == {"deleted": "parent", "deleted_blocks": 8}
    assert holds(client, "fork", FORK, FORK_DATA) and client.exact_prefix(WHOLE, DATA) == 40


def test_naming_cached_blocks_makes_them_durable_and_safe_from_eviction(helixkv: Binary) -> None:
    server, client = serve(helixkv, dram="8MiB", disk="32MiB")
    assert "0 of the 48 blocks are cached" in helixkv.error("context", "create", "doc", *chain(helixkv, TOKENS))
    client.put(TOKENS, DATA)
    assert helixkv.json("context", "create", "doc", *chain(helixkv, TOKENS))["stored_tokens"] == 768
    server.kill()
    _, client = serve(helixkv, dram="8MiB", disk="32MiB")
    for seed in range(1, 13):
        client.put(context(48, 0, seed)[0], DATA, durable=True)
    assert client.stats()["disk_written_bytes"] > 32 * MIB and holds(client, "doc", TOKENS, DATA)


def test_a_refusal_leaves_nothing(helixkv: Binary) -> None:
    _, client = serve(helixkv, dram="4MiB", disk="32MiB")
    put(client, "doc", BRANCH, BRANCH_DATA)
    before = client.stats()
    huge = context(480, 0, seed=2)[0]
    assert "raise --disk" in helixkv.error("put", *chain(helixkv, huge, DATA * 10), "--name=doc")
    create = ("context", "create", "doc", *chain(helixkv, TOKENS, DATA))
    assert "raise --dram" in helixkv.error(*create, "--pin=dram", "--grpc-only")
    assert "--device-mem" in helixkv.error(*create, "--pin=device")
    assert "100 years" in helixkv.error(*create, "--ttl=40000d")
    for name, keep in [("", {}), ("a b", {}), ("x" * 129, {}), ("doc", {"pin": 9}), ("doc", {"ttl_ms": 2**64 - 1})]:
        assert failure(put, client, name, TOKENS, DATA, **keep)[0] == StatusCode.INVALID_ARGUMENT
    assert all(client.stats()[key] == before[key] for key in ["disk_pinned_bytes", "dram_used_bytes", "contexts"])
    assert client.lookup(huge).matched_tokens == client.lookup(TOKENS).matched_tokens == 0
    assert holds(client, "doc", BRANCH, BRANCH_DATA)
    assert "GetContext" in failure(client.call, "Lookup", chain=pb.Chain(context="doc"))[1]


def test_a_server_without_a_disk_has_no_contexts(helixkv: Binary) -> None:
    _, client = serve(helixkv, disk="0")
    assert "--disk" in helixkv.error("put", *chain(helixkv, TOKENS, DATA), "--name=doc")
    assert names(client) == []
    for command in [("show",), ("delete",), ("update", "--ttl=1")]:
        assert "no context 'doc'" in helixkv.error("context", *command, "doc")


def test_a_replace_is_atomic_under_gets(helixkv: Binary) -> None:
    _, client = serve(helixkv)
    versions = [(TOKENS, DATA), context(40, BLOCK_BYTES, seed=3)]
    put(client, "doc", *versions[0])
    seen: list[int] = []

    def replace() -> None:
        for turn in range(1, 2000):
            if reader.done():
                return
            tokens, data = versions[turn % 2]
            put(client, "doc", tokens, data if turn == 1 else b"")

    def fetch() -> None:
        while len(seen) < 10 or (len(set(seen)) < 2 and len(seen) < 100):
            way = WAYS[len(seen) % len(WAYS)]
            got = helixkv.json("get", "--name=doc", "--out=out.bin", *way)
            seen.append([tokens for tokens, _ in versions].index(got["token_ids"]))
            exact = (helixkv.directory / "out.bin").read_bytes() == expected(versions[seen[-1]][1], way)
            assert exact

    with ThreadPoolExecutor() as pool:
        reader = pool.submit(fetch)
        replace()
        reader.result()
    assert set(seen) == {0, 1}


def test_a_context_that_is_gone_since_it_was_resolved_is_no_miss(helixkv: Binary) -> None:
    _, client = serve(helixkv)
    put(client, "doc", TOKENS, DATA)
    old = resolve(client, "doc")
    put(client, "doc", FORK, FORK_DATA)
    exact = read(client, old) == DATA
    assert exact
    client.call("Delete", chain=client.chain(TOKENS), first_block=40)
    code, text = failure(read, client, old)
    assert code == StatusCode.NOT_FOUND and "replaced" in text
    client.call("DeleteContext", name="doc")
    assert failure(read, client, old)[0] == StatusCode.NOT_FOUND


def test_damage_is_never_a_short_success_and_a_put_mends_it(helixkv: Binary) -> None:
    server, client = serve(helixkv)
    put(client, "doc", TOKENS, DATA)
    server.stop()
    helixkv.flip_bit(DATA[30 * BLOCK_BYTES :][:32])
    _, client = serve(helixkv)
    out = helixkv.directory / "out.bin"
    out.write_bytes(b"old")
    for way in WAYS:
        assert "'doc' is damaged" in helixkv.error("get", "--name=doc", "--out", out, *way)
    assert out.read_bytes() == b"old"
    assert failure(read, client, resolve(client, "doc"))[0] == StatusCode.DATA_LOSS
    assert "from token 480 on" in helixkv.run("context", "show", "doc").stderr
    put(client, "doc", TOKENS, DATA)
    assert holds(client, "doc", TOKENS, DATA)


def test_pins_and_ttls_change_and_expire(helixkv: Binary) -> None:
    server, client = serve(helixkv)
    put(client, "kept", FORK, FORK_DATA, ttl_ms=10**7)
    helixkv.run("context", "update", "kept", "--pin=dram")
    shown = helixkv.json("context", "show", "kept")
    assert (shown["pin"], shown["cached_by_tier"]["dram"]) == ("dram", len(FORK)) and shown["expires_unix_ms"]
    helixkv.run("context", "update", "kept", "--ttl=0")
    assert "pinned to dram, expires never" in helixkv.run("context", "list").stdout
    put(client, "brief", TOKENS, DATA, ttl_ms=200)
    wait_until(lambda: client.stats()["contexts"] == 1)
    assert names(client) == ["kept"] and client.exact_prefix(WHOLE, DATA) == 40
    put(client, "unattended", TOKENS, DATA)
    client.call("UpdateContext", name="unattended", ttl_ms=300)
    server.kill()
    time.sleep(0.3)
    _, client = serve(helixkv)
    assert names(client) == ["kept"] and holds(client, "kept", FORK, FORK_DATA)


def test_paging(helixkv: Binary) -> None:
    _, client = serve(helixkv)
    wanted = [f"c{number:04}" for number in range(103)]
    for name in reversed(wanted):
        put(client, name, [1], b"")
    page = client.call("ListContexts", page_size=5000)
    assert (len(page.contexts), page.next_after) == (100, "c0099")
    page = client.call("ListContexts", page_size=3, after=page.next_after)
    assert ([each.name for each in page.contexts], page.next_after) == (wanted[100:], "")
    for flags, rows, after in [
        ((), wanted, None),
        (("--limit=2", "--after=c0004x"), wanted[5:7], "c0006"),
        (("--limit=2", "--after=c0100"), wanted[101:], None),
    ]:
        listed = helixkv.json("context", "list", *flags)
        assert ([row["name"] for row in listed["contexts"]], listed["next_after"]) == (rows, after)


def test_a_long_token_list_reaches_a_stock_client(helixkv: Binary) -> None:
    _, client = serve(helixkv, disk="512MiB")
    spec = pb.NamespaceSpec(layers=1, kv_heads=1, head_dim=1, dtype=pb.DTYPE_FP16, block_tokens=4096)
    client.call("CreateNamespace", name="thin", spec=spec)
    tokens = list(range(MIB + 4096 + 5))
    data = context(257, 16 * KIB)[1]
    requests = list(client.put_requests(tokens, data, namespace="thin"))
    requests[0].context.name = "long"
    client.stub.Put(iter(requests), timeout=PATIENCE_S)
    assert holds(client, "long", tokens, data)
    same = helixkv.json("context", "show", "long")["token_ids"] == tokens
    assert same


@pytest.mark.parametrize("lose_index", [False, True])
def test_deleted_blocks_stay_deleted(helixkv: Binary, lose_index: bool) -> None:
    server, client = serve(helixkv)
    put(client, "gone", TOKENS, DATA)
    put(client, "fork", FORK, FORK_DATA)
    helixkv.run("context", "delete", "gone")
    server.kill()
    if lose_index:
        (index,) = helixkv.data_dir.glob("*/CURRENT")
        shutil.rmtree(index.parent)
    _, client = serve(helixkv)
    assert names(client) == ["fork"] and client.exact_prefix(WHOLE, DATA) == 40
    assert holds(client, "fork", FORK, FORK_DATA)


def test_a_purge_leaves_no_trace(helixkv: Binary) -> None:
    def traces(tokens: list[int], data: bytes) -> int:
        marks = [data[:32], data[-32:], struct.pack("<4I", *tokens[:4]), struct.pack("<4I", *tokens[-4:])]
        files = [path.read_bytes() for path in helixkv.data_dir.rglob("*") if path.is_file()]
        return sum(any(mark in stored for stored in files) for mark in marks)

    server, client = serve(helixkv, disk="32MiB")
    plain = context(4, BLOCK_BYTES, seed=4)
    put(client, "kept", TOKENS, DATA)
    put(client, "secret", FORK, FORK_DATA)
    helixkv.run("context", "update", "secret", "--ttl=1d")
    client.put(*plain, durable=True)
    assert traces(BRANCH, BRANCH_DATA) == traces(*plain) == 4
    assert helixkv.json("context", "delete", "secret", "--purge")["deleted_blocks"] == 8
    assert helixkv.json("delete", *chain(helixkv, plain[0]), "--purge")["deleted_blocks"] == 4
    server.kill()
    assert traces(BRANCH, BRANCH_DATA) == traces(*plain) == 0
    assert holds(serve(helixkv, disk="32MiB")[1], "kept", TOKENS, DATA)


def test_a_disk_below_the_pinned_bytes_is_refused_with_the_minimum(helixkv: Binary) -> None:
    server, client = serve(helixkv, disk="128MiB")
    tokens = context(480, 0)[0]
    put(client, "doc", tokens, DATA * 10)
    server.stop()
    refusal = helixkv.error("serve", "--listen=127.0.0.1:0", "--dram=8MiB", "--disk=32MiB", "--data-dir=data")
    minimum = re.search(r"at least ([\d.]+ ?\w+)", refusal)
    assert minimum, refusal
    assert holds(serve(helixkv, disk=minimum[1])[1], "doc", tokens, DATA * 10)


def test_names_are_a_tenants_own_and_a_scoped_token_only_fetches(helixkv: Binary) -> None:
    server = serve_tenants(helixkv, [tenant("a"), tenant("b")], disk="32MiB")
    a, b, scoped = client_of(server, "a"), client_of(server, "b"), client_of(server, "a", "scoped")

    def observe() -> list[Any]:
        changes = [failure(b.call, method, name="doc") for method in ["UpdateContext", "DeleteContext"]]
        return [names(b), failure(resolve, b, "doc"), *changes, failure(resolve, scoped, "hidden")]

    before = observe()
    for name in ["ns", "other"]:
        a.create(BLOCK_BYTES, name)
    put(a, "doc", BRANCH, BRANCH_DATA)
    a.stub.Put(iter([pb.PutRequest(chain=a.chain([1], "other"), context={"name": "hidden"})]), timeout=PATIENCE_S)
    assert observe() == before and names(a) == ["doc", "hidden"]
    assert holds(scoped, "doc", BRANCH, BRANCH_DATA)
    for refused in [
        failure(put, scoped, "hidden", BRANCH, b""),
        failure(scoped.call, "DeleteContext", name="hidden"),
        failure(names, scoped),
    ]:
        assert refused[0] == StatusCode.PERMISSION_DENIED


def test_the_examples_in_the_docs(helixkv: Binary) -> None:
    page = (Path(__file__).parents[2] / "docs/guides/contexts.md").read_text()
    examples = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    _, client = serve(helixkv)
    client.create(BLOCK_BYTES, "demo")
    chain(helixkv, BRANCH, BRANCH_DATA)
    for line in examples["sh"].splitlines():
        helixkv.run(*line.split()[1:])
    assert holds(client, "manual", BRANCH, BRANCH_DATA)
    scope = {"pb": pb, "store": client.stub, "chain": client.chain(BRANCH), "kv": BRANCH_DATA}
    exec(examples["python"], scope)
    assert scope["back"] == BRANCH_DATA
