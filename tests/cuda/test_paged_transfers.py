"""Whole contexts move to and from an engine's pages in one call, on emulated GPUs and in shared memory."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helixkv import (
    BusyError,
    Chain,
    Client,
    DeadlineError,
    Error,
    Group,
    GroupPart,
    InvalidError,
    Part,
    Spec,
    UnavailableError,
)
from helixkv._device import DeviceBuffer
from helixkv._wire import pb
from support.binary import PATIENCE_S, has_halted, wait_until
from support.paged_engine import PagedEngine

PLAIN = [("lpbthd", "u2")] * 2
# A row of 64 KiB, as in Llama-8B. With 130 blocks, a GPU takes the layers in bands of three or four.
LARGE = {"l": 5, "p": 130, "b": 1, "h": 8, "t": 16, "d": 128}
# A row of 8 KiB, which a drive can read in place.
SMALL = {"l": 3, "p": 40, "b": 1, "h": 4, "t": 16, "d": 32}
both_places = pytest.mark.parametrize("place", ["gpu", "memfd"])


class Rig:
    def __init__(self, helixkv, emulate):
        self.helixkv, self._emulate = helixkv, emulate

    def serve(self, *flags, direct=False, settings=None, **budgets):
        env = self._emulate(**settings or {}) if self._emulate else {}
        env |= {"CUFILE_ENV_PATH_JSON": "cufile.json"} if direct else {}
        self.server = self.helixkv.serve(*flags, env=env, **budgets)
        return self.server

    def engine(self, sizes, planes=PLAIN, gpu=0, server=None):
        library = self._emulate and self._emulate()["LD_PRELOAD"]
        return PagedEngine(server or self.server, planes, sizes, library, gpu)


@pytest.fixture
def place():
    return "gpu"


@pytest.fixture
def rig(helixkv, place, request):
    return Rig(helixkv, request.getfixturevalue("emulate") if place == "gpu" else None)


def shape_of(sizes, dtype="fp16"):
    return {"layers": sizes["l"], "kv_heads": sizes["h"], "head_dim": sizes["d"], "dtype": dtype}


def context(sizes):
    """A chain that fills the pages, and a place for each of its blocks."""
    count = sizes["p"] * sizes["b"]
    return Chain("ns", np.arange(16 * count)), np.random.default_rng(count).permutation(count).tolist()


def store(server, sizes, durable=False):
    """Random rows, with no zero byte, by the ordinary put."""
    chain, blocks = context(sizes)
    shape = (len(blocks), sizes["l"], sizes["h"], 2 * 16 * sizes["d"] * 2)
    rows = np.frombuffer(np.random.default_rng(1).bytes(int(np.prod(shape))), np.uint8).reshape(shape) | 1
    with Client(server.address, timeout=PATIENCE_S) as client:
        client.create_namespace("ns", Spec(**shape_of(sizes)))
        assert client.put(chain, rows, durable=durable).tokens == 16 * len(blocks)
    return chain, blocks, rows


def store_on_disk(rig, sizes, damaged=None):
    server = rig.helixkv.serve(disk="128MiB")
    chain, blocks, rows = store(server, sizes, durable=True)
    server.stop()
    if damaged:
        rig.helixkv.flip_bit(rows[damaged][-1, -64:].tobytes())
    return chain, blocks, rows


def watch(engine, load, blocks, rows):
    """Checks the pages at each report, and gives the reports as (layers, blocks)."""
    reports = []
    while load.layers < rows.shape[1]:
        count = load.wait(load.layers + 1)
        reports.append((load.layers, count))
        assert not count or np.array_equal(engine.rows(blocks[:count])[:, : load.layers], rows[:count, : load.layers])
    return reports


@both_places
@pytest.mark.parametrize(
    ("planes", "dtype", "sizes"),
    [
        ([("lpbthd", "u2"), ("plhbtd", "u2")], "fp16", {"l": 3, "p": 5, "b": 2, "h": 4, "t": 16, "d": 8}),
        ([("lphdbt", "u2"), ("lphbtd", "u2")], "fp16", {"l": 2, "p": 3, "b": 8, "h": 2, "t": 16, "d": 6}),
        ([("lpbthd", "u1")] * 2 + [("lpbth", "f4")] * 2, "fp8", {"l": 2, "p": 9, "b": 1, "h": 3, "t": 16, "d": 16}),
        ([("lpbthd", "u1")] * 2 + [("lhpbt", "f4")] * 2, "fp8", {"l": 2, "p": 4, "b": 2, "h": 3, "t": 16, "d": 7}),
        (PLAIN, "fp16", {"l": 130, "p": 3, "b": 1, "h": 1, "t": 16, "d": 8}),
        (PLAIN, "fp16", {"l": 2, "p": 1100, "b": 1, "h": 1, "t": 16, "d": 8}),
    ],
    ids=["two orders", "transposed keys", "fp8", "fp8 of odd size", "many layers", "many blocks"],
)
def test_planes_are_saved_and_loaded(rig, planes, dtype, sizes):
    rig.serve()
    engine, (chain, blocks) = rig.engine(sizes, planes), context(sizes)
    engine.client.create_namespace("ns", Spec(**shape_of(sizes, dtype)))
    engine.randomize()
    rows = engine.rows(blocks)
    assert engine.buffer.put(Chain("ns", range(16)), Part(), blocks[:1]) == 16
    assert engine.buffer.put(chain, Part(), blocks) == 16 * len(blocks)
    assert engine.client.get(chain).data.tobytes() == rows.tobytes()
    engine.memory[:] = 0
    others = blocks[:0:-1]
    assert engine.buffer.load(chain, Part(first_block=1), others).finish() == len(others)
    assert engine.holds_only(others, rows[1:])
    assert engine.stat("rpc_bounced_bytes") <= rows[0, 0].size  # the trial copy


@both_places
@pytest.mark.parametrize("dram", ["128MiB", "64MiB"], ids=["one lease", "lease and windows"])
def test_layers_are_in_place_when_they_are_reported(rig, place, dram):
    chain, blocks, rows = store(rig.serve(dram=dram), LARGE)
    engine = rig.engine(LARGE)
    copies = engine.stat("rpc_device_copies")
    with engine.buffer.load(chain, Part(), blocks) as load:
        reports = watch(engine, load, blocks, rows)
    assert len(reports) > 1 and {count for _, count in reports} == {130} and load.tokens == 130 * 16
    assert place == "gpu" or len(reports) == 5
    assert engine.stat("rpc_device_copies") - copies < 130 and engine.stat("rpc_leases") == 0


def fragment_dram(client):
    """Leaves 8 MiB with holes that are smaller than a block of SMALL, and end within its rows."""
    client.create_namespace("filler", Spec(opaque_block_bytes=19968))
    keys = [b"%d" % number for number in range(420)]
    for key in keys:
        client.put(Chain("filler", keys=[key]), bytes(19968))
    for key in keys[::2]:
        client.delete(Chain("filler", keys=[key]))


@pytest.mark.parametrize("memory", ["adjacent", "in several ranges"])
def test_ranks_on_several_gpus_move_their_slices_at_once(rig, memory):
    rig.serve(dram="8MiB")
    chain, blocks = context(SMALL)
    parts = [Part(first_layer=0, layers=1), Part(first_layer=1, heads=1), Part(first_layer=1, first_head=1)]
    sizes = [SMALL | {"l": 1}, SMALL | {"l": 2, "h": 1}, SMALL | {"l": 2, "h": 3}]
    ranks = [rig.engine(size, gpu=gpu) for gpu, size in enumerate(sizes)]
    client = ranks[0].client
    if memory == "in several ranges":
        fragment_dram(client)
    client.create_namespace("ns", Spec(**shape_of(SMALL)))
    for seed, rank in enumerate(ranks):
        rank.randomize(seed)
    rows = [rank.rows(blocks) for rank in ranks]
    with ThreadPoolExecutor() as threads:
        assert max(threads.map(lambda rank, part: rank.buffer.put(chain, part, blocks, 5), ranks, parts)) == 640
    assert client.get(chain).data.tobytes() == np.hstack([rows[0], np.concatenate(rows[1:], axis=2)]).tobytes()
    for rank in ranks:
        rank.memory[:] = 0
    loads = [rank.buffer.load(chain, part, blocks[::-1]) for rank, part in zip(ranks, parts, strict=True)]
    assert [load.finish() for load in loads] == [40] * 3
    assert all(rank.holds_only(blocks[::-1], own) for rank, own in zip(ranks, rows, strict=True))
    assert ranks[0].stat("rpc_bounced_bytes") < rows[0].size


def test_a_tier_that_cannot_all_be_pinned_still_serves(rig):
    chain, blocks, rows = store(rig.serve(dram="1280MiB", settings={"pinnable_gib": 1}), SMALL)
    engine = rig.engine(SMALL)
    wait_until(lambda: "unpinned memory" in rig.server.log)
    assert engine.buffer.get(chain, Part(), blocks) == 40 * 16 and engine.holds_only(blocks, rows)


def test_copies_are_cut_where_the_pinned_pieces_end(rig):
    """The emulator refuses a copy across two. The blocks take more than a piece, and a row's size divides none."""
    sizes = {"l": 2, "p": 2, "b": 1, "h": 3, "t": 16, "d": 4000}
    rig.serve(dram="320MiB")
    whole, head = rig.engine(sizes), rig.engine(sizes | {"h": 1})
    wait_until(lambda: whole.stat("rpc_pinned_bytes") == 320 << 20)
    whole.client.create_namespace("ns", Spec(**shape_of(sizes)))
    whole.randomize()
    chain, blocks = Chain("ns", range(16 * 180)), [0, 1] * 90
    rows = whole.rows([0, 1])
    assert whole.buffer.put(chain, Part(), blocks) == head.buffer.get(chain, Part(first_head=2), blocks) == 16 * 180
    assert head.holds_only([0, 1], rows[:, :, 2:])
    for first in range(0, 180, 2):
        assert whole.client.get(chain, part=Part(first_block=first, blocks=2)).data.tobytes() == rows.tobytes()


