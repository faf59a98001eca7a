"""A request that is alone in the engine computes while its prefix loads. The stand-in's tokens show any wrong KV."""

import contextlib

import pytest
from helixkv import Chain, Client
from helixkv.vllm._direct import Direct
from stand_in import Attention
from vllm.config import CUDAGraphMode

MODELS = {"full": [Attention()] * 3, "windows": [Attention(window=40), Attention()] * 2}
SHORT, LONG = list(range(100)), list(range(240))


@pytest.fixture(params=[False, True], ids=["in turn", "asynchronous"])
def start(start, request):
    def run(name="full", **arguments):
        roomy = {"allocate": "shared", "pages": 96, "enable_prefix_caching": True, "async_scheduling": request.param}
        return start(layers=MODELS[name], **roomy | arguments)

    return run


class LateLoad:
    """Brings each layer only when it is waited for, so that one which did not wait is wrong."""

    def __init__(self, pages, page_ids, load):
        self._caches, self._page_ids, self._blocks = pages._caches, page_ids, load.finish()
        self.tokens, self._held_back = load.tokens, [cache[page_ids] for cache in self._caches]
        for cache in self._caches:
            cache[page_ids] = 77

    def wait(self, layers):
        for cache, held in list(zip(self._caches, self._held_back, strict=True))[:layers]:
            cache[self._page_ids] = held
        return self._blocks

    def finish(self):
        return self.wait(len(self._caches))


@pytest.fixture
def loads(monkeypatch):
    """For each, whether it went by layer."""
    get, load, seen = Direct.get, Direct.load, []

    @contextlib.contextmanager
    def late(path, piece):
        seen.append(True)
        with load(path, piece) as started:
            yield LateLoad(piece.pages, piece.page_ids, started)

    monkeypatch.setattr(Direct, "load", late)
    monkeypatch.setattr(Direct, "get", lambda *arguments: seen.append(False) or get(*arguments))
    return seen


def test_staged_layers_arrive_together(start):
    engine = start(allocate=None)
    assert ([engine.computed(SHORT) for _ in range(2)], engine.preemptions) == ([100, 4], 0)


def test_a_load_that_would_leave_no_room_does_not_overlap(start, loads):
    engine = start(pages=10)
    assert ([engine.computed(SHORT) for _ in range(2)], loads) == ([100, 4], [False])


def test_only_a_request_that_is_alone_holds_the_engine_up(start, loads):
    engine = start(tp=2)
    engine.computed(SHORT, LONG[1:101])
    assert (engine.computed(SHORT), loads) == (4, [True] * 2)
    assert (engine.computed(SHORT, LONG[1:101]), loads[2:]) == (8, [False] * 4)


def test_a_step_that_is_one_graph_waits_for_all_layers(start, loads):
    engine = start()
    engine.computed(SHORT)
    engine.graph_mode = CUDAGraphMode.FULL
    assert (engine.computed(SHORT), loads, engine.preemptions) == (4, [True], 0)


def test_a_layer_that_is_not_announced_is_loaded_first(start, loads):
    engine = start()
    engine.computed(SHORT)
    engine.silent_layers = {"model.layers.0.self_attn.attn"}
    assert (engine.computed(SHORT), loads) == (4, [True, False])
    assert (engine.computed(SHORT), loads[2:]) == (4, [True])


@pytest.mark.parametrize("name", MODELS)
def test_nothing_that_a_failed_load_led_to_is_kept(start, server, name):
    engine, middle = start(name, max_num_batched_tokens=40), LONG[:170]
    engine.computed(SHORT)
    engine.computed(middle)
    with Client(server.address) as client:
        (space,) = client.list_namespaces()
        first_block = 96 // space.spec.step_tokens

        def lose_a_block_as_another_arrives():
            client.delete(Chain(space.name, middle), first_block=first_block)
            engine.before_loads = None
            engine.add(LONG[:200], tokens=2)

        engine.before_loads = lose_a_block_as_another_arrives
        engine.computed(LONG, tokens=3, forget=False)
    assert engine.preemptions == 1
    assert engine.computed(LONG) == start(name).computed(LONG) == 240 - 224


@pytest.mark.parametrize("tokens", [170, 240])
def test_an_abort_in_a_failed_load_leaves_nothing_behind(start, server, tokens):
    engine = start()
    engine.computed(LONG[:140])
    with Client(server.address) as client:

        def lose_all_and_abort():
            client.delete(Chain(client.list_namespaces()[0].name, LONG))
            engine.abort_in_step()

        engine.before_loads = lose_all_and_abort
        engine.computed(LONG[:tokens], forget=False)
    engine.before_loads = None
    assert engine.computed(LONG) == 240
