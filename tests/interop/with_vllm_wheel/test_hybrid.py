"""Every kind of cache that vLLM's hybrid allocator manages, under the scheduler of its official wheel."""

import dataclasses
import itertools
import time

import pytest
import torch
from helixkv import Chain, Client, InvalidError
from helixkv.vllm import _pages, _transport
from scheduled_engine import reply_to
from stand_in import Attention, Ring, State, StateInPlace
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers


@dataclasses.dataclass(frozen=True, kw_only=True)
class NextMonthsSpec(kv.AttentionSpec):
    novelty: int = 1


class NextMonthsManager(managers.SlidingWindowManager):
    pass


FULL, WINDOW = Attention(), Attention(window=40)
LATENT = Attention(heads=0, head_size=24, backend="FLASHMLA_SPARSE")
INDEXER = Attention(heads=0, head_size=13, dtype=torch.uint8, backend="INDEXER")
MODELS = {
    "windows": [WINDOW, WINDOW, FULL] * 2,
    "only windows": [WINDOW] * 2,
    "chunks": [Attention(chunk=64), FULL] * 2,
    "states": [State(), State(), FULL] * 2,
    "only states": [State(is_described=False)] * 2,
    "an indexer": [LATENT, INDEXER] * 2,
    "compressed": [
        dataclasses.replace(LATENT, tokens_per_state=4),
        dataclasses.replace(INDEXER, tokens_per_state=4),
        dataclasses.replace(LATENT, window=24, page=8),
        Ring(),
    ],
    "unknown classes": [
        Attention(spec_class=NextMonthsSpec, backend="NEW"),
        Attention(window=40, manager=NextMonthsManager),
    ],
}
HYBRID = [State(), WINDOW, FULL] * 2
PROMPT, OTHER = list(range(100)), [*range(70), *range(30)]


@pytest.fixture
def start(start):
    def run(layers, **arguments):
        roomy = {"pages": 24 * len(layers), "enable_prefix_caching": True, "layout": "BLHNC"}
        return start(layers=layers, **roomy | arguments)

    return run


@pytest.mark.parametrize("is_async", [False, True], ids=["in turn", "asynchronous"])
@pytest.mark.parametrize("name", MODELS)
def test_a_restart_resumes_where_the_prompt_and_the_reply_end(start, name, is_async):
    assert start(MODELS[name], async_scheduling=is_async).computed(PROMPT, tokens=90) == 100
    second = start(MODELS[name], async_scheduling=is_async)
    assert second.computed(PROMPT, tokens=3) == 100 - 96
    assert second.computed(PROMPT + reply_to(PROMPT, 90) + [1] * 20, tokens=3) == 210 - 160


def test_more_groups_than_a_namespace_has_are_joined(start):
    layers = [*[Attention(window=2)] * 33, FULL]
    assert [start(layers, pages=250).computed(PROMPT[:70]) for _ in range(2)] == [70, 70 - 64]


def test_a_prompt_of_whole_pages_resumes_both_itself_and_its_sequel(start):
    engine = start(HYBRID)
    assert [engine.computed(PROMPT[:tokens]) for tokens in (96, 96, 97)] == [96, 32, 1]


@pytest.mark.parametrize("name", ["windows", "states"])
def test_the_second_request_stores_where_they_part(start, name):
    prompts = [[*range(140), *[tail] * 100] for tail in range(3)]
    assert [start(MODELS[name]).computed(prompt) for prompt in prompts] == [240, 240, 240 - 128]


def test_a_load_adds_to_what_vllm_has_itself(start):
    longer, engine = list(range(230)), start(HYBRID)
    engine.computed(PROMPT, forget=False)
    start(HYBRID).computed(longer)
    assert engine.computed(longer, tokens=3) == 230 - 224


def test_a_hit_in_vllms_own_cache_is_stored_again(start, server):
    engine = start(HYBRID)
    engine.computed(PROMPT, forget=False)
    with Client(server.address) as client:
        client.delete(Chain(client.list_namespaces()[0].name, PROMPT))
    assert engine.computed(PROMPT) == start(HYBRID).computed(PROMPT) == 4


