"""The connector under the scheduler of vLLM's official wheel."""

import dataclasses
import shutil
import time

import pytest
import torch
import vllm
from helixkv import Chain, Client, InvalidError, model_spec
from helixkv.vllm import _compat, _pages
from scheduled_engine import make_config
from stand_in import PAGE
from vllm.config import CacheConfig, MultiModalConfig, kv_transfer
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

PROMPT = range(100)


def twice(engine, prompt=PROMPT, **options):
    return [engine.computed(prompt, **options) for _ in range(2)]


def test_a_miss_is_saved_and_then_hits(start, server, tiny):
    assert twice(first := start(), tokens=30) == [100, 4]
    reply = [end % 200 for end in range(100, 130)]
    assert start().computed([*PROMPT, *reply]) == 130 - 128
    assert first.computed(PROMPT[:64]) == PAGE  # the last token is always computed
    assert twice(first, cache_salt="other") == [100, 4]
    assert first.computed(PROMPT, sampling={"prompt_logprobs": 1}) == 100
    assert twice(first, prompt_embeds=torch.zeros(100, 4)) == [100, 100]
    with Client(server.address) as client:
        assert [space.spec for space in client.list_namespaces()] == [model_spec(tiny, "fp32")]


def test_a_reply_that_ends_on_a_stop_string_is_saved(start):
    engine = start()
    said = engine.abort_after(PROMPT, 140)
    engine.computed()
    assert start().computed(said) == (len(said) - 1) % PAGE + 1


def test_an_abort_in_a_prefill_saves_only_what_was_computed(start):
    engine = start(max_num_batched_tokens=40, max_num_seqs=4)
    engine.abort_after(PROMPT, 40)
    engine.computed()
    assert start().computed(PROMPT) == 100 - 32


def test_a_save_that_no_step_has_begun_does_not_outlast_a_sleep(start):
    engine = start()
    said = engine.abort_after(PROMPT, 140)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    engine.computed()
    assert start().computed(said) == len(said) - 96


def test_what_a_load_does_not_get_is_computed(start, server):
    engine = start()
    engine.computed(PROMPT)
    with Client(server.address) as client:
        (space,) = client.list_namespaces()
        engine.before_loads = lambda: client.delete(Chain(space.name, PROMPT), first_block=4)
        assert engine.computed(PROMPT) == 100 - 64
    engine.before_loads = None
    assert engine.computed(PROMPT) == 4
    engine.before_loads = server.kill
    assert engine.computed(PROMPT) == 100


def test_pages_are_saved_before_a_preemption_reuses_them(start, monkeypatch):
    read, prompts = _pages.Pages.read, [range(first, first + 84) for first in range(6)]
    monkeypatch.setattr(_pages.Pages, "read", lambda *arguments: (time.sleep(0.05), read(*arguments)))
    crowded = start(pages=13)
    crowded.computed(*prompts, tokens=60)
    assert crowded.preemptions > 0
    assert start().computed(*prompts) <= 6 * 84 - 4 * 64


def test_a_reset_outlasts_the_handshake_after_sleep(start):
    engine = start()
    engine.computed(PROMPT)
    engine.handshake()
    assert engine.computed(PROMPT) == 4
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    engine.handshake()
    assert twice(engine) == [100, 4]
    engine.computed(PROMPT[1:])
    assert start().computed(PROMPT[1:]) == 99


@pytest.mark.parametrize("is_reloaded", [True, False], ids=["reloaded", "written in place"])
def test_new_weights_neither_load_nor_save_under_the_old_keys(start, is_reloaded):
    engine, other = start(), range(1, 101)
    engine.computed(PROMPT, forget=False)
    if is_reloaded:
        engine.worker.reload_weights(2)
    else:
        engine.worker.get_model().weight.data.fill_(2)
    assert engine.scheduler.reset_prefix_cache()
    assert engine.computed(PROMPT, other) == 200
    assert twice(engine, range(2, 102)) == [100, 4]
    assert start().computed(PROMPT, other) == 4 + 100


def test_a_function_that_is_applied_to_the_model_counts_only_if_it_writes(start):
    engine = start(enable_prefix_caching=False)
    engine.computed(PROMPT, forget=False)
    engine.worker.apply_model(repr)
    assert engine.computed(PROMPT, forget=False) == 4
    engine.worker.apply_model(lambda model: model.weight.data.fill_(2))
    assert engine.computed(PROMPT, forget=False) == 100


def test_old_kv_in_vllms_own_cache_is_not_loaded_after_that_is_reset(start):
    engine = start()
    engine.computed(PROMPT, forget=False)
    engine.worker.reload_weights(2)
    engine.checks_kv = False
    assert twice(engine, forget=False) == [4, 4]
    engine.checks_kv = True
    assert engine.scheduler.reset_prefix_cache()
    assert twice(engine) == [100, 4]


def with_media(**settings):
    return {"edit": lambda config: setattr(config.model_config, "multimodal_config", MultiModalConfig(**settings))}


