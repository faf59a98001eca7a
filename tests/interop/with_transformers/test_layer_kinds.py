"""Windows, states and indexers. Every answer is checked against the model's own, with no cache of ours."""

import copy
import gc
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import helixkv as hx
import pytest
import torch
from families import FAMILIES, GQA, VOCABULARY, tiny, with_vision
from helixkv.transformers import PrefixCache, _format
from support.binary import PATIENCE_S
from transformers import DynamicCache, cache_utils
from transformers.models.mamba import modeling_mamba

torch.set_num_threads(1)


def random_ids(count, seed=0):
    return torch.randint(VOCABULARY, (1, count), generator=torch.Generator().manual_seed(seed))


def extended(ids, count, seed=1):
    return torch.cat([ids, random_ids(count, seed)], 1)


@pytest.fixture
def client(helixkv):
    with hx.Client(helixkv.serve().address, timeout=PATIENCE_S) as client:
        yield client


@torch.no_grad()
def turn(prefixes, model, ids, new_tokens=2):
    """The documented recipe. Gives the tokens reused, and the output."""
    embedded = []
    hook = model.get_input_embeddings().register_forward_pre_hook(count_into(embedded))
    cache = prefixes.restore(ids)
    reused = cache.get_seq_length()
    options = {"max_new_tokens": new_tokens, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    warm = model.generate(ids, cache=cache, **options)
    output, step = warm.sequences, prefixes.spec.step_tokens
    assert prefixes.save(output, cache) == (output.shape[1] - 1) // step * step
    hook.remove()
    assert sum(embedded) == output.shape[1] - 1 - reused  # each once, with none again for the save
    cold = model(output[:, :-1], use_cache=False).logits[0, ids.shape[1] - 1 :]
    torch.testing.assert_close(torch.cat(warm.logits), cold, atol=2e-4 * cold.abs().max(), rtol=0)
    assert output[0, ids.shape[1] :].tolist() == cold.argmax(1).tolist()
    return reused, output


def count_into(counts):
    def count(_module, inputs):
        counts.append(inputs[0].shape[1])

    count.__module__ = "transformers.test"  # any other hook is taken to change the KV
    return count


@pytest.mark.parametrize("family", FAMILIES)
def test_a_second_turn_reuses_the_first(client, family):
    prefixes = PrefixCache(client, model := tiny(family))
    step, prompt = prefixes.spec.step_tokens, random_ids(90)
    assert step == (32 if family == "deepseek_v4" else 16)
    reused, output = turn(prefixes, model, prompt, 10)
    assert reused == 0
    assert turn(prefixes, model, extended(output, 40))[0] == 96
    assert turn(prefixes, model, prompt)[0] == 89 // step * step  # the same prompt, for another reply
    assert turn(prefixes, model, output[:, :96])[0] == 95 // step * step

    # The first to part at token 40 finds no resume point there, unless all layers are full, and leaves one.
    kinds = {group.kind for group in prefixes.spec.groups}
    turn(prefixes, model, extended(prompt[:, :40], 30, seed=2))
    assert turn(prefixes, model, extended(prompt[:, :40], 30, seed=3))[0] == (32 if "full" in kinds else 0)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_model_that_also_takes_images_reuses_text(client, family):
    prefixes = PrefixCache(client, model := with_vision(family))
    _, output = turn(prefixes, model, random_ids(45), 6)
    if family == "qwen3_5":
        model.model.rope_deltas = torch.tensor([[-7]])  # as a prompt with an image leaves it
    assert turn(prefixes, model, extended(output, 20))[0] == 48


def test_a_new_process_goes_on_after_a_restart(helixkv, tmp_path):
    server, outputs = helixkv.serve(disk="64MiB"), {}
    for family in ("gpt_oss", "qwen3_next", "jamba"):
        (model := tiny(family)).save_pretrained(tmp_path / family)
        model = type(model).from_pretrained(tmp_path / family, experts_implementation="eager")
        outputs[family] = turn(PrefixCache(server.address, model), model, random_ids(60), 8)[1].tolist()
    server.stop()
    program = """if True:
        import json, sys, torch, transformers
        from test_layer_kinds import PrefixCache, extended, turn
        for family, output in json.loads(sys.argv[2]).items():
            model = transformers.AutoModelForCausalLM.from_pretrained(family, experts_implementation="eager")
            print(turn(PrefixCache(sys.argv[1], model), model, extended(torch.tensor(output), 9))[0])
    """
    command = [sys.executable, "-c", program, helixkv.serve(disk="64MiB").address, json.dumps(outputs)]
    here = Path(__file__).parent
    env = helixkv.env | {"PYTHONPATH": os.pathsep.join(map(str, [here, here.parents[1], here.parents[2] / "python"]))}
    assert subprocess.check_output(command, env=env, cwd=tmp_path, text=True).split() == ["64"] * 3


@pytest.mark.parametrize("family", ["gemma3_text", "llama4_text", "qwen3_next", "mamba", "deepseek_v4"])
@torch.no_grad()
def test_in_16_bits_a_restored_cache_goes_on_exactly_as_the_saved_one(client, family):
    prefixes, ids = PrefixCache(client, model := tiny(family, "bfloat16")), random_ids(70)
    model(ids[:, :64], cache=(saved := prefixes.restore(ids[:, :64])))
    assert prefixes.save(ids, saved) == 64
    restored = prefixes.restore(ids)
    assert restored.get_seq_length() == 64
    assert torch.equal(model(ids[:, 64:], cache=restored).logits, model(ids[:, 64:], cache=saved).logits)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_next"])
@torch.no_grad()
def test_a_pass_gives_every_tokens_output(client, family):
    prefixes, ids = PrefixCache(client, model := tiny(family)), random_ids(41)
    options = {"output_hidden_states": True, "labels": ids, "output_router_logits": family == "qwen3_next"}
    got, want = model(ids, cache=prefixes.restore(ids), **options), model(ids, **options)
    exact = {"atol": 0, "rtol": 0} if family == "gemma3_text" else {"atol": 1e-3, "rtol": 0}  # no pass is divided
    for name in ("logits", "loss", "hidden_states", "router_logits"):
        torch.testing.assert_close(got.get(name), want.get(name), **exact)


@pytest.mark.parametrize("family", ["gemma3_text", "falcon_h1", "inkling_text", "deepseek_v32"])
@torch.no_grad()
def test_however_a_cache_was_filled_only_true_points_are_stored(client, family):
    prefixes, ids = PrefixCache(client, model := tiny(family)), random_ids(75)

    def fed(*pieces, **inputs):
        cache = prefixes.restore(ids, salt="none")
        for piece in pieces:
            model(piece, cache=cache, **inputs)
        return cache

    def generated(**options):
        model.generate(ids, cache=(cache := fed()), max_new_tokens=3, do_sample=False, **options)
        return cache

    def edited():
        cache = fed(ids[:, :20])
        for layer in cache.layers:
            layer.keys.mul_(3)
        model(ids[:, 20:], cache=cache)
        return cache

    def drafted():
        cache = fed(ids[:, :44])
        cache.activate_past_recording(recurrent_states_to_keep=6)
        model(ids[:, 44:50] // 2, cache=cache)
        cache.crop(-6)
        for piece in ids[:, 44:].split(1, 1):
            model(piece, cache=cache)
            cache.crop(0)
        return cache

    def refilled():
        (cache := fed(ids // 2)).reset()
        model(ids, cache=cache)
        return cache

    for name, cache, tokens in [
        ("in chunks", generated(prefill_chunk_size=23), 64),
        ("token by token", fed(*ids.split(1, 1)), 64),
        ("not a restored one", model(ids, use_cache=True).cache, 64),
        ("a copy", copy.deepcopy(fed(ids)), 64),
        ("longer than the ids", fed(extended(ids, 60)), 64),
        ("other ids from token 40 on", fed(extended(ids[:, :40], 35)), 32),
        ("padding", fed(ids, attention_mask=(torch.arange(75) > 2)[None].long()), 0),
        ("edited", edited(), 0),
        ("a draft that was undone", drafted(), 64),
        ("reset", refilled(), 64),
    ]:
        assert prefixes.save(ids, cache, salt=name) == tokens, name
        restored = prefixes.restore(ids, salt=name)
        assert restored.get_seq_length() == tokens, name
        got, want = model(ids[:, tokens:], cache=restored).logits, model(ids).logits[:, tokens:]
        torch.testing.assert_close(got, want, atol=1e-3, rtol=0, msg=name)
    with pytest.raises(hx.InvalidError, match="not one sequence"):
        prefixes.save(ids, fed(ids.repeat(2, 1)))


@pytest.mark.parametrize("can_step", [True, False])
@torch.no_grad()
def test_a_scan_that_ignores_its_state_still_gives_the_right_answer(client, monkeypatch, can_step):
    if not can_step:
        scan = modeling_mamba.mamba_scan_forward

        def never_stepping(module, hidden, time_step, b, c, gate, cache, **options):
            with monkeypatch.context() as patch:
                patch.setattr(type(cache) if cache else DynamicCache, "get_recurrent_states_to_keep", lambda *_: 0)
                return scan(module, hidden, time_step, b, c, gate, cache, **options)

        monkeypatch.setattr(modeling_mamba, "mamba_scan_forward", never_stepping)
    model, ids = tiny("mamba"), random_ids(60)
    want = model(ids).logits[:, 32:]
    assert (model(ids[:, 32:], cache=model(ids[:, :32]).cache).logits - want).abs().max() > 1e-2  # on its own

    prefixes = PrefixCache(client, model)
    turn(prefixes, model, ids[:, :35])
    cache = prefixes.restore(ids)
    del prefixes
    gc.collect()
    for each in (copy.deepcopy(cache), cache):
        torch.testing.assert_close(model(ids[:, 32:], cache=each).logits, want, atol=1e-4, rtol=0)
    if not can_step:
        with pytest.raises(hx.InvalidError, match="one token at a time"):
            copy.deepcopy(model)(ids, cache=cache)


@pytest.mark.parametrize("damaged", ["full", "window", "state"])
def test_a_bad_block_costs_a_recompute_from_the_point_before_it(helixkv, damaged):
    server, model = helixkv.serve(disk="64MiB"), tiny("inkling_text")
    prefixes = PrefixCache(client := hx.Client(server.address), model)
    _, output = turn(prefixes, model, random_ids(40), 30)  # which leaves points at 32 and 64
    found = client.get(hx.Chain(client.list_namespaces()[0].name, output))
    view = next(view for view in found.groups.values() if view.layout.group.kind == damaged)
    server.stop()
    helixkv.flip_bit(view.data[-view.layout.block_bytes :].tobytes())
    prefixes, ids = PrefixCache(helixkv.serve(disk="64MiB").address, model), extended(output, 5)
    assert [turn(prefixes, model, ids)[0] for _ in range(2)] == [32, 64]


def test_a_state_that_is_too_large_for_one_block_is_split(client, monkeypatch):
    monkeypatch.setattr(_format, "_MAX_BLOCK_BYTES", 4096)
    prefixes = PrefixCache(client, model := tiny("mamba", num_hidden_layers=5))
    assert [group.layers for group in prefixes.spec.groups] == [4, 1, 2, 2, 1]
    assert [turn(prefixes, model, random_ids(40))[0] for _ in range(2)] == [0, 32]


def test_the_next_server_takes_over_from_a_frozen_one(helixkv):
    servers, model, ids = [helixkv.serve(), helixkv.serve()], tiny("falcon_h1"), random_ids(40)
    turn(PrefixCache(servers[1].address, model), model, ids)
    prefixes = PrefixCache([hx.Client(servers[0].address, timeout=1), servers[1].address], model)
    servers[0].process.send_signal(signal.SIGSTOP)
    os.waitpid(servers[0].process.pid, os.WUNTRACED)
    assert turn(prefixes, model, ids)[0] == 32
    servers[0].kill()
    counts = prefixes.take_counts()
    assert (counts["asked_tokens"], counts["hit_tokens:dram"]) == ([40], [32])
    assert counts["load_bytes"] == [hx.Layout(prefixes.spec, 32).size_bytes] and len(counts["load_seconds"]) == 1
    assert counts["failovers"] == counts["failures:timeout"]


def test_what_cannot_be_stored_is_refused_at_once_by_name(tmp_path, monkeypatch):
    class RingLayer(cache_utils.DynamicSlidingWindowLayer):
        pass

    def refusal(model):
        with pytest.raises(hx.InvalidError) as caught:
            PrefixCache(f"unix:{tmp_path}/absent", model)
        return str(caught.value)

    assert "MiniMaxCache" in refusal(tiny("minimax", **GQA, num_local_experts=2))
    assert "keeps no Cache" in refusal(tiny("rwkv"))
    assert "helixkv" in refusal(tiny("recurrent_gemma", **GQA, lru_width=32, block_types=["attention", "recurrent"]))
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    rope = {"full_attention": dynamic, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    assert "dynamic RoPE" in refusal(tiny("gemma3_text", rope_parameters=rope))
    monkeypatch.setitem(cache_utils.DYNAMIC_LAYER_TYPE_MAPPING, "sliding_attention", RingLayer)
    assert "RingLayer, which is layer 0" in refusal(tiny("gemma3_text"))