@both_places
def test_a_context_larger_than_dram_goes_to_disk_and_comes_back(rig):
    rig.serve(dram="8MiB", disk="128MiB")
    engine, (chain, blocks) = rig.engine(LARGE), context(LARGE)
    engine.client.create_namespace("ns", Spec(**shape_of(LARGE)))
    engine.randomize()
    rows = engine.rows(blocks)
    assert engine.buffer.put(chain, Part(), blocks) == 130 * 16
    engine.memory[:] = 0
    assert watch(engine, engine.buffer.load(chain, Part(), blocks), blocks, rows)[-1] == (5, 130)
    engine.memory[:] = 0
    assert engine.buffer.get(chain, Part(), blocks) == 130 * 16 and engine.holds_only(blocks, rows)


@both_places
def test_a_save_that_outgrows_the_budgets_keeps_its_start(rig):
    rig.serve(dram="8MiB")
    engine, (chain, blocks) = rig.engine(LARGE), context(LARGE)
    engine.client.create_namespace("ns", Spec(**shape_of(LARGE)))
    engine.randomize()
    assert engine.buffer.put(chain, Part(), blocks) == 25 * 16
    assert engine.client.get(chain).data.tobytes() == engine.rows(blocks[:25]).tobytes()


@pytest.mark.parametrize(
    ("place", "dram", "direct"),
    [("memfd", "128MiB", False), ("gpu", "128MiB", False), ("gpu", "8MiB", False), ("gpu", "128MiB", True)],
)
def test_damage_in_the_last_layer_lowers_the_count(rig, dram, direct):
    chain, blocks, rows = store_on_disk(rig, LARGE, damaged=(77, 4))
    rig.serve(dram=dram, disk="128MiB", direct=direct)
    engine = rig.engine(LARGE)
    reports = watch(engine, engine.buffer.load(chain, Part(), blocks), blocks, rows)
    assert reports[-1] == (5, 77) and len(reports) > 1
    assert reports[0][1] == 130 or not (direct or dram == "8MiB")  # one lease may have read the damage by then
    assert engine.stat("corrupt_blocks") == 1 and engine.client.lookup(chain).tokens == 77 * 16
    assert bool(engine.stat("rpc_direct_read_bytes")) == direct


