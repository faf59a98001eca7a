"""Measures the store beside memcpy, bare gRPC, fio, Mooncake and LMCache, and says which of its targets are met.

Run it as `./run bench --store`, with nothing else running. The store and its peers take turns. Each figure is the
median of its rounds, and each ratio the median of the rounds' ratios. docs/reference/performance.md gives the method.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from store_peers import MIB, VERBS, Fio, Mooncake, lmcache_speeds, output_of, running

FEW_BLOCKS, MANY_BLOCKS = 200_000, 2_000_000
FLAT = 1.1  # a get's time with ten times the blocks, with room for the noise of its rounds
DRIVES, DRIVE_MB_PER_S, MANY_CLIENTS = 16, 100, 64
DISK_CLIENTS = 1, 4
IDLE_S = 5
BLOCK_SIZES = {"64 KiB": 64 << 10, "1 MiB": MIB, "16 MiB": 16 * MIB}
OF_MOONCAKE, OF_SOCKET = 2, 0.95  # gRPC should reach the lower of these


@dataclass(frozen=True)
class Row:
    """One line of the report. With neither bound it only informs."""

    name: str
    value: float
    unit: str
    detail: str
    least: float | None = None
    most: float | None = None

    @property
    def met(self) -> bool | None:
        if self.least is not None:
            return self.value >= self.least
        return None if self.most is None else self.value <= self.most

    def __str__(self) -> str:
        target = "" if self.met is None else f">= {self.least:g}" if self.least else f"<= {self.most:g}"
        verdict = {True: "met", False: "MISSED", None: ""}[self.met]
        return f"{self.name:48}{self.value:8.2f}{self.unit:3}{target:8}{verdict:8}{self.detail}"


def ratio(name: str, pairs: list[tuple[float, float]], unit: str, note: str = "", **bound: float) -> Row:
    ratios = [ours / theirs for ours, theirs in pairs]
    detail = f"{median(a for a, _ in pairs):.4g} against {median(b for _, b in pairs):.4g} {unit}"
    if len(pairs) > 1:
        detail += f"; rounds {min(ratios):.2f}x to {max(ratios):.2f}x"
    return Row(name, median(ratios), "x", f"{detail}; {note}" if note else detail, **bound)


def clients_text(count: int) -> str:
    return "1 client" if count == 1 else f"{count} clients"


def against_best(name: str, ours: list[float], rounds: list[dict[str, float]], **bound: float) -> Row:
    """Compares with the peer's configuration whose median is the highest."""
    best = max(rounds[0], key=lambda variant: median(speeds[variant] for speeds in rounds))
    return ratio(name, [(a, speeds[best]) for a, speeds in zip(ours, rounds, strict=True)], "GB/s", best, **bound)


@dataclass(frozen=True)
class Bench:
    build: Path
    scratch: Path
    total_bytes: int
    rounds: int

    def store(self, path: str, *flags: str) -> Any:
        sizes = ["--block-size=1MiB", f"--total={self.total_bytes}", f"--data-dir={self.scratch}"]
        report = json.loads(
            output_of(self.build / "helixkv", "bench", "store", "--json", "--path", path, *sizes, *flags)
        )
        if report["tier"] != ("disk" if path == "disk" else "dram"):
            sys.exit(f"the {path} path was served by {report['served_by']}")
        return report

    def probe(self, *arguments: object) -> Any:
        return json.loads(output_of(self.build / "bench/store_probe", *arguments))

    def fresh_dir(self) -> Path:
        shutil.rmtree(self.scratch / "store", ignore_errors=True)
        return self.scratch / "store"


def local(bench: Bench) -> Iterator[Row]:
    rounds = [bench.store("local") for _ in range(bench.rounds)]
    for verb in VERBS:
        pairs = [(ours[f"{verb}_gb_per_s"], ours[f"{verb}_limit_gb_per_s"]) for ours in rounds]
        yield ratio(f"same-host {verb} / memcpy", pairs, "GB/s")


def grpc(bench: Bench) -> Iterator[Row]:
    gets, bare = [], []
    for _ in range(bench.rounds):
        lines = output_of(bench.build / "bench/bare_grpc", bench.total_bytes).splitlines()
        bare.append([json.loads(line) for line in lines])
        gets.append(bench.store("grpc")["get_gb_per_s"])
    dropped, copied = (
        [{way["variant"]: way[key] for way in ways} for ways in bare] for key in ("dropped_gb_per_s", "copied_gb_per_s")
    )
    yield against_best("gRPC get / bare core", gets, dropped)
    yield against_best("gRPC get / bare core copying into a buffer", gets, copied)


