"""Each kind of cache in whole engines: after a restart, a hit gives what vLLM gives with no connector."""

import random

import numpy as np
import pytest
from tiny_hybrids import MODELS, Writer
from whole_engine import Engine, transfer_config

# With no connector too, vLLM's CPU kernels for these give logits that depend on where its steps end. So only the first
# this many answers, whose steps end alike, can be compared closely.
COMPARABLE = {"MLA": 0, "convolution": 1}


@pytest.mark.parametrize("kind", MODELS)
def test_a_restart_computes_only_the_last_page_and_answers_the_same(helixkv, spawn, tmp_path, kind):
    server, arguments = helixkv.serve(), spawn(Writer).write(kind, tmp_path) | {"pages": 128}
    prompt = random.Random(0).choices(range(3, 256), k=300)

    first = spawn(Engine, transfer=transfer_config(server.address), **arguments)
    page = first.page_tokens()
    cold = first.generate(prompt, tokens=page + 8)
    assert cold.prompt_tokens_computed == 300
    first.kill()

    sequel = prompt + cold.replies[0] + [7, 8, 9]
    plain = spawn(Engine, transfer=None, **arguments)
    expected = [plain.generate(each) for each in (prompt, sequel)]
    plain.kill()

    second = spawn(Engine, transfer=transfer_config(server.address), **arguments)
    answers = [second.generate(each) for each in (prompt, sequel)]
    stored = [300 // page * page, (300 + page + 6) // page * page]
    assert [each.prompt_tokens_computed for each in answers] == [300 - stored[0], len(sequel) - stored[1]]
    assert answers[0].replies == expected[0].replies
    for warm, truth in list(zip(answers, expected, strict=True))[: COMPARABLE.get(kind, 2)]:
        assert warm.replies == truth.replies
        np.testing.assert_allclose(warm.logprobs, truth.logprobs, atol=0.1 if "dtype" in arguments else 1e-3)
