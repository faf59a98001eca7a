"""Layer groups through the C client, against the plain model in support/groups.py."""

import functools
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.binary import PATIENCE_S, wait_until
from support.get_probe import GRPC, LOCAL
from support.groups import MIXED, SLIDING, Group, GroupClient, Model
from support.grpc_client import pb
from support.relay import Relay

TOKENS = list(range(1000, 1480))
NO_SPACE, CORRUPT, UNAVAILABLE, EMBEDDED = 5, 9, 11, 4
# Each is large enough to be cut for several connections, and their blocks have different lengths.
LARGE = [
    Group("window", 3, 2, 1024, block_tokens=8, window_tokens=100),
    Group("full", 3, 2, 256, block_tokens=12),
    Group("state", 5, 2, 65536, "fp32", block_tokens=24),
    Group("window", 2, 2, 1024, block_tokens=4, window_tokens=256, chunked=True),
]
WAYS = [
    {**path, "callback": callback, "by_layer": by_layer}
    for path in ({}, {"local": 1}, {"connections": 16})
    for callback in (0, 1)
    for by_layer in (0, 1)
]


class Rig:
    """A namespace with resume points at 168 and 480. A part is (group, layers, heads, first token)."""

    def __init__(self, helixkv, groups, ends=(168, 480)):
        self.helixkv, self.model = helixkv, Model(groups)
        self.row = functools.cache(functools.partial(self.model.row, TOKENS))
        self.whole = [(n, range(g.layers), range(g.kv_heads), 0) for n, g in enumerate(groups)]
        self.start()
        self.stock.create_groups(self.model)
        for end in ends:
            self.stock.put_data(self.model, TOKENS[:end], self.data(end), durable=True)

    def start(self):
        self.server = self.helixkv.serve(disk="64MiB")
        self.address, self.stock = self.server.address, GroupClient(self.server.address)

    def data(self, position, first=0, parts=None, by_layer=False):
        rows = []
        for n, layers, heads, own_first in parts or self.whole:
            blocks = self.model.blocks(position, max(first, own_first), [n])
            cells = [(block, layer) for _, block in blocks for layer in layers]
            cells.sort(key=lambda cell: cell[1] if by_layer else 0)
            rows += [self.row(n, *cell, heads) for cell in cells]
        return b"".join(rows)

    def attempt(self, parts=(), tokens=480, **settings):
        words = [f"{name}={value}" for name, value in (settings | {"tokens": tokens}).items()]
        words += [f"part={n},{ls.start},{len(ls)},{hs.start},{len(hs)},{first}" for n, ls, hs, first in parts]
        command = [self.helixkv.path.parent / "tests/transfer_probe", self.address, *words]
        options = {"cwd": self.helixkv.directory, "env": self.helixkv.env, "timeout": PATIENCE_S, "text": True}
        *layers, result, error = subprocess.check_output(command, **options).splitlines()
        return SimpleNamespace(**json.loads(result), error=error, layers=[json.loads(line) for line in layers])

    def get(self, position, parts=(), **settings):
        result, first = self.attempt(parts, **settings), settings.get("first_block", 0) * self.model.step
        assert not result.status and first + result.tokens == position, (settings, result)
        expected = self.data(position, first, parts, settings.get("by_layer"))
        files = ["out", "layers"] if settings.get("by_layer") and result.matches else ["out"]
        exact = all((self.helixkv.directory / name).read_bytes() == expected for name in files)
        assert exact and len(expected) <= result.max_bytes, f"wrong bytes for {settings}"
        if result.matches:
            assert result.position == position and result.written == len(expected) * settings.get("callback", 0)
        if settings.get("by_layer"):
            bases = [sum(group.layers for group in self.model.groups[:n]) for n in range(len(self.model.groups))]
            seen = [(each["layer"], each["tokens"]) for each in result.layers if each["match"] == result.matches]
            assert seen == [(bases[n] + layer, result.tokens) for n, ls, *_ in parts or self.whole for layer in ls]
        return result

    def put(self, position, parts=(), **settings):
        first = settings.get("first_block", 0) * self.model.step
        (self.helixkv.directory / "in").write_bytes(self.data(position, first, parts))
        result = self.attempt(parts, position, put=1, **settings)
        assert not result.status, result.error
        return result.tokens


def test_every_way_gets_the_exact_bytes(helixkv):
    rig = Rig(helixkv, LARGE)
    parts = [(0, range(1, 3), range(2), 0), (1, range(3), range(1, 2), 60), (2, range(1, 5), range(2), 0)]
    for way in WAYS:
        assert rig.get(168, blocks=19, **way).path == (LOCAL if way.get("local") else GRPC)
        rig.get(480, parts + rig.whole[3:], first_block=1, background=1, **way)
    for way in WAYS[1::3]:
        rig.get(0, tokens=167, **way)
    rig.get(456, rig.whole[1:2], tokens=470, connections=4)
    for connections in (1, 4):
        assert rig.attempt(refuse=1, connections=connections).status == NO_SPACE


