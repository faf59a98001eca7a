"""Fits the planner's kernel constants to tables of measured times, and finds their error on rows left out of a fit.

    build/venv/bin/python bench/fit_kernels.py DIR --out plan/hardware/fitted.c
    build/venv/bin/python bench/fit_kernels.py DIR --held-out

The formulas are those of plan/cost/, run through build/bench/kernel_probe.
The tables are plain: commas, a header on the first line, and no empty rows.
"""

import argparse
import csv
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
Mask = NDArray[np.bool_]

FAMILIES = ("hopper", "blackwell")
TILED = {"launch_us[0]": 10, "launch_us[1]": 10, "hbm_share[0]": 0.9, "hbm_share[1]": 0.9, "l2_tb_per_s": 8}
TILED |= {"flops_share": 0.5, "cold_us": 3, "split_us": 0.1, "head_us": 0.05}
GEMM: dict[str, float] = {"launch_us[HX_PLAN_FP4]": 6, "launch_us[HX_PLAN_FP8]": 10, "launch_us[HX_PLAN_BF16]": 3}
GEMM |= {f"flops_share[HX_PLAN_{name}]": 0.7 for name in ("FP4", "FP8", "BF16")}
GEMM |= {"quantise_passes[HX_PLAN_FP4]": 3, "quantise_passes[HX_PLAN_FP8]": 3}
GEMM |= {"depth_ns[0]": 1, "depth_ns[1]": 0.5, "hbm_share": 0.8}
COLLECTIVE = {"launch_us": 6, "hop_us": 1, "link_share": 0.75, "own_share[0]": 0.6, "own_share[1]": 0.6}
COLLECTIVE |= {"eager_share[0]": 0.3, "eager_share[1]": 0.03, "handshake_us[0]": 15, "handshake_us[1]": 7}
PER_HEAD: dict[str, float] = {"launch_us": 15, "token_ps": 70, "idle_cost": 1}
# Each part of an hx_kernel_fit, in its order: the table that decides it, and first guesses.
PARTS: list[tuple[str, str, dict[str, float]]] = [
    ("gqa", "attention", TILED),
    ("mla", "mla", TILED),
    ("per_head", "attention", PER_HEAD),
    ("gemm", "gemm", GEMM),
    ("collective", "collective", COLLECTIVE),
]
NAMES = [f"{part}.{name}" for part, _, guesses in PARTS for name in guesses]
GUESSES = np.array([guess for _, _, guesses in PARTS for guess in guesses.values()], dtype=np.float64)
OWNERS = np.array([table for _, table, guesses in PARTS for _ in guesses])
# Nothing runs faster than its data sheet.
LIMITS = np.array([1 if "_share" in name else np.inf for name in NAMES])
SHAPE_COLUMNS = {
    "attention": ["batch", "context", "heads", "kv_heads"],
    "mla": ["batch", "context", "heads"],
    "gemm": ["m", "n", "k"],
    "collective": ["ranks", "elements"],
}
HEADER = """\
/* Written by bench/fit_kernels.py, from kernel times that NVIDIA measured and published in ai-dynamo/aiconfigurator
 * (Apache-2.0). A constant that no row decides, such as FP4's on Hopper, is the script's first guess. */
#include "plan/hardware/family.h"
"""


class Table:
    """One family's rows of one table."""

    def __init__(self, name: str, path: Path, probe: "subprocess.Popen[bytes]") -> None:
        self.name, self.probe = name, probe
        fit_bytes, count = self.read(2)
        if fit_bytes != GUESSES.nbytes:
            raise SystemExit("this script's constants are not those of hx_kernel_fit")
        with path.open(newline="") as file:
            by_line = dict(enumerate(csv.DictReader(file), start=2))
        self.rows = [by_line[int(line)] for line in self.read(int(count))]

    def read(self, count: int) -> Vector:
        assert self.probe.stdout
        data = self.probe.stdout.read(8 * count)
        if len(data) < 8 * count:
            raise SystemExit("kernel_probe failed")
        return np.frombuffer(data, dtype=np.float64)

    def errors(self, constants: Vector) -> Vector:
        """Relative, with their signs."""
        assert self.probe.stdin
        self.probe.stdin.write(constants.tobytes())
        self.probe.stdin.flush()
        return self.read(len(self.rows)) - 1


