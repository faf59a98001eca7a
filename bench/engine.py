"""Measures the engine on SmolLM2-135M, beside llama.cpp and this machine's limits.

Run it as `./run bench`, with nothing else running. The sides of a comparison take turns, and each figure is a median.
"""

import argparse
import json
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from agents import STREAMS, Agents, Server, Words, streams_tokens_per_s
from engine_report import print_report
from huggingface_hub import snapshot_download
from llama_cpp import LlamaCpp, Variant
from store_peers import output_of, running

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG = 4096
DECODED = 128
BLOCK_TOKENS = 16
MIB = 1 << 20
DEVICE_MIB, DRAM_MIB = 128, 128
# As deep as the real thing, and a fifth as long.
AGENTS_TRIAL = Agents(agents=2, turns=3)

Figures = dict[str, Any]


@dataclass(frozen=True)
class Work:
    name: str
    target: float
    prompt: int = 0
    generated: int = 0
    depth: int = 0


PREFILL = [Work("prefill, 512 tokens", 1.3, prompt=512), Work("prefill, 4,096 tokens", 1.3, prompt=LONG)]
DECODE = [
    Work("decode at depth 0", 1.1, generated=DECODED),
    Work("decode at depth 4,096", 1.5, generated=DECODED, depth=LONG),
]


