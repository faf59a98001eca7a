"""The back end as SGLang's own factory makes it, over SGLang's own host pools."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import sglang
import torch
from helixkv import InvalidError, _connector
from helixkv.sglang import _weights
from host_pools import KEYS, PAGE, bytes_at, mha_pool, mla_pool, randomised, slots
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo, PoolName
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.runtime_context import get_context
from support.binary import wait_until

POOLS = [(mha_pool, layout) for layout in ("layer_first", "page_first", "page_first_direct", "page_head")]
POOLS += [(mla_pool, layout) for layout in ("layer_first", "page_first", "page_first_direct")]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8])
@pytest.mark.parametrize(("make", "layout"), POOLS)
def test_pages_come_back_by_both_interfaces(helixkv, attach, monkeypatch, make, layout, dtype):
    server, source, target = helixkv.serve(), randomised(make(layout, dtype)), randomised(make(layout, dtype))
    monkeypatch.setattr(_connector, "_STAGING_BYTES", 2 * len(bytes_at(source, 0)[0]))
    writer, reader = attach(server.address, source), attach(server.address, target)
    assert reader.batch_exists(KEYS) == 0
    assert writer.batch_set_v1(KEYS[:3], slots(5, 1, 3)) == [True] * 3
    assert (reader.batch_exists(KEYS), reader.batch_exists(KEYS[1:]), reader.exists(KEYS[3])) == (3, 2, False)
    untouched = bytes_at(target, 0, 1, 6)
    assert reader.batch_get_v1(KEYS, slots(2, 7, 4, 6)) == [True, True, True, False]
    assert bytes_at(target, 2, 7, 4, 0, 1, 6) == bytes_at(source, 5, 1, 3) + untouched

    assert reader.get(KEYS[3], target.get_dummy_flat_data_page()) is None
    assert writer.set(KEYS[3], source.get_data_page(8 * PAGE))
    pages = reader.batch_get(KEYS[2:], [target.get_dummy_flat_data_page() for _ in range(2)])
    assert [page.view(torch.uint8).tolist() for page in pages] == bytes_at(source, 3, 8)


def test_pages_outlive_the_server_until_they_are_cleared(helixkv, attach):
    address, pool = f"unix:{helixkv.directory}/socket", randomised(mha_pool())
    server, backend = helixkv.serve(listen=address, disk="64MiB"), attach(address, pool)
    assert all(backend.batch_set_v1(KEYS[:2], slots(0, 1)))
    assert all(backend.batch_set_v1(KEYS[2:], slots(2, 3), HiCacheStorageExtraInfo(prefix_keys=KEYS[:2])))
    server.stop()
    helixkv.serve(listen=address, disk="64MiB")
    assert all(backend.batch_get_v1(KEYS, slots(4, 5, 6, 7)))
    assert bytes_at(pool, 4, 5, 6, 7) == bytes_at(pool, 0, 1, 2, 3)
    backend.clear()
    backend.clear()
    assert backend.batch_exists(KEYS) == 0


def test_models_ranks_and_layouts_are_kept_apart(helixkv, attach, tiny_models, tmp_path):
    address, pool = helixkv.serve().address, mha_pool()
    assert all(attach(address, pool, tp_size=2).batch_set_v1(KEYS, slots(0, 1, 2, 3)))
    copy = shutil.copytree(tiny_models["qwen3"], tmp_path / "copy")
    assert attach(address, pool, {"model_path": str(copy)}, tp_size=2).batch_exists(KEYS) == 4
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\1\1")
    others = [
        attach(address, pool, {"model_path": str(copy)}, tp_size=2),
        attach(address, pool, {"json_model_override_args": '{"rope_theta": 5}'}, tp_size=2),
        attach(address, pool, tp_size=2, tp_rank=1),
        attach(address, pool, tp_size=4),
        attach(address, pool, tp_size=2, pp_size=2),
        attach(address, pool, tp_size=2, model_name="served-dtype_float8_e5m2"),
        attach(address, mha_pool("layer_first"), tp_size=2),
        attach(address, mha_pool(dtype=torch.float16), tp_size=2),
    ]
    assert [other.batch_exists(KEYS) for other in others] == [0] * len(others)


def test_an_adapter_whose_files_change_misses(helixkv, attach, tmp_path):
    from sglang.srt.lora.lora_registry import LoRARef

    address, pool, file = helixkv.serve().address, mha_pool(), tmp_path / "adapter_model.safetensors"
    launch = {"lora_paths": [LoRARef(lora_name="tuned", lora_path=str(tmp_path))]}
    file.write_bytes(b"one")
    assert all(attach(address, pool, launch).batch_set_v1(KEYS, slots(0, 1, 2, 3)))
    assert attach(address, pool, launch).batch_exists(KEYS) == 4
    file.write_bytes(b"two")
    assert attach(address, pool, launch).batch_exists(KEYS) == 0


def test_mla_ranks_read_what_the_first_wrote(helixkv, attach):
    address, pool = helixkv.serve().address, mla_pool()
    assert all(attach(address, pool, tp_size=2).batch_set_v1(KEYS, slots(0, 1, 2, 3)))
    assert attach(address, pool, tp_size=8, tp_rank=5).batch_exists(KEYS) == 4


def test_an_absent_or_frozen_store_is_a_miss(helixkv, attach, caplog):
    address, pool = f"unix:{helixkv.directory}/socket", randomised(mha_pool())
    backend = attach(address, pool, options={"timeout": 2})

    def assert_misses():
        caplog.clear()
        for _ in range(50):
            assert backend.batch_exists(KEYS) == 0
            assert backend.batch_get_v1(KEYS, slots(4, 5, 6, 7)) == [False] * 4
            assert backend.batch_get(KEYS) == [None] * 4
        assert not any(backend.batch_set_v1(KEYS, slots(0, 1, 2, 3)))
        assert 2 <= caplog.text.count("helixkv: skipping") < 10  # calls that waited for the store, of 151

    def works():
        time.sleep(0.2)
        return all(backend.batch_set_v1(KEYS, slots(0, 1, 2, 3))) and all(backend.batch_get_v1(KEYS, slots(4, 5, 6, 7)))

    assert_misses()
    server = helixkv.serve(listen=address)
    wait_until(works)
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)  # its threads stop one by one
    assert_misses()
    server.kill()
    helixkv.serve(listen=address)
    wait_until(works)
    assert bytes_at(pool, 4, 5, 6, 7) == bytes_at(pool, 0, 1, 2, 3)


def test_refusals_at_start_up(attach, tmp_path):
    address, pool = f"unix:{tmp_path}/absent", mha_pool()
    dynamic = json.dumps({"rope_parameters": {"rope_type": "dynamic"}})
    with pytest.raises(InvalidError, match="dynamic RoPE"):
        attach(address, pool, {"json_model_override_args": dynamic})
    (odd := mha_pool()).layout = "by_head"
    with pytest.raises(InvalidError, match="cannot store the pages of a by_head MHATokenToKVPoolHost"):
        attach(address, pool, beside={PoolName.SWA: odd})
    with pytest.raises(InvalidError, match="cannot identify the draft model"):
        attach(address, pool, {"speculative_draft_model_path": str(tmp_path)}, beside={PoolName.DRAFT: mha_pool()})
    with pytest.raises(InvalidError, match="timeout is '1'"):
        attach(address, pool, options={"timeout": "1"})
    with pytest.raises(Exception, match="set helixkv's model_id"):
        attach(address, pool, {"model_path": str(tmp_path)})
    attach(address, pool, {"model_path": str(tmp_path)}, {"model_id": "mine-v1"})


def test_settings_that_change_kv_are_kept_apart_and_others_share(helixkv, attach, tiny_models, tmp_path, monkeypatch):
    address, pool = helixkv.serve().address, mla_pool()
    assert all(attach(address, pool).batch_set_v1(KEYS, slots(0, 1, 2, 3)))
    harmless = {"port": 1, "attention_backend": "triton", "mem_fraction_static": 0.5, "context_length": 99}
    harmless |= {"enable_lora": True, "max_lora_rank": 64, "random_seed": 3, "enable_torch_compile": True}
    assert attach(address, pool, harmless | {"dtype": "bfloat16", "load_format": "safetensors"}).batch_exists(KEYS) == 4

    def copy_with(name, content=b"{}"):
        copy = shutil.copytree(tiny_models["qwen3"], tmp_path / name)
        (copy / name).write_bytes(content)
        return {"model_path": str(copy)}

    assert attach(address, pool, copy_with("README.md")).batch_exists(KEYS) == 4
    for launch in (
        {"lora_target_modules": {"v_proj"}},
        {"mm_process_config": {"image": {"max_pixels": 100}}},
        {"kv_cache_dtype": "fp8_e5m2"},
        {"modelopt_quant": "fp8"},
        {"model_impl": "transformers"},
        {"enable_quant_communications": True},
        {"kt_weight_path": "/experts"},
        {"weight_version": "step 9"},
        {"load_format": "dummy"},
        copy_with("preprocessor_config.json"),
        copy_with("hf_quant_config.json"),
        copy_with("more.safetensors"),
        copy_with("modeling.py") | {"trust_remote_code": True},
    ):
        assert attach(address, pool, launch).batch_exists(KEYS) == 0, launch
    with pytest.raises(InvalidError, match="--load-format remote reads; set helixkv's model_id"):
        attach(address, pool, {"load_format": "remote"})
    monkeypatch.setenv("SGLANG_SIMULATE_UNIFORM_EXPERTS", "1")
    assert attach(address, pool).batch_exists(KEYS) == 0


def test_context_parallel_mla_ranks_have_different_pages(helixkv, attach):
    address, pool, sizes = helixkv.serve().address, mla_pool(), {"tp_size": 4, "dcp_size": 2, "logical_page_size": 32}
    assert all(attach(address, pool, **sizes).batch_set_v1(KEYS, slots(0, 1, 2, 3)))
    assert attach(address, pool, tp_rank=2, **sizes).batch_exists(KEYS) == 4
    assert attach(address, pool, tp_rank=1, dcp_rank=1, **sizes).batch_exists(KEYS) == 0
    assert attach(address, pool, tp_size=4).batch_exists(KEYS) == 0


def test_nothing_is_shared_once_the_weights_are_updated(helixkv, attach, monkeypatch):
    monkeypatch.setattr(_weights, "_has_updated", False)
    address, pool, model = helixkv.serve().address, mha_pool(), torch.nn.Linear(2, 2)
    backend = attach(address, pool)
    assert all(backend.batch_set_v1(KEYS[:2], slots(0, 1)))

    model.load_weights = lambda weights: model.load_state_dict(dict(weights), strict=False)
    unused = dict.fromkeys(("model_config", "update_model_fields", "recapture_cuda_graph", "get_model_runner"))
    updater = WeightUpdater(
        tp_rank=0, device="cpu", gpu_id=0, custom_weight_loaders={}, get_model=lambda: model, **unused
    )
    with get_context().override_server_args():
        assert updater.load_weights_from_distributed([("bias", torch.ones(2))])[0] and model.bias.tolist() == [1, 1]
    for stale in (backend, attach(address, pool)):
        assert stale.batch_exists(KEYS) == 0
        assert not any(stale.batch_get_v1(KEYS, slots(4, 5, 6, 7)) + stale.batch_set_v1(KEYS, slots(0, 1, 2, 3)))

    monkeypatch.setattr(_weights, "_has_updated", False)  # as in another process
    assert attach(address, pool).batch_exists(KEYS) == 2


def test_attaching_to_a_running_sglang_needs_a_model_id(attach, tmp_path, monkeypatch):
    monkeypatch.setattr(_weights, "_is_watching", False)
    handler = "attach_hicache_storage_wrapped"
    assert f"def {handler}(" in Path(sglang.__file__).with_name("srt").joinpath("managers/scheduler.py").read_text()

    def attach_hicache_storage_wrapped(**options):
        return attach(f"unix:{tmp_path}/absent", mha_pool(), options=options)

    with pytest.raises(InvalidError, match="attach the back end at launch"):
        attach_hicache_storage_wrapped()
    attach_hicache_storage_wrapped(model_id="step 9")
