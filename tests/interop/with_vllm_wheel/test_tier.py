"""helixkv as a secondary tier, under the scheduler and the whole offloading of vLLM's official wheel."""

import collections
import itertools
import shutil
import signal
import uuid

import prometheus_client as prometheus
import pytest
from helixkv import Chain, Client, InvalidError
from helixkv.vllm.tier import _chunks
from scheduled_engine import Engine, make_config
from stand_in import PAGE, Attention, State
from support.binary import has_halted, wait_until
from vllm.config import KVTransferConfig

FULL, WINDOW = Attention(), Attention(window=40)
MODELS = {"full": [FULL] * 2, "windows": [WINDOW, FULL], "only windows": [WINDOW] * 2, "states": [State(), FULL]}
PROMPT = list(range(100))


class TieredEngine(Engine):
    """It stands for vLLM's engine core too."""

    model_executor = None

    def collective_rpc(self, method, *arguments):
        getattr(self.worker, method)(*arguments)

    def handshake(self):
        self.connector = self.scheduler.get_kv_connector()
        [self.tier] = self.connector.scheduler.manager.secondary_tiers

    @staticmethod
    def _end_step(worker, output):
        worker.connector.handle_preemptions(worker.connector._get_connector_metadata())
        return Engine._end_step(worker, output)

    def metrics(self):
        """As vLLM's front end makes them of the scheduler's statistics."""
        registry = prometheus.CollectorRegistry()
        kinds = {
            kind: lambda kind=kind, **rest: kind(registry=registry, **rest)
            for kind in (prometheus.Counter, prometheus.Gauge, prometheus.Histogram)
        }
        exporter = self.connector.build_prom_metrics(self.connector._vllm_config, kinds, ["engine"], {0: ["0"]})
        for data in filter(None, (each.kv_connector_stats for each in self.stats)):
            exporter.observe(data)
        samples = itertools.chain.from_iterable(family.samples for family in registry.collect())
        return {
            ":".join([each.name.removeprefix("vllm:helixkv_"), *list(each.labels.values())[1:]]): each.value
            for each in samples
        }


@pytest.fixture
def start(server, tiny, monkeypatch):
    monkeypatch.setattr("vllm.v1.kv_offload.tiering.spec._reject_workers_across_nodes", lambda: None)  # a collective
    engines = []

    def run(layers=MODELS["full"], model=tiny, options=None, extra=None, edit=None, shape=None, **arguments):
        config = make_config(model, "", **{"enable_prefix_caching": True} | arguments)
        tier = {"type": "HelixKVTier", "module_path": "helixkv.vllm.tier", "server": server.address, "timeout": 60}
        spec = {"spec_name": "Tiering", "spec_module_path": "support.host_offload", "cpu_bytes_to_use": 4 << 20}
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="OffloadingConnector",
            kv_role="kv_both",
            engine_id=uuid.uuid4().hex,
            kv_connector_extra_config=spec | {"secondary_tiers": [tier | (options or {})]} | (extra or {}),
        )
        if edit:
            edit(config)
        engines.append(TieredEngine(config, pages=48, layers=layers, **shape or {}))
        return engines[-1]

    yield run
    for engine in engines:
        engine.close()


@pytest.mark.parametrize("name", MODELS)
def test_another_engine_resumes_from_the_tier(start, name):
    assert start(MODELS[name]).computed(PROMPT) == 100
    engine = start(MODELS[name])
    assert engine.computed(PROMPT, tokens=3) == 4
    assert engine.computed(PROMPT[::-1]) == engine.computed(PROMPT, cache_salt="other") == 100


def test_requests_at_once_share_what_they_load(start):
    start().computed(PROMPT)
    assert start().computed(PROMPT, PROMPT, [*PROMPT[:70], *[0] * 30], PROMPT[::-1]) == 4 + 4 + 36 + 100


def test_a_chunk_may_be_several_pages_and_several_blocks(start, server, monkeypatch):
    monkeypatch.setattr(_chunks, "_MAX_BLOCK_BYTES", 5000)
    monkeypatch.setattr("helixkv._connector._STAGING_BYTES", 3 * 4096)
    assert [start(extra={"blocks_per_chunk": 2}).computed(PROMPT) for _ in range(2)] == [100, 36]
    assert [each.blocks for each in Client(server.address).list_namespaces()] == [8]