class Model:
    """What some work costs at the least, from the model's shape."""

    def __init__(self) -> None:
        self.dir = Path(snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors", "tokenizer.json"]))
        config = json.loads((self.dir / "config.json").read_text())
        self.layers, self.hidden = config["num_hidden_layers"], config["hidden_size"]
        kv_width = self.hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        self.layer_weights = self.hidden * (2 * self.hidden + 2 * kv_width + 3 * config["intermediate_size"])
        self.weight_bytes = (self.dir / "model.safetensors").stat().st_size
        self.token_bytes = self.layers * 2 * kv_width * 2

    def share_of_limit(self, work: Work, tokens_per_s: float, limits: Figures) -> float:
        """Prefill is bound by arithmetic, and decode by reading the weights and the KV once a token."""
        if work.prompt:
            flop = self.layers * (2 * self.layer_weights + 4 * self.hidden * work.prompt / 2)
            return float(tokens_per_s * flop / 1e9 / limits["gflops"])
        read_bytes = self.weight_bytes + self.token_bytes * (work.depth + work.generated / 2)
        return float(tokens_per_s * read_bytes / 1e9 / limits["gb_per_s"])


class Bench:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.build, self.threads, self.rounds = arguments.build_dir, arguments.threads, arguments.rounds
        self.wants_peer = not arguments.no_peer
        self.scratch = scratch
        self.model = Model()
        self.words = Words(self.model.dir)
        self.flags = [f"--model={MODEL}", "--device=cpu", f"--threads={self.threads}", "--json", "--log-level=warning"]

    @cached_property
    def peer(self) -> LlamaCpp:
        return LlamaCpp(self.build / "llama.cpp", self.model.dir, self.threads)

    def medians(self, name: str, one_round: Callable[[int], Figures]) -> Figures:
        print(f"timing {name}", file=sys.stderr)
        rounds = [one_round(number) for number in range(self.rounds)]
        return {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}

    def generate(self, prompt_tokens: int, generated: int, *flags: str) -> Figures:
        """One run of `helixkv generate` in a new process; its report gains the peak of its resident memory."""
        prompt = self.scratch / "prompt.json"
        prompt.write_text(json.dumps(random.Random(prompt_tokens).choices(range(100, 49000), k=prompt_tokens)))
        command = [str(self.build / "helixkv"), "generate", "--ignore-eos", *self.flags]
        command += [f"--prompt-ids={prompt}", f"--max-tokens={generated}", *flags]
        # GNU time, because a child's peak as Python sees it starts at Python's own.
        result = subprocess.run(["time", "-f%M", *command], capture_output=True, text=True, check=False)
        if result.returncode:
            sys.exit(result.stderr)
        return {**json.loads(result.stdout), "peak_mib": int(result.stderr.split()[-1]) / 1024}

    def tokens_per_s(self, work: Work, *flags: str) -> float:
        if work.prompt:
            return float(self.generate(work.prompt, 1, *flags)["prefill_tokens_per_s"])
        return float(self.generate(max(work.depth, 1), work.generated + 1, *flags)["decode_tokens_per_s"])

    @contextmanager
    def serve(self) -> Iterator[Server]:
        """With as much room for KV as llama-server's slots have, and no lower tier."""
        flags = ["--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--device-mem=720MiB", "--dram=0", "--disk=0"]
        with running(self.build / "helixkv", "serve", *self.flags, *flags) as process:
            assert process.stdout
            ready = process.stdout.readline() or sys.exit("helixkv serve did not start")
            yield Server(json.loads(ready)["http"], MODEL)

    def probe(self, name: str, *arguments: object) -> Any:
        return json.loads(output_of(self.build / "bench" / name, *arguments, self.threads))


def compare(bench: Bench, work: Work) -> Figures:
    def peer_speed(variant: Variant) -> float:
        return bench.peer.tokens_per_s(variant, work.prompt, work.generated, work.depth)

    def one_round(_: int) -> Figures:
        ours, limits = bench.tokens_per_s(work), bench.probe("limits_probe")
        figures = {"helixkv": ours, "share_of_limit": bench.model.share_of_limit(work, ours, limits), **limits}
        if best:
            figures["llama_cpp"] = peer_speed(best)
            figures["ratio"] = ours / figures["llama_cpp"]
        return figures

    best = bench.peer.best(work.name, peer_speed) if bench.wants_peer else None
    about = {"work": work.name, "target": work.target, "variant": best and str(best)}
    return about | bench.medians(work.name, one_round)


def agents(bench: Bench) -> Figures:
    def on_peer(variant: Variant, workload: Agents) -> Figures:
        with bench.peer.serve(variant) as server:
            return workload.run(server, bench.words)

    def one_round(_: int) -> Figures:
        with bench.serve() as server:
            ours = Agents().run(server, bench.words)
        if not best:
            return ours
        theirs = on_peer(best, Agents())
        ratio = theirs["seconds"] / ours["seconds"]
        return ours | {f"llama_cpp_{name}": value for name, value in theirs.items()} | {"ratio": ratio}

    best = (
        bench.peer.best("agents", lambda each: 1 / on_peer(each, AGENTS_TRIAL)["seconds"]) if bench.wants_peer else None
    )
    return bench.medians("agents", one_round) | {"variant": best and str(best)}


def streams(bench: Bench) -> Figures:
    def one_round(number: int) -> Figures:
        one, many = (streams_tokens_per_s(server, bench.words, count, number) for count in (1, STREAMS))
        return {"one": one, "many": many, "ratio": many / one}

    with bench.serve() as server:
        return bench.medians("streams", one_round)


def kvp(bench: Bench) -> Figures:
    """Each rank's budget is just its share of the KV, and there is no other tier."""
    work = DECODE[-1]
    blocks = math.ceil((work.depth + work.generated) / BLOCK_TOKENS)
    mib = [math.ceil(math.ceil(blocks / ranks) * BLOCK_TOKENS * bench.model.token_bytes / MIB) for ranks in (1, 2)]

    def one_round(_: int) -> Figures:
        one, two = (bench.tokens_per_s(work, f"--kvp={n}", f"--device-mem={mib[n - 1]}MiB", "--dram=0") for n in (1, 2))
        return {"one": one, "two": two, "ratio": two / one}

    return bench.medians("--kvp 2", one_round) | {"one_mib": mib[0], "two_mib": mib[1]}


def hop_b(bench: Bench) -> list[Figures]:
    """Per layer, in milliseconds: attention and its exchange, measured and by the formulas."""
    print("timing HOP-B", file=sys.stderr)
    probes = [bench.probe("hop_b_probe", bench.model.dir) for _ in range(bench.rounds)]

    def row(probe: Figures, link: Figures) -> Figures:
        batch, c, x = probe["batch"], link["compute_ms"], link["exchange_ms"]
        on, off = ((link[name] - link["rest_ms"]) / probe["layers"] for name in ("on_ms", "off_ms"))
        formula_on, formula_off = c + x + (batch - 1) * max(c, x), batch * (c + x)
        formula = {
            "formula_on_ms": formula_on,
            "formula_off_ms": formula_off,
            "formula_ratio": formula_off / formula_on,
        }
        measured = {"on_ms": on, "off_ms": off, "ratio": off / on, "step_ratio": link["off_ms"] / link["on_ms"]}
        return {"compute_ms": c, "exchange_ms": x} | formula | measured

    by_link = zip(*([row(probe, link) for link in probe["links"]] for probe in probes), strict=True)
    return [{key: statistics.median(each[key] for each in rows) for key in rows[0]} for rows in by_link]


def reuse(bench: Bench) -> Figures:
    data_dir = bench.scratch / "data"
    flags = [f"--data-dir={data_dir}", "--disk=1GiB", f"--device-mem={DEVICE_MIB}MiB", f"--dram={DRAM_MIB}MiB"]

    def one_round(_: int) -> Figures:
        shutil.rmtree(data_dir, ignore_errors=True)
        cold, warm = (bench.generate(LONG, 16, *flags) for _ in range(2))
        if cold["cached_tokens"] or warm["cached_by_tier"]["disk"] != LONG - 1 or cold["text"] != warm["text"]:
            sys.exit(f"the second run was not the first one read from disk: {cold} {warm}")
        times = {"cold_ms": cold["ttft_ms"], "disk_ms": warm["ttft_ms"], "ratio": cold["ttft_ms"] / warm["ttft_ms"]}
        return times | {"peak_mib": max(cold["peak_mib"], warm["peak_mib"])}

    sizes = {"weights_mib": bench.model.weight_bytes / MIB, "budgets_mib": DEVICE_MIB + DRAM_MIB}
    return bench.medians("reuse from disk", one_round) | sizes


PARTS: dict[str, Callable[[Bench], Any]] = {
    "prefill": lambda bench: [compare(bench, work) for work in PREFILL],
    "decode": lambda bench: [compare(bench, work) for work in DECODE],
    "agents": agents,
    "streams": streams,
    "kvp": kvp,
    "hop-b": hop_b,
    "reuse": reuse,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--no-peer", action="store_true", help="leave out llama.cpp")
    parser.add_argument("--build-dir", type=Path, default=Path(__file__).resolve().parent.parent / "build")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    for name in [name for name in os.environ if name.startswith(("HELIXKV_", "LLAMA_ARG_"))]:
        del os.environ[name]
    # Under the build directory, as /tmp is often memory.
    with tempfile.TemporaryDirectory(dir=arguments.build_dir) as scratch:
        bench = Bench(arguments, Path(scratch))
        results = {"model": MODEL, "device": bench.generate(1, 1)["device"]}
        if not arguments.json:
            print(f"{MODEL} on {results['device']}")
        for part in arguments.only:
            results[part] = PARTS[part](bench)
            if not arguments.json:
                print_report(part, results[part])
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