@pytest.mark.parametrize("settings", [{}, {"storage_flags": 0}, {"fail_read": 2}], ids=["works", "absent", "fails"])
def test_gpudirect_storage_reads_what_dram_lacks(rig, settings):
    chain, blocks, rows = store_on_disk(rig, SMALL)
    rig.serve(disk="128MiB", direct=True, settings=settings)
    engine = rig.engine(SMALL | {"l": 2})
    engine.client.get(chain, part=Part(blocks=7))
    assert engine.buffer.get(chain, Part(first_block=2, first_layer=1), blocks[2:]) == 38 * 16
    assert engine.holds_only(blocks[2:], rows[2:, 1:]) and engine.stat("corrupt_blocks") == 0
    direct_bytes = engine.stat("rpc_direct_read_bytes")
    if settings:
        assert direct_bytes < rows[7:, 1:].size and bool(direct_bytes) == ("fail_read" in settings)
    else:
        assert direct_bytes == rows[7:, 1:].size and "GPUDirect Storage" not in rig.server.log
        wait_until(lambda: engine.client.lookup(chain).dram_tokens == 40 * 16)
    assert engine.buffer.unregister()


def test_a_direct_read_that_hangs_holds_neither_the_pages_nor_later_loads(rig):
    chain, blocks, rows = store_on_disk(rig, SMALL)
    server = rig.serve(disk="128MiB", direct=True, settings={"hang_read": 2})
    engine = rig.engine(SMALL)
    with engine.buffer.load(chain, Part(), blocks):
        wait_until(lambda: engine.stat("rpc_direct_read_bytes"))
    assert engine.buffer.reclaim(PATIENCE_S)
    engine.memory[:] = 0
    assert engine.buffer.get(chain, Part(), blocks) == 40 * 16 and engine.holds_only(blocks, rows)
    server.kill()  # a stop would wait 5 s for the read


