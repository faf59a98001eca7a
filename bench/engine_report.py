"""Prints the figures of each part of bench/engine.py beside its target."""

from collections.abc import Iterator
from typing import Any

Figures = dict[str, Any]


def against(value: float, target: float, form: str = "{:.2f}x") -> str:
    return f"{form.format(value)} (target {form.format(target)}{'' if value >= target else ', MISSED'})"


def speeds(rows: list[Figures]) -> Iterator[str]:
    for row in rows:
        yield f"{row['work']}: {row['helixkv']:.1f} tokens/s"
        if row["variant"]:
            yield f"  llama.cpp ({row['variant']}): {row['llama_cpp']:.1f}, so {against(row['ratio'], row['target'])}"
        share = row["share_of_limit"]
        shown = against(share, 0.7, "{:.0%}") if row["work"] == "decode at depth 4,096" else f"{share:.0%}"
        limit = f"{row['gflops']:.0f} GFLOPS" if row["work"].startswith("prefill") else f"{row['gb_per_s']:.1f} GB/s"
        yield f"  of this machine's {limit}: {shown}"


def agents(figures: Figures) -> Iterator[str]:
    def side(prefix: str) -> str:
        total, first, tokens = (figures[prefix + key] for key in ("seconds", "first_turn_seconds", "prefilled_tokens"))
        return f"{total:.1f} s, {first:.1f} s of it for the first turns, {tokens:,.0f} tokens prefilled"

    yield f"8 agents, 5 turns each: {side('')}"
    if figures["variant"]:
        yield f"  llama-server ({figures['variant']}): {side('llama_cpp_')}, so {against(figures['ratio'], 1.5)}"


def streams(figures: Figures) -> Iterator[str]:
    yield f"8 streams at depth 128: {figures['many']:.0f} tokens/s"
    yield f"  one stream: {figures['one']:.1f}, so {against(figures['ratio'], 4)}"


def kvp(figures: Figures) -> Iterator[str]:
    yield f"--kvp 2 at depth 4,096: {figures['two']:.1f} tokens/s, with {figures['two_mib']} MiB of KV on each rank"
    yield f"  one rank: {figures['one']:.1f}, with {figures['one_mib']} MiB, so {against(figures['ratio'], 0.75)}"


def hop_b(rows: list[Figures]) -> Iterator[str]:
    yield "HOP-B, 8 requests at depth 8,000: milliseconds a layer, and (by the formula)"
    yield f"  {'c':8}{'x':8}{'off':16}{'on':16}{'gain':18}gain of a whole step"
    for row in rows:
        off, on = (f"{row[key]:.2f} ({row['formula_' + key]:.2f})" for key in ("off_ms", "on_ms"))
        gain = f"{row['ratio']:.2f}x ({row['formula_ratio']:.2f}x)"
        yield f"  {row['compute_ms']:<8.3f}{row['exchange_ms']:<8.3f}{off:16}{on:16}{gain:18}{row['step_ratio']:.2f}x"


def reuse(figures: Figures) -> Iterator[str]:
    cold, disk, peak, weights, budgets = (
        figures[key] for key in ("cold_ms", "disk_ms", "peak_mib", "weights_mib", "budgets_mib")
    )
    yield f"first token after 4,096 tokens: {cold:.0f} ms cold, {disk:.1f} ms from disk, {figures['ratio']:.0f}x"
    rest = peak - weights - budgets
    yield f"peak memory: {peak:.0f} MiB = {weights:.0f} of weights + {budgets} of budgets {rest:+.0f}"


def print_report(part: str, figures: Any) -> None:
    others = {"agents": agents, "streams": streams, "kvp": kvp, "hop-b": hop_b, "reuse": reuse}
    lines: Any = others.get(part, speeds)
    print("", *lines(figures), sep="\n", flush=True)
