"""What a request can ask of the connector, and what the connector reports."""

import time

import numpy as np
import prometheus_client as prometheus
import pytest
from helixkv import Client
from helixkv.vllm import HelixKVConnector, _pages, _pins
from stand_in import Attention, State
from support.binary import wait_until
from vllm.lora.request import LoRARequest

HYBRID = {"layers": [State(), Attention(window=40), Attention()], "enable_prefix_caching": True, "pages": 64}
PROMPT = list(range(100))


@pytest.mark.parametrize("is_proxied", [True, False], ids=["the decode instance waits", "the prefill instance waits"])
@pytest.mark.parametrize("place", ["one server", "a pool"])
def test_a_decode_instance_hits_as_soon_as_the_prefill_instance_has_answered(
    start, server, pool, monkeypatch, place, is_proxied
):
    first, second = (node.address for node in pool.start(2)) if place == "a pool" else [server.address] * 2
    prefill = start(address=first, role="kv_both" if is_proxied else "kv_producer", tp=2, **HYBRID)
    decode = start(address=second, role="kv_consumer", **HYBRID)
    read = _pages.Pages.read
    monkeypatch.setattr(_pages.Pages, "read", lambda *arguments: (time.sleep(0.003), read(*arguments)))
    computed = []
    for number in range(20):
        prompt = [number, *PROMPT[1:]]
        params = prefill.answer(prompt, {"do_remote_decode": True} if is_proxied else None)
        computed.append(decode.computed(prompt, params=params))
    assert computed == [100 - 96] * 20


def test_a_decode_instance_gives_up_on_blocks_that_never_come(start):
    assert start(options={"timeout": 0.3}).computed(PROMPT, params={"helixkv": {"await_tokens": 96}}) == 100


def contexts(server, count):
    with Client(server.address) as client:
        wait_until(lambda: len(client.list_contexts()) == count)
        return client.list_contexts()


@pytest.mark.parametrize("model", [{}, HYBRID], ids=["full", "hybrid"])
def test_a_pinned_prefix_outlasts_a_crash(start, helixkv, model):
    server = helixkv.serve(disk="64MiB")
    engine = start(address=server.address, **model)
    engine.computed(PROMPT, params={"helixkv": {"pin": "dram", "tokens": 70, "name": "manual"}}, cache_salt="a")
    (context,) = contexts(server, 1)
    assert (context.name, context.tokens, context.pin, context.expires) == ("vllm/manual", 64, "dram", None)
    server.kill()
    restarted = start(address=helixkv.serve(disk="64MiB").address, **model)
    assert restarted.computed([*PROMPT[:70], 1, 2], cache_salt="a") == 72 - 64


def test_a_prefix_with_a_ttl_goes_when_that_ends(start, helixkv):
    server = helixkv.serve(disk="64MiB")
    engine = start(address=server.address, **HYBRID)
    engine.computed(PROMPT, params={"helixkv": {"ttl": 3600}})
    (context,) = contexts(server, 1)
    assert context.tokens == 96 and context.expires == pytest.approx(context.created + 3600, abs=60)
    assert engine.computed(PROMPT, params={"helixkv": {"ttl": 0.1}}) == 4
    with Client(server.address) as client:
        wait_until(lambda: not client.list_namespaces()[0].blocks)
    assert engine.computed(PROMPT) == 100


def test_requests_pin_no_more_than_their_share(start, helixkv):
    server = helixkv.serve(dram="64MiB", disk="256MiB")
    size = 96 * 4 * 2 * 8 * np.float32().nbytes

    def pin(*asked, share=1.5 * size / (64 << 20)):
        """Each in a new engine, since the bound must outlast a restart."""
        for first, name, tier in asked:
            engine = start(address=server.address, layers=[Attention()], options={"pin_share": share})
            engine.computed([first, *PROMPT[1:]], params={"helixkv": {"pin": tier, "name": name}})
            engine.close()
        with Client(server.address) as client:
            return [context.name.removeprefix("vllm/") for context in client.list_contexts()]

    assert pin((0, "a", "disk"), share=0) == []
    assert pin((0, "a", "dram"), (1, "b", "dram")) == ["a"]
    assert len(pin(*[(n, str(n), "disk") for n in range(1, 8)])) in (5, 6)  # the disk's capacity is below its budget
    pin((9, "a", "dram"))
    with Client(server.address) as client:
        assert client.get_context("vllm/a")[1].tokens[0] == 9


