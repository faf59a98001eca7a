"""The pools beside KV, through the v2 calls: beside SGLang's own file back end, and under its own controller."""

import os
import random
import shutil
import signal
import threading
from array import array
from types import SimpleNamespace

import pytest
import torch
from helixkv.sglang import _pools
from host_pools import (
    KEYS,
    LAYERS,
    PAGE,
    RECIPE,
    buffers_of,
    bytes_at,
    compressed_pool,
    indexer_pool,
    mamba_pool,
    mha_pool,
    mla_pool,
    randomised,
    slots,
)
from prometheus_client import REGISTRY
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.hicache_storage import HiCacheFile, PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.observability.metrics_collector import StorageMetricsCollector
from sglang.srt.runtime_context import get_context, get_parallel
from support.binary import PATIENCE_S

ALL, TRAILING = PoolHitPolicy.ALL_PAGES, PoolHitPolicy.TRAILING_PAGES
MANY_KEYS = [f"{number:064x}" for number in range(12)]


def transfer(name, pool, keys, pages, policy=ALL):
    return PoolTransfer(name, host_indices=slots(*pages, size=pool.page_size), keys=keys, hit_policy=policy)


def query(name, window=0):
    return PoolTransfer(name, keys=["__placeholder__"] * window, hit_policy=TRAILING if window else ALL)


KINDS = [(PoolName.MAMBA, mamba_pool, layout) for layout in ("page_first", "page_first_direct")]
KINDS += [
    (name, make, layout)
    for name, make in [
        (PoolName.SWA, mha_pool),
        (PoolName.DRAFT, mla_pool),
        (PoolName.INDEXER, indexer_pool),
        (PoolName.DEEPSEEK_V4_C4, compressed_pool),
    ]
    for layout in ("layer_first", "page_first", "page_first_direct")
]


@pytest.mark.parametrize("block_bytes", [64 << 20, 200], ids=["whole", "split"])
def test_every_kind_of_page_comes_back(helixkv, attach, monkeypatch, block_bytes):
    monkeypatch.setattr(_pools, "_MAX_BLOCK_BYTES", block_bytes)
    address, kv = helixkv.serve().address, mha_pool()
    for name, make, layout in KINDS:
        source, target = randomised(make(layout)), randomised(make(layout))
        writer, reader = (attach(address, kv, beside={name: pool}) for pool in (source, target))
        assert writer.batch_set_v2([transfer(name, source, KEYS[:3], (5, 1, 3))]) == {name: [True] * 3}
        untouched = bytes_at(target, 0, 1, 6)
        assert reader.batch_get_v2([transfer(name, target, KEYS, (2, 7, 4, 6))]) == {name: [True, True, True, False]}
        assert bytes_at(target, 2, 7, 4, 0, 1, 6) == bytes_at(source, 5, 1, 3) + untouched, (name, layout)


@pytest.mark.parametrize("layout", ["page_first", "page_first_direct"])
def test_keys_and_values_of_different_sizes_come_back(helixkv, attach, layout):
    source, target = (randomised(mha_pool(layout, kind=AsymmetricMHATokenToKVPoolHost, v_dim=16)) for _ in range(2))
    address, wanted = helixkv.serve().address, [buffer.clone() for buffer in buffers_of(target)]
    assert all(attach(address, source).batch_set_v1(KEYS[:2], slots(5, 1)))
    assert all(attach(address, target).batch_get_v1(KEYS[:2], slots(2, 7)))
    for got, want, given in zip(buffers_of(target), wanted, buffers_of(source), strict=True):
        got, want, given = (each.view(torch.uint8).view(source.page_num, -1) for each in (got, want, given))
        want[[2, 7]] = given[[5, 1]]
        assert torch.equal(got, want)


