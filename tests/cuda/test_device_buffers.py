"""A real server copies into and out of this process's emulated GPU memory, by CUDA IPC. NumPy says what is right."""

import contextlib
import itertools
import mmap
import signal
import socket

import numpy as np
import pytest
from helixkv import BusyError, Chain, Client, DeadlineError, Error, Group, GroupPart, InvalidError, Layout, Part, Spec
from helixkv._device import DeviceBuffer, Tensors, describe
from helixkv._wire import chain_message, pb
from support.binary import PATIENCE_S, has_halted, wait_until
from support.paged_engine import adopt

LAYERS, HEADS, PAGES, GPU = 3, 4, 12, 2
CHAIN, PAGE_IDS = Chain("ns", range(5 * 16)), [11, 2, 0, 7, 5]


class Engine:
    """Its KV is [layer][page][head][K, V][token][dim], and lies in memory in the order of `layout`."""

    def __init__(self, driver, server, layout="lpthkd", layers=LAYERS, heads=HEADS, dim=8, timeout=PATIENCE_S):
        sizes = {"l": layers, "p": PAGES, "h": heads, "k": 2, "t": 16, "d": dim}
        self.memory = np.frombuffer(mmap.mmap(-1, 512 + 2 * np.prod(list(sizes.values()))), "<u2")
        self.kv = np.einsum(f"{layout}->lphktd", self.memory[256:].reshape([sizes[axis] for axis in layout]))
        adopt(driver, self.memory, GPU)
        axes = list(zip(self.kv.shape, self.kv.strides, strict=True))
        size = 2 + sum((count - 1) * stride for count, stride in axes[1:])
        self.described = describe(Tensors([layer.ctypes.data for layer in self.kv], size, axes[2:], 2))
        self.client = Client(server.address, timeout=timeout, local=False)
        self.client.create_namespace("ns", Spec(layers=LAYERS, kv_heads=HEADS, head_dim=dim, dtype="fp16"))
        self.buffer = DeviceBuffer(self.client, self.described)

    def offsets(self, page_ids=PAGE_IDS):
        return [page_id * self.kv.strides[1] for page_id in page_ids]

    def get(self, part=None, page_ids=PAGE_IDS):
        assert self.buffer.offer(), self.buffer.refusal
        return self.buffer.get(CHAIN, part or Part(), self.offsets(page_ids))

    def holds_only(self, blocks, page_ids=PAGE_IDS):
        expected = np.zeros_like(self.kv)
        expected[:, page_ids] = blocks.swapaxes(0, 1)
        return np.array_equal(self.kv, expected) and not self.memory[:256].any()

    def registered(self):
        return self.client.stats()["rpc_device_buffers"]


@pytest.fixture(scope="session")
def driver(emulate):
    return emulate()["LD_PRELOAD"]


@pytest.fixture
def server(helixkv, emulate):
    return helixkv.serve(env=emulate())


def random_blocks(dim=8):
    return np.random.default_rng(0).integers(1, 1 << 16, (len(PAGE_IDS), LAYERS, HEADS, 2, 16, dim), "<u2")


@pytest.mark.parametrize(("layout", "dim"), [("lpthkd", 8), ("plhtkd", 8), ("lkpthd", 8), ("plhktd", 10000)])
def test_blocks_reach_their_pages_and_come_back(driver, server, layout, dim):
    """The last takes several batches."""
    engine, blocks = Engine(driver, server, layout, dim=dim), random_blocks(dim)
    engine.client.put(Chain("ns", range(4 * 16)), blocks[:4])
    assert engine.get() == 4 * 16 and engine.holds_only(blocks[:4], PAGE_IDS[:4])
    engine.client.delete(CHAIN)
    engine.kv[:, PAGE_IDS[4]] = blocks[4]
    assert engine.buffer.put(CHAIN, Part(), engine.offsets()) == 5 * 16
    assert np.array_equal(engine.client.get(CHAIN).data.view("<u2"), blocks.ravel())
    assert engine.buffer.unregister() and engine.registered() == 0


def test_slices_join_and_are_read_from_disk(helixkv, emulate, driver):
    server, blocks = helixkv.serve(env=emulate(), disk="64MiB"), random_blocks()
    for first in (0, 2):
        writer = Engine(driver, server, heads=2)
        writer.kv[:, PAGE_IDS] = blocks[:, :, first : first + 2].swapaxes(0, 1)
        assert writer.buffer.offer()
        writer.buffer.put(CHAIN, Part(first_head=first, heads=2), writer.offsets(), write_id=7)
    server.stop()
    assert not writer.buffer.is_registered()
    reader = Engine(driver, helixkv.serve(env=emulate(), disk="64MiB"), "plhtkd", layers=2, heads=3)
    assert reader.get(Part(first_block=1, first_layer=1, first_head=1), PAGE_IDS[1:]) == 4 * 16
    assert reader.holds_only(blocks[1:, 1:, 1:], PAGE_IDS[1:])


