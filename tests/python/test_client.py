"""The Python package against a real server, with stock grpcio as the other party."""

import array
import asyncio
import gc
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import helixkv as hx
import numpy as np
import pytest
from support.binary import PATIENCE_S, wait_until
from support.grpc_client import KIB, Client, context, part_of
from support.tenants import serve_tenants, tenant, token_of

BLOCK = 256 * KIB
SPEC = hx.Spec(layers=4, kv_heads=4, head_dim=256, dtype="fp16")
TOKENS, DATA = context(75, BLOCK)  # more than twice around a ring
CHAIN = hx.Chain("ns", TOKENS)


def connect(server, **options):
    client = hx.Client(server.address, **{"timeout": PATIENCE_S, **options})
    assert client.create_namespace("ns", SPEC).block_bytes == BLOCK
    return client


def same(got, want):
    """Not in an assertion, where a failure would have pytest compare and print megabytes."""
    return bytes(got) == bytes(want)


@pytest.mark.parametrize("path", ["direct", "ring", "grpc"])
def test_every_path_moves_the_exact_bytes(helixkv, path):
    server = helixkv.serve()
    client, stock = connect(server, local=path != "grpc"), Client(server.address)
    memory = client.empty(len(DATA) + 3)[3:] if path == "direct" else np.empty(len(DATA), np.uint8)
    assert client.get(CHAIN, memory).tokens == 0
    memory[:] = np.frombuffer(DATA, np.uint8)
    stored = client.put(hx.Chain("ns", np.array([*TOKENS, 7]), salt="é"), memory)
    assert stored == hx.Stored(tokens=len(TOKENS), new_tokens=len(TOKENS), local=path != "grpc")
    assert stock.exact_prefix(TOKENS, DATA, salt="é".encode()) == 75

    stock.put(TOKENS[: 70 * 16], DATA[: 70 * BLOCK])
    memory[:] = 0
    for out in (memory, None):
        found = client.get(CHAIN, out)
        assert (found.tokens, found.local) == (70 * 16, path != "grpc")
        assert same(found.data, DATA[: 70 * BLOCK])
    assert same(memory[: 70 * BLOCK], DATA[: 70 * BLOCK])
    part = hx.Part(first_block=3, blocks=5, first_layer=1, layers=2, first_head=3)
    assert same(client.get(CHAIN, memory, part=part).data, part_of(DATA, range(3, 8), [1, 2], [3], (75, 4, 4)))
    assert client.lookup(CHAIN) == hx.Match(tokens=1120, device_tokens=0, dram_tokens=1120, disk_tokens=0)
    assert client.stats()["rpc_buffers"] == {"direct": 2, "ring": 1, "grpc": 0}[path]
    with pytest.raises(hx.InvalidError, match=f"need {len(DATA)} bytes"):
        client.get(CHAIN, memory[:-1])
    assert client.get(hx.Chain("ns", []), memory).tokens == client.put(hx.Chain("ns", [1]), b"").tokens == 0


def test_a_server_that_refuses_rings_still_takes_buffers(helixkv, monkeypatch):
    monkeypatch.setattr(hx._ring.Ring, "kind", b"\x09")  # as a ring is to an older server
    client = connect(helixkv.serve())
    assert not client.put(CHAIN, DATA).local
    found = client.get(CHAIN, client.empty(len(DATA)))
    assert found.local and same(found.data, DATA)


def test_many_short_transfers_through_one_ring(helixkv):
    """More than its socket has room for packets, if any were left there."""
    client = connect(helixkv.serve())
    chain, out = hx.Chain("ns", TOKENS[: 9 * 16]), np.empty(9 * BLOCK, np.uint8)
    assert all(client.put(hx.Chain("ns", TOKENS[:16]), DATA[:BLOCK]).local for _ in range(300))
    client.put(chain, DATA[: 9 * BLOCK])
    assert all(client.get(chain, out).local for _ in range(300)) and same(out, DATA[: 9 * BLOCK])


@pytest.mark.parametrize(
    ("event", "error"), [("kill", hx.UnavailableError), ("freeze", hx.DeadlineError), ("close", hx.UnavailableError)]
)
def test_a_get_that_loses_its_server_within_the_ring(helixkv, monkeypatch, event, error):
    server = helixkv.serve()
    client = connect(server)
    client.put(CHAIN, DATA)

    def interrupt(_):
        monkeypatch.undo()
        server.kill() if event == "kill" else freeze(server)
        if event == "close":
            client.close()

    monkeypatch.setattr(hx._ring.Ring, "_tell_server", interrupt)
    with pytest.raises(error):
        client.get(CHAIN, timeout=1 if event == "freeze" else 10 * PATIENCE_S)