@pytest.mark.parametrize("is_async", [False, True], ids=["in turn", "asynchronous"])
@pytest.mark.parametrize("name", ["windows", "only windows", "chunks", "states", "compressed", "an indexer"])
def test_a_block_that_is_lost_in_a_load_costs_a_recompute_from_the_resume_point_before(start, server, name, is_async):
    engine, longer = start(MODELS[name], async_scheduling=is_async), list(range(240))
    engine.computed(PROMPT)
    engine.computed(longer)
    with Client(server.address) as client:
        (space,) = client.list_namespaces()
        engine.before_loads = lambda: client.delete(Chain(space.name, longer), first_block=3)
        assert engine.computed(longer, tokens=3) == 240 - 96
    engine.before_loads = None
    assert engine.computed(longer) == 240 - 224
    engine.before_loads = server.kill
    assert engine.computed(longer) == 240


def test_long_transfers_go_in_pieces(start, monkeypatch):
    monkeypatch.setattr(_transport, "rows_at_a_time", lambda _: 1)
    layers = [FULL, dataclasses.replace(LATENT, window=75, page=8), Attention(window=100), State()]
    assert [start(layers).computed(range(240), tokens=2) for _ in range(2)] == [240, 240 - 224]


@pytest.mark.parametrize("is_async", [False, True], ids=["in turn", "asynchronous"])
def test_pages_are_read_before_vllm_reuses_them(start, monkeypatch, is_async):
    read, prompts = _pages.Pages.read, [list(range(first, first + 84)) for first in range(5)]
    monkeypatch.setattr(_pages.Pages, "read", lambda *arguments: (time.sleep(0.01), read(*arguments)))
    crowded = start(HYBRID[:3], pages=26, async_scheduling=is_async)
    crowded.computed(*prompts, tokens=90)
    assert crowded.preemptions > 0
    sequels = [prompt + reply_to(prompt, 90) for prompt in prompts]
    assert start(HYBRID[:3]).computed(*prompts, *sequels) <= 5 * (84 + 174) - 6 * 64


@pytest.mark.parametrize("is_async", [False, True], ids=["in turn", "asynchronous"])
@pytest.mark.parametrize("layers", [[FULL] * 2, HYBRID], ids=["full", "hybrid"])
def test_a_drafts_kv_is_keyed_by_the_next_token_too(start, eagle, layers, is_async):
    def started():
        return start([*layers, Attention(lookahead=1)], speculative_config=eagle, async_scheduling=is_async)

    assert started().computed(PROMPT, tokens=70) == 100
    second = started()
    assert second.computed([*PROMPT[:97], 5, 5], tokens=9) == 99 - 96
    assert second.computed([*PROMPT[:96], 5, 5], tokens=9) > 98 - 96
    assert second.computed([5, *PROMPT[1:]]) == 100
    assert second.computed(PROMPT + reply_to(PROMPT, 70), tokens=9) == 170 - 160


@pytest.mark.parametrize("is_async", [False, True], ids=["in turn", "asynchronous"])
def test_each_module_of_mtp_adds_a_token_to_the_key(start, eagle, monkeypatch, is_async):
    def with_three_modules(config):
        monkeypatch.setattr(type(config), "num_prefill_lookahead_tokens", 3)
        config.num_hash_lookahead_tokens = 3

    layers = [FULL, WINDOW, *(Attention(lookahead=tokens) for tokens in (1, 2, 3))]
    first, second = (
        start(layers, speculative_config=eagle, edit=with_three_modules, async_scheduling=is_async) for _ in range(2)
    )
    assert first.computed(PROMPT, tokens=70) == 100
    assert second.computed([*PROMPT[:99], 5, 5], tokens=9) == 101 - 96
    assert second.computed([*PROMPT[:98], 5, 5], tokens=9) > 100 - 96
    assert second.computed(PROMPT + reply_to(PROMPT, 70), tokens=9) == 170 - 160


def test_another_draft_shares_nothing_and_one_without_kv_shares_all(start, eagle, tmp_path):
    layers = [FULL, FULL, Attention(lookahead=1)]
    start(layers, speculative_config=eagle).computed(PROMPT)
    (tmp_path / "draft/pytorch_model.bin").write_bytes(b"other weights")
    assert start(layers, speculative_config=eagle).computed(PROMPT) == 100
    start(HYBRID).computed(PROMPT)
    ngram = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
    assert start(HYBRID, speculative_config=ngram).computed(PROMPT, tokens=40) == 4


