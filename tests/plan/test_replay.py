"""helixkv replay without a server: the hit rates, and the reading of traces."""

import json
import math
from collections import OrderedDict

import pytest
from support.public_data import public_data

from plan import models, traces

CAPACITIES = (1000, 3000, 6000, 10000, 30000)
# From a separate simulator, on the original files.
LRU = {
    "conversation": (0.0459, 0.0686, 0.1469, 0.2193, 0.3371),
    "synthetic": (0.0868, 0.1986, 0.3266, 0.4430, 0.6388),
    "coding-agents": (0.1039, 0.4391, 0.7589, 0.8776, 0.9354),
}
GAINS = {("conversation", 3000): 1.7, ("coding-agents", 1000): 1.6}
MOST_LOSS = 0.005


def hit_rate(helixkv, trace, capacity, policy="learned"):
    return helixkv.json("replay", trace, "--capacity-blocks", capacity, "--policy", policy)["hit_rate"]


def lru_hit_tokens(requests, capacity):
    cache, hits = OrderedDict(), 0
    for _, ids in requests:
        hits += next((depth for depth, block in enumerate(ids) if block not in cache), len(ids))
        for block in reversed(ids):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return hits * traces.BLOCK_TOKENS


@pytest.mark.plain_only
@pytest.mark.parametrize("name", LRU)
def test_the_real_traces(helixkv, tmp_path, name):
    trace = traces.write(tmp_path / "trace.jsonl", traces.real(name))
    for capacity, lru in zip(CAPACITIES, LRU[name], strict=True):
        assert hit_rate(helixkv, trace, capacity) >= max(lru - MOST_LOSS, lru * GAINS.get((name, capacity), 0))
    assert round(hit_rate(helixkv, trace, CAPACITIES[1], "lru"), 4) == LRU[name][1]


@pytest.mark.parametrize("capacity", [0, 1, 50, 700])
def test_lru_is_exactly_a_plain_model_of_it(helixkv, tmp_path, capacity):
    requests = traces.conversations(2500, 120)
    trace = traces.write(tmp_path / "trace.jsonl", requests)
    report = helixkv.json("replay", trace, "--capacity-blocks", capacity, "--policy", "lru")
    assert report["hit_tokens"] == lru_hit_tokens(requests, capacity)
    assert (report["requests"], report["input_tokens"]) == (len(requests), sum(tokens for tokens, _ in requests))