def test_requests_make_no_more_than_so_many_pins(start, helixkv, monkeypatch):
    monkeypatch.setattr(_pins, "_MOST_CONTEXTS", 3)
    server = helixkv.serve(disk="256MiB")
    engine = start(address=server.address, layers=[Attention()])
    for first, name in enumerate("abcdea"):
        engine.computed([first, *PROMPT[1:]], params={"helixkv": {"pin": "disk", "name": name}})
    wait_until(lambda: engine.computed([1]) and totals(engine)("failures_total", cause="no_space") == 2)
    engine.close()
    with Client(server.address) as client:
        first_tokens = {each.name: client.get_context(each.name)[1].tokens[0] for each in client.list_contexts()}
    assert first_tokens == {"vllm/a": 5, "vllm/b": 1, "vllm/c": 2}


def totals(engine):
    """Of the series that vLLM's front end would make from the scheduler's statistics."""
    registry = prometheus.CollectorRegistry()
    kinds = (prometheus.Gauge, prometheus.Counter, prometheus.Histogram)
    types = {kind: lambda kind=kind, **fields: kind(**fields, registry=registry) for kind in kinds}
    metrics = HelixKVConnector.build_prom_metrics(engine.scheduler.vllm_config, types, ["engine"], {0: ["0"]})
    for stats in engine.stats:
        metrics.observe(stats.kv_connector_stats or {}, 0)
    return lambda name, **labels: registry.get_sample_value(f"vllm:helixkv_{name}", {"engine": "0", **labels})


@pytest.mark.parametrize("asked", [[1], {"pin": "gpu"}, {"ttl": "1h"}, {"tll": 1}, {"name": "a/b"}, {"tokens": -1}])
def test_a_request_that_asks_for_nonsense_is_served_and_counted(start, asked):
    engine = start()
    assert [engine.computed(PROMPT, params={"helixkv": asked}) for _ in range(2)] == [100, 4]
    assert totals(engine)("failures_total", cause="invalid") == 2


def test_a_prefix_with_an_adapter_is_cached_but_not_pinned(start, tmp_path):
    (tmp_path / "adapter_model.safetensors").write_bytes(b"1")
    engine = start(enable_lora=True)
    asked = {"lora_request": LoRARequest("tuned", 1, str(tmp_path)), "params": {"helixkv": {"pin": "disk"}}}
    assert [engine.computed(PROMPT, **asked) for _ in range(2)] == [100, 4]
    assert totals(engine)("failures_total", cause="invalid") == 2


def test_the_metrics_count_all_ranks(start, server):
    engine = start(layers=[Attention(), Attention(window=32)], tp=2)
    assert [engine.computed(PROMPT) for _ in range(2)] == [100, 4]
    engine.before_loads = server.kill
    engine.computed(PROMPT)
    total, size = totals(engine), (96 + 32) * 4 * 2 * 8 * np.float32().nbytes
    assert (total("load_bytes_total"), total("save_bytes_total")) == (size, size)
    assert (total("load_seconds_count"), total("save_seconds_count")) == (2, 2)
    assert (total("asked_tokens_total"), total("hit_tokens_total", tier="dram")) == (4 * 96, 2 * 96)
    assert total("failures_total", cause="unavailable") >= 2 and total("failures_total", cause="timeout") == 0


def test_a_load_goes_on_at_the_next_server(start, pool):
    first, second = pool.start(2)
    engine = start(address=[first.address, second.address], **HYBRID)
    engine.computed(PROMPT)
    engine.before_loads = first.kill
    assert engine.computed(PROMPT) == 4
