"""Layer groups through the Python package, against the plain model in support/groups.py."""

import asyncio
import re
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import helixkv as hx
import numpy as np
import pytest
from support.binary import PATIENCE_S
from support.groups import MIXED, RECURRENT, SLIDING, STATE_ONLY, GroupClient, Model
from support.relay import Relay

ROOT = Path(__file__).parents[2]
TOKENS = list(range(1000, 1480))
CHAIN = hx.Chain("ns", TOKENS)
each_path = pytest.mark.parametrize("path", ["direct", "ring", "grpc"])


def spec_of(groups, **fields):
    return hx.Spec(groups=[hx.Group(**asdict(group)) for group in groups], **fields)


def connect(address, groups, path="ring"):
    client = hx.Client(address, timeout=PATIENCE_S, local=path != "grpc")
    client.create_namespace("ns", spec_of(groups))
    return client


def same(got, want):
    return bytes(got) == bytes(want)


@pytest.mark.parametrize("groups", [SLIDING, RECURRENT, MIXED, STATE_ONLY])
def test_a_layout_has_the_blocks_that_the_model_needs(groups):
    model, spec = Model(groups), spec_of(groups)
    assert spec.step_tokens == model.step
    for first in [0, 1, 5, 99]:
        most = 0
        for length in range(0, 300, 7):
            layout = hx.Layout(spec, length, hx.Part(first_block=first))
            blocks = model.blocks(length // model.step * model.step, first * model.step)
            assert [(n, block) for n, own in layout.groups.items() for block in own.blocks] == blocks
            size = sum(groups[n].layers * groups[n].kv_heads * groups[n].head_bytes for n, _ in blocks)
            most = max(most, size)
            assert layout.size_bytes == size and most <= layout.max_bytes
            assert layout.max_bytes == size or groups is MIXED


@each_path
def test_resume_points_take_every_path(helixkv, path):
    server, model = helixkv.serve(), Model(MIXED)
    client = connect(server.address, MIXED, path)
    spec = client.get_namespace("ns").spec
    assert (spec.layer_groups, spec.block_tokens) == (spec_of(MIXED).layer_groups, model.step)
    size = hx.Layout(spec, len(TOKENS)).max_bytes
    memory = client.empty(size) if path == "direct" else np.empty(size, np.uint8)
    missed = client.get(CHAIN, memory)
    assert missed.tokens == missed.data.size == missed.groups[3].keys.size == 0

    for first, end in [(0, 168), (168, 480)]:
        part = hx.Part(first_block=first // model.step)
        data = memory[: hx.Layout(spec, end, part).size_bytes]
        data[:] = np.frombuffer(model.data(TOKENS, end, first), np.uint8)
        stored = client.put(hx.Chain("ns", TOKENS[:end]), data, part=part)
        assert (stored.tokens, stored.local) == (end, path != "grpc")
    assert GroupClient(server.address).resume(model, TOKENS) == 480
    for out in (memory, None):
        for length, first, position in [(480, 0, 480), (479, 0, 168), (480, 432, 480), (300, 24, 168), (300, 192, 192)]:
            found = client.get(hx.Chain("ns", TOKENS[:length]), out, part=hx.Part(first_block=first // model.step))
            assert first + found.tokens == found.layout.tokens == position
            assert same(found.data, model.data(TOKENS, position, first))
    assert client.prefetch(CHAIN).tokens == 480
    with pytest.raises(hx.InvalidError, match="these blocks need"):
        client.get(CHAIN, memory[:100])

    fork = hx.Chain("ns", TOKENS[:300] + [7] * 50)
    match = client.lookup(fork)
    assert (match.tokens, match.full_tokens) == (168, 288)
    sparse = model.data(TOKENS, 288, numbers=[0, 1, 2])
    assert client.put(hx.Chain("ns", TOKENS[:288]), sparse, part=hx.Part(groups=[0, 1, 2])).tokens == 288
    assert same(client.get(fork).data, model.data(TOKENS, 288))
    assert client.delete(CHAIN, first_block=8) and client.lookup(CHAIN).tokens == 168


def test_views_name_every_plane_and_slices_join(helixkv):
    model = Model(MIXED)
    client, spec = connect(helixkv.serve().address, MIXED), spec_of(MIXED)
    chain = hx.Chain("ns", TOKENS[:120])
    for head in range(3):
        part = hx.Part(
            groups=[hx.GroupPart(n, first_head=head, heads=1) for n, g in enumerate(MIXED) if head < g.kv_heads]
        )
        layout = hx.Layout(spec, 120, part)
        data = client.empty(layout.size_bytes)
        for n, view in layout.views(data).items():
            own = view.layout
            rows = [model.row(TOKENS, n, block, layer, own.heads) for block in own.blocks for layer in own.layers]
            view.data[:] = np.frombuffer(b"".join(rows), np.uint8)
        assert client.put(chain, data, part=part, write_id=3).tokens == (120 if head == 2 else 0)

    part = hx.Part(groups=[hx.GroupPart(0, first_layer=1), 1, 2, hx.GroupPart(3, first_token=48), 4])
    found = client.get(CHAIN, part=part)
    names = ["keys", "values", "states", "key_scales", "value_scales"]
    planes = {n: {k: a for k in names if (a := getattr(view, k)) is not None} for n, view in found.groups.items()}
    assert {n: {k: (a.dtype.name, *a.shape) for k, a in each.items()} for n, each in planes.items()} == {
        0: {
            "keys": ("uint8", 6, 1, 2, 4, 24),
            "values": ("uint8", 6, 1, 2, 4, 8),
            "key_scales": ("float32", 6, 1, 2, 4),
            "value_scales": ("float32", 6, 1, 2, 4),
        },
        1: {"states": ("uint8", 1, 2, 3, 33)},
        2: {"keys": ("float16", 3, 1, 2, 8, 8), "values": ("float16", 3, 1, 2, 8, 8)},
        3: {"keys": ("float16", 3, 2, 1, 6, 72)},
        4: {"keys": ("uint8", 20, 3, 1, 6, 16), "key_scales": ("float32", 20, 3, 1, 6)},
    }
    assert found.layout.groups[0].tokens == range(96, 120)
    for n, own in found.layout.groups.items():
        assert all(np.shares_memory(array, found.data) for array in planes[n].values())
        for cell in np.ndindex(len(own.blocks), len(own.layers), len(own.heads)):
            head = b"".join(array[cell].tobytes() for array in planes[n].values())
            assert head == model.row(TOKENS, n, own.blocks[cell[0]], own.layers[cell[1]], [cell[2]])


def test_a_namespace_without_groups_has_one_full_group(helixkv):
    client = connect(helixkv.serve().address, SLIDING[:1])
    kv = np.random.default_rng(1).random((2, 3, 2, 2, 16, 64)).astype(np.float16)
    client.put(hx.Chain("ns", TOKENS[:40]), kv)
    found = client.get(CHAIN, part=hx.Part(first_layer=1, first_head=1))
    assert not found.spec.groups and client.lookup(CHAIN).full_tokens == 32
    assert np.array_equal(found.groups[0].values, kv[:, 1:, 1:, 1])
    late = hx.Part(groups=[hx.GroupPart(0, first_token=32)])
    assert client.put(hx.Chain("ns", TOKENS[:64]), kv, part=late).tokens == 64
    for first_token, blocks, tokens, expected in [(48, 0, 48, kv[1:]), (48, 1, 16, kv[:0]), (80, 0, 64, kv[:0])]:
        part = hx.Part(first_block=1, blocks=blocks, groups=[hx.GroupPart(0, first_head=1, first_token=first_token)])
        found = client.get(CHAIN, part=part)
        assert found.tokens == tokens and np.array_equal(found.groups[0].keys, expected[:, :, 1:, 0])
    assert hx.Layout(hx.Spec(opaque_block_bytes=100), 3).size_bytes == 300


@each_path
def test_a_get_that_loses_a_block_finds_the_resume_point_before(helixkv, path):
    server, model = helixkv.serve(disk="64MiB"), Model(RECURRENT)
    client = connect(server.address, RECURRENT)
    for end in [64, 320, 480]:
        client.put(hx.Chain("ns", TOKENS[:end]), model.data(TOKENS, end), durable=True)
    server.stop()
    helixkv.flip_bit(model.row(TOKENS, 1, 29, 2)[:32])
    helixkv.flip_bit(model.row(TOKENS, 2, 19, 0)[:32])
    client = connect(helixkv.serve(disk="64MiB").address, RECURRENT, path)
    found = client.get(CHAIN, client.empty(len(model.data(TOKENS))) if path == "direct" else None)
    assert found.tokens == 64 and same(found.data, model.data(TOKENS, 64))


def test_a_damaged_get_starts_again(helixkv):
    server, model = helixkv.serve(), Model(RECURRENT)
    connect(server.address, RECURRENT).put(CHAIN, model.data(TOKENS))
    relay = Relay(int(server.address.rpartition(":")[2]))
    relay.marker, relay.max_flips = model.row(TOKENS, 2, 29, 1)[:8], 1
    with connect(relay.address, RECURRENT, "grpc") as client:
        assert same(client.get(CHAIN).data, model.data(TOKENS)) and relay.flips == 1
    relay.close()


def test_named_contexts_and_asyncio(helixkv):
    server, model, spec = helixkv.serve(disk="64MiB"), Model(RECURRENT), spec_of(RECURRENT, fingerprint=b"f" * 32)

    async def main():
        async with hx.AsyncClient(server.address, timeout=PATIENCE_S) as client:
            space = await client.create_namespace("ns", spec)
            assert await client.find_namespace("other", spec) == space
            assert await client.list_namespaces() == [await client.create_namespace("ns", space.spec)]
            await client.create_context("doc", hx.Chain("ns", TOKENS[:70]), model.data(TOKENS, 64))
            info, chain = await client.get_context("doc")
            assert info.size_bytes == hx.Layout(spec, 70).size_bytes
            assert same((await client.get(chain)).data, model.data(TOKENS, 64))
            assert await client.delete_context("doc") == 6

    asyncio.run(main())


def test_bad_groups_and_parts_are_named(helixkv):
    client, spec = connect(helixkv.serve().address, SLIDING), spec_of(SLIDING)
    full, window = spec.groups
    for change in [{"kind": "ring"}, {"dtype": "int4"}, {"layers": -1}, {"head_dim": 1.5}, {"window_tokens": 0}]:
        with pytest.raises(hx.InvalidError, match=rf"groups\[1\]\.{next(iter(change))}"):
            client.create_namespace("bad", hx.Spec(groups=[full, replace(window, **change)]))
    with pytest.raises(hx.InvalidError, match=r"groups\[0\]\.kv_heads"):
        client.create_namespace("bad", hx.Spec(groups=[replace(full, kv_heads=0)]))
    with pytest.raises(hx.InvalidError, match="no layers of its own"):
        client.create_namespace("bad", replace(spec, layers=3))
    for part, words in [
        (hx.Part(layers=1), "part's groups"),
        (hx.Part(groups=[2]), "2"),
        (hx.Part(groups=[1, 0]), "rising order"),
        (hx.Part(groups=[hx.GroupPart(1, first_head=2)]), "goes past"),
        (hx.Part(groups=[hx.GroupPart(0, first_token=5)]), "first_token"),
    ]:
        with pytest.raises(hx.InvalidError, match=words):
            hx.Layout(spec, 480, part)
        with pytest.raises(hx.InvalidError, match=words):
            client.get(CHAIN, part=part)
    for memory, words in [(np.empty(8), "these blocks need"), (np.empty(1 << 20)[::2], "contiguous")]:
        with pytest.raises(hx.InvalidError, match=words):
            hx.Layout(spec, 480).views(memory)


def test_the_guides_example(helixkv):
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/clients.md").read_text(), re.DOTALL)[2]
    program = example.replace("127.0.0.1:7470", helixkv.serve().address)
    ran = subprocess.run([sys.executable, "-c", program], cwd=ROOT / "python", text=True, capture_output=True)
    assert ran.stdout == "matched 992 range(864, 992) (1, 6, 4, 4096)\n", ran.stderr
