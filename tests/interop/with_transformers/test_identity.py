"""No KV of other weights or of other tokens. Every answer is checked against the model's own, with no cache."""

import copy
import pickle
import shutil

import helixkv as hx
import peft
import pytest
import torch
from helixkv._checksum import checksums
from helixkv.transformers import PrefixCache
from support.binary import PATIENCE_S
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, LlamaForCausalLM

IDS = torch.arange(5, 75)[None]
GREEDY = {"max_new_tokens": 4, "do_sample": False}
load = AutoModelForCausalLM.from_pretrained


def tiny(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=300, initializer_range=0.3, eos_token_id=None, **sizes))


@pytest.fixture
def client(helixkv):
    with hx.Client(helixkv.serve().address, timeout=PATIENCE_S) as client:
        yield client


@pytest.fixture
def saved(tmp_path):
    tiny().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@torch.no_grad()
def reused(prefixes, model, ids=IDS):
    """One turn of the documented recipe."""
    cache = prefixes.restore(ids)
    tokens = cache.get_seq_length()
    warm, cold = model(ids[:, tokens:], cache=cache).logits[0, -1], model(ids).logits[0, -1]
    torch.testing.assert_close(warm, cold, atol=1e-3 if model.dtype == torch.float32 else 0.5, rtol=0)
    assert prefixes.save(ids, cache) == ids.shape[1] // 16 * 16
    return tokens


def twice(prefixes, model):
    return [reused(prefixes, model), reused(prefixes, model)]


def test_the_files_stand_for_a_model_only_if_it_is_what_they_hold(client, saved, tmp_path):
    own = hx.model_spec(saved, "fp32")
    assert PrefixCache(client, load(saved)).spec == own
    assert PrefixCache(client, load(saved, attn_implementation="eager", pad_token_id=3)).spec == own
    assert twice(PrefixCache(client, model := load(saved)), model) == [0, 64]

    tiny(1).save_pretrained(saved / "later")
    tiny(2).save_pretrained(saved, variant="ema")
    tiny(3).save_pretrained(other := tmp_path / "other")
    overwritten, edited = load(other), load(saved)
    shutil.rmtree(other)
    shutil.copytree(saved, other)
    edited.model.rotary_emb.inv_freq *= 2
    for model in (
        load(saved, subfolder="later"),
        load(saved, variant="ema"),
        overwritten,
        edited,
        load(saved, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}),
        load(saved, rms_norm_eps=0.5),
        load(saved).half().float(),
        tiny(4),
    ):
        assert twice(PrefixCache(client, model), model) == [0, 64]
    assert reused(PrefixCache(client, again := tiny(4)), again) == 64
    assert PrefixCache(client, load(saved, dtype="bfloat16"), dtype="fp32").spec != own
    assert PrefixCache(client, load(saved, dtype="bfloat16"), dtype="fp16").spec != hx.model_spec(saved, "fp16")