def test_slices_extras_and_opaque_keys(helixkv):
    client = connect(helixkv.serve())
    for head in range(4):
        data = part_of(DATA, range(2), range(4), [head], (75, 4, 4))
        client.put(hx.Chain("ns", TOKENS[:32]), data, part=hx.Part(first_head=head, heads=1), write_id=9)
    assert same(client.get(CHAIN).data, DATA[: 2 * BLOCK])
    assert client.lookup(hx.Chain("ns", TOKENS, extras={1: b"image"})).tokens == 16
    assert client.delete(CHAIN, first_block=1) == 1

    spec = hx.Spec(opaque_block_bytes=4096, fingerprint=b"f" * 32)
    space = client.find_namespace("some/model", spec)
    assert client.find_namespace("other", spec).name == client.create_namespace(space.name, space.spec).name
    client.put(hx.Chain(space.name, keys=[b"a", b"b"]), array.array("B", DATA[:8192]))
    assert same(client.get(hx.Chain(space.name, keys=[b"b", b"c"], parent_key=b"a")).data, DATA[4096:8192])


def test_named_contexts(helixkv):
    client = connect(helixkv.serve(disk="64MiB"))
    client.create_context("doc", hx.Chain("ns", TOKENS[:40], salt=b"\0s"), DATA[: 2 * BLOCK], ttl=3600)
    client.create_context("fork", hx.Chain("ns", TOKENS[:16], salt=b"\0s"), pin="dram")
    info, chain = client.get_context("doc")
    assert (info.tokens, info.size_bytes, round(info.expires - info.created)) == (40, 2 * BLOCK, 3600)
    assert chain.tokens.tolist() == TOKENS[:40] and same(client.get(chain).data, DATA[: 2 * BLOCK])
    client.update_context("doc", ttl=0)
    listed = [(each.name, each.pin, each.expires) for each in client.list_contexts()]
    assert listed == [("doc", "disk", None), ("fork", "dram", None)]
    assert client.delete_context("doc", purge=True) == 1
    with pytest.raises(hx.NotFoundError):
        client.get(chain)


def test_a_models_spec_is_the_commands(helixkv, tiny_models):
    server = helixkv.serve()
    client = connect(server)
    for name, directory in tiny_models.items():
        helixkv.run("namespace", "create", f"by-{name}", f"--model={directory}", f"--server={server.address}")
        assert client.find_namespace(directory, hx.model_spec(directory)).name == f"by-{name}"
    directory = tiny_models["qwen3"]
    names = [client.find_namespace(directory, hx.model_spec(directory, dtype)).name for dtype in ("bf16", "fp32")]
    assert names[0] == "qwen3" and names[1].startswith("qwen3@")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sliding_window": 4096}, "sliding_attention"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"mamba_d_state": 16}, "state-space"),
        ({"rope_scaling": {"type": "dynamic"}}, "dynamic RoPE"),
        ({"text_config": {"num_hidden_layers": 1}}, "no 'num_attention_heads'"),
    ],
)
def test_a_cache_that_cannot_be_stored_is_refused(tmp_path, settings, cause):
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(hx.InvalidError, match=cause):
        hx.model_spec(tmp_path)