@both_places
def test_nothing_lands_after_a_cancelled_load_is_confirmed(rig):
    chain, blocks, rows = store(rig.serve(dram="128MiB"), LARGE)
    engine = rig.engine(LARGE)
    for layers in (0, 1):
        with engine.buffer.load(chain, Part(), blocks) as load:
            load.wait(layers)
        assert engine.buffer.reclaim(PATIENCE_S)
        engine.memory[:] = 0
        # The emulator runs queued work only when later work is awaited.
        assert engine.buffer.get(chain, Part(blocks=1), [5]) == 16 and engine.holds_only([5], rows[:1])
    with pytest.raises(Error, match="closed before its end"):
        load.finish()
    load = engine.buffer.load(chain, Part(), blocks)
    engine.buffer.unregister()
    wait_until(lambda: engine.stat("rpc_leases") == engine.stat("rpc_buffers") == 0)


@pytest.mark.parametrize("place", ["memfd"])
def test_the_timeout_bounds_silence_and_not_the_call(rig):
    chain, blocks, _ = store(rig.serve(), SMALL)
    engine = rig.engine(SMALL)
    engine.client.timeout = 1
    load = engine.buffer.load(chain, Part(), blocks)
    engine.client.timeout = PATIENCE_S
    wait_until(lambda: engine.memory.all())
    time.sleep(1.1)
    assert load.finish() == 40
    rig.server.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: has_halted(rig.server.process.pid))
    engine.client.timeout = 0.05
    load = engine.buffer.load(chain, Part(), blocks)
    for _ in range(2):
        with pytest.raises(DeadlineError, match="silent"):
            load.wait(1)
    assert not engine.buffer.reclaim(0)


