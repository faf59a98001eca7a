"""Measures the engine on SmolLM2-135M: prefill and decode beside llama.cpp, reuse from disk, and memory.

Run it as `./run bench`, with nothing else running. The two engines take turns, and each figure is a median.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from llama_cpp import VARIANTS, LlamaCpp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILD = Path(__file__).resolve().parent.parent / "build"
LONG = 4096
DECODED = 128
MIB = 1 << 20
DEVICE_MIB, DRAM_MIB = 128, 128


@dataclass(frozen=True)
class Work:
    name: str
    prompt: int = 0
    generated: int = 0
    depth: int = 0


WORK = [
    Work("prefill, 512 tokens", prompt=512),
    Work("prefill, 4,096 tokens", prompt=LONG),
    Work("decode at depth 0", generated=DECODED),
    Work("decode at depth 4,096", generated=DECODED, depth=LONG),
]


class Helixkv:
    def __init__(self, scratch: Path, flags: list[str]) -> None:
        self.scratch = scratch
        self.flags = flags

    def generate(self, prompt_tokens: int, generated: int, *flags: str) -> dict[str, Any]:
        """One run of `helixkv generate` in a new process; its report gains the peak of its resident memory."""
        prompt = self.scratch / "prompt.json"
        prompt.write_text(json.dumps(random.Random(prompt_tokens).choices(range(100, 49000), k=prompt_tokens)))
        command = [str(BUILD / "helixkv"), "generate", "--json", "--log-level=warning", "--ignore-eos", *self.flags]
        command += [f"--model={MODEL}", f"--prompt-ids={prompt}", f"--max-tokens={generated}", *flags]
        # GNU time, because a child's peak as Python sees it starts at Python's own.
        result = subprocess.run(["time", "-f%M", *command], capture_output=True, text=True, check=False)
        if result.returncode:
            sys.exit(result.stderr)
        return {**json.loads(result.stdout), "peak_mib": int(result.stderr.split()[-1]) / 1024}

    def tokens_per_s(self, work: Work) -> float:
        if work.prompt:
            return float(self.generate(work.prompt, 1)["prefill_tokens_per_s"])
        return float(self.generate(max(work.depth, 1), work.generated + 1)["decode_tokens_per_s"])


def compare(ours: Helixkv, peer: LlamaCpp, work: Work, rounds: int) -> dict[str, Any]:
    print(f"timing {work.name}", file=sys.stderr)
    best = max(VARIANTS, key=lambda variant: peer.tokens_per_s(variant, work.prompt, work.generated, work.depth))
    pairs = [
        (ours.tokens_per_s(work), peer.tokens_per_s(best, work.prompt, work.generated, work.depth))
        for _ in range(rounds)
    ]
    return {
        "work": work.name,
        "helixkv": statistics.median(a for a, _ in pairs),
        "llama_cpp": statistics.median(b for _, b in pairs),
        "ratio": statistics.median(a / b for a, b in pairs),
        "variant": str(best),
    }


def reuse(ours: Helixkv, model_dir: Path, rounds: int) -> dict[str, Any]:
    print("timing reuse from disk", file=sys.stderr)
    data_dir = ours.scratch / "data"
    flags = [f"--data-dir={data_dir}", "--disk=1GiB", f"--device-mem={DEVICE_MIB}MiB", f"--dram={DRAM_MIB}MiB"]
    pairs = []
    for _ in range(rounds):
        shutil.rmtree(data_dir, ignore_errors=True)
        cold, warm = (ours.generate(LONG, 16, *flags) for _ in range(2))
        if cold["cached_tokens"] or warm["cached_by_tier"]["disk"] != LONG - 1 or cold["text"] != warm["text"]:
            sys.exit(f"the second run was not the first one read from disk: {cold} {warm}")
        pairs.append((cold, warm))
    weights_mib = (model_dir / "model.safetensors").stat().st_size / MIB
    peak_mib = max(run["peak_mib"] for pair in pairs for run in pair)
    return {
        "device": pairs[0][0]["device"],
        "cold_ms": statistics.median(cold["ttft_ms"] for cold, _ in pairs),
        "disk_ms": statistics.median(warm["ttft_ms"] for _, warm in pairs),
        "ratio": statistics.median(cold["ttft_ms"] / warm["ttft_ms"] for cold, warm in pairs),
        "worst_ratio": min(cold["ttft_ms"] / warm["ttft_ms"] for cold, warm in pairs),
        "peak_mib": peak_mib,
        "weights_mib": weights_mib,
        "overhead_mib": peak_mib - weights_mib - DEVICE_MIB - DRAM_MIB,
    }


def print_report(speeds: list[dict[str, Any]], disk: dict[str, Any]) -> None:
    print(f"{MODEL} on {disk['device']}\n")
    if speeds:
        print(f"{'tokens/s':24}{'helixkv':>9}{'llama.cpp':>11}{'ratio':>8}  llama.cpp's best variant")
    for row in speeds:
        print(f"{row['work']:24}{row['helixkv']:9.0f}{row['llama_cpp']:11.0f}{row['ratio']:7.2f}x  {row['variant']}")
    print(
        f"\nfirst token after {LONG:,} tokens: {disk['cold_ms']:.0f} ms cold, {disk['disk_ms']:.1f} ms from disk, "
        f"{disk['ratio']:.0f}x (worst round {disk['worst_ratio']:.0f}x)\n"
        f"peak memory: {disk['peak_mib']:.0f} MiB = {disk['weights_mib']:.0f} of weights + "
        f"{DEVICE_MIB + DRAM_MIB} of budgets {disk['overhead_mib']:+.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-peer", action="store_true", help="leave out llama.cpp, and so prefill and decode")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("HELIXKV_")]:
        del os.environ[name]
    model_dir = Path(snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"]))
    # Under the build directory, as /tmp is often memory.
    with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
        ours = Helixkv(Path(scratch), ["--device=cpu", f"--threads={arguments.threads}"])
        disk = reuse(ours, model_dir, arguments.rounds)
        peer = None if arguments.no_peer else LlamaCpp(BUILD / "llama.cpp", model_dir, arguments.threads)
        speeds = [compare(ours, peer, work, arguments.rounds) for work in WORK] if peer else []
    if arguments.json:
        print(json.dumps({"speeds": speeds, "reuse": disk}))
    else:
        print_report(speeds, disk)


if __name__ == "__main__":
    main()
