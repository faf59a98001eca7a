"""Tokens, rights and what one tenant can learn of another, as stock grpcio and the commands see them."""

import hashlib
import json
import queue
import resource
import stat
from pathlib import Path

from grpc import StatusCode
from support.binary import PATIENCE_S, Binary, wait_until
from support.grpc_client import KIB, Client, context, failure, pb, spec_of
from support.tenants import SECRET, client_of, put_named, serve_tenants, tenant, token_of, write_tenants
from test_same_host import Buffer, memfd, offer

BLOCKS, BLOCK_BYTES = 4, 16 * KIB
TOKENS, DATA = context(BLOCKS, BLOCK_BYTES)
OTHER_DATA = context(BLOCKS, BLOCK_BYTES, seed=1)[1]
METHODS = {method.name for method in pb.DESCRIPTOR.services_by_name["Store"].methods}
READING = {"GetNamespace", "ListNamespaces", "Lookup", "Get", "GetLocal", "Prefetch", "GetLocalSocket", "Stats"}
READING |= {"GetContext", "ListContexts", "Stripe"}


def code_without_request(client: Client, method: str, *headers: str) -> StatusCode:
    """A call that sends no message: one that gets past the check of its token is an invalid argument."""
    call = client.channel.stream_stream(f"/helixkv.v1.Store/{method}")
    metadata = [("authorization", header) for header in headers]
    return failure(list, call(iter([]), metadata=metadata, timeout=PATIENCE_S))[0]


def test_every_method_needs_a_token_and_its_right(helixkv: Binary) -> None:
    server = serve_tenants(helixkv, [tenant("a")], "--log-level=debug")
    client, good = Client(server.address), token_of("a")
    for method in METHODS:
        assert code_without_request(client, method) == StatusCode.UNAUTHENTICATED
        assert code_without_request(client, method, f"bearer {good}") == StatusCode.INVALID_ARGUMENT
        expected = StatusCode.INVALID_ARGUMENT if method in READING else StatusCode.PERMISSION_DENIED
        assert code_without_request(client, method, "Bearer " + token_of("a", "read")) == expected, method
    digest = hashlib.sha256(good.encode()).hexdigest()
    for header in ["", "Bearer", good, f"Basic {good}", *(f"Bearer {bad}" for bad in [good[:-1], good + "x", digest])]:
        assert code_without_request(client, "Stats", header) == StatusCode.UNAUTHENTICATED
    stats = client_of(server, "a", "operator").stats()
    ran = METHODS - {"Stripe"}  # which only joins another call
    assert stats["rpc_calls_started"] == len(ran) + len(ran & READING) + 1
    assert "denied" in server.log and SECRET not in server.log


def test_tenants_with_the_same_names_and_tokens_stay_apart_across_a_restart(helixkv: Binary) -> None:
    tenants = [tenant("a"), tenant("b")]
    server = serve_tenants(helixkv, tenants, disk="32MiB")
    a, b = client_of(server, "a"), client_of(server, "b")

    def observe() -> list:
        names = [space.name for space in b.call("ListNamespaces").namespaces]
        return [names, failure(b.lookup, TOKENS), failure(b.call, "DeleteNamespace", name="ns")]

    before = observe()
    a.create(BLOCK_BYTES)
    a.put(TOKENS, DATA, durable=True)
    assert observe() == before
    b.create(BLOCK_BYTES)
    assert b.lookup(TOKENS).matched_tokens == 0 and b.call("GetNamespace", name="ns").namespace.blocks == 0
    assert b.call("Delete", chain=b.chain(TOKENS)).deleted_blocks == 0
    b.put(TOKENS, OTHER_DATA, durable=True)
    server.stop()

    server = serve_tenants(helixkv, tenants[::-1], disk="32MiB")
    a, b = client_of(server, "a", "read"), client_of(server, "b")
    assert b.exact_prefix(TOKENS, OTHER_DATA) == BLOCKS
    b.call("DeleteNamespace", name="ns")
    assert a.exact_prefix(TOKENS, DATA) == BLOCKS