@pytest.mark.parametrize("way", [{}, {"local": 1}, {"local": 1, "callback": 1}, {"callback": 1, "background": 1}])
def test_puts_of_resume_points_groups_and_slices(helixkv, way):
    rig = Rig(helixkv, MIXED, [])
    assert rig.put(168, **way) == 168 and rig.put(480, first_block=7, **way) == 480
    assert rig.put(288, rig.whole[:3], **way) == 288
    for head, tokens in enumerate([288, 288, 384]):
        parts = [(n, layers, range(head, head + 1), 0) for n, layers, heads, _ in rig.whole[:3] if head in heads]
        assert rig.put(384, parts, write_id=7, **way) == tokens
    assert [rig.stock.resume(rig.model, TOKENS[:end]) for end in (200, 300, 400, 480)] == [168, 288, 384, 480]
    rig.get(384, tokens=400, by_layer=1, **way)  # where the chunked window is empty


def test_a_namespace_without_groups_is_group_0(helixkv):
    rig = Rig(helixkv, SLIDING[:1], [160])
    assert rig.put(480, [(0, range(3), range(2), 160)]) == 480
    for way in WAYS[1::3]:
        rig.get(480, [(0, range(1, 3), range(1, 2), 64)], first_block=2, **way)
    rig.get(48, [(0, range(3), range(2), 64)], blocks=3)


@pytest.mark.parametrize(("way", "on_match"), [(WAYS[i], i in (3, 5, 9)) for i in (0, 1, 3, 5, 6, 9, 10)], ids=str)
def test_a_lost_get_starts_again_or_fails(helixkv, way, on_match):
    rig = Rig(helixkv, [replace(group, head_dim=group.head_dim // 2) for group in LARGE])
    rig.server.stop()
    helixkv.flip_bit(rig.row(2, 19, 4)[:32])
    rig.start()
    if on_match:
        assert rig.get(168, **way).matches == 2
        return
    handed_on = way["callback"] and "connections" not in way
    result = rig.attempt(no_on_match=1, **way)
    handed_on = handed_on or any(each["tokens"] == 480 for each in result.layers)
    assert (result.status, result.tokens) == ((UNAVAILABLE, 0) if handed_on else (0, 168)), result.error
    exact = handed_on or (helixkv.directory / "out").read_bytes() == rig.data(168, by_layer=way["by_layer"])
    assert exact


def test_a_broken_get_resumes_at_the_same_resume_point(helixkv):
    rig = Rig(helixkv, LARGE)
    relay = Relay(int(rig.address.rpartition(":")[2]))
    rig.address = relay.address
    for cell in [(0, 55, 1), (1, 30, 2), (2, 19, 3), (3, 119, 1)]:
        for way in ({"callback": 1}, {"callback": 1, "by_layer": 1}, {"connections": 3}):
            relay.marker, relay.max_flips = rig.row(*cell)[100:108], relay.flips + 1
            assert rig.get(480, **way).matches == 1
    assert relay.flips >= 10  # a marker may be cut in two
    relay.close()


@pytest.mark.parametrize("on_match", [True, False])
def test_a_get_never_resumes_at_another_position(helixkv, on_match):
    rig = Rig(helixkv, LARGE)
    relay = Relay(int(rig.address.rpartition(":")[2]))
    rig.address, relay.last_words = relay.address, rig.row(2, 19, 3)[100:108]
    with ThreadPoolExecutor() as threads:
        got = (
            threads.submit(rig.get, 168, callback=1)
            if on_match
            else threads.submit(rig.attempt, callback=1, no_on_match=1)
        )
        wait_until(lambda: relay.accepted > 1 or got.done())
        rig.stock.call("Delete", chain=rig.stock.chain(TOKENS), first_block=10)
    assert (got.result().status, got.result().matches) == ((0, 2) if on_match else (UNAVAILABLE, 0))
    relay.close()


def test_a_named_context_is_whole_or_an_error(helixkv):
    rig = Rig(helixkv, LARGE)
    rig.stock.put_data(rig.model, TOKENS, b"", context=pb.ContextOptions(name="name"))
    rig.get(480, named=1, connections=4)
    rig.server.stop()
    helixkv.flip_bit(rig.row(1, 20, 0)[:32])
    rig.start()
    assert [rig.attempt(named=1, connections=connections).status for connections in (4, 1)] == [CORRUPT] * 2


def test_a_pool_serves_them_through_any_member(helixkv, pool):
    rig = Rig(helixkv, LARGE, [])
    first, second = pool.start(2)
    GroupClient(first.address).create_groups(rig.model)
    rig.address = first.address
    assert rig.put(480, durable=1) == 480
    rig.address = second.address
    for way in (WAYS[9], WAYS[0]):
        assert rig.get(480, **way).path == GRPC


def test_an_embedded_store(helixkv):
    rig = Rig(helixkv, MIXED, [168])
    rig.server.stop()
    rig.address = f"--data-dir={helixkv.data_dir}"
    helixkv.env["LD_LIBRARY_PATH"] = str(helixkv.path.parent)  # ASan's dlopen ignores the run path
    assert rig.put(288, first_block=7, callback=1) == 288 and rig.put(480, first_block=12) == 480
    for way in WAYS[:4]:
        assert rig.get(288, tokens=479, **way).path == EMBEDDED