@contextmanager
def open_table(build: Path, folder: Path, name: str, family: str) -> Iterator[Table]:
    command = [str(build / "bench/kernel_probe"), str(folder), name, family]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as probe:
        yield Table(name, folder / f"{name}.csv", probe)


def fit(table: Table, chosen: Mask) -> Vector:
    """Minimises the chosen rows' mean error: reweighted Levenberg-Marquardt steps in the constants' logarithms."""
    axes = np.eye(len(NAMES))[table.name == OWNERS]
    constants, damping = GUESSES, 0.01
    errors = table.errors(constants)[chosen]
    for _ in range(30):
        slopes = np.array([table.errors(constants * np.exp(1e-4 * axis))[chosen] - errors for axis in axes]) / 1e-4
        weighted = slopes / np.maximum(abs(errors), 0.01) / len(errors)
        for _ in range(8):
            step = np.linalg.solve(weighted @ slopes.T + damping * np.eye(len(axes)), -weighted @ errors)
            tried = np.minimum(constants * np.exp(np.clip(step, -1, 1) @ axes), LIMITS)
            tried_errors = table.errors(tried)[chosen]
            if abs(tried_errors).mean() < abs(errors).mean() - 1e-6:
                constants, errors, damping = tried, tried_errors, damping / 3
                break
            damping *= 5
        else:
            break
    return constants


def held_out_errors(table: Table, column: str) -> Vector:
    """Each row's error under a fit that saw no row with its value in that column."""
    values = np.array([row[column] for row in table.rows])
    errors = np.empty(len(values))
    for value in set(values):
        errors[values == value] = table.errors(fit(table, values != value))[values == value]
    return errors


def mean_held_out(build: Path, folder: Path, name: str, column: str) -> float:
    errors = []
    for family in FAMILIES:
        with open_table(build, folder, name, family) as table:
            errors.append(held_out_errors(table, column))
    return float(abs(np.concatenate(errors)).mean())


def fitted_source(build: Path, folder: Path) -> str:
    source = HEADER
    for family in FAMILIES:
        constants = GUESSES
        for name in SHAPE_COLUMNS:
            with open_table(build, folder, name, family) as table:
                if not table.rows:
                    raise SystemExit(f"{name}.csv has no rows for a {family} GPU")
                constants = np.where(name == OWNERS, fit(table, np.full(len(table.rows), True)), constants)
                print(f"{family} {name}: {abs(table.errors(constants)).mean():.1%} on {len(table.rows)} rows")
        lines = "".join(f"    .{name} = {value:.3g},\n" for name, value in zip(NAMES, constants, strict=True))
        source += f"\nconst hx_kernel_fit hx_{family}_fit = {{\n{lines}}};\n"
    return source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="with attention.csv, mla.csv, gemm.csv and collective.csv")
    parser.add_argument("--build-dir", type=Path, default=Path(__file__).parents[1] / "build")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--out", type=Path, help="write the constants to this C file")
    action.add_argument("--held-out", action="store_true", help="leave out each value of each column in turn")
    options = parser.parse_args()
    if options.out:
        options.out.write_text(fitted_source(options.build_dir, options.folder))
        return
    for name, columns in SHAPE_COLUMNS.items():
        for column in [*columns, "gpu"]:
            error = mean_held_out(options.build_dir, options.folder, name, column)
            print(f"{name}, with each value of {column} held out: {error:.1%}", flush=True)


if __name__ == "__main__":
    main()