def test_whatever_shapes_the_bytes_is_in_the_keys(start, tiny, tmp_path):
    changed = shutil.copytree(tiny, tmp_path / tiny.name)
    weights = next(changed.glob("*.safetensors"))
    weights.write_bytes((data := weights.read_bytes())[:-1] + bytes([data[-1] ^ 1]))
    variants = [
        {},
        {"model": changed, "edit": lambda config: setattr(config, "instance_id", "")},
        {"dtype": "bfloat16"},
        {"shape": {"layout": "BLHNC"}},
        {"shape": {"tp": 2}},
        {"layers": [Attention(heads=2, head_size=16)] * 2},
        {"attention_backend": "FLEX_ATTENTION"},
    ]
    assert [start(**each).computed(PROMPT) for each in variants] == [100] * len(variants)
    assert [start(**each).computed(PROMPT) for each in ({"shape": {"tp": 2}}, {"max_num_seqs": 2})] == [4, 4]


@pytest.mark.parametrize("way", ["reload", "reset"])
def test_new_weights_neither_read_nor_spoil_the_shared_blocks(start, way):
    start().computed(PROMPT)
    engine = start()
    if way == "reload":
        engine.collective_rpc("reload_weights", 2)
    else:
        engine.worker.reload_weights(2)
        assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert engine.computed(PROMPT) == engine.computed(PROMPT[::-1]) == 100
    assert start().computed(PROMPT[::-1]) == 100


def before_load(engine, action):
    load = engine.tier._chunks.load

    def watched(salt, keys, rows):
        engine.tier._chunks.load = load
        action(keys)
        return load(salt, keys, rows)

    engine.tier._chunks.load = watched


@pytest.mark.parametrize("name", ["full", "windows"])
def test_a_block_lost_after_the_lookup_costs_a_recompute_from_there(start, server, name):
    for tokens in (70, 100):  # vLLM offloads only the window at a prompt's end
        start(MODELS[name]).computed(PROMPT[:tokens])
    engine = start(MODELS[name])

    def lose_the_last_full_chunk(keys):
        [(group, _)] = collections.Counter(key[-4:] for key in keys).most_common(1)
        key = [key for key in keys if key.endswith(group)][2]
        assert Client(server.address).delete(Chain(engine.tier._chunks.space.name, keys=[key + b"\0\0"])) == 1

    before_load(engine, lose_the_last_full_chunk)
    assert engine.computed(PROMPT) == 100 - 2 * PAGE
    assert engine.metrics()["failures_total:lost"] == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
@pytest.mark.parametrize("has_spare", [False, True], ids=["alone", "with a spare"])
def test_a_server_that_fails_in_a_load_costs_at_most_a_recompute(start, helixkv, server, number, has_spare):
    addresses = [server.address, *[helixkv.serve().address for _ in range(has_spare)]]
    for address in addresses:
        start(options={"server": address}).computed(PROMPT)
    engine = start(options={"server": addresses, "timeout": 3})

    def fail(_):
        server.kill() if number == signal.SIGKILL else server.process.send_signal(number)
        wait_until(lambda: server.process.returncode or has_halted(server.process.pid))

    before_load(engine, fail)
    assert engine.computed(PROMPT) == (4 if has_spare else 100)
    server.kill()
    assert engine.computed(PROMPT[::-1]) == 100


def test_the_counters_reach_vllms_metrics(start):
    first, second = start(), start()
    first.computed(PROMPT[:70])
    second.computed(PROMPT)
    page_bytes, metrics = 2 * PAGE * 4 * 8 * 2 * 4, second.metrics()
    assert (metrics["asked_tokens_total"], metrics["hit_tokens_total:dram"]) == (3 * PAGE, 2 * PAGE)
    assert (metrics["load_bytes_total"], metrics["save_bytes_total"]) == (2 * page_bytes, page_bytes)
    assert (metrics["load_seconds_count"], metrics["failures_total:timeout"]) == (1, 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"enable_lora": True}, "LoRA adapter by its path"),
        ({"prefix_caching_hash_algo": "xxhash"}, "use --prefix-caching-hash-algo sha256"),
        ({"options": {"sever": "a:1"}}, "no option 'sever'"),
    ],
)
def test_a_set_up_that_cannot_be_right_is_refused(start, monkeypatch, arguments, cause):
    monkeypatch.setattr(TieredEngine, "_start_worker", lambda *_: None)
    with pytest.raises(InvalidError, match=cause):
        start(**arguments)
