"""`--trace`: what the file shows, and that it stays whole."""

import itertools
import json
import re
import signal
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from urllib.request import Request, urlopen

import pytest
from engine.test_generate import DISK, generate
from reference import continuation
from reference.tiny_models import MODELS
from support.binary import PATIENCE_S, wait_until

MODEL, TOKENS = "qwen2", 4
LAYERS = MODELS[MODEL].config["num_hidden_layers"]
TRACE = "--trace=timeline.json"


@dataclass
class Span:
    name: str
    start: Decimal
    end: Decimal
    counts: dict[str, int]


def read_rows(path):
    """The spans of each row, by names such as "rank 0: compute". Only loads may overlap."""
    events = json.loads(path.read_text(), parse_float=Decimal)["traceEvents"]
    groups = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    names = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    ends = {each["id"]: each["ts"] for each in events if each["ph"] == "e"}
    rows, last_ends = defaultdict(list), defaultdict(int)
    for each in events:
        if each["ph"] == "b":
            rows["loads"].append(Span(each["name"], each["ts"], ends[each["id"]], each["args"]))
        elif each["ph"] == "X":
            assert each["ts"] >= last_ends[each["tid"]], each
            last_ends[each["tid"]] = each["ts"] + each["dur"]
            span = Span(each["name"], each["ts"], last_ends[each["tid"]], each.get("args", {}))
            rows[f"{groups[each['pid']]}: {names[each['tid']]}"].append(span)
    return rows


def named(spans, *names):
    return [span for span in spans if span.name in names]


def trace_a_hit_from_disk(helixkv, tiny_models, *flags):
    request = (helixkv, tiny_models[MODEL], continuation(MODEL, 100).prompt_ids, "--kvp=2", *DISK, *flags)
    untraced = generate(*request, tokens=TOKENS)
    assert generate(*request, TRACE, tokens=TOKENS)["token_ids"] == untraced["token_ids"]
    rows = read_rows(helixkv.directory / "timeline.json")
    steps = [(step.name, step.counts["tokens"]) for step in rows["helixkv: steps"]]
    assert steps == [("prefill", 4)] + [("decode", 1)] * (TOKENS - 1)
    assert sum(load.counts["blocks"] for load in named(rows["loads"], "disk to device")) == 6
    started = rows["helixkv: steps"][0].start  # GPUs warm their collectives up before that
    for rank in ("rank 0", "rank 1"):
        assert len(named(rows[f"{rank}: compute"], "attention")) == TOKENS * LAYERS
        exchanges = Counter(span.name for span in rows[f"{rank}: exchange"] if span.start > started)
        gathers = TOKENS  # of the logits, which the request asks for
        assert exchanges == {"all-to-all": TOKENS * LAYERS + gathers, "all-reduce": TOKENS * (2 * LAYERS + 1)}
        assert named(rows[f"{rank}: copies"], "copy")
    return rows


def test_it_shows_when_work_ran(helixkv, tiny_models):
    """A merge is queued long before the other rank has attended, but cannot run until then."""
    rows = trace_a_hit_from_disk(helixkv, tiny_models)
    for own, peer in itertools.permutations(("rank 0: compute", "rank 1: compute")):
        for merge, attention in zip(named(rows[own], "merge"), named(rows[peer], "attention"), strict=True):
            assert attention.end <= merge.start
        for span in named(rows[own], "attention", "matmul"):
            assert any(step.start <= span.start < span.end <= step.end for step in rows["helixkv: steps"])


@pytest.mark.parametrize("flags", [(), ("--hop-b=off",)])
def test_a_server_shows_hop_b_unless_it_is_off(helixkv, tiny_models, flags):
    path = helixkv.directory / "timeline.json"
    engine = (f"--model={tiny_models[MODEL]}", "--device=cpu", "--device-mem=16MiB", "--kvp=2")
    server = helixkv.serve(*engine, "--http=127.0.0.1:0", TRACE, *flags)
    url = f"http://{server.ready['http']}/v1"
    with urlopen(f"{url}/models", timeout=PATIENCE_S) as reply:
        model = json.load(reply)["data"][0]["id"]

    def complete(token):
        body = json.dumps({"model": model, "prompt": [token] * 1200, "max_tokens": 20, "ignore_eos": True}).encode()
        urlopen(Request(f"{url}/completions", body, {"Content-Type": "application/json"}), timeout=PATIENCE_S).close()

    with ThreadPoolExecutor(3) as pool:
        wait_until(lambda: list(pool.map(complete, range(3))) and re.search('"sequences":[23]', path.read_text()))
    server.stop()
    assert bool(named(read_rows(path)["rank 1: exchange"], "all-to-all (HOP-B)")) == (not flags)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_it_is_whole_after_a_signal(helixkv, tiny_models, name):
    path = helixkv.directory / "timeline.json"
    process = helixkv.start(
        *("generate", f"--model={tiny_models[MODEL]}", "--prompt=Once", "--ignore-eos", "--max-tokens=100000", TRACE),
        *("--device=cpu", "--logits=/dev/stdout"),  # which nobody reads, so that it cannot finish
    )
    wait_until(lambda: path.exists() and "decode" in path.read_text())
    process.send_signal(signal.Signals[name])
    assert process.wait(PATIENCE_S) == -signal.Signals[name]
    assert named(read_rows(path)["helixkv: steps"], "decode")


def test_a_file_that_cannot_be_written_is_refused(helixkv, tiny_models):
    request = ("generate", f"--model={tiny_models[MODEL]}", "--prompt=Once")
    for path in ("missing/timeline.json", ".", "/dev/stdout", "/dev/full"):
        assert "--trace: cannot " in helixkv.error(*request, f"--trace={path}")