def test_the_tenant_named_default_has_what_was_stored_without_tenants(helixkv: Binary) -> None:
    server = helixkv.serve(disk="32MiB")
    client = Client(server.address)
    client.create(BLOCK_BYTES)
    client.put(TOKENS, DATA, durable=True)
    server.stop()
    server = serve_tenants(helixkv, [tenant("a"), tenant("default")], disk="32MiB")
    assert client_of(server, "default").exact_prefix(TOKENS, DATA) == BLOCKS
    assert not client_of(server, "a").call("ListNamespaces").namespaces


def test_a_token_for_some_namespaces(helixkv: Binary) -> None:
    server = serve_tenants(helixkv, [tenant("a")])
    owner, scoped = client_of(server, "a"), client_of(server, "a", "scoped")
    for name in ["ns", "ns2"]:
        owner.create(BLOCK_BYTES, name)
    owner.put(TOKENS, OTHER_DATA, namespace="ns2")
    scoped.put(TOKENS, DATA)
    assert scoped.exact_prefix(TOKENS, DATA) == BLOCKS
    assert [space.name for space in scoped.call("ListNamespaces").namespaces] == ["ns"]
    refusals = set()
    for name in ["ns2", "absent"]:
        refusals.add(failure(scoped.get, TOKENS, namespace=name))
        refusals.add(failure(scoped.put, TOKENS, DATA, namespace=name))
        refusals.add(failure(scoped.call, "GetNamespace", name=name))
        for method in ["Lookup", "Prefetch", "Delete"]:
            refusals.add(failure(scoped.call, method, chain=scoped.chain(TOKENS, name)))
    assert [code for code, _ in refusals] == [StatusCode.PERMISSION_DENIED]
    # Or it could give its own name the spec, and so the blocks, of another.
    assert failure(scoped.call, "DeleteNamespace", name="ns")[0] == StatusCode.PERMISSION_DENIED
    assert failure(scoped.call, "CreateNamespace", name="ns", spec=spec_of(4096))[0] == StatusCode.PERMISSION_DENIED


def test_named_contexts_keep_to_their_tenant_and_namespace(helixkv: Binary) -> None:
    server = serve_tenants(helixkv, [tenant("a"), tenant("b")], disk="32MiB")
    a, b, scoped = client_of(server, "a"), client_of(server, "b"), client_of(server, "a", "scoped")

    def fetch(client: Client, name: str) -> list[int]:
        return list(next(client.call("GetContext", name=name)).chain.token_ids)

    def observe() -> list:
        changes = [failure(b.call, method, name="other") for method in ["UpdateContext", "DeleteContext"]]
        return [*changes, failure(fetch, b, "other"), b.call("ListContexts"), failure(fetch, scoped, "other")]

    before = observe()
    for name, namespace in {"own": "ns", "other": "ns2"}.items():
        a.create(BLOCK_BYTES, namespace)
        put_named(a, name, TOKENS, DATA, namespace=namespace)
    assert observe() == before
    assert fetch(scoped, "own") == fetch(client_of(server, "a", "read"), "other") == TOKENS
    assert failure(put_named, scoped, "other", TOKENS, DATA)[0] == StatusCode.PERMISSION_DENIED
    for method in ["UpdateContext", "DeleteContext"]:
        assert failure(scoped.call, method, name="other")[0] == StatusCode.PERMISSION_DENIED
    assert failure(scoped.call, "ListContexts")[0] == StatusCode.PERMISSION_DENIED
    b.create(BLOCK_BYTES, "ns2")
    put_named(b, "other", TOKENS, OTHER_DATA, namespace="ns2")
    b.call("DeleteContext", name="other", purge=True)
    assert fetch(a, "other") == TOKENS and a.exact_prefix(TOKENS, DATA, namespace="ns2") == BLOCKS


