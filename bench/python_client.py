"""Measures the Python client's gets beside the C client's, on one server: `./run bench --python`.

Both fetch contexts of 64 blocks from a working set in DRAM, into a wiped buffer, and check it outside the timing.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from statistics import median

import helixkv
import numpy as np
from store_peers import MIB, output_of, running

HELIXKV = Path(__file__).resolve().parent.parent / "build/helixkv"
BLOCKS = 64
SPEC = helixkv.Spec(layers=32, kv_heads=8, head_dim=64, dtype="fp16")  # 1 MiB a block


def python_gb_per_s(address: str, contexts: int, path: str) -> float:
    with helixkv.Client(address, local=path != "grpc") as client:
        client.create_namespace("python", SPEC)
        noise = np.random.default_rng(1).integers(1 << 62, size=BLOCKS * MIB // 8)
        chains = [helixkv.Chain("python", np.arange(16 * BLOCKS) + number) for number in range(contexts)]
        for number, chain in enumerate(chains):
            client.put(chain, noise + number)
        out = client.empty(noise.shape, noise.dtype) if path == "shared" else np.empty_like(noise)
        client.get(chains[0], out)
        seconds = 0.0
        for number, chain in enumerate(chains):
            out[:] = 0
            start = time.perf_counter()
            client.get(chain, out)
            seconds += time.perf_counter() - start
            if not np.array_equal(out, noise + number):
                sys.exit("a get returned wrong bytes")
        client.delete_namespace("python")
    return contexts * BLOCKS * MIB / seconds / 1e9


def c_gb_per_s(address: str, contexts: int, path: str) -> float:
    case = [f"--path={path}", "--block-size=1MiB", f"--total={contexts * BLOCKS}MiB", "--clients=1"]
    return float(json.loads(output_of(HELIXKV, "bench", "store", "--json", "--server", address, *case))["get_gb_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--contexts", type=int, default=16)
    options = parser.parse_args()
    flags = ["--listen=127.0.0.1:0", f"--dram={(options.contexts + 2) * BLOCKS}MiB", "--disk=0", "--log-level=warning"]
    cases = [("into client.empty", "shared", "local"), ("into other memory", "ring", "local")]
    with running(HELIXKV, "serve", "--json", *flags) as server:
        assert server.stdout
        on = str(json.loads(server.stdout.readline())["listen"]), int(options.contexts)
        for name, ours, theirs in [*cases, ("over gRPC", "grpc", "grpc")]:
            pairs = [(python_gb_per_s(*on, ours), c_gb_per_s(*on, theirs)) for _ in range(options.rounds)]
            ratios = [python / c for python, c in pairs]
            speeds = f"{median(p for p, _ in pairs):.2f} GB/s, and C's {theirs} get {median(c for _, c in pairs):.2f}"
            print(f"{name:20}{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}): {speeds}", flush=True)


if __name__ == "__main__":
    main()