def mooncake(bench: Bench) -> Iterator[Row]:
    for size, block_bytes in BLOCK_SIZES.items():
        peer = Mooncake(bench.build, block_bytes, bench.total_bytes)
        rounds = [(bench.store("grpc", f"--block-size={block_bytes}"), peer.speeds()) for _ in range(bench.rounds)]
        for verb in VERBS:
            name, ours = f"gRPC {verb}, {size}", [report[f"{verb}_gb_per_s"] for report, _ in rounds]
            limits = [report[f"{verb}_limit_gb_per_s"] for report, _ in rounds]
            to_peer = against_best(f"{name} / Mooncake's best", ours, [speeds[verb] for _, speeds in rounds])
            to_socket = ratio(f"{name} / a bare socket", list(zip(ours, limits, strict=True)), "GB/s")
            is_peer_lower = to_peer.value / OF_MOONCAKE > to_socket.value / OF_SOCKET
            yield replace(to_peer, least=OF_MOONCAKE if is_peer_lower else None)
            yield replace(to_socket, least=None if is_peer_lower else OF_SOCKET)


def disk(bench: Bench) -> Iterator[Row]:
    fio = Fio(bench.scratch, bench.total_bytes)
    settings = fio.best_read_settings()
    rounds = [
        (fio.write_gb_per_s(), fio.read_speeds(settings), [bench.store("disk", f"--clients={n}") for n in DISK_CLIENTS])
        for _ in range(bench.rounds)
    ]
    if not all(ours[0]["tier_full"] for *_, ours in rounds):
        sys.exit("the disk tier was not full while it was written")
    for i, clients in enumerate(DISK_CLIENTS):
        gets = [ours[i]["get_gb_per_s"] for *_, ours in rounds]
        name = f"disk read, {clients_text(clients)} / fio's best"
        yield against_best(name, gets, [reads for _, reads, _ in rounds], least=0.95)
    yield ratio("disk write, tier full / fio", [(ours[0]["put_gb_per_s"], write) for write, _, ours in rounds], "GB/s")
    yield Row("write amplification", median(ours[0]["write_amplification"] for *_, ours in rounds), "x", "")


def lmcache(bench: Bench) -> Iterator[Row]:
    rounds = [
        (bench.store("disk"), lmcache_speeds(bench.build, bench.scratch, bench.total_bytes))
        for _ in range(bench.rounds)
    ]
    for verb in VERBS:
        ours = [report[f"{verb}_gb_per_s"] for report, _ in rounds]
        yield against_best(f"disk {verb} / LMCache's best", ours, [speeds[verb] for _, speeds in rounds])


def drives(bench: Bench) -> Iterator[Row]:
    """The drives are simulated, so one round is enough."""

    def run(count: int, clients: int, *variant: str) -> Any:
        arguments = bench.fresh_dir(), count, clients, DRIVE_MB_PER_S, *variant
        return json.loads(output_of(bench.build / "bench/drives_probe", *arguments))

    one = run(1, 1)
    variants: list[list[str]] = [[], ["full"]]
    for variant, clients in product(variants, (1, MANY_CLIENTS)):
        many = run(DRIVES, clients, *variant)
        for verb in "put", "get":
            name = f"{verb}, {', '.join([clients_text(clients), *variant])}: {DRIVES} drives / {DRIVES} x 1"
            pair = many[verb]["gb_per_s"], DRIVES * one[verb]["gb_per_s"]
            costs = ", ".join(f"{part} {ns / 1000:.1f}" for part, ns in many[verb]["ns_a_block"].items() if ns >= 50)
            yield ratio(name, [pair], "GB/s", f"µs for each 1 MiB block: {costs}", least=0.9)
    # A flush would measure only the slow drive's last segments.
    pair = run(DRIVES, MANY_CLIENTS, "slow")["put"]["before_flush_gb_per_s"], (DRIVES - 1) * one["put"]["gb_per_s"]
    yield ratio("put, full, one drive slow / the other drives", [pair], "GB/s")


def lookup(bench: Bench) -> Iterator[Row]:
    rounds = [bench.probe("lookup") for _ in range(bench.rounds)]
    yield ratio("lookup of 1M tokens / hashing", [(r["lookup_ms"], r["hashing_ms"]) for r in rounds], "ms")


