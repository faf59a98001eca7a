"""A prompt that one server has computed is continued by another, whose ranks are laid out differently."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import continuation
from support.binary import wait_until
from support.served import Served, engine_pb, model_flags


def serve(pool, model, *layout):
    return Served(pool.prepare(*model_flags(model), "--threads=4", *layout).start().server)


def check_reply(served, reference, **prompt) -> int:
    """Against transformers. Returns how many tokens were cached."""
    *steps, last = served.generate(prompt=prompt, max_tokens=len(reference.token_ids), ignore_eos=True, logprobs=True)
    tokens = [step.token for step in [*steps, last] if step.HasField("token")]
    assert [token.id for token in tokens] == reference.token_ids
    expected = -np.log(np.exp(reference.logits - reference.logits.max(1, keepdims=True)).sum(1))
    assert np.abs([token.logprob for token in tokens] - expected).max() <= 0.06
    return last.end.cached_tokens


@pytest.mark.parametrize(
    ("model", "length", "prefill", "decode"),
    [
        ("qwen2", 600, ["--tpa=2"], ["--kvp=3"]),
        pytest.param("deepseek", 100, ["--kvp=2", "--ep=2"], [], marks=pytest.mark.long_only),
    ],
)
def test_a_prefill_is_decoded_elsewhere(pool, tiny_models, model, length, prefill, decode):
    reference, whole = continuation(model, length), length // 16 * 16
    first, second = (serve(pool, tiny_models[model], *layout) for layout in (prefill, decode))
    pool.start(1)
    assert check_reply(first, reference, token_ids=reference.prompt_ids) == 0
    named = {"token_ids": reference.prompt_ids[:whole], "salt": b"pepper"}
    list(first.engine.CreateContext(engine_pb.CreateContextRequest(context={"name": "manual"}, prompt=named)))
    first.server.kill()
    assert check_reply(second, reference, token_ids=reference.prompt_ids) == whole
    assert check_reply(second, reference, context="manual", token_ids=reference.prompt_ids[whole:]) == whole
    assert second.engine_stats("computed_tokens")[0] < whole
    assert check_reply(second, reference, token_ids=reference.prompt_ids, salt=b"salt") == 0


@pytest.mark.parametrize("cause", ["isolated", "behind"])
def test_a_server_that_may_have_missed_a_delete_neither_waits_nor_uses_its_cache(pool, tiny_models, cause):
    reference = continuation("qwen2", 600)
    pool.peer_timeout_s = 2 if cause == "isolated" else 3600
    node = pool.prepare(*model_flags(tiny_models["qwen2"]), "--http=127.0.0.1:0").start()
    served = Served(node.server)
    assert [check_reply(served, reference, token_ids=reference.prompt_ids) for _ in range(2)] == [0, 592]
    if cause == "isolated":
        pool.etcd.kill()
        wait_until(lambda: node.health()["pool"]["isolated"])
    else:
        pool.etcd.put({"/helixkv/deletes/|": b""})  # a delete that is in no log, which it waits an hour for
        node.client.create(4096, "so-that-it-has-heard")
    assert check_reply(served, reference, token_ids=reference.prompt_ids) == 0


def computed_elsewhere(pool, model, reference):
    """Returns the relay in front of the only owner."""
    pool.replicas = 1
    owner = pool.prepare(*model_flags(model))
    relay = pool.relay_members(owner)
    assert check_reply(Served(owner.start().server), reference, token_ids=reference.prompt_ids) == 0
    return relay


def test_a_prefix_streams_into_the_devices_once_for_all_who_want_it(pool, tiny_models, tmp_path):
    reference, trace = continuation("qwen2", 600), tmp_path / "trace.json"
    computed_elsewhere(pool, tiny_models["qwen2"], reference)
    [node] = pool.start(1, *model_flags(tiny_models["qwen2"]), "--kvp=2", f"--trace={trace}", disk="0")
    served = Served(node.server)
    with ThreadPoolExecutor(3) as threads:
        replies = threads.map(lambda _: check_reply(served, reference, token_ids=reference.prompt_ids), range(3))
        assert list(replies) == [592] * 3
    assert node.stat("dram_hit_bytes") == node.stat("missed_blocks") == 0
    fetched = node.stat("pool_hit_bytes")
    node.stop()
    events = json.loads(trace.read_text())["traceEvents"]
    loads = [event for event in events if event["name"].endswith(" to device") and "args" in event]
    assert [(load["name"], load["args"]["bytes"]) for load in loads] == [("pool to device", fetched)]


def test_a_prefix_whose_owner_fails_between_layers_is_recomputed(pool, tiny_models):
    reference = continuation("qwen2", 600)
    relay = computed_elsewhere(pool, tiny_models["qwen2"], reference)
    [node] = pool.start(1, *model_flags(tiny_models["qwen2"]), disk="0")
    [space] = node.client.call("ListNamespaces").namespaces
    relay.last_words = node.client.get(reference.prompt_ids, namespace=space.name)[1][-32:]
    assert check_reply(Served(node.server), reference, token_ids=reference.prompt_ids) < 592


def test_a_prefix_that_outgrows_the_devices_is_stored_first(pool, tiny_models):
    reference = continuation("qwen2", 600)
    computed_elsewhere(pool, tiny_models["qwen2"], reference)
    [space] = pool.nodes[0].client.call("ListNamespaces").namespaces
    [node] = pool.start(1, *model_flags(tiny_models["qwen2"]), f"--device-mem={20 * space.block_bytes}", disk="0")
    assert check_reply(Served(node.server), reference, token_ids=reference.prompt_ids) == 592
