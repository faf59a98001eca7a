"""`helixkv plan helix`. test_step.c checks the costs that it adds up."""

import json
import os
import re
import shlex
import signal
from html import unescape
from itertools import pairwise

import pytest
from support.binary import PATIENCE_S
from support.mpirun import pid_of, processes

from plan import shapes

# From the models' cards: billions of parameters, in all and for one token. Then KV bytes a token in 16 bits.
PUBLISHED = {
    "DeepSeek-R1": (671, 37, 70272),
    "Meta-Llama-3.1-405B": (405, 405, 516096),
    "Meta-Llama-3.1-70B": (70, 70, 327680),
    "Meta-Llama-3.1-8B": (8, 8, 131072),
    "Qwen3-0.6B": (0.6, 0.6, 28 * 8 * 128 * 4),
    "Qwen3-235B-A22B": (235, 22, 94 * 4 * 128 * 4),
    "Qwen3-32B": (32.8, 32.8, 262144),
}
PRESETS = ["gb200", "gb300", "h200", "h100", "gh200", "vera-rubin", "b200"]
SMALL = "Meta-Llama-3.1-8B"


@pytest.fixture
def command(tmp_path):
    """`hardware` is a preset's name or a file's text."""

    def arguments(model, hardware, context, gpus, *flags):
        if ":" in hardware:
            (tmp_path / "ours.yaml").write_text(hardware)
            hardware = "ours.yaml"
        model = shapes.write(model, tmp_path) if model in PUBLISHED else model
        return ["plan", "helix", "--model", model, "--hardware", hardware, "--context", context, "--gpus", gpus, *flags]

    return arguments


@pytest.fixture
def plan(helixkv, command):
    return lambda *arguments: helixkv.json(*command(*arguments))


@pytest.mark.parametrize(("model", "hardware"), list(zip(PUBLISHED, PRESETS, strict=True)))
def test_every_model_has_a_consistent_plan(plan, model, hardware):
    answer = plan(model, hardware, "128Ki", 16)
    total, active, kv_bytes = PUBLISHED[model]
    assert answer["predicted"] and answer["context"] == 131072
    assert answer["model"]["parameters"] == pytest.approx(total * 1e9, rel=0.01)
    assert answer["model"]["active_parameters"] == pytest.approx(active * 1e9, rel=0.02)
    assert answer["model"]["kv_values_per_token"] * 2 == kv_bytes
    figures = answer["hardware"]["figures"]
    assert all(figure["source"] not in ("", hardware) for figure in figures.values())
    for faster, fuller in pairwise(answer["frontier"]):
        assert faster["latency_ms"] <= fuller["latency_ms"] and faster["tokens_per_s_gpu"] <= fuller["tokens_per_s_gpu"]
    assert answer["best"] == [point for point in answer["frontier"] if point["latency_ms"] <= 50][-1]
    assert all(strategy["frontier"] for strategy in answer["strategies"].values())
    for point in (point for strategy in answer["strategies"].values() for point in strategy["frontier"]):
        held, gpus, seconds = point["bytes_per_gpu"], point["layout"]["gpus"], point["latency_ms"] / 1e3
        width = {"fp4": 0.5, "fp8": 1, "bf16": 2}
        kv = point["batch"] * 131072 * kv_bytes / 2 * width[point["kv"]]
        assert gpus * point["replicas"] <= 16
        assert sum(point["time_ms"].values()) == pytest.approx(point["latency_ms"])
        assert point["tokens_per_s_gpu"] == pytest.approx(point["replicas"] * point["batch"] / seconds / 16)
        assert held["weights"] + held["kv"] - held["kv_in_host_dram"] <= 0.900001 * figures["hbm"]["value"]
        assert (held["weights"] + 1) * gpus >= answer["model"]["parameters"] * width[point["weights"]]
        assert (held["kv"] + 1) * gpus >= kv
        assert seconds > kv / gpus / figures["hbm-bandwidth"]["value"]


def test_with_ideal_kernels_one_gpu_takes_the_time_of_its_reads(plan):
    best = plan(SMALL, "preset: h100\nkernels: ideal", 100000, 1, "--precision=bf16", "--batch=2")["best"]
    embeddings = 128256 * 4096 * 2  # which are looked up, not read
    assert best["bytes_per_gpu"]["weights"] == pytest.approx(16.06e9, rel=1e-3)
    assert best["latency_ms"] == pytest.approx((16.06e9 - embeddings + 2 * 100000 * 131072) / 3.35e9, rel=0.005)


