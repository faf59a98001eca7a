"""A prompt that one server has computed is continued by another, whose ranks are laid out differently."""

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