def test_a_pinned_revision_has_its_own_files_fingerprint(client, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    snapshots = [tmp_path / "models--someone--tiny/snapshots" / (letter * 40) for letter in "ab"]
    for seed, snapshot in enumerate(snapshots):
        tiny(seed).save_pretrained(snapshot)
    for snapshot in snapshots:
        model = load("someone/tiny", revision=snapshot.name, cache_dir=tmp_path, local_files_only=True)
        assert PrefixCache(client, model).spec == hx.model_spec(snapshot, "fp32")


def keys_weight(model):
    return model.model.layers[0].self_attn.k_proj.weight


def train(model):
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


CHANGES = {
    "a training step": train,
    "one value, through .data": lambda model: keys_weight(model).data[3, 3].add_(1),
    "columns that trade places": lambda model: keys_weight(model).data.copy_(keys_weight(model).roll(16, 1)),
    "a state dict": lambda model: model.load_state_dict(tiny(1).state_dict()),
    "a module's setting": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "another module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
    "dtype": lambda model: model.bfloat16(),
}


@pytest.mark.parametrize("fingerprint", [None, b"f" * 32], ids=["", "named"])
def test_changes_in_place_are_seen(client, saved, fingerprint):
    for name, change in CHANGES.items():
        prefixes = PrefixCache(client, model := load(saved), fingerprint=fingerprint)
        reused(prefixes, model)
        longer = torch.cat([IDS, IDS], 1)
        model(longer[:, 64:], cache=(before := prefixes.restore(longer)))
        change(model)
        assert prefixes.save(longer, before) == 0, name
        assert twice(prefixes, model) == [0, 64], name


def test_adapters_are_told_apart_as_they_are_switched(client, saved):
    def lora():
        return peft.LoraConfig(r=4, target_modules=["k_proj", "v_proj"], init_lora_weights=False)

    prefixes = PrefixCache(client, base := load(saved))
    assert twice(prefixes, base) == [0, 64]
    model = peft.get_peft_model(base, lora())
    model.add_adapter("second", lora())
    assert twice(prefixes, model) == [0, 64]
    model.set_adapter("second")
    assert twice(prefixes, model) == [0, 64]
    with model.disable_adapter():
        reused(prefixes, model)
    model.set_adapter("default")
    assert reused(prefixes, model) == 64

    cache = prefixes.restore(IDS + 1)
    with model.disable_adapter():
        output = model.generate(IDS + 1, cache=cache, **GREEDY)
    assert prefixes.save(output, cache) == 0
    model.eval().generate(IDS + 1, cache=(cache := prefixes.restore(IDS + 1)), adapter_names=["second"], **GREEDY)
    assert prefixes.save(IDS + 1, cache) == 0
    assert twice(PrefixCache(client, model), model) == [0, 64]
    assert twice(prefixes, model.merge_and_unload()) == [0, 64]


def test_a_model_that_cannot_be_identified_is_refused_or_missed(client, saved, caplog):
    prefixes = PrefixCache(client, model := load(saved))
    reused(prefixes, model)
    model(IDS, output_hidden_states=True)  # which leaves transformers' own hooks behind
    assert reused(PrefixCache(client, model), model) == 64
    steering = model.model.layers[0].register_forward_hook(lambda _module, _inputs, output: output + 1)
    model(IDS, cache=(cache := prefixes.restore(IDS)))
    assert (cache.get_seq_length(), prefixes.save(IDS, cache)) == (70, 0) and "has a forward hook" in caplog.text
    with pytest.raises(hx.InvalidError, match="has a forward hook; give a fingerprint"):
        PrefixCache(client, model)
    assert twice(PrefixCache(client, model, fingerprint=b"s" * 32), model) == [0, 64]
    steering.remove()
    assert reused(prefixes, model) == 64
    with pytest.raises(hx.InvalidError, match="not in eval mode"):
        PrefixCache(client, load(saved, attention_dropout=0.5).train())


@torch.no_grad()
def test_only_the_kv_of_the_given_ids_is_stored(client, saved):
    early = (model := load(saved))(IDS).cache
    prefixes = PrefixCache(client, model)

    def run(ids=IDS, **inputs):
        return model(ids, **inputs).cache

    def edited(edit):
        cache = run()
        for layer in cache.layers:
            layer.keys, layer.values = edit(layer.keys), edit(layer.values)
        return cache

    def cropped_and_refilled():
        (cache := run()).crop(-30)
        return run(IDS[:, 40:] + 1, cache=cache)

    def under_autocast():
        with torch.autocast("cpu"):
            return run()

    for name, cache, tokens in [
        ("other ids", run(IDS + 1), 0),
        ("padding", run(attention_mask=(IDS > 7).long()), 0),
        ("positions", run(position_ids=IDS), 0),
        ("embeddings", run(None, inputs_embeds=torch.randn(1, 70, 32)), 0),
        ("its start cut off", edited(lambda tensor: tensor[:, :, 3:]), 0),
        ("scaled in place", edited(lambda tensor: tensor.mul_(2)), 0),
        ("another model's", tiny(1)(IDS).cache, 0),
        ("autocast", under_autocast(), 0),
        ("fed twice", run(cache=run(IDS[:, :20])), 16),
        ("cropped and refilled", cropped_and_refilled(), 32),
        ("longer than the ids", run(torch.cat([IDS, IDS], 1)), 64),
        ("a copy", copy.deepcopy(run()), 64),
        ("from before", early, 64),
    ]:
        assert prefixes.save(IDS, cache, salt=name) == tokens, name
        restored = prefixes.restore(IDS, salt=name)
        assert restored.get_seq_length() == tokens
        if tokens:
            torch.testing.assert_close(restored.layers[1].keys, early.layers[1].keys[:, :, :tokens], atol=1e-3, rtol=0)
    with pytest.raises(hx.InvalidError, match="not one sequence"):
        prefixes.save(IDS, run(IDS.repeat(2, 1)))


def test_other_ways_of_decoding_store_nothing_wrong(client, saved):
    prefixes, passes = PrefixCache(client, model := load(saved)), []
    reused(prefixes, model, IDS[:, :40])
    output = model.generate(IDS, cache=(cache := prefixes.restore(IDS)), prompt_lookup_num_tokens=3, **GREEDY)
    prefixes.save(output, cache)
    reused(prefixes, model)

    model.generate(IDS + 1, cache=(cache := DynamicCache()), num_beams=2, **GREEDY)
    with pytest.raises(hx.InvalidError, match="not one sequence"):
        prefixes.save(IDS + 1, cache)

    with torch.inference_mode():
        output = model.generate(IDS + 2, cache=(cache := prefixes.restore(IDS + 2)), max_new_tokens=30, do_sample=True)
    model.model.register_forward_hook(lambda *_: passes.append(1))
    assert prefixes.save(output, cache) == 96 and not passes  # what was watched is not computed again
    assert reused(prefixes, model, output) == 96


def test_a_watched_model_can_be_copied_and_is_let_go(client, saved):
    prefixes = PrefixCache(client, model := load(saved))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        keys_weight(twin).data.mul_(2)
        assert prefixes.save(IDS, twin(IDS).cache) == 0
    del prefixes
    assert not model.model._forward_hooks


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_a_checksum_sees_every_value(dtype):
    values = torch.arange(1, 200).to(dtype)[1:]
    changed = [values.index_fill(0, torch.tensor(place), 0) for place in range(len(values))]
    square = values[:196].view(14, 14)
    tensors = [values, values.flip(0), values[:0], values[0], square, square.T, *changed]
    assert len(set(checksums(tensors))) == len(tensors)
    assert checksums([values.clone()]) == checksums([values])