def test_one_token_reads_only_the_experts_that_it_chose(plan):
    best = plan("DeepSeek-R1", "preset: h100\nkernels: ideal\nhbm: 1TB", 1, 1, "--precision=fp8", "--batch=1")["best"]
    assert best["bytes_per_gpu"]["weights"] == pytest.approx(671e9, rel=1e-3)
    assert best["latency_ms"] == pytest.approx(37e9 / 3.35e9, rel=0.02)


def test_kv_beyond_hbm_crosses_the_host_link_in_every_step(plan):
    answer = plan(SMALL, "preset: h100\nhost-link: 400Gb/s", "1M", 1, "--precision=bf16")
    best, spilled = answer["best"], 131072e6 + 16.06e9 - 0.9 * 80 * 2**30
    assert best["latency_ms"] == pytest.approx(spilled / 50e6, rel=1e-3) and not best["within_limit"]
    assert "KV read from host DRAM" in best["beyond_measured_range"]
    assert answer["formats"][0]["gpus_needed"] == 2


@pytest.mark.parametrize(("model", "context"), [("DeepSeek-R1", "128k"), ("Meta-Llama-3.1-405B", "2M")])
def test_a_model_that_does_not_fit_is_told_how_many_gpus_it_needs(helixkv, command, plan, model, context):
    hardware = "preset: h100\ndram: 0"
    needed = int(re.search(r"needs at least (\d+) GPUs", helixkv.error(*command(model, hardware, context, 8)))[1])
    assert "does not fit" in helixkv.error(*command(model, hardware, context, needed - 1))
    for gpus in (needed, needed + 1):
        assert plan(model, hardware, context, gpus, "--batch=1")["best"]["layout"]["gpus"] >= needed


def test_predictions_say_how_they_lie_beyond_what_was_measured(helixkv, command, plan, tmp_path):
    config = shapes.CONFIGS[SMALL] | {"vocab_size": 32000}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def reasons(hardware, context, gpus, *flags):
        best = plan(".", hardware, context, gpus, f"--tpa={gpus}", "--batch=1", *flags)["best"]
        return best["beyond_measured_range"]

    assert reasons("h200", "64k", 4) == []
    assert "131,072 tokens" in reasons("h200", "200k", 4)[0]
    assert "GPU" in reasons("gh200", "64k", 4)[0]
    assert "GPU" in reasons("preset: h200\nhbm-bandwidth: 5TB/s", "64k", 4)[0]
    assert "wider than one node" in reasons("gb200", "64k", 8, "--precision=fp8")[0]
    assert "network" in reasons("h200", "64k", 4, "--network=FullFlat")[0]
    text = helixkv.run(*command(".", "h200", "200k", 1)).stdout
    assert "Predicted, not measured" in text and "This lies beyond the measured range: (b)" in text


def test_networks_differ_only_where_a_replica_leaves_a_domain(plan):
    def latencies(kvp):
        found = plan(SMALL, "gb200", "1M", 8 * kvp, "--tpa=8", f"--kvp={kvp}", "--batch=64", "--network=all")
        return {
            name.removeprefix("TwoTier-"): each["fastest"]["latency_ms"] for name, each in found["networks"].items()
        }

    inside, across = latencies(8), latencies(16)
    assert inside["HBD8"] > inside["HBD64"] == inside["HBD128"] == inside["FullFlat"]
    assert across["HBD8"] > across["HBD64"] > across["FullFlat"] > across["HBD128"]


@pytest.mark.parametrize(
    ("model", "hbm", "flags"),
    [
        ("qwen2", "8MB", []),
        ("qwen3-moe-fp8", "8MB", ["--ep=2", "--tpa=2", "--kvp=2"]),
        ("deepseek", "8MB", ["--kvp=4", "--kv-dtype=bf16"]),
    ],
)
def test_the_engine_serves_with_the_printed_flags(helixkv, command, tiny_models, model, hbm, flags):
    arguments = command(tiny_models[model], f"preset: h100\nhbm: {hbm}", 2000, 4, *flags)
    line = re.search(r"^  helixkv serve (.*)$", helixkv.run(*arguments).stdout, re.MULTILINE)[1]
    words, found = shlex.split(line), helixkv.json(*arguments)["best_runnable"]
    assert words == ["--model", str(tiny_models[model]), *found["serve_flags"]]
    assert {word for flag in flags for word in flag.split("=")} <= set(words)
    helixkv.serve(*words, "--device=cpu")