def test_known_layouts_are_read_under_other_parallel_sizes(start):
    layers = [State(), WINDOW, Attention(heads=2, head_size=16), LATENT, Attention(dtype=torch.uint8)] * 2
    assert start(layers, tp=4).computed(PROMPT) == 100
    assert start(layers, pp=2, layout="BLNHC").computed(PROMPT, tokens=40) == 4
    assert start(layers, tp=2).computed(PROMPT + reply_to(PROMPT, 40)) == 140 - 128


@pytest.mark.parametrize(
    "layer", [State(is_described=False), Attention(window=40, backend="NEW")], ids=["state", "window"]
)
def test_an_unknown_layout_is_in_the_key(start, layer):
    assert [start([layer, FULL], tp=tp).computed(PROMPT) for tp in (2, 1, 2)] == [100, 100, 4]


@pytest.mark.parametrize("layers", [[Attention(heads=1)] * 2, [LATENT, State()]], ids=["full", "latent and state"])
def test_context_parallelism(start, layers):
    prompt = list(range(170))
    assert [start(layers, tp=4, dcp=dcp).computed(prompt, tokens=3) for dcp in (2, 4, 2)] == [170, 170, 170 - 128]


@pytest.mark.parametrize("layers", [[LATENT] * 2, [LATENT, INDEXER]], ids=["latent", "an indexer"])
def test_prefill_context_parallelism(start, layers, monkeypatch):
    def as_mla(config):
        monkeypatch.setattr(type(config.model_config), "use_mla", True)

    sizes = [{"pcp": 2, "tp": 2}, {}, *[{"pcp": 2, "tp": 2, "dcp": dcp} for dcp in (2, 4, 2, 4)], {"tp": 2, "dcp": 2}]
    computed = [start(layers, edit=as_mla, **each).computed(range(170), tokens=3) for each in sizes]
    assert computed == [170, 170 - 160, 170, 170, 170 - 128, 170 - 128, 170]


def test_what_cannot_be_right_is_refused_with_its_cause(start):
    class Forgetful(managers.FullAttentionManager):
        def get_num_skipped_tokens(self, num_computed_tokens):
            return num_computed_tokens // 2

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class WithHiddenBytes(kv.AttentionSpec):
        page_size_bytes = property(lambda self: self.unpadded_page_size_bytes + 64)

    with pytest.raises(InvalidError, match="vLLM's Forgetful, which keeps its blocks by rules of its own"):
        start([Attention(manager=Forgetful)])
    with pytest.raises(InvalidError, match=r"recurrent state .*; add --enable-prefix-caching"):
        start([StateInPlace(), FULL], enable_prefix_caching=False)
    with pytest.raises(InvalidError, match=r"8192 of the 8256 bytes .* WithHiddenBytes"):
        start([Attention(spec_class=WithHiddenBytes)])


@pytest.mark.parametrize("layout", ["BLHNC", "BLNHC"])
def test_the_strides_for_cuda_ipc_lead_to_the_bytes_that_staging_reads(start, layout):
    engine = start([State(), State(is_described=False), WINDOW, *MODELS["compressed"]], layout=layout, tp=2)
    memory = torch.empty(0, dtype=torch.uint8).set_(next(iter(engine.worker.caches.values())).untyped_storage())
    memory.random_(100)
    for pages in itertools.chain(*engine.worker.connector._worker._loader.transport._by_group.values()):
        tensors, staged = pages.tensors(), torch.empty(2, pages.bytes, dtype=torch.uint8)
        pages.read([5, 3], staged)
        counts, strides = zip(*tensors.axes, (tensors.run, 1), strict=True)
        starts = [at - memory.data_ptr() + block for block in pages.blocks([5, 3]) for at in tensors.addresses]
        rows = [memory.as_strided(counts, strides, first).flatten() for first in starts]
        assert torch.equal(torch.cat(rows), staged.flatten()), pages.format