def changed(described, **fields):
    copy = pb.DeviceBuffer.FromString(described.SerializeToString())
    for name in fields:
        copy.ClearField(name)
    copy.MergeFrom(pb.DeviceBuffer(**fields))
    return copy


def test_descriptions_are_checked_against_the_allocation(driver, server):
    engine = Engine(driver, server)
    good, most = engine.described, 2**64 - 1
    handle, last = good.tensors[0].ipc_handle, good.tensors[-1].offset
    cases = [
        ({"tensors": [good.tensors[0], {"ipc_handle": handle, "offset": last + 1}]}, "outside its allocation"),
        ({"tensors": [{"ipc_handle": handle, "offset": most}]}, "outside its allocation"),
        ({"tensor_bytes": good.tensor_bytes + 1}, "outside its allocation"),
        ({"tensor_bytes": most}, "outside its allocation"),
        ({"tensors": [{"ipc_handle": bytes(64)}]}, "cannot open a CUDA IPC handle"),
        ({"tensors": [{"ipc_handle": handle[:63]}]}, "64 bytes, not 63"),
        ({"tensors": []}, "1 to 1024 tensors"),
        ({"tensors": [good.tensors[0]] * 1025}, "1 to 1024 tensors"),
        ({"tensors": [good.tensors[0]] * 2000}, "DeviceBuffer of at most"),
        ({"axes": [{"count": 1}] * 9}, "at most 8 axes"),
        ({"axes": [{"count": 2, "stride_bytes": good.tensor_bytes - 1}]}, "reach past its tensor"),
        ({"axes": [{"count": 3, "stride_bytes": 2**63}]}, "reach past its tensor"),
        ({"axes": [{"count": 2, "stride_bytes": most}]}, "reach past its tensor"),
        ({"axes": [{"count": 2**32}, {"count": 2**32 + 1}]}, "must make 1 to"),
        ({"axes": [{"count": 0}]}, "must make 1 to"),
        ({"run_bytes": 0}, "must make 1 to"),
        ({"pci_bus_id": "0000:99:00.0"}, "no usable GPU at '0000:99:00.0'"),
        ({"pci_bus_id": "0000:18:00.0"}, "cannot open a CUDA IPC handle"),
    ]
    for fields, words in cases:
        buffer = DeviceBuffer(engine.client, changed(good, **fields))
        assert not buffer.offer() and words in buffer.refusal, fields
    place = engine.client._ask("GetLocalSocket", None)
    for packet, words in [(bytes(16) + good.SerializeToString(), b"ticket"), (place.ticket + b"\xff", b"followed by")]:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
            link.connect("\0" + place.name)
            link.send(b"\2" + packet)
            assert words in link.recv(1024)
    wait_until(lambda: engine.client.stats()["rpc_buffer_bytes"] == 0)
    assert "/memfd:exported" not in maps(server) and engine.get() == 0 and "/memfd:exported" in maps(server)


def maps(server):
    with open(f"/proc/{server.process.pid}/maps") as file:
        return file.read()


def test_regions_are_checked_against_the_tensors(driver, server):
    engine, blocks = Engine(driver, server), random_blocks()
    engine.client.put(CHAIN, blocks)
    assert engine.buffer.offer()
    good = engine.offsets()

    def get(**region):
        with engine.buffer.lend(**region) as named:
            request = pb.GetRequest(chain=chain_message(CHAIN), region=named)
            with engine.client._channel.stream("GetLocal", request, engine.client._deadline(None)) as responses:
                list(responses)

    for transfer in (engine.buffer.get, engine.buffer.put):
        for offsets in ([good[0] + 1, *good[1:]], [*good[1:], 2**64 - 1]):
            with pytest.raises(InvalidError, match="would leave its tensor"):
                transfer(CHAIN, Part(), offsets)
        for part, offsets in ((Part(), good[1:]), (Part(), [*good, 0]), (Part(heads=2), good), (Part(layers=1), good)):
            with pytest.raises(InvalidError, match=r"the part has|total_bytes is"):
                transfer(CHAIN, part, offsets)
    for fields in ({"block_numbers": [0]}, {"size": 64}, {"offset": 64}, {"size": 64, "ring": True}):
        with pytest.raises(InvalidError, match="has block_offsets"):
            get(block_offsets=good, **fields)
    assert not engine.memory.any()
    assert engine.get() == 5 * 16 and engine.holds_only(blocks)