def test_hits_are_those_of_sglangs_file_back_end(helixkv, attach, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(tmp_path / "files"))
    pools = {PoolName.KV: mla_pool(), PoolName.SWA: mha_pool(), PoolName.MAMBA: mamba_pool()}
    pools[PoolName.INDEXER] = indexer_pool()
    ours = attach(helixkv.serve().address, pools[PoolName.KV], beside=pools)
    files, dice, lengths = HiCacheFile(ours._config), random.Random(0), set()
    for name, pool in pools.items():
        files.register_mem_host_pool_v2(pool, name)
    for trial in range(60):
        keys = [f"{trial:032x}{number:032x}" for number in range(10)]
        for (name, pool), share in zip(pools.items(), (0.95, 0.8, 0.5, 0.95), strict=True):
            held = [key for key in keys if dice.random() < share]
            for backend in (ours, files) if held else ():
                assert all(backend.batch_set_v2([transfer(name, pool, held, range(len(held)))])[name])
        asked = [query(PoolName.SWA, dice.randint(1, 4)), query(PoolName.MAMBA, 1), query(PoolName.INDEXER)]
        asked = dice.sample(asked, dice.randint(1, 3))
        got, want = ours.batch_exists_v2(keys, asked), files.batch_exists_v2(keys, asked)
        assert (got.kv_hit_pages, got.restorable_prefix_pages) == (want.kv_hit_pages, want.restorable_prefix_pages)
        assert not want.kv_hit_pages or got.extra_pool_hit_pages == want.extra_pool_hit_pages
        lengths.add(want.kv_hit_pages)
    assert lengths == set(range(11))


def test_a_pool_with_one_page_for_each_block_hits_in_whole_blocks(helixkv, attach):
    name, pool = PoolName.DEEPSEEK_V4_C128, compressed_pool()
    backend = attach(helixkv.serve().address, mha_pool(), beside={name: pool})
    backend.batch_set_v1(MANY_KEYS, slots(*range(12)))
    backend.batch_set_v2([transfer(name, pool, [MANY_KEYS[each] for each in (2, 5, 11)], range(3))])
    hits = backend.batch_exists_v2(
        MANY_KEYS, [PoolTransfer(name, hit_policy=PoolHitPolicy.BLOCK_GROUPS, block_pages=3)]
    )
    assert (hits.kv_hit_pages, hits.restorable_prefix_pages) == (6, [3, 6])


def test_pools_ranks_drafts_and_state_types_are_kept_apart(helixkv, attach, tiny_models, tmp_path):
    address, kv = helixkv.serve().address, mla_pool()
    pools = {
        PoolName.MAMBA: mamba_pool(dtype=torch.float16),
        PoolName.DRAFT: mha_pool(),
        PoolName.INDEXER: indexer_pool(),
    }
    draft = shutil.copytree(tiny_models["qwen2"], tmp_path / "draft")

    def backend(launch=None, other=None, **ranks):
        launch = {"speculative_draft_model_path": str(draft), **(launch or {})}
        return attach(address, kv, launch, beside=pools | (other or {}), tp_size=2, **ranks)

    def hits(reader):
        return {
            name for name in reader.registered_pools if reader.batch_exists_v2(KEYS[:1], [query(name)]).kv_hit_pages
        }

    writer, everything = backend(), {PoolName.KV, *pools}
    writer.batch_set_v2([transfer(name, pool, KEYS[:1], [0]) for name, pool in writer.registered_pools.items()])
    assert hits(backend({"speculative_num_steps": 5, "mamba_track_interval": 512})) == everything
    assert hits(backend(other={PoolName.DRAFT_SWA: mha_pool()})) == everything
    assert hits(backend(tp_rank=1)) == {PoolName.KV, PoolName.INDEXER}  # with MLA, the rest are divided
    assert hits(backend(other={PoolName.MAMBA: mamba_pool(dtype=torch.bfloat16)})) == everything - {PoolName.MAMBA}
    assert hits(backend({"enable_int8_mamba_checkpoint": True})) == {PoolName.KV}
    (draft / "model.safetensors").write_bytes(b"tuned")
    assert hits(backend()) == {PoolName.KV}
    writer.clear()
    assert hits(writer) == set()