def scale(bench: Bench) -> Iterator[Row]:
    def at(blocks: int) -> dict[str, Any]:
        directory = bench.fresh_dir()
        return {
            "DRAM": bench.probe("dram", blocks),
            "DRAM and disk": bench.probe("both", blocks, directory),
            "disk": bench.probe("restart", blocks, directory),
        }

    rounds = [(at(MANY_BLOCKS), at(FEW_BLOCKS)) for _ in range(bench.rounds)]

    def pairs(tiers: str, key: str) -> list[tuple[float, float]]:
        return [(many[tiers][key], few[tiers][key]) for many, few in rounds]

    for tiers in "disk", "DRAM", "DRAM and disk":
        sizes = pairs(tiers, "memory_bytes")
        each = median(many - few for many, few in sizes) / (MANY_BLOCKS - FEW_BLOCKS)
        detail = f"{median(many for many, _ in sizes) / MIB:.0f} MiB in all at {MANY_BLOCKS:,}"
        yield Row(f"RAM for one more block, {tiers}", each, " B", detail)
    costs = ("put", "DRAM"), ("put", "DRAM and disk"), ("lookup", "DRAM"), ("get", "DRAM"), ("get", "disk")
    for verb, tiers in costs:
        bound = {"most": FLAT} if tiers == "disk" else {}
        yield ratio(f"{verb}, {tiers}: 2M / 200k blocks", pairs(tiers, f"{verb}_ns"), "ns a block", "", **bound)
    yield ratio("restart: 2M / 200k blocks", pairs("disk", "open_ms"), "ms")


def latency(bench: Bench) -> Iterator[Row]:
    fio = Fio(bench.scratch, bench.total_bytes)
    ours, theirs = [], []
    for _ in range(bench.rounds):
        ours.append(bench.probe("latency", bench.fresh_dir()))
        theirs.append((fio.read_p99_ms(loaded=True), fio.read_p99_ms(loaded=False)))
    pairs = [(run["loaded_p99_ms"], run["idle_p99_ms"]) for run in ours]
    note = f"writing {median(run['write_gb_per_s'] for run in ours):.2f} GB/s"
    yield ratio("disk read p99: full write load / idle", pairs, "ms", note)
    yield ratio("the same for fio", theirs, "ms")


def idle(bench: Bench) -> Iterator[Row]:
    flags = ["--listen=127.0.0.1:0", "--dram=256MiB", "--disk=256MiB", f"--data-dir={bench.fresh_dir()}"]
    with running(bench.build / "helixkv", "serve", "--json", "--log-level=warning", *flags) as server:
        assert server.stdout
        bench.store("grpc", "--total=32MiB", "--server", json.loads(server.stdout.readline())["listen"])
        time.sleep(2)
        clock = ~server.pid << 3 | 2  # what clock_getcpuclockid gives: the time of all its threads
        before = time.clock_gettime(clock)
        time.sleep(IDLE_S)
        used_s = time.clock_gettime(clock) - before
    detail = f"{used_s * 1000:.2f} ms in {IDLE_S} s, after some traffic"
    yield Row("an idle server's use of one core", 100 * used_s / IDLE_S, " %", detail)


PARTS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    part.__name__: part for part in (local, grpc, mooncake, disk, lmcache, drives, lookup, scale, latency, idle)
}


def parse_arguments() -> argparse.Namespace:
    build = Path(__file__).resolve().parent.parent / "build"
    parser = argparse.ArgumentParser(prog="./run bench --store", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--total-mib", type=int, default=2048, help="the working set (default: 2048)")
    parser.add_argument("--data-dir", type=Path, help="a directory on the drive to measure (default: the build's)")
    parser.add_argument("--build-dir", type=Path, default=build)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.total_mib < 16:
        parser.error("give at least 1 round and 16 MiB")
    if arguments.data_dir and not arguments.data_dir.is_dir():
        parser.error(f"--data-dir {arguments.data_dir} is not a directory")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    for name in [name for name in os.environ if name.startswith("HELIXKV_")]:
        del os.environ[name]
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: sys.exit("interrupted"))
    rows = []
    for part in arguments.only:
        print(f"measuring {part}", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.data_dir or arguments.build_dir) as scratch:
            bench = Bench(arguments.build_dir.resolve(), Path(scratch), arguments.total_mib * MIB, arguments.rounds)
            for row in PARTS[part](bench):
                rows.append({"part": part, **asdict(row), "met": row.met})
                print(row, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    if arguments.json:
        print(json.dumps({"rows": rows}))


if __name__ == "__main__":
    main()