def test_a_frozen_server_keeps_the_pages_until_it_confirms(driver, server):
    engine, blocks = Engine(driver, server), random_blocks()
    engine.client.put(CHAIN, blocks)
    assert engine.buffer.offer()
    server.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: has_halted(server.process.pid))
    engine.client.timeout = 0.05
    with pytest.raises(DeadlineError):
        engine.get()
    assert not engine.buffer.offer() and not engine.buffer.reclaim(0)
    with pytest.raises(BusyError):
        engine.buffer.get(CHAIN, Part(), engine.offsets())
    server.process.send_signal(signal.SIGCONT)
    engine.client.timeout = PATIENCE_S
    assert engine.buffer.reclaim(PATIENCE_S)
    engine.memory[:] = 0
    assert engine.get(Part(blocks=1), [3]) == 16 and engine.holds_only(blocks[:1], [3])


def test_a_server_with_no_gpu_refuses(helixkv, emulate, driver):
    engine = Engine(driver, helixkv.serve(env=emulate(gpus=0)))
    assert not engine.buffer.offer() and "sees no GPU" in engine.buffer.refusal


@pytest.mark.parametrize("work", range(1, 4), ids=["registration", "get", "put"])
def test_a_fault_is_an_error_and_spares_the_store(helixkv, emulate, driver, work):
    engine, blocks = Engine(driver, helixkv.serve(env=emulate(fault_work=2 * work))), random_blocks()
    engine.client.put(CHAIN, blocks)
    salted, done = Chain("ns", CHAIN.tokens, salt="new"), []
    with contextlib.suppress(Error):
        if engine.buffer.offer():
            done.append("registration")
            done.append(engine.get())
            done.append(engine.buffer.put(salted, Part(), engine.offsets()))
    assert len(done) == work - 1 and engine.client.lookup(salted).tokens == 0
    wait_until(lambda: not engine.buffer.is_registered())
    assert not engine.buffer.offer() and "emulated fault" in engine.buffer.refusal
    assert engine.client.get(CHAIN).data.tobytes() == blocks.tobytes()


@pytest.mark.long_only
def test_any_call_of_the_server_may_fail(helixkv, emulate, driver):
    for place in itertools.count(1):
        server, blocks = helixkv.serve(env=emulate(fail_call=place)), random_blocks()
        engine = Engine(driver, server)
        engine.client.put(CHAIN, blocks)
        with contextlib.suppress(Error):
            if engine.buffer.offer():
                assert engine.buffer.get(CHAIN, Part(), engine.offsets()) == 5 * 16 and engine.holds_only(blocks)
        server.stop()
        if "injected" not in server.log:
            break
    assert place > 40


def test_one_layer_group_moves_in_each_call(driver, server):
    engine, blocks = Engine(driver, server), random_blocks()
    shape = {"layers": LAYERS, "kv_heads": HEADS, "head_dim": 8, "dtype": "fp16"}
    spec = Spec(groups=[Group("full", **shape), Group("window", **shape, window_tokens=20)])
    engine.client.create_namespace("groups", spec)
    chain, window = Chain("groups", CHAIN.tokens), Part(groups=[1])
    assert engine.buffer.offer() and Layout(spec, 80, window).groups[1].blocks == range(3, 5)
    engine.kv[:, PAGE_IDS] = blocks.swapaxes(0, 1)
    assert engine.buffer.put(chain, Part(groups=[0]), engine.offsets()) == 0
    assert engine.buffer.put(chain, window, engine.offsets(PAGE_IDS[1:3])) == 80
    assert engine.client.get(chain).data.tobytes() == blocks.tobytes() + blocks[1:3].tobytes()
    engine.kv[:] = 0
    assert engine.buffer.get(Chain("groups", range(96)), window, engine.offsets([4, 9])) == 0
    assert engine.buffer.get(chain, window, engine.offsets([4, 9])) == 80 and engine.holds_only(blocks[1:3], [4, 9])

    engine.client.put(CHAIN, blocks)
    assert engine.get(Part(groups=[GroupPart(0, first_token=48)]), [4, 9]) == 80
    assert engine.holds_only(blocks[3:], [4, 9])
