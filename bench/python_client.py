"""Measures the Python client beside the C client, one copy and Mooncake's Python client: `./run bench --python`.

All move contexts of 64 blocks, to and from DRAM. A get goes into a wiped buffer, and is checked outside the timing.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import helixkv
import numpy as np
from store import against_best, ratio
from store_peers import MIB, VERBS, Mooncake, output_of, running

BUILD = Path(__file__).resolve().parent.parent / "build"
BLOCKS = 64
SPEC = helixkv.Spec(layers=32, kv_heads=8, head_dim=64, dtype="fp16")  # 1 MiB a block


def seconds_of(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def python_speeds(address: str, contexts: int, path: str) -> dict[str, float]:
    with helixkv.Client(address, local=path != "grpc") as client:
        client.create_namespace("python", SPEC)
        noise = np.random.default_rng(1).integers(1 << 62, size=BLOCKS * MIB // 8)
        chains = [helixkv.Chain("python", np.arange(16 * BLOCKS) + number) for number in range(contexts)]
        memory = client.empty(noise.shape, noise.dtype) if path == "shared" else np.empty_like(noise)
        client.get(chains[0], memory)  # connects, and registers the memory
        seconds = dict.fromkeys(VERBS, 0.0)
        for number, chain in enumerate(chains):
            np.add(noise, number, out=memory)
            seconds["put"] += seconds_of(client.put, chain, memory)
        for number, chain in enumerate(chains):
            memory[:] = 0
            seconds["get"] += seconds_of(client.get, chain, memory)
            memory -= number
            if not np.array_equal(memory, noise):
                sys.exit("a get returned wrong bytes")
        client.delete_namespace("python")
    return {verb: contexts * BLOCKS * MIB / seconds[verb] / 1e9 for verb in VERBS}


def c_report(address: str, contexts: int, path: str) -> Any:
    case = [f"--path={path}", "--block-size=1MiB", f"--total={contexts * BLOCKS}MiB", "--clients=1"]
    return json.loads(output_of(BUILD / "helixkv", "bench", "store", "--json", "--server", address, *case))


def compare(
    name: str, ours: list[dict[str, float]], reports: list[Any], figure: str = "", least: float | None = None
) -> None:
    for verb in VERBS:
        pairs = [(own[verb], report[f"{verb}{figure}_gb_per_s"]) for own, report in zip(ours, reports, strict=True)]
        print(
            ratio(f"{verb}, {name}", pairs, "GB/s", "", **({"least": least} if least and verb == "get" else {})),
            flush=True,
        )


def same_host(address: str, contexts: int, rounds: int) -> None:
    on = address, contexts
    turns = [(c_report(*on, "local"), python_speeds(*on, "shared"), python_speeds(*on, "ring")) for _ in range(rounds)]
    c, shared, ring = map(list, zip(*turns, strict=True))
    compare("client.empty / C", shared, c, least=0.9)
    compare("other memory / memcpy", ring, c, "_limit", least=0.9)
    compare("other memory / C's shared buffer", ring, c, least=0.9)


def grpc(address: str, contexts: int, rounds: int) -> None:
    on, peer = (address, contexts), Mooncake(BUILD, MIB, contexts * BLOCKS * MIB)
    turns = [(c_report(*on, "grpc"), python_speeds(*on, "grpc"), peer.speeds()) for _ in range(rounds)]
    c, ours, theirs = map(list, zip(*turns, strict=True))
    compare("gRPC / C", ours, c)
    for verb in VERBS:
        speeds = [own[verb] for own in ours]
        print(against_best(f"{verb}, gRPC / Mooncake's best", speeds, [each[verb] for each in theirs], least=1))


def main() -> None:
    parts = {part.__name__: part for part in (same_host, grpc)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="the parts to run")
    parser.add_argument("--server", help="one on this host, such as a pool's member (default: a lone one of its own)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--contexts", type=int, default=16)
    options = parser.parse_args()
    flags = ["--listen=127.0.0.1:0", f"--dram={(options.contexts + 2) * BLOCKS}MiB", "--disk=0", "--log-level=warning"]
    with ExitStack() as servers:
        if not options.server:
            server = servers.enter_context(running(BUILD / "helixkv", "serve", "--json", *flags))
            assert server.stdout
            options.server = json.loads(server.stdout.readline())["listen"]
        for part in options.only:
            parts[part](options.server, options.contexts, options.rounds)


if __name__ == "__main__":
    main()