def test_bad_input_is_named(helixkv):
    server = serve_tenants(helixkv, [tenant("a")])
    client = connect(server, token=token_of("a"))
    reader = hx.Client(server.address, token=token_of("a", "read"))
    failures = [
        (hx.InvalidError, "HOST:PORT", lambda: hx.Client("http://127.0.0.1:1")),
        (hx.InvalidError, "line break", lambda: hx.Client(token="secret\n")),
        (hx.InvalidError, "cannot read /no/ca", lambda: hx.Client(tls=hx.Tls(ca="/no/ca"))),
        (hx.InvalidError, "timeout is 0", lambda: client.stats(timeout=0)),
        (hx.InvalidError, "integers", lambda: client.lookup(hx.Chain("ns", [-1]))),
        (hx.InvalidError, "integers", lambda: client.lookup(hx.Chain("ns", "text"))),
        (hx.InvalidError, "one list", lambda: client.lookup(hx.Chain("ns", [[1], [2]]))),
        (hx.InvalidError, "writable", lambda: client.get(CHAIN, DATA)),
        (hx.InvalidError, "contiguous", lambda: client.get(CHAIN, np.empty(8)[::2])),
        (hx.InvalidError, "a list holds no bytes", lambda: client.put(CHAIN, [1])),
        (hx.InvalidError, "total_bytes is 1,", lambda: client.put(CHAIN, b"x")),
        (hx.InvalidError, "dtype is 'int4'", lambda: client.create_namespace("x", hx.Spec(dtype="int4"))),
        (hx.NotFoundError, "absent", lambda: client.get(hx.Chain("absent"))),
        (hx.NotFoundError, "no directory", lambda: hx.model_spec("/no/model")),
        (hx.ExistsError, "ns", lambda: client.create_namespace("ns", hx.Spec(opaque_block_bytes=1))),
        (hx.DeniedError, "token", lambda: hx.Client(server.address).stats()),
        (hx.DeniedError, "write", lambda: reader.put(CHAIN, DATA)),
    ]
    for kind, cause, call in failures:
        with pytest.raises(kind, match=cause):
            call()
    client.close()
    with pytest.raises(hx.InvalidError, match="closed"):
        client.stats()


def test_the_server_may_start_late_and_restart(helixkv):
    address = f"unix:{helixkv.directory}/s"
    client = hx.Client(address, timeout=PATIENCE_S)
    memory = client.empty(len(DATA))
    descriptors = len(os.listdir("/proc/self/fd"))
    for _ in range(40):
        with pytest.raises(hx.UnavailableError, match=address):
            client.get(CHAIN, memory)
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) < descriptors + 20
    server = helixkv.serve(listen=address, disk="64MiB")
    client.create_namespace("ns", SPEC)
    client.put(CHAIN, DATA, durable=True)
    for _ in range(2):
        for out in (memory, None):
            found = client.get(CHAIN, out)
            assert found.local and same(found.data, DATA)
        server.kill()
        memory[:] = 0
        server = helixkv.serve(listen=address, disk="64MiB")


def freeze(server):
    server.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, server.process.pid, os.WSTOPPED | os.WNOWAIT)


def test_a_stalled_server_keeps_the_array_until_it_confirms(helixkv):
    server = helixkv.serve()
    client = connect(server)
    client.put(CHAIN, DATA)
    memory = client.empty(len(DATA))
    client.get(CHAIN, memory)
    freeze(server)
    for out in (memory, None):
        with pytest.raises(hx.DeadlineError):
            client.get(CHAIN, out, timeout=0.1)
    assert not client.reclaim(memory)
    with pytest.raises(hx.BusyError, match="reclaim"):
        client.put(CHAIN, memory)
    server.process.send_signal(signal.SIGCONT)
    assert client.reclaim(memory, PATIENCE_S)
    assert same(client.get(CHAIN, memory).data, DATA)
    del memory, out
    gc.collect()
    wait_until(lambda: client.stats()["rpc_buffers"] == 0)


def test_threads_share_a_client_and_an_array(helixkv):
    client = connect(helixkv.serve())
    rows = client.empty((8, 4 * BLOCK))

    def work(number):
        tokens, data = context(4, BLOCK, seed=number + 1)
        client.put(hx.Chain("ns", tokens), data)
        return all(same(client.get(hx.Chain("ns", tokens), out).data, data) for out in [rows[number], None] * 3)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_asyncio(helixkv):
    server = helixkv.serve()

    async def main():
        async with hx.AsyncClient(server.address, timeout=10 * PATIENCE_S) as client:
            await client.create_namespace("ns", SPEC)
            await client.put(CHAIN, DATA)
            results = await asyncio.gather(*(client.get(CHAIN, part=hx.Part(first_block=i)) for i in range(72, 75)))
            assert [same(found.data, DATA[i * BLOCK :]) for i, found in enumerate(results, 72)] == [True] * 3
            freeze(server)
            with pytest.raises(asyncio.TimeoutError):  # the loop runs on, and the cancel reaches the call
                await asyncio.wait_for(client.get(CHAIN), 0.1)
            server.process.send_signal(signal.SIGCONT)
            assert (await client.lookup(CHAIN)).tokens == len(TOKENS)

    asyncio.run(main())
    public = {name for name in vars(hx.Client) if not name.startswith("_")}
    assert public == {name for name in vars(hx.AsyncClient) if not name.startswith("_")}
