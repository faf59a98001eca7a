"""helixkv.transformers with real models, beside transformers alone and beside helixkv's own engine."""

import json
import re
import subprocess
import sys
from pathlib import Path

import helixkv as hx
import pytest
import torch
from helixkv.transformers import PrefixCache
from reference import SMOLLM2
from support.binary import PATIENCE_S
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parents[3]
IDS = torch.randint(290, (1, 70), generator=torch.Generator().manual_seed(1))


def load(directory, dtype="float32", **settings):
    # The default kernel for experts refuses the tiny models' odd widths.
    return AutoModelForCausalLM.from_pretrained(directory, dtype=dtype, experts_implementation="eager", **settings)


def last_logits(model, ids, cache):
    with torch.no_grad():
        return model(ids[:, cache.get_seq_length() :], cache=cache).logits[0, -1]


def test_a_second_process_reuses_the_prefix_and_says_the_same(helixkv):
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/clients.md").read_text(), re.DOTALL)[1]
    example = example.replace("127.0.0.1:7470", helixkv.serve().address).replace("timeout=10", "timeout=120")
    command, env = [sys.executable, "-c", example], helixkv.env | {"PYTHONPATH": str(ROOT / "python")}
    first, second = (subprocess.check_output(command, env=env, text=True).split("\n", 1) for _ in range(2))
    assert (first[0], second[0]) == ("reused 0", "reused 208")
    assert first[1] == second[1] and "work" in first[1]


def test_the_servers_hit_rate_is_the_one_that_the_program_saw(helixkv, tiny_models):
    model, client = load(tiny_models["qwen2"]), hx.Client(helixkv.serve().address)
    prefixes, hits, asked = PrefixCache(client, model), 0, 0
    for ids in [IDS[:, :66]] * 3 + [IDS[:, 1:9], IDS[:, 2:40], IDS[:, :50]]:
        cache = prefixes.restore(ids)
        hits, asked = hits + cache.get_seq_length() // 16, asked + ids.shape[1] // 16
        prefixes.save(model.generate(ids, cache=cache, min_new_tokens=40, max_new_tokens=40, do_sample=True), cache)
    stats = client.stats()
    assert (stats["dram_hit_blocks"], stats["missed_blocks"]) == (hits, asked - hits) == (11, 6)


def test_transformers_continues_a_context_that_the_engine_prefilled(helixkv, tmp_path):
    document = tmp_path / "document.txt"
    document.write_text("The vault's code is 7391. " + "The weather was mild. " * 20 + "Again, the vault's code is")
    model, tokenizer = load(SMOLLM2), AutoTokenizer.from_pretrained(SMOLLM2)
    server = helixkv.serve(f"--model={SMOLLM2}", "--device=cpu", "--device-mem=16MiB", disk="64MiB")
    helixkv.run("context", "create", "report", f"--prompt-file={document}", f"--server={server.address}")
    ids, cache = PrefixCache(hx.Client(server.address), model).restore_context("report")
    assert ids.tolist() == [tokenizer(document.read_text()).input_ids]
    assert cache.get_seq_length() == (ids.shape[1] - 1) // 16 * 16 > 100
    warm = model.generate(ids, cache=cache, max_new_tokens=5, do_sample=False)
    assert warm.tolist() == model.generate(ids, max_new_tokens=5, do_sample=False).tolist()
    assert "7391" in tokenizer.decode(warm[0, ids.shape[1] :])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_restored_cache_has_the_bits_that_were_saved(helixkv, tiny_models, dtype):
    client = hx.Client(helixkv.serve().address, timeout=PATIENCE_S)
    for directory in tiny_models.values():
        if "quantization_config" in json.loads((directory / "config.json").read_text()):
            continue  # transformers needs a GPU for those
        model = load(directory, dtype)
        prefixes = PrefixCache(client, model)
        cache = prefixes.restore(IDS)
        for length in (40, 70):
            last_logits(model, IDS[:, :length], cache)
            assert prefixes.save(IDS, cache) == length // 16 * 16
        for length, reused in ((70, 64), (64, 63), (15, 0)):
            restored = prefixes.restore(IDS[:, :length])
            assert restored.get_seq_length() == reused
            for got, want in zip(restored.layers, cache.layers, strict=True) if reused else ():
                assert torch.equal(got.keys, want.keys[:, :, :reused])
                assert torch.equal(got.values, want.values[:, :, :reused])
        assert prefixes.restore(IDS, salt="other").get_seq_length() == 0


def test_the_engine_reuses_what_transformers_saved(helixkv, tiny_models, tmp_path):
    (tmp_path / "ids.json").write_text(json.dumps(IDS[0].tolist()))
    server, expected = helixkv.serve(disk="64MiB"), {}
    for directory in tiny_models.values():
        if "quantization_config" not in json.loads((directory / "config.json").read_text()):
            model = load(directory)
            prefixes = PrefixCache(hx.Client(server.address), model, dtype="fp16")
            cache = prefixes.restore(IDS)
            expected[directory] = last_logits(model, IDS, cache)
            prefixes.save(IDS, cache)
    server.stop()
    for directory, want in expected.items():
        flags = ("--prompt-ids=ids.json", "--max-tokens=1", "--logits=logits.bin", f"--data-dir={helixkv.data_dir}")
        assert helixkv.json("generate", f"--model={directory}", "--device=cpu", *flags)["cached_tokens"] == 64
        got = torch.frombuffer(bytearray((tmp_path / "logits.bin").read_bytes()), dtype=torch.float32)
        assert (got - want).abs().max() <= 0.03


def test_tensors_are_buffers(helixkv):
    client = hx.Client(helixkv.serve().address)
    client.create_namespace("ns", hx.Spec(layers=1, kv_heads=1, head_dim=16, dtype="bf16"))
    chain, data = hx.Chain("ns", IDS[:, :32]), torch.randn(32, 32, requires_grad=True).bfloat16().T
    client.put(chain, data)
    shared = torch.from_numpy(client.empty(2048)).view(torch.bfloat16).view(32, 32)
    for out in (shared, torch.empty_like(shared)):
        client.get(chain, out)
        assert torch.equal(out, data)
    with pytest.raises(hx.InvalidError, match="contiguous"):
        client.get(chain, shared.T)


def test_an_absent_server_is_a_miss(tiny_models, tmp_path, caplog):
    model = load(tiny_models["qwen3"])
    prefixes = PrefixCache(hx.Client(f"unix:{tmp_path}/absent"), model)
    cache = prefixes.restore(IDS)
    assert cache.get_seq_length() == 0
    last_logits(model, IDS, cache)
    assert prefixes.save(IDS, cache) == 0
    assert "could not restore" in caplog.text and "could not save" in caplog.text
    with pytest.raises(hx.InvalidError, match="one sequence"):
        prefixes.restore(IDS.view(2, -1))