def test_a_buffer_belongs_to_one_tenant_and_each_has_its_share_of_them(helixkv: Binary) -> None:
    server = serve_tenants(helixkv, [tenant(f"t{i}") for i in range(128)])
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (4 * 512, 4 * 512))
    a, b = client_of(server, "t0"), client_of(server, "t127")
    for client in [a, b]:
        client.create(BLOCK_BYTES)
        client.put(TOKENS, DATA)
    buffers = [Buffer(a, len(DATA)) for _ in range(512 // 128)]
    assert b"free some" in offer(a.call("GetLocalSocket"), [memfd(4096)])[1]

    def get(client: Client, **region: bytes) -> list:
        request = pb.GetRequest(chain=client.chain(TOKENS), region=buffers[0].region(**region))
        return list(client.stub.GetLocal(iter([request]), timeout=PATIENCE_S))

    assert failure(get, b) == failure(get, b, handle=bytes(len(buffers[0].handle)))
    assert not any(buffers[0].bytes[:])
    get(a)
    assert buffers[0].bytes[:] == DATA
    Buffer(b, 4096)


def test_a_flood_of_calls_fills_only_its_own_tenants_room(helixkv: Binary) -> None:
    tenants = [tenant("a", running_calls=2, waiting_calls=3), tenant("b")]
    server = serve_tenants(helixkv, tenants, "--stall-timeout=3600")
    a, b = client_of(server, "a"), client_of(server, "b", "operator")
    requests: queue.Queue = queue.Queue()
    stalled = [a.stub.GetLocal(iter(requests.get, None), timeout=PATIENCE_S) for _ in range(80)]
    try:
        wait_until(lambda: sum(call.done() for call in stalled) == 75)
        assert {call.code() for call in stalled if call.done()} == {StatusCode.RESOURCE_EXHAUSTED}
        wait_until(lambda: b.stats()["rpc_calls_waiting"] == 3)
        b.create(BLOCK_BYTES)
        b.put(TOKENS, DATA)
        assert b.exact_prefix(TOKENS, DATA) == BLOCKS
    finally:
        for _ in stalled:
            requests.put(None)
    wait_until(lambda: all(call.done() for call in stalled))
    a.create(BLOCK_BYTES)


def test_the_commands_take_a_token_in_three_ways(helixkv: Binary, tmp_path: Path) -> None:
    token = token_of("a")
    entry = f"{{sha256: {hashlib.sha256(token.encode()).hexdigest()}, rights: write}}"
    path = write_tenants(helixkv, f"\ufefftenants:\r\n- tokens: [{entry}]\r\n  name: a\r\n  dram: 10 gb\r\n")
    path.chmod(0o644)
    server = helixkv.serve("--tenants", path)
    assert "chmod 600" in server.log
    (tmp_path / "token").write_text(token + "\r\n")
    (tmp_path / "tokens.json").write_text(json.dumps(TOKENS))
    (tmp_path / "in").write_bytes(DATA)
    at = ["--server", server.address]
    chain = [*at, "--namespace=ns", "--tokens=tokens.json"]
    Client(server.address, token=token).create(BLOCK_BYTES)
    helixkv.run("put", *chain, "--data=in", "--token", token)
    helixkv.run("get", *chain, "--out=local", "--token-file=token", env={"HELIXKV_TOKEN": "weaker"})
    helixkv.run("get", *chain, "--out=far", "--grpc-only", "--connections=2", env={"HELIXKV_TOKEN": token})
    assert (tmp_path / "local").read_bytes() == (tmp_path / "far").read_bytes() == DATA
    assert "needs a token" in helixkv.error("stats", *at)
    for bad, text in [(SECRET, "does not know"), (f"{SECRET}\nx", "one word")]:
        error = helixkv.error("stats", *at, "--token", bad)
        assert text in error and SECRET not in error
    assert "cannot open absent" in helixkv.error("stats", *at, "--token-file=absent")


def test_bench_and_replay_work_as_a_tenant(helixkv: Binary, tmp_path: Path) -> None:
    server = serve_tenants(helixkv, [tenant("a", dram="32MiB")])
    at = ["--server", server.address, "--token", token_of("a")]
    assert helixkv.json("bench", "store", *at, "--path=local", "--block-size=64KiB", "--total=1MiB")["get_gb_per_s"]
    (tmp_path / "trace").write_text('{"timestamp": 0, "input_length": 1024, "hash_ids": [1, 2]}\n' * 2)
    assert helixkv.json("replay", "trace", *at)["hit_rate"] == 0.5


def test_the_manuals_file_loads(helixkv: Binary) -> None:
    example = (Path(__file__).parents[2] / "docs/guides/security.md").read_text().split("```yaml\n")[1].split("```")[0]
    server = helixkv.serve("--tenants", write_tenants(helixkv, example))
    assert "chmod" not in server.log
    assert "rpc_calls_denied" in Client(server.address, token="replace-me-with-another-one").stats()


HEAD = "tenants:\n- name: a\n  tokens:\n"
LONG = SECRET * 2
GOOD = f"  - token: {LONG}\n    rights: read\n"


def test_a_bad_tenants_file_is_named_by_line_and_never_quoted(helixkv: Binary) -> None:
    for text, line, cause in [
        (f"{LONG}\n", 1, "expected the line 'tenants:'"),
        (f"{HEAD}  - {LONG}\n", 4, "must be a list of entries"),
        (f"{HEAD}  - {LONG}: read\n", 4, "unknown key"),
        (f"{HEAD}  - {{token {LONG}}}\n", 4, "unknown key"),
        (f"{HEAD}  - token: *{LONG}\n", 4, "one plain value"),
        (f'{HEAD}  - token: "{LONG}\n', 5, "not valid YAML"),
        (f"{HEAD}  - token: {LONG} x\n", 4, "one word"),
        (f"{HEAD}  - token: {SECRET}\n", 4, "at least 16"),
        (f"{HEAD}  - sha256: {LONG}\n", 4, "64 hex digits"),
        (f"{HEAD}  - token: {LONG}\n", 4, "lacks 'rights'"),
        (f"{HEAD}  - rights: {LONG}\n", 4, "read, write or operator"),
        (f"{HEAD}{GOOD}    rights: write\n", 6, "set twice"),
        (f"{HEAD}{GOOD}    namespaces: []\n", 6, "has no value"),
        (f"{HEAD}{GOOD}    namespaces: [{LONG}!]\n", 6, "namespace's name"),
        (f"{HEAD}{GOOD}{GOOD}", 6, "in the file twice"),
        (f"{HEAD}{GOOD}  dram: {LONG}\n", 6, "must be a size"),
        (f"{HEAD}{GOOD}  running-calls: 65\n", 6, "from 1 to 64"),
        (f"{HEAD}{GOOD}- name: a\n", 6, "earlier tenant"),
        (f"{HEAD}{GOOD}- name: b\n    {LONG}\n", 6, "tenant's name"),
        (f"{HEAD}{GOOD}- dram: 1GB\n", 6, "lacks a 'name'"),
        ("tenants:\n" + "".join(f"- name: t{i}\n" for i in range(129)), 130, "at most 128"),
    ]:
        error = helixkv.error("serve", "--listen=127.0.0.1:0", "--tenants", write_tenants(helixkv, text))
        assert f"tenants.yaml line {line}: " in error and cause in error and SECRET not in error, text
    assert "no tokens" in helixkv.error("serve", "--listen=127.0.0.1:0", "--tenants", write_tenants(helixkv, ""))


def test_all_that_the_server_creates_is_private(helixkv: Binary, tmp_path: Path) -> None:
    server = helixkv.serve("--record-trace=trace", disk="32MiB", listen="unix:socket", umask=0)
    at = ["--server", server.address]
    helixkv.run("namespace", "create", "ns", *at, "--layers=4", "--kv-heads=4", "--head-dim=16", "--dtype=fp16")
    (tmp_path / "tokens.json").write_text(json.dumps(TOKENS))
    (tmp_path / "in").write_bytes(DATA)
    helixkv.run("put", *at, "--namespace=ns", "--tokens=tokens.json", "--data=in", "--durable")
    paths = [tmp_path / "trace", tmp_path / "socket", helixkv.data_dir, *helixkv.data_dir.rglob("*")]
    assert "CURRENT" in [path.name for path in paths]
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