def test_a_call_that_makes_no_sense_is_a_miss_and_the_next_one_works(helixkv, attach, caplog):
    name, pool = PoolName.SWA, mha_pool()
    backend = attach(helixkv.serve().address, mha_pool(), beside={name: pool})
    for odd in (
        transfer("unknown", pool, KEYS, range(4)),
        transfer(name, pool, KEYS, [0]),
        PoolTransfer(name, keys=KEYS),
    ):
        assert backend.batch_set_v2([odd]) == backend.batch_get_v2([odd]) == {odd.name: [False] * 4}
    assert backend.batch_exists_v2(KEYS, [query("unknown")]).kv_hit_pages == 0
    assert backend.batch_get_v1(KEYS, None) == [False] * 4
    assert "no unknown pool" in caplog.text and "16 host indices for 4 pages" in caplog.text
    assert backend.batch_get_v2([PoolTransfer(name)]) == {name: []}
    assert backend.batch_set_v2([transfer(name, pool, KEYS, range(4))]) == {name: [True] * 4}


def test_the_next_server_takes_over_and_sglangs_metrics_show_it(helixkv, attach):
    servers, kv, state = [helixkv.serve(), helixkv.serve()], mha_pool(), randomised(mamba_pool())
    settings = {"beside": {PoolName.MAMBA: state}, "model_name": "counted"}
    writer = attach(servers[1].address, kv, **settings)
    writer.batch_set_v1(KEYS, slots(0, 1, 2, 3))
    writer.batch_set_v2([transfer(PoolName.MAMBA, state, KEYS[2:3], [0], TRAILING)])
    backend = attach([each.address for each in servers], kv, options={"timeout": 4}, **settings)
    servers[0].process.send_signal(signal.SIGSTOP)
    os.waitpid(servers[0].process.pid, os.WUNTRACED)
    assert backend.batch_exists_v2(KEYS, [query(PoolName.MAMBA, 1)]).kv_hit_pages == 3
    assert backend.batch_get_v2([transfer(PoolName.MAMBA, state, KEYS[2:3], [4])]) == {PoolName.MAMBA: [True]}
    assert bytes_at(state, 4) == bytes_at(state, 0)
    servers[0].kill()

    StorageMetricsCollector({"model_name": "counted"}).log_storage_metrics(backend.get_stats())

    def value(name, **labels):
        samples = [sample for family in REGISTRY.collect() for sample in family.samples if sample.name == name]
        return sum(
            each.value for each in samples if (labels | {"model_name": "counted"}).items() <= each.labels.items()
        )

    assert value("sglang:helixkv_asked_tokens_total") == 4 * PAGE
    assert value("sglang:helixkv_hit_tokens_total", tier="dram") == 3 * PAGE
    assert value("sglang:helixkv_load_bytes_total") == len(bytes_at(state, 0)[0])
    assert value("sglang:helixkv_failures_total", cause="timeout") == value("sglang:helixkv_failovers_total") == 1
    assert value("sglang:helixkv_load_seconds_count") == value("sglang:prefetch_pgs_sum") == 1


@pytest.fixture
def controller(tiny_models):
    """SGLang's own, with its storage threads. Only the device pool is a stand-in, which storage never touches."""
    started = []

    def start(address, pools):
        device = SimpleNamespace(device="cpu", dtype=torch.bfloat16, layer_num=LAYERS)
        device.register_layer_transfer_counter = lambda _: None
        device.layer_router = SimpleNamespace(wrapped_view=lambda: None, sub_pools=list)
        entries = [PoolEntry(name, pool, device, int, name == PoolName.KV) for name, pool in pools.items()]
        ranks = {"tp_rank": 0, "pp_rank": 0, "attn_dcp_rank": 0}
        extra = RECIPE | {"helixkv": {"server": address, "timeout": PATIENCE_S}}
        with get_context().override_server_args(model_path=str(tiny_models["qwen3"])), get_parallel().override(**ranks):
            started.append(
                HybridCacheController(
                    SimpleNamespace(get_kvcache=lambda: device),
                    HostPoolGroup(entries),
                    PAGE,
                    None,
                    threading.Event(),
                    storage_backend="dynamic",
                    model_name="served",
                    storage_backend_extra_config=extra,
                )
            )
        return started[-1]

    yield start
    for each in started:
        each.detach_storage_backend()


