"""The connector in real vLLM processes. Replies are checked against transformers', or those of a cold run."""

import json
import random
import shutil
import signal
import time

import numpy as np
import pytest
from helixkv import Chain, Client
from processes import RemoteError
from reference import continuation
from safetensors.numpy import save_file
from safetensors.torch import load_file
from safetensors.torch import save_file as save_tensors
from support.binary import wait_until
from whole_engine import PAGE, Engine, transfer_config


@pytest.fixture
def tiny(tiny_models):
    return tiny_models["qwen3"]


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def test_a_restarted_vllm_loads_the_prompt_and_the_reply(helixkv, spawn, smollm2):
    server = helixkv.serve(dram="256MiB")
    prompt = continuation("smollm2", "long").prompt_ids[:250]
    first = spawn(Engine, smollm2, transfer_config(server.address))
    cold = first.generate(prompt, tokens=12)
    assert cold.prompt_tokens_computed == 250
    first.kill()

    second = spawn(Engine, smollm2, transfer_config(server.address), block_size=64, pages=32)
    warm = second.generate(prompt, tokens=12)
    assert (warm.replies, warm.prompt_tokens_computed) == (cold.replies, 250 - 192)
    next_turn = second.generate(prompt + cold.replies[0][:8], tokens=4)
    assert (next_turn.replies[0], next_turn.prompt_tokens_computed) == (cold.replies[0][8:], 258 - 256)


def test_vllm_and_the_bundled_engine_continue_each_other(helixkv, spawn, smollm2):
    reference = continuation("smollm2", "long")
    assert len(reference.prompt_ids) == 1513

    def bundled(tokens):
        (helixkv.directory / "ids.json").write_text(json.dumps(reference.prompt_ids[:tokens]))
        flags = ("--prompt-ids=ids.json", "--max-tokens=8", "--ignore-eos", "--disk=256MiB", "--data-dir=data")
        return helixkv.json("generate", f"--model={smollm2}", *flags, timeout=1800)

    bundled(1410)
    server = helixkv.serve(dram="128MiB", disk="256MiB")
    vllm = spawn(Engine, smollm2, transfer_config(server.address), dtype="float16", max_model_len=1600)
    answer = vllm.generate(reference.prompt_ids)
    assert (answer.replies, answer.prompt_tokens_computed) == ([reference.token_ids], 1513 - 1408)
    server.stop()
    report = bundled(1513)
    assert (report["token_ids"], report["cached_tokens"]) == (reference.token_ids, 1504)


def test_vllm_answers_whatever_happens_to_the_store(helixkv, spawn, tiny):
    reference = continuation("qwen3", 100)
    address = f"unix:{helixkv.directory}/socket"
    vllm = spawn(Engine, tiny, transfer_config(address, timeout=5))

    def computed(**options):
        answer = vllm.generate(reference.prompt_ids, tokens=len(reference.token_ids), **options)
        assert answer.replies == [reference.token_ids]
        return answer.prompt_tokens_computed

    def until_it_hits():
        wait_until(lambda: time.sleep(0.5) or computed() == 100 - 96)

    assert computed() == 100  # vLLM came first
    # A load that fails also costs the step that overlapped it.
    for moment, salt, tokens in (("loads", None, 4 + 100), ("saves", "new", 100)):
        server = helixkv.serve(listen=address)
        until_it_hits()
        vllm.signal_at_next(moment, server.process.pid, signal.SIGKILL)
        assert computed(salt=salt) == tokens and vllm.has_signalled()
        server.kill()
    server = helixkv.serve(listen=address)
    until_it_hits()
    vllm.signal_at_next("loads", server.process.pid, signal.SIGSTOP)
    assert computed(forget=False) == 4 + 100 and vllm.has_signalled()
    assert computed(salt="frozen", forget=False) == 100
    server.process.send_signal(signal.SIGCONT)
    wait_until(lambda: computed(forget=False) and not vllm.held_pages())
    until_it_hits()


def test_pages_are_saved_before_they_are_reused(helixkv, spawn, tiny):
    server = helixkv.serve()
    vllm = spawn(Engine, tiny, transfer_config(server.address), pages=13, max_model_len=256)
    prompts = [prompt_of(2 * PAGE + 20, seed) for seed in range(8)]
    alone = [vllm.generate(prompt, tokens=60, salt="alone").replies[0] for prompt in prompts]
    vllm.delay_reads(0.5)
    crowded = vllm.generate(*prompts, tokens=60)
    assert crowded.preemptions > 0 and crowded.replies == alone

    with Client(server.address) as client:
        (space,) = client.list_namespaces()
        compared = 0
        for prompt, reply in zip(prompts, alone, strict=True):
            found, expected = (client.get(Chain(space.name, prompt + reply, salt=salt)).data for salt in ("", "alone"))
            np.testing.assert_allclose(found.view("<f4"), expected[: found.size].view("<f4"), atol=1e-3)
            compared += found.size // space.block_bytes
        assert compared >= 4 * len(prompts)