@pytest.mark.plain_only
def test_a_replica_across_nodes_starts_under_mpirun(helixkv, command, tiny_models):
    def report(node_gpus, *flags):
        hardware = f"preset: h100\nhbm: 8MB\ngpus-per-node: {node_gpus}"
        return helixkv.run(*command(tiny_models["qwen2"], hardware, 2000, 4, *flags)).stdout

    for node_gpus in (1, 3):  # the processes would split a TPA group, or have unequal shares
        assert "helixkv serve --model" not in report(node_gpus, "--kvp=2", "--tpa=2")
    text = report(2, "--kvp=2", "--tpa=2")
    words = shlex.split(re.search(r"^  helixkv serve (.*)$", text, re.MULTILINE)[1])
    with processes(helixkv, int(re.search(r"spans (\d+) nodes", text)[1])):
        server = helixkv.serve(*words, "--device=cpu")
    os.kill(pid_of(server.process.pid, 0), signal.SIGTERM)
    assert server.process.wait(PATIENCE_S) == 0


def test_layouts_that_the_engine_lacks_get_no_flags(plan):
    answer = plan("DeepSeek-R1", "gb200", "128k", 16)
    for name, strategy in answer["strategies"].items():
        for point in strategy["frontier"]:
            layout, formats = point["layout"], (point["weights"], point["kv"])
            possible = layout["pp"] == layout["dp"] == layout["tpa"] == 1 and name != "plain_kvp"
            possible &= formats in [("fp8", "fp8"), ("fp8", "bf16")]
            assert possible or point["serve_flags"] is None
            assert (point["serve_flags"] is None) == bool(point["engine_lacks"])
    assert answer["best_runnable"]["strategy"] == "helix"


def test_names_stay_plain_text_in_the_page(helixkv, command, tmp_path):
    model = tmp_path / "<img src=x>;$(x)"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(shapes.CONFIGS[SMALL]))
    hardware = 'preset: h100\nname: "<script>\\e[2J"\nhbm: [94GB, "<a href=x>sheet</a>"]'
    text = helixkv.run(*command(model, hardware, "8k", 2, "--report=plan.html")).stdout
    page = (tmp_path / "plan.html").read_text()
    assert "\x1b" not in text and "serve --model MODEL " in text
    assert not re.search("<script|<img|<a |https?://(?!www.w3.org)", page)
    assert "<script>" in unescape(page) and "<a href=x>sheet" in unescape(page) and page.count("<svg") >= 2


@pytest.mark.parametrize(
    ("hardware", "flags", "status", "words"),
    [
        ("h100", ["--max-latency=20"], 2, "--max-latency: '20' is not a time"),
        ("h100", ["--context=0"], 2, "--context must be above 0"),
        ("h100", ["--context=1.5"], 2, "is not a number of tokens"),
        ("h100", ["--network=mesh"], 2, "'mesh' is not one of TwoTier-HBD8"),
        ("h100", ["--kvp=4", "--tpa=4"], 1, "no layout on 8 GPUs"),
        ("h100", ["--ep=2"], 1, "0 experts"),
        ("a100", [], 1, "'a100' is not one of h100"),
        ("hbm: 80GB", [], 1, "has no 'hbm-bandwidth'"),
        ("preset: h100\nhbm: 80", [], 1, "line 2: hbm: '80' is not a size"),
        ("preset: h100\nhmb: 80GB", [], 1, "unknown key 'hmb'"),
        ("preset: h100\nkernels: ampere", [], 1, "not one of hopper"),
        ("preset: h100\nhbm: 4GB\nscale-up: 0", [], 1, "'scale-up'"),
    ],
)
def test_bad_input_is_named(helixkv, command, hardware, flags, status, words):
    arguments = command(SMALL, hardware, "8k", 8, *flags)
    if any(flag.startswith("--context") for flag in flags):
        del arguments[6:8]
    assert words in helixkv.error(*arguments, status=status)