@pytest.mark.parametrize("has_kv", [True, False], ids=["hybrid", "no pages in KV"])
def test_sglangs_controller_resumes_after_a_restart_and_before_a_bad_block(helixkv, controller, has_kv):
    def new_pools():
        kv = randomised(mha_pool()) if has_kv else LogicalHostPool(17 * PAGE, PAGE, "page_first")
        others = {PoolName.SWA: mha_pool(), PoolName.MAMBA: mamba_pool(), PoolName.INDEXER: indexer_pool()}
        return {PoolName.KV: kv} | {
            name: randomised(pool) for name, pool in (others | {PoolName.DRAFT: mla_pool()}).items()
        }

    def with_kv():
        return [PoolTransfer(name, indices_from_pool=PoolName.KV) for name in (PoolName.INDEXER, PoolName.DRAFT)]

    server, source, tokens = helixkv.serve(disk="64MiB"), new_pools(), array("q", range(9 * PAGE))
    writer, keys = controller(server.address, source), get_storage_hash_str(tokens, page_size=PAGE)
    for first, end in ((0, 4), (4, 7)):  # two nodes of its tree, each with a window of 2 pages and a state
        window = transfer(PoolName.SWA, source[PoolName.SWA], keys[end - 2 : end], (end - 2, end - 1), TRAILING)
        state = transfer(PoolName.MAMBA, source[PoolName.MAMBA], keys[end - 1 : end], [end - 1], TRAILING)
        own = tokens[first * PAGE : end * PAGE]
        writer.write_storage(slots(*range(first, end)), own, keys[first:end], keys[:first], [window, state, *with_kv()])
        assert writer.ack_backup_queue.get(timeout=PATIENCE_S).completed_tokens == len(own)
    server.stop()

    def prefetch(reader, target):
        """As SGLang's scheduler does. Gives the pages of a hit that came whole."""
        asked = [query(PoolName.SWA, 2), query(PoolName.MAMBA, 1), *with_kv()]
        reader.prefetch(CacheRequestHandle("request", 0), tokens, prefix_keys=[], extra_pools=asked)
        operation = reader.prefetch_hit_queue.get(timeout=PATIENCE_S)
        pages = operation.storage_hit_count // PAGE
        operation.host_indices = slots(*range(8, 8 + pages))
        asked[0].host_indices, asked[1].host_indices = slots(1, 0), torch.tensor([9])
        reader.prefetch_buffer.put(operation)
        acks = [reader.ack_prefetch_queue.get(timeout=PATIENCE_S)]
        while not acks[-1].completed_req:
            acks.append(reader.ack_prefetch_queue.get(timeout=PATIENCE_S))
        hits = next(ack.pool_hits for ack in acks if ack.pool_hits is not None)
        if (hits[PoolName.SWA], hits[PoolName.MAMBA]) != (2, 1):
            return 0
        for name in (PoolName.KV, PoolName.INDEXER, PoolName.DRAFT):
            assert bytes_at(target[name], *range(8, 8 + pages)) == bytes_at(source[name], *range(pages))
        assert bytes_at(target[PoolName.SWA], 1, 0) == bytes_at(source[PoolName.SWA], pages - 2, pages - 1)
        assert bytes_at(target[PoolName.MAMBA], 9) == bytes_at(source[PoolName.MAMBA], pages - 1)
        return pages

    whole = shutil.copytree(helixkv.data_dir, helixkv.directory / "whole")
    for damaged in (None, PoolName.SWA, PoolName.MAMBA, PoolName.INDEXER):
        shutil.copytree(whole, helixkv.data_dir, dirs_exist_ok=True)
        if damaged:
            helixkv.flip_bit(bytes(bytes_at(source[damaged], 6)[0]))
        server, target = helixkv.serve(disk="64MiB"), new_pools()
        reader = controller(server.address, target)
        assert [prefetch(reader, target) for _ in range(2)] == ([0, 4] if damaged else [7, 7])
        server.stop()