def write_adapter(directory, seed):
    directory.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    generator, prefix = np.random.default_rng(seed), "base_model.model.model.layers.0.self_attn.v_proj"
    shapes = {f"{prefix}.lora_A.weight": (8, 88), f"{prefix}.lora_B.weight": (64, 8)}
    weights = {name: generator.normal(0, 0.3, shape).astype("<f4") for name, shape in shapes.items()}
    save_file(weights, directory / "adapter_model.safetensors")
    return str(directory)


def test_salts_and_adapters_share_nothing(helixkv, spawn, tiny, tmp_path):
    server, prompt = helixkv.serve(), prompt_of(100)
    arguments = {"enable_lora": True, "dtype": "bfloat16"}
    vllm = spawn(Engine, tiny, transfer_config(server.address), **arguments)
    path = write_adapter(tmp_path / "adapter", seed=1)
    for options in ({}, {"salt": "a"}, {"salt": "b"}, {"adapter": ("tuned", 1, path)}):
        assert [vllm.generate(prompt, **options).prompt_tokens_computed for _ in range(2)] == [100, 4], options
    copy = str(shutil.copytree(path, tmp_path / "copy"))
    assert vllm.generate(prompt, adapter=("renamed", 2, copy)).prompt_tokens_computed == 4

    write_adapter(tmp_path / "adapter", seed=2)  # vLLM still has the first in memory
    assert [vllm.generate(prompt, adapter=("tuned", 1, path)).prompt_tokens_computed for _ in range(2)] == [100, 100]
    vllm.kill()
    vllm = spawn(Engine, tiny, transfer_config(server.address), **arguments)
    assert [vllm.generate(prompt, adapter=("tuned", 1, path)).prompt_tokens_computed for _ in range(2)] == [100, 4]

    vllm.load_adapter("early", 2, write_adapter(tmp_path / "early", seed=3))  # as --lora-modules does
    early = write_adapter(tmp_path / "early", seed=2)  # what the store has KV of, before any request for it
    # Only the worker knows that, so the step that overlaps the load is discarded.
    loaded, cold = (vllm.generate(prompt, adapter=("early", 2, early), salt=salt) for salt in (None, "cold"))
    assert (loaded.prompt_tokens_computed, loaded.logprobs) == (4 + 100, cold.logprobs)

    vllm.reset_connector()
    assert [vllm.generate(prompt).prompt_tokens_computed for _ in range(2)] == [100, 4]


@pytest.mark.parametrize("way", ["reload_weights", "load_weights", "a write in place"])
def test_new_weights_get_none_of_the_old_ones_kv(helixkv, spawn, tiny, tmp_path, way):
    server, prompt, later = helixkv.serve(), prompt_of(100), prompt_of(100, seed=1)
    other = shutil.copytree(tiny, tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"].roll(1, 0)
    save_tensors(weights, other / "model.safetensors")
    vllm = spawn(Engine, tiny, transfer_config(server.address))
    old = vllm.generate(prompt)
    assert vllm.generate(prompt).prompt_tokens_computed == 4
    vllm.change_weights(way, other)
    new = vllm.generate(prompt)  # the worker tells of the change in the step that overlaps the load
    assert new.prompt_tokens_computed == 4 + 100
    assert old.replies != new.replies == vllm.generate(prompt, salt="cold").replies
    assert [vllm.generate(later).prompt_tokens_computed for _ in range(2)] == [100, 4]
    with Client(server.address) as client:
        (space,) = client.list_namespaces()
        assert client.lookup(Chain(space.name, later)).tokens == 0


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"hf_overrides": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}}, "with dynamic RoPE"),
        ({"policy": "fail"}, {}, 'add "kv_load_failure_policy": "recompute"'),
        ({"adress": "x"}, {}, "no option 'adress'"),
    ],
)
def test_refusals_at_start_up(spawn, tiny, tmp_path, options, arguments, message):
    with pytest.raises(RemoteError, match=message):
        spawn(Engine, tiny, transfer_config(f"unix:{tmp_path}/absent", **options), **arguments)
