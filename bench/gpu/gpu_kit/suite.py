"""The steps that need nothing but the kit's own programs, and so run even where torch does not."""

import array
import json
import math
import statistics
from pathlib import Path
from typing import Any

from .report import Check
from .worker import Session

_ODD_SHAPES_BOUND = 0.08  # these models magnify rounding, which under emulation moves their logits by up to 0.03


def passes(session: Session, on_card: str, emulated: str) -> None:
    command = session.size(on_card, emulated)
    session.add(Check(command, True, session.run(*command.split())[-1]))


def generate(session: Session, model: Path, prompt: list[int], tokens: int, *flags: str) -> tuple[Any, list[Any]]:
    """The report of `helixkv generate`, and an array of logits for each token."""
    ids, logits = session.host.in_memory / "prompt.json", session.host.in_memory / "logits.bin"
    ids.write_text(json.dumps(prompt))
    request = (f"--model={model}", f"--prompt-ids={ids}", f"--max-tokens={tokens}", "--ignore-eos")
    report = session.json("helixkv", "generate", "--json", *request, f"--logits={logits}", *flags)
    values = array.array("f", logits.read_bytes())
    width = len(values) // tokens
    return report, [values[row * width : (row + 1) * width] for row in range(tokens)]


def odd_shapes(session: Session) -> None:
    """The tests' tiny models, whose sizes suit no fast path, against the CPU back end."""
    for model in sorted((session.host.kit / "models").iterdir()):
        errors = []
        for length in session.size((1, 17, 300), (17,)):
            prompt = [number * 7 % 256 for number in range(length)]
            (report, rows), (on_cpu, wanted) = (
                generate(session, model, prompt, session.size(8, 3), f"--device={each}") for each in ("cuda", "cpu")
            )
            for step, (row, cpu_row) in enumerate(zip(rows, wanted, strict=True)):
                if report["token_ids"][:step] == on_cpu["token_ids"][:step]:
                    errors.append(math.dist(row, cpu_row) / math.hypot(*cpu_row))
        # Rounding may change a token's experts, and so one row's logits.
        error = statistics.median(errors) if all(map(math.isfinite, errors)) else math.nan
        session.within(f"{model.name} against the CPU, median row", error, _ODD_SHAPES_BOUND)


def device_tier(session: Session) -> None:
    """The benchmark checks every byte that it reads."""
    sizes = ("--block-size=1MiB", f"--total={session.size('1GiB', '4MiB')}")
    session.run("helixkv", "bench", "store", "--path=device", "--device=cuda", *sizes)
    session.add(Check("puts and gets through the store's own device tier", True))
