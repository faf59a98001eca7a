"""Sampling where the vocabulary is split over ranks, and where requests of every kind share a step."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from support.served import serve_model

SETTINGS = [
    {"temperature": 1},
    {"temperature": 0},
    {"temperature": 1.5, "top_k": 3, "repetition_penalty": 1.3},
    {"temperature": 0, "frequency_penalty": 2},
    {"temperature": 0.7, "top_p": 0.9, "presence_penalty": 1, "logprobs": 3},
]


def reply(served, index, tokens, **more):
    settings = SETTINGS[index] | {"ignore_eos": True} | more
    return served.complete([5 + index] * (3 + 4 * index), settings, max_tokens=tokens, seed=index).choices[0]


def replies_together(served, tokens, **more):
    with ThreadPoolExecutor(len(SETTINGS)) as pool:
        return list(pool.map(lambda index: reply(served, index, tokens, **more), range(len(SETTINGS))))


def test_a_seed_gives_one_reply_in_any_batch_and_layout(helixkv, random_server, random_model):
    alone = [reply(random_server, index, 60).text for index in range(len(SETTINGS))]
    assert len(set(alone)) == len(SETTINGS)
    served = serve_model(helixkv, random_model, "--kvp=7", "--max-batch=3")
    assert [each.text for each in replies_together(served, 60)] == alone


def test_gpus_sample_from_the_whole_vocabulary(helixkv, random_server, random_model, emulate):
    """Their logits are only close to the CPU's, so a draw may differ, and all that follows it."""
    on_cpu = replies_together(random_server, 3, logprobs=3)
    helixkv.env |= emulate(gpus=3)
    on_gpus = replies_together(serve_model(helixkv, random_model, "--device=cuda", "--kvp=3"), 3, logprobs=3)
    for got, want in zip(on_gpus, on_cpu, strict=True):
        likeliest = [sorted(each.logprobs.top_logprobs[0].values())[-3:] for each in (got, want)]
        assert np.abs(np.subtract(*likeliest)).max() <= 0.1
    assert sum(got.text == want.text for got, want in zip(on_gpus, on_cpu, strict=True)) >= 3