def test_the_pages_of_a_killed_servers_load_come_back_only_after_its_queued_work(rig):
    chain, blocks, _ = store(rig.serve(), SMALL)
    engine = rig.engine(SMALL)
    rig.server.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: has_halted(rig.server.process.pid))
    load, killed = engine.buffer.load(chain, Part(), blocks), time.monotonic()
    rig.server.kill()
    with pytest.raises(UnavailableError):
        load.finish()
    assert engine.buffer.reclaim(PATIENCE_S) and time.monotonic() - killed >= 0.25


def test_a_gpu_that_hangs_keeps_the_pages_until_the_server_ends(rig):
    """The first two pieces of work are the trial copy's kernels, and the third is its copy."""
    chain, blocks, rows = store(rig.serve(settings={"hang_work": 4}), SMALL)
    engine = rig.engine(SMALL)
    with pytest.raises(Error):
        engine.buffer.get(chain, Part(), blocks)
    wait_until(lambda: engine.stat("rpc_device_buffers") == 0)
    assert "hangs" in rig.server.log and not engine.buffer.reclaim(0.1)
    again = DeviceBuffer(engine.client, engine.described)
    assert not again.offer() and "hangs" in again.refusal and rig.engine(SMALL, gpu=1).buffer.unregister()
    assert engine.client.get(chain).data.tobytes() == rows.tobytes()
    rig.server.stop()
    assert engine.buffer.reclaim(PATIENCE_S)


@both_places
def test_a_lost_block_of_a_group_is_named(rig):
    spec = Spec(groups=[Group("window", **shape_of(SMALL), window_tokens=40), Group("full", **shape_of(SMALL))])
    chain, blocks = context(SMALL)
    full = Part(groups=[GroupPart(1)])
    rig.serve(disk="128MiB")
    engine = rig.engine(SMALL)
    engine.client.create_namespace("ns", spec)
    engine.randomize()
    rows = engine.rows(blocks)
    engine.buffer.put(chain, full, blocks)
    assert engine.buffer.put(chain, Part(groups=[0]), blocks[:3]) == 40 * 16
    rig.server.stop()
    rig.helixkv.flip_bit(rows[30, 2, 0, :64].tobytes())
    rig.serve(disk="128MiB")
    engine = rig.engine(SMALL | {"l": 2})
    window = engine.buffer.load(chain, Part(groups=[GroupPart(0, first_layer=1)]), [9, 8, 7])
    assert watch(engine, window, [9, 8, 7], rows[:3, 1:])[-1] == (2, 3) and window.tokens == 40 * 16
    load = engine.buffer.load(chain, Part(groups=[GroupPart(1, first_layer=1)]), blocks)
    assert watch(engine, load, blocks, rows[:, 1:])[-1] == (2, 30) and load.tokens == 0


@both_places
def test_a_member_of_a_pool_saves_and_loads_for_its_engine(rig, pool, request, place):
    pool.replicas = 1
    member = pool.prepare()
    member.binary.env |= request.getfixturevalue("emulate")() if place == "gpu" else {}
    member.start()
    pool.start(1)
    sizes = SMALL | {"p": 400, "h": 2}
    ranks = [rig.engine(sizes, server=member.server) for _ in range(2)]
    chain, blocks = context(sizes)
    ranks[0].client.create_namespace("ns", Spec(**shape_of(SMALL)))
    for number, rank in enumerate(ranks):
        rank.randomize(number)
        stored = rank.buffer.put(chain, Part(first_head=2 * number, heads=2), blocks, write_id=3)
    rows = np.concatenate([rank.rows(blocks) for rank in ranks], axis=2)
    assert stored == 400 * 16 and rank.client.get(chain).data.tobytes() == rows.tobytes()
    load = rank.buffer.load(chain, Part(first_head=1, heads=2), blocks)
    assert watch(rank, load, blocks, rows[:, :, 1:3])[-1] == (3, 400)
    assert (rank.stat("rpc_bounced_bytes") > rows.size) == (place == "gpu")


