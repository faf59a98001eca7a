"""The sampler's draws against the distribution that transformers' logits processors give."""

import subprocess

import numpy as np
import pytest
import torch
import transformers
from support.binary import PATIENCE_S

CANDIDATE = np.dtype([("token", "<u4"), ("logprob", "<f4")])
CHOICE = np.dtype([("chosen", CANDIDATE), ("top_count", "<u4"), ("top", CANDIDATE, 20)])
NEUTRAL = {"repetition": 1, "presence": 0, "frequency": 0, "temperature": 1, "min_p": 0, "top_k": 0, "top_p": 1}
SETTINGS = {
    "plain": {},
    "hot": {"temperature": 2},
    "top_k": {"temperature": 1.5, "top_k": 40},
    "top_p": {"temperature": 1.3, "top_p": 0.8},
    "min_p": {"temperature": 1.5, "min_p": 0.02},
    "penalties": {"repetition": 1.2, "presence": 0.5, "frequency": 0.3},
    "all": {"repetition": 1.1, "frequency": -0.2, "temperature": 1.8, "min_p": 0.001, "top_k": 300, "top_p": 0.9},
}
PROMPT_TOKENS = 10


def make_inputs(vocab):
    """Logits with pairs of equals, NaN and -inf, and a context of likely tokens, some of them repeated."""
    random = np.random.default_rng(vocab)
    logits = np.repeat(random.normal(-5, 3, vocab // 2 + 1), 2)[:vocab].astype("<f4")
    gaps = random.permutation(vocab // 2)[: vocab // 10] * 2
    logits[gaps], logits[gaps + 1] = np.nan, -np.inf
    logits = random.permutation(logits)
    likely = np.argsort(-np.nan_to_num(logits, nan=-np.inf))[:25]
    return logits, random.choice(likely, 40).astype("<u4")


def expected_chances(logits, tokens, repetition, presence, frequency, temperature, min_p, top_k, top_p):
    ids = torch.tensor(tokens.astype(np.int64))[None]
    scores = torch.tensor(np.where(np.isnan(logits), -np.inf, logits)).double()[None]
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(repetition))(ids, scores)
    counts = torch.bincount(ids[0, PROMPT_TOKENS:], minlength=len(logits))
    scores = scores - frequency * counts - presence * (counts > 0)
    scores = scores - 1e-12 * torch.arange(len(logits), dtype=torch.float64)  # of equal tokens, the first is kept
    for processor in (
        transformers.TemperatureLogitsWarper(float(temperature)),
        transformers.MinPLogitsWarper(float(min_p)),
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
    ):
        scores = processor(ids, scores)
    return scores.softmax(-1)[0].numpy()


def assert_follows(drawn, chances):
    """Pearson's test, over runs of tokens from the likeliest down that each expect 20 draws or more."""
    assert (chances[drawn] > 0).all()
    order = np.argsort(-chances, kind="stable")
    expected = chances[order] * len(drawn)
    cells = np.minimum((np.cumsum(expected) - expected) // 20, len(drawn) // 20 - 2).astype(int)
    observed = np.bincount(cells, np.bincount(drawn, minlength=len(chances))[order])
    expected = np.bincount(cells, expected)
    observed, expected = observed[expected > 0], expected[expected > 0]
    statistic, freedom = ((observed - expected) ** 2 / expected).sum(), len(expected) - 1
    assert freedom >= 3
    assert torch.special.gammaincc(torch.tensor(freedom / 2), torch.tensor(statistic / 2)) > 1e-4


@pytest.fixture
def draw(build_dir, emulate, tmp_path):
    def run(device, logits, tokens, draws, settings, top_logprobs=0):
        logits.tofile(tmp_path / "logits")
        tokens.tofile(tmp_path / "tokens")
        backend, kernels = ("cuda", "auto") if device == "cuda" else ("cpu", device)
        words = [backend, kernels, "logits", "tokens", PROMPT_TOKENS, draws, *settings.values(), top_logprobs]
        command = [build_dir / "tests/sample_probe", *map(str, words)]
        env = emulate() if device == "cuda" else None
        return np.frombuffer(subprocess.check_output(command, cwd=tmp_path, env=env, timeout=PATIENCE_S), CHOICE)

    return run


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize(
    ("device", "vocab", "draws"),
    [("auto", 262144, 2000), ("auto", 500, 50000), pytest.param("cuda", 200, 600, marks=pytest.mark.long_only)],
)
def test_draws_follow_transformers(draw, name, device, vocab, draws):
    logits, tokens = make_inputs(vocab)
    settings = NEUTRAL | SETTINGS[name]
    drawn = draw(device, logits, tokens, draws, settings)["chosen"]["token"]
    assert_follows(drawn, expected_chances(logits, tokens, **settings))


def test_the_test_notices_a_temperature_that_is_slightly_off(draw):
    logits, tokens = make_inputs(500)
    drawn = draw("auto", logits, tokens, 50000, NEUTRAL | {"temperature": 1.03})["chosen"]["token"]
    with pytest.raises(AssertionError):
        assert_follows(drawn, expected_chances(logits, tokens, **NEUTRAL))


@pytest.mark.parametrize("device", ["auto", "scalar", "cuda"])
def test_logprobs_are_those_of_torch(draw, device):
    logits, tokens = make_inputs(262144)
    wanted = torch.tensor(np.where(np.isnan(logits), -np.inf, logits)).double().log_softmax(-1).numpy()
    for choice in draw(device, logits, tokens, 2, NEUTRAL | SETTINGS["all"], top_logprobs=20):
        assert choice["top_count"] == 20
        assert list(choice["top"]["token"]) == list(np.argsort(-wanted, kind="stable")[:20])
        for token, logprob in (choice["chosen"], *choice["top"]):
            assert abs(logprob - wanted[token]) <= 1e-5