def with_new_setting(value):
    @dataclasses.dataclass
    class Later(CacheConfig):
        key_shift: int = 0

    def edit(config):
        config.cache_config.__class__, config.cache_config.key_shift = Later, value

    return {"edit": edit}


def copy_with(model, directory, files):
    shutil.copytree(model, directory)
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return directory


def test_settings_that_change_kv_are_kept_apart_and_others_share(start, tiny, tmp_path, monkeypatch):
    start().computed(PROMPT)
    harmless = {"seed": 5, "max_model_len": 200, "served_model_name": "x", "enable_prefix_caching": False}
    harmless |= {"enable_lora": True, "load_format": "safetensors", "trust_remote_code": True, "max_logprobs": 3}
    for arguments in (harmless, with_media(language_model_only=True), with_new_setting(0)):
        assert start(**arguments).computed(PROMPT) == 4, arguments

    processor = copy_with(tiny, tmp_path / "processor", {"preprocessor_config.json": b'{"do_resize": false}'})
    for arguments in (
        with_media(video_pruning_rate=0.5),
        with_media(media_io_kwargs={"video": {"num_frames": 3}}),
        with_media() | {"model": processor},
        with_new_setting(1),
        {"hf_overrides": {"rms_norm_eps": 0.5}},
        {"additional_config": {"scale": 2}},
        {"load_format": "dummy"},
        {"load_format": "dummy", "seed": 1},
        {"model": copy_with(tiny, tmp_path / "more", {"more.safetensors": b"1"})},
        {"model": copy_with(tiny, tmp_path / "code", {"modeling.py": b""}), "trust_remote_code": True},
    ):
        assert twice(start(**arguments)) == [100, 4], arguments
    monkeypatch.setenv("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random")
    assert start().computed(PROMPT) == 100


def test_the_files_in_the_key_are_those_that_vllm_reads(start, tiny, tmp_path):
    start().computed(PROMPT)
    for content in (b"1", b"2"):
        model = copy_with(tiny, tmp_path / content.decode(), {"consolidated.safetensors": content})
        (model / "model.safetensors.index.json").write_text('{"weight_map": {"all": "model.safetensors"}}')
        assert twice(start(model)) == [100, 4]
        assert start(model, load_format="hf").computed(PROMPT) == 4

    def replace_weights(_config):
        time.sleep(0.05)  # a file's times are coarse
        shutil.copy(tiny / "model.safetensors", model)

    assert start(model, load_format="hf", edit=replace_weights).computed(PROMPT) == 100
    with pytest.raises(InvalidError, match="--load-format sharded_state reads; set helixkv's model_id"):
        start(load_format="sharded_state")
    assert twice(start(load_format="sharded_state", options={"model_id": "mine"})) == [100, 4]


def test_an_adapter_is_keyed_by_the_modules_that_it_is_applied_to(start, tmp_path):
    (tmp_path / "adapter_model.safetensors").write_bytes(b"1")
    lora = {"lora_request": LoRARequest("tuned", 1, str(tmp_path))}
    assert twice(start(enable_lora=True), **lora) == [100, 4]
    assert start(enable_lora=True, max_lora_rank=64, max_loras=2).computed(PROMPT, **lora) == 4
    assert twice(start(enable_lora=True, lora_target_modules=["o_proj"]), **lora) == [100, 4]


def test_media_that_vllm_only_numbers_are_not_cached(start):
    engine = start(enable_prefix_caching=False, **with_media(mm_processor_cache_gb=0))
    connector = engine.scheduler.get_kv_connector()
    engine.computed(PROMPT)
    image = MultiModalFeatureSpec(None, "image", "0-image-0", PlaceholderRange(98, 1))
    request = vllm.v1.request.Request("0", list(PROMPT), vllm.SamplingParams(max_tokens=1), None, mm_features=[image])
    connector.on_new_request(request)
    assert connector.get_num_new_matched_tokens(request, 0) == (0, False)


@pytest.mark.skipif(not hasattr(kv_transfer, "KVCacheAccess"), reason="this vLLM has one way to allocate its cache")
def test_vllm_is_told_to_allocate_what_cuda_ipc_can_export(tiny):
    for cuda_ipc, access in ((True, "LEGACY_IPC"), (False, "IN_PROCESS")):
        transfer = make_config(tiny, "unix:absent", {"cuda_ipc": cuda_ipc}).kv_transfer_config
        assert KVConnectorFactory.kv_cache_access(transfer) == kv_transfer.KVCacheAccess[access]


def test_a_release_that_cannot_work_is_named(monkeypatch):
    def import_again():
        exec(compile(_compat.__loader__.get_source(_compat.__name__), "", "exec"), dict(vars(_compat)))

    monkeypatch.delattr("vllm.v1.request.RequestStatus")
    with pytest.raises(InvalidError, match=rf"vLLM {vllm.__version__}: .*'RequestStatus'.* works with vLLM 0.32 to"):
        import_again()
    monkeypatch.setattr(vllm, "__version__", "0.31.0")
    with pytest.raises(InvalidError, match=r"vLLM 0\.31\.0 is too old"):
        import_again()