@pytest.mark.plain_only
@pytest.mark.parametrize(
    "draw_rank",
    [
        lambda chance, _: int(chance.expovariate(1 / 60)),
        lambda chance, _: int(math.exp(chance.uniform(0, 7))),
        lambda chance, number: chance.randint(0, (10, 120, 30, 400)[number // 1500]),
    ],
    ids=["exponential", "heavy-tailed", "shifting"],
)
def test_it_keeps_up_with_lru_where_only_recency_matters(helixkv, tmp_path, draw_rank):
    requests = traces.by_recency(6000, draw_rank)
    trace, tokens = traces.write(tmp_path / "trace.jsonl", requests), sum(tokens for tokens, _ in requests)
    for capacity in (1000, 10000):
        assert hit_rate(helixkv, trace, capacity) >= lru_hit_tokens(requests, capacity) / tokens - MOST_LOSS


def test_it_keeps_part_of_a_loop_that_lru_never_hits(helixkv, tmp_path):
    requests = traces.of_contexts([list(range(first, first + 20)) for first in range(0, 2000, 20)] * 30)
    assert lru_hit_tokens(requests, 1000) == 0
    assert hit_rate(helixkv, traces.write(tmp_path / "trace.jsonl", requests), 1000) > 0.35  # of at most a half


def test_it_keeps_part_of_conversations_that_outgrow_the_cache_together(helixkv, tmp_path):
    turns = [list(range(user * 100, user * 100 + 10 + 2 * turn)) for turn in range(40) for user in range(60)]
    trace = traces.write(tmp_path / "trace.jsonl", traces.of_contexts(turns))
    assert hit_rate(helixkv, trace, 3000) > 2 * hit_rate(helixkv, trace, 3000, "lru")


def test_it_outlives_its_memory_of_requests(helixkv, tmp_path):
    """Ten contexts come round amid more one-off requests than the history holds."""
    contexts = [[number // 10 % 10] if number % 10 == 0 else [100 + number] for number in range(75_000)]
    assert hit_rate(helixkv, traces.write(tmp_path / "trace.jsonl", traces.of_contexts(contexts)), 30) > 0.098


LINES = [
    {"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [7, 8, 9]},
    {"timestamp": 0, "input_length": 100, "output_length": 5, "hash_ids": [3]},
    {"timestamp": 9, "input_length": 1600, "output_length": 5, "hash_ids": [7, 8, 9, 10]},
    {"timestamp": 9, "input_length": 1296, "output_length": 5, "hash_ids": [8, 7, 11]},
]
PLAIN = "".join(json.dumps(line) + "\n" for line in LINES)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.rstrip(),
        PLAIN.replace("\n", "\r\n"),
        "\ufeff" + PLAIN,
        "\ufeff\r\n" + PLAIN.replace("\n", "\n \t\r\n\n"),
        PLAIN.replace("{", '{"model": {"hash_ids": "é"}, "id": 18446744073709551615, "t": [NaN, -Infinity], '),
        "\n".join(json.dumps(dict(reversed(line.items()))) for line in LINES),
        PLAIN.replace('"timestamp": 9, ', "").replace("1100", "1100.0"),
        PLAIN.replace("7, ", "18446744073709551614, ").replace("8, ", "18446744073709551615, "),
    ],
    ids=["plain", "unended", "crlf", "bom", "blank", "extra", "order", "loose", "unsigned"],
)
def test_only_whole_leading_blocks_hit_however_the_trace_is_written(helixkv, tmp_path, text):
    (tmp_path / "trace.jsonl").write_bytes(text.encode())
    assert hit_rate(helixkv, "trace.jsonl", 10) == 1024 / 4096


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"input_length": 512, "hash_ids": [1', "one JSON object on each line"),
        ("[1, 2]", "must be a JSON object"),
        ('{"hash_ids": [1]}', "input_length must be"),
        ('{"input_length": -1, "hash_ids": [1]}', "input_length must be"),
        ('{"input_length": 1.5, "hash_ids": [1]}', "input_length must be"),
        ('{"input_length": NaN, "hash_ids": [1]}', "input_length must be"),
        ('{"input_length": 512}', "hash_ids must be an array"),
        ('{"input_length": 512, "hash_ids": [1, null]}', "hash_ids[1] must be an integer"),
        ('{"input_length": 2000, "hash_ids": [1, 2]}', "needs 3 hash_ids"),
    ],
)
def test_a_bad_line_is_named(helixkv, tmp_path, line, words):
    (tmp_path / "trace.jsonl").write_text(f"{PLAIN}\n{line}\n{PLAIN}")
    message = helixkv.error("replay", "trace.jsonl", "--capacity-blocks", 10)
    assert "trace.jsonl, line 6: " in message and words in message


def test_mistakes_in_the_command(helixkv, tmp_path):
    (tmp_path / "empty").write_text("\n")
    assert "no requests" in helixkv.error("replay", "empty", "--capacity-blocks", 1)
    assert "No such file" in helixkv.error("replay", "missing", "--capacity-blocks", 1)
    assert "Is a directory" in helixkv.error("replay", ".", "--capacity-blocks", 1)
    assert "--capacity-blocks" in helixkv.error("replay", "empty", status=2)
    server = ("--server", "unix:nothing")
    assert "--server" in helixkv.error("replay", "empty", "--capacity-blocks", 1, *server, status=2)
    assert "helixkv serve" in helixkv.error("replay", "empty", "--policy", "lru", *server, status=2)
    assert "multiple of 4KiB" in helixkv.error("replay", "empty", "--block-size", "5000", *server, status=2)


@pytest.mark.parametrize("model", models.NAMES)
def test_every_group_at_every_block_is_a_plain_lru_of_larger_blocks(helixkv, tmp_path, model):
    requests = traces.conversations(1500, 120)
    trace = traces.write(tmp_path / "trace.jsonl", requests)
    options = ("--model", models.write(tmp_path, model), "--every-block", "--policy", "lru")
    report = helixkv.json("replay", trace, *options, "--capacity", 300 * models.EVERY_GROUP_BYTES[model] + 100)
    assert report["hit_tokens"] == lru_hit_tokens(requests, 300)
    assert (report["kv_bytes_per_token"], report["state_bytes"]) == (16, models.POINT_BYTES[model])


@pytest.mark.parametrize("model", models.NAMES)
def test_a_hit_needs_a_point_that_some_request_computed(helixkv, tmp_path, model):
    requests = traces.conversations(1500, 120)
    blocks, points, hits = set(), set(), 0
    for _, ids in requests:
        cached = next((depth for depth, block in enumerate(ids) if block not in blocks), len(ids))
        hits += max((depth + 1 for depth, block in enumerate(ids) if block in points), default=0)
        points.update(ids[:cached][-1:] + ids[-1:])
        blocks.update(ids)
    trace = traces.write(tmp_path / "trace.jsonl", requests)
    report = helixkv.json("replay", trace, "--model", models.write(tmp_path, model), "--capacity", "1TiB")
    assert report["hit_tokens"] == hits * traces.BLOCK_TOKENS < lru_hit_tokens(requests, len(blocks))


@pytest.mark.plain_only
@pytest.mark.parametrize(("model", "capacity"), [("gpt-oss-20b", "51GiB"), ("Qwen3.5-35B-A3B", "151GiB")])
def test_resume_points_double_the_hits_of_coding_agents(helixkv, model, capacity):
    command = ("replay", public_data("traces/coding-agents.jsonl"), "--capacity", capacity)
    command += ("--model", public_data(f"published-models/{model}"))
    baseline = helixkv.json(*command, "--every-block", "--policy", "lru")["hit_rate"]
    assert 0.29 < baseline < 0.31 and helixkv.json(*command)["hit_rate"] >= 2 * baseline


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--capacity", "1GiB"], "needs --model"),
        (["--capacity-blocks", 9, "--model", "sliding.json"], "as --capacity"),
        (["--capacity-blocks", 9, "--every-block"], "is for --model"),
        (["--capacity", "1GiB", "--model", "sliding.json", "--block-tokens", 48], "must divide"),
    ],
)
def test_a_models_options_are_checked(helixkv, tmp_path, options, message):
    models.write(helixkv.directory, "sliding")
    trace = traces.write(tmp_path / "trace.jsonl", traces.of_contexts([[1]]))
    assert message in helixkv.error("replay", trace, *options, status=1 if message == "must divide" else 2)
