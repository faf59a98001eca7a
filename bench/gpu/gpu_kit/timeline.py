"""Sums up the file that `--trace` writes for one rank: where the time of each kind of step goes."""

import bisect
import json
import statistics
from collections import defaultdict
from operator import itemgetter
from pathlib import Path
from typing import Any

from .report import Table

_SMALLEST_SHARE = 0.002


def _table(name: str, steps: list[tuple[Any, list[Any]]]) -> Table:
    durations = defaultdict(list)
    for _, kernels in steps:
        names = ["start", *(kernel["name"] for kernel in kernels), "end"]
        for before, kernel, after in zip(names, kernels, names[2:], strict=False):
            # A product is known by its neighbours, since all of a layer's have one name.
            place = f" between {before} and {after}" if "matmul" in kernel["name"] else ""
            durations[kernel["name"] + place].append(kernel["dur"])
    total_us = sum(step["dur"] for step, _ in steps)
    rows = {
        kernel: [len(each) / len(steps), statistics.median(each), 100 * sum(each) / total_us]
        for kernel, each in sorted(durations.items(), key=lambda item: -sum(item[1]))
        if sum(each) >= _SMALLEST_SHARE * total_us
    }
    return Table(f"{name}: {total_us / len(steps) / 1000:.2f} ms", ["calls", "us each", "% of step"], rows)


def tables_of(path: Path) -> list[Table]:
    """For the largest chunk of prefill, and for decode of one sequence and of the largest batch."""
    spans = sorted(
        (each for each in json.loads(path.read_text())["traceEvents"] if "dur" in each), key=itemgetter("ts")
    )
    steps = [span for span in spans if span["name"] in ("prefill", "decode")]
    # The GPU's clock only nearly agrees with the host's, so a pass is placed by its middle.
    passes: list[list[Any]] = []
    for span in spans:
        if span["name"] == "embed":
            passes.append([])
        if passes and "rows" in span.get("args", {}):
            passes[-1].append(span)
    by_kind = defaultdict(list)
    for kernels in passes:
        middle = (kernels[0]["ts"] + kernels[-1]["ts"]) / 2
        step = steps[max(bisect.bisect(steps, middle, key=itemgetter("ts")) - 1, 0)]
        by_kind[step["name"], step["args"]["tokens"]].append((step, kernels))
    decodes = [kind for kind in by_kind if kind[0] == "decode"]
    wanted = dict.fromkeys([max(kind for kind in by_kind if kind[0] == "prefill"), min(decodes), max(decodes)])
    return [_table(f"{name} step, rows: {tokens}", by_kind[name, tokens]) for name, tokens in wanted]
