"""Each kind of cache where the server copies into and out of vLLM's own pages: in shared memory, and by CUDA IPC
under the emulator."""

import ctypes
import mmap
import signal

import pytest
import torch
from helixkv import Chain, Client
from helixkv.vllm import _pages, _transport
from scheduled_engine import reply_to
from stand_in import Attention
from support.binary import has_halted, wait_until
from test_hybrid import HYBRID, LATENT, MODELS, PROMPT

KINDS = {name: MODELS[name] for name in ("windows", "chunks", "states", "an indexer", "compressed")}
KINDS |= {"latent": [LATENT] * 3, "full": HYBRID[2:3] * 3}
_adopted = []  # the emulator never forgets them


@pytest.fixture(params=["shared memory", "CUDA IPC"])
def environment(request):
    return request.getfixturevalue("emulate")() if request.param == "CUDA IPC" else None


@pytest.fixture
def server(helixkv, environment):
    return helixkv.serve(env=environment)


@pytest.fixture
def start(start, environment, monkeypatch):
    def on_emulated_gpu(size):
        _adopted.append(memory := torch.frombuffer(mmap.mmap(-1, size), dtype=torch.int8))
        driver = ctypes.CDLL(environment["LD_PRELOAD"])
        driver.hx_emulated_adopt(ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(size), 0)
        return memory

    def run(layers, is_staged=False, **arguments):
        arguments = {"pages": 24 * len(layers), "enable_prefix_caching": True, "layout": "BLHNC"} | arguments
        if is_staged:
            return start(layers=layers, **arguments)
        with monkeypatch.context() as patch:
            patch.setattr(_pages.Pages, "on_gpu", bool(environment))
            engine = start(layers=layers, allocate=on_emulated_gpu if environment else "shared", **arguments)
        for worker in engine.workers:
            half = worker.connector._worker
            half._loader.transport._staged = half._saver.transport._staged = None
        return engine

    return run


@pytest.mark.parametrize("name", KINDS)
def test_the_bytes_are_those_that_staging_moves(start, name):
    direct, staged = start(KINDS[name], tp=2), start(KINDS[name], is_staged=True, tp=2)
    assert direct.computed(PROMPT, tokens=40) == 100
    assert staged.computed(PROMPT, tokens=70) == 100 - 96
    assert direct.computed(PROMPT + reply_to(PROMPT, 70), tokens=3) == 170 - 160
    assert direct.computed(PROMPT, PROMPT + reply_to(PROMPT, 40)) <= 4 + 140 - 128


def test_context_parallel_ranks_each_move_their_own_tokens(start):
    direct, staged = (start([Attention(heads=1)] * 2, is_staged=each, tp=2, dcp=2) for each in (False, True))
    prompt, longer = range(100), range(170)
    assert [direct.computed(prompt), staged.computed(longer), direct.computed(longer)] == [100, 170 - 64, 170 - 128]


def test_a_drafts_layer_loads_with_the_models_under_asynchronous_scheduling(start, eagle):
    engine = start([*KINDS["full"], Attention(lookahead=1)], speculative_config=eagle, async_scheduling=True)
    assert [engine.computed(PROMPT, tokens=40), engine.computed(PROMPT, tokens=9)] == [100, 100 - 96]
    assert engine.computed(PROMPT + reply_to(PROMPT, 40), tokens=9) == 140 - 128
    assert not engine.preemptions


def test_a_long_transfer_takes_several_calls(start, monkeypatch):
    monkeypatch.setattr(_transport, "rows_at_a_time", lambda _: 1)
    assert [start(HYBRID, pages=48).computed(range(240), tokens=2) for _ in range(2)] == [240, 240 - 224]


@pytest.mark.parametrize("name", ["full", "windows"])
def test_a_block_that_is_lost_costs_a_recompute_from_there(start, server, name):
    engine, longer = start(KINDS[name]), list(range(240))
    engine.computed(PROMPT)
    engine.computed(longer)
    with Client(server.address) as client:
        (space,) = client.list_namespaces()
        engine.before_loads = lambda: client.delete(Chain(space.name, longer), first_block=96 // space.spec.step_tokens)
        assert engine.computed(longer, tokens=3) == 240 - 96


def test_damage_in_the_last_layer_undoes_the_step_that_used_the_others(start, helixkv, environment):
    server = helixkv.serve(env=environment, disk="64MiB")
    engine = start(KINDS["full"], address=server.address)
    engine.computed(PROMPT)
    with Client(server.address) as client:
        (space,) = client.list_namespaces()
        last_row = client.get(Chain(space.name, PROMPT)).data[-space.block_bytes // 3 :].tobytes()
    server.stop()
    (path,) = helixkv.directory.rglob("blocks.dat")
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as stored:
        stored[stored.find(last_row)] ^= 1
    engine = start(KINDS["full"], address=helixkv.serve(env=environment, disk="64MiB").address)
    engine.computed(range(5, 15))  # so that vLLM has announced its layers
    assert (engine.computed(PROMPT), engine.preemptions) == (100 - 64, 1)


def test_a_load_goes_on_at_the_next_server(start, helixkv, server, environment):
    addresses = [server.address, helixkv.serve(env=environment).address]
    start(KINDS["full"], address=addresses[1]).computed(PROMPT)
    engine = start(KINDS["full"], address=addresses)
    engine.computed(PROMPT)
    engine.before_loads = server.kill
    assert engine.computed(PROMPT) == 4


def test_a_frozen_server_keeps_only_the_pages_that_it_was_lent(start, server):
    engine = start(KINDS["windows"], options={"timeout": 2})
    engine.computed(PROMPT)

    def freeze():
        server.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: has_halted(server.process.pid))

    def held():
        return sum(page.ref_cnt > 0 and not page.is_null for page in engine.pool.blocks)

    engine.before_loads = freeze
    assert engine.computed(PROMPT, forget=False) == 100
    assert held() == 3 + 2 * 2
    server.process.send_signal(signal.SIGCONT)
    engine.before_loads = None
    wait_until(lambda: engine.computed(range(5), forget=False) and not held())
