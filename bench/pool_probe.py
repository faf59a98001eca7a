"""Times the Python client's puts, lookups and gets for bench/pool_network.py, and prints the seconds of each.

    pool_probe.py ADDRESS tokens|opaque CONTEXT_MIB SEED

A first context, which is not timed, opens the connections. A get that is not whole and exact is a failure.
"""

import json
import os
import sys
import time

import helixkv

MIB, OPAQUE_BYTES, LOOKUPS = 1 << 20, 64 << 10, 5


def chain_of(kind: str, number: int, mib: int) -> helixkv.Chain:
    if kind == "opaque":
        return helixkv.Chain(kind, keys=[b"%d %d" % (number, block) for block in range(mib * MIB // OPAQUE_BYTES)])
    return helixkv.Chain(kind, [number] * 16 * mib)


def move(client: helixkv.Client, chain: helixkv.Chain, data: bytes) -> dict[str, float]:
    out = bytearray(b"?") * len(data)
    start = time.perf_counter()
    client.put(chain, data)
    seconds = {"put": time.perf_counter() - start, "lookup": float("inf")}
    time.sleep(0.3)  # for the writes to disk
    for _ in range(LOOKUPS):
        start = time.perf_counter()
        client.lookup(chain)
        seconds["lookup"] = min(seconds["lookup"], time.perf_counter() - start)
    start = time.perf_counter()
    client.get(chain, out)
    seconds["get"] = time.perf_counter() - start
    if out != data:
        sys.exit("wrong bytes")
    return seconds


def main() -> None:
    address, kind, mib, seed = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    opaque = helixkv.Spec(opaque_block_bytes=OPAQUE_BYTES)
    spec = opaque if kind == "opaque" else helixkv.Spec(layers=32, kv_heads=8, head_dim=64, dtype="fp16")  # 1 MiB
    data = os.urandom(mib * MIB)
    with helixkv.Client(address, local=False, timeout=120) as client:
        client.create_namespace(kind, spec)
        warming_mib = min(mib, 64)
        move(client, chain_of(kind, seed, warming_mib), data[: warming_mib * MIB])
        print(json.dumps(move(client, chain_of(kind, seed + 1, mib), data)))
        client.delete_namespace(kind)


if __name__ == "__main__":
    main()
