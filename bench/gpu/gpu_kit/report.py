"""What the steps find, as report.txt and report.json."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

EMULATED = "REHEARSAL on the CPU, at tiny sizes. Every figure is emulated, and says nothing about a real GPU."


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str = ""

    def lines(self, emulated: bool) -> list[str]:
        return [f"{'passed' if self.passed else 'FAILED':8}{self.name}{self.detail and ': '}{self.detail}"]


@dataclass(frozen=True)
class Ceiling:
    name: str
    value: float


@dataclass(frozen=True)
class Figure:
    """A rate. Its target is a share of the ceiling."""

    name: str
    value: float
    unit: str
    ceiling: Ceiling
    target: float | None = None

    @property
    def ratio(self) -> float:
        return self.value / self.ceiling.value

    def verdict(self, emulated: bool) -> str:
        if emulated or self.target is None:
            return "emulated" if emulated else "measured"
        return "met" if self.ratio >= self.target else "MISSED"

    def lines(self, emulated: bool) -> list[str]:
        target = "" if self.target is None else f", target {self.target}x"
        against = f"{self.ratio:.2f}x of {self.ceiling.name} ({_rounded(self.ceiling.value)}){target}"
        return [f"{self.verdict(emulated):9}{self.name}: {_rounded(self.value)} {self.unit} = {against}"]


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    rows: dict[str, list[float]]

    def lines(self, emulated: bool) -> list[str]:
        cells = [(self.name, self.columns), *((f"  {n}", list(map(_rounded, row))) for n, row in self.rows.items())]
        return [f"{name:48}{''.join(f'{cell:>12}' for cell in row)}" for name, row in cells]


Finding = Check | Figure | Table


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 or not math.isfinite(value) else f"{value:.3g}"


@dataclass
class StepReport:
    stage: str
    name: str
    findings: list[Finding] = field(default_factory=list)
    seconds: float = 0
    skipped: str = ""  # why

    def failures(self) -> list[Check]:
        return [each for each in self.findings if isinstance(each, Check) and not each.passed]

    def lines(self, emulated: bool) -> list[str]:
        found = [line for each in self.findings for line in each.lines(emulated)]
        found += [f"SKIPPED {self.skipped}"] if self.skipped else []
        return [f"{self.stage}: {self.name} ({self.seconds:.0f} s)", *(f"  {line}" for line in found)]

    def as_json(self, emulated: bool) -> dict[str, Any]:
        def of(kind: type) -> list[Any]:
            return [each for each in self.findings if isinstance(each, kind)]

        figures = [asdict(each) | {"ratio": each.ratio, "verdict": each.verdict(emulated)} for each in of(Figure)]
        found = {"checks": list(map(asdict, of(Check))), "figures": figures, "tables": list(map(asdict, of(Table)))}
        return {"stage": self.stage, "name": self.name, "seconds": self.seconds, "skipped": self.skipped, **found}


@dataclass
class Report:
    emulated: bool
    host: dict[str, str]
    steps: list[StepReport] = field(default_factory=list)
    finished: bool = False

    @property
    def passed(self) -> bool:
        return self.finished and not any(step.failures() for step in self.steps)

    def heading(self) -> list[str]:
        return [*([EMULATED] if self.emulated else []), *(f"{name}: {value}" for name, value in self.host.items())]

    def summary(self) -> list[str]:
        findings = [each for step in self.steps for each in step.findings]
        lines = [each.lines(self.emulated)[0] for each in findings if isinstance(each, Figure) and each.target]
        failures = [(step, check) for step in self.steps for check in step.failures()]
        lines += [f"FAILED   {step.stage}: {step.name}: {check.name}: {check.detail}" for step, check in failures]
        checks = sum(isinstance(each, Check) for each in findings)
        verdict = "PASSED" if self.passed else "FAILED" if self.finished else "UNFINISHED"
        counts = f"{checks - len(failures)} of {checks} checks passed"
        if skipped := sum(bool(step.skipped) for step in self.steps):
            counts += f", and {skipped} of {len(self.steps)} steps were skipped"
        return [*lines, f"{verdict} on {self.host['card']}: {counts}"]

    def write(self, directory: Path) -> None:
        parts = [self.heading(), self.summary(), *(step.lines(self.emulated) for step in self.steps)]
        (directory / "report.txt").write_text("\n\n".join(map("\n".join, parts)) + "\n", "utf-8")
        steps = [step.as_json(self.emulated) for step in self.steps]
        whole = {"passed": self.passed, "finished": self.finished, "emulated": self.emulated, "host": self.host}
        (directory / "report.json").write_text(json.dumps(whole | {"steps": steps}, indent=1) + "\n")