@pytest.mark.parametrize("place", ["memfd"])
def test_planes_and_block_numbers_are_checked(rig):
    chain, blocks, _ = store(rig.serve(), SMALL)
    engine = rig.engine(SMALL)
    cases = [
        (lambda buffer: buffer.planes.extend([buffer.planes[0]] * 3), "at most 4 planes"),
        (lambda buffer: buffer.planes[1].tensors.pop(), "a tensor for each of the 3 layers"),
        (lambda buffer: buffer.ClearField("heads"), "must make 1 to"),
        (lambda buffer: buffer.MergeFrom(pb.DeviceBuffer(run_bytes=2)), "has planes, heads and page_blocks, or else"),
        (lambda buffer: setattr(buffer.planes[1], "head_stride_bytes", 2**63), "reach past its tensor"),
        (lambda buffer: setattr(buffer.planes[1].tensors[2], "offset", engine.memory.size - 1), "outside its alloc"),
        (lambda buffer: setattr(buffer.planes[0].tensors[0], "ipc_handle", bytes(64)), "has no CUDA IPC handle"),
    ]
    for change, words in cases:
        described = pb.DeviceBuffer.FromString(engine.described.SerializeToString())
        change(described)
        buffer = DeviceBuffer(engine.client, described, engine.shared)
        assert not buffer.offer() and words in buffer.refusal
    for outside in (40, 2**64 // engine.views[0].strides[1]):
        with pytest.raises(InvalidError, match="would leave its tensor"):
            engine.buffer.get(chain, Part(), [*blocks[1:], outside])
    assert not engine.memory.any()
    with contextlib.closing(Client(rig.server.address)) as other:
        again = DeviceBuffer(other, engine.described, engine.shared)
        assert again.offer() and engine.stat("rpc_buffer_bytes") == engine.memory.size
        assert engine.buffer.unregister() and again.get(chain, Part(), blocks) == 40 * 16 and engine.memory.all()


@pytest.mark.parametrize(("place", "direct"), [("memfd", False), ("gpu", False), ("gpu", True)])
def test_calls_share_a_buffer_and_a_small_tier_while_some_are_cancelled(rig, direct, long):
    rig.serve(dram="4MiB", disk="64MiB", direct=direct)
    engine = rig.engine(SMALL | {"p": 6 * 80})
    engine.client.create_namespace("ns", Spec(**shape_of(SMALL)))
    engine.randomize()

    def work(thread):
        sources, targets = ([*range(first, first + 40)] for first in (80 * thread, 80 * thread + 40))
        rows, loaded = engine.rows(sources), 0
        for number in range(150 if long else 8):
            saved, wanted = (Chain("ns", range(40 * 16), salt=f"{thread} {each}") for each in (number, number // 2))
            # A cancel also ends the calls with lower numbers that have yet to start.
            with contextlib.suppress(BusyError, UnavailableError):
                engine.buffer.put(saved, Part(), sources)
                if number % 4 == thread:
                    engine.buffer.load(wanted, Part(), targets).close()
                assert engine.buffer.reclaim(PATIENCE_S)
                for view in engine.views:
                    view[:, targets] = 0
                count = engine.buffer.load(wanted, Part(), targets).finish()
                assert not count or np.array_equal(engine.rows(targets[:count]), rows[:count])
                loaded += count
        return loaded

    with ThreadPoolExecutor(6) as threads:
        assert sum(threads.map(work, range(6))) > 0
    wait_until(lambda: engine.stat("rpc_leases") == 0)
