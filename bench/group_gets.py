"""Gets with layer groups beside gets of as many bytes without, through Python, libhelixkv and the command.

    PYTHONPATH=python build/venv/bin/python bench/group_gets.py [--build-dir build]

All is in DRAM. The two kinds of get alternate, and each figure is a median.
"""

import argparse
import contextlib
import ctypes
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import helixkv as hx
import numpy as np

Get = Callable[[], object]
HEADS: dict[str, Any] = {"layers": 12, "kv_heads": 8, "head_dim": 64, "dtype": "bf16"}
PLAIN = hx.Spec(**HEADS)
SLIDING = hx.Spec(groups=[hx.Group("full", **HEADS), hx.Group("window", **HEADS, window_tokens=128)])
RECURRENT = hx.Spec(
    groups=[hx.Group("full", **HEADS), hx.Group("state", layers=30, kv_heads=32, head_dim=16384, dtype="fp32")]
)
CASES = [("window", SLIDING, 16), ("window", SLIDING, 16384), ("state", RECURRENT, 8192)]
SECONDS = 1.5


def struct_of(*fields: tuple[Any, Any]) -> Any:
    """A struct of include/helixkv/client.h, up to the last field that is needed."""
    members = [(c_size_t, 0), *fields]
    kind = type("Struct", (ctypes.Structure,), {"_fields_": [(f"f{i}", each) for i, (each, _) in enumerate(members)]})
    return kind(ctypes.sizeof(kind), *(value for _, value in fields))


class Interfaces:
    def __init__(self, build_dir: Path, address: str, directory: Path) -> None:
        self.build_dir, self.address, self.directory = build_dir, address, directory
        self.library = ctypes.CDLL(str(build_dir / "libhelixkv.so"))
        self.open = contextlib.ExitStack()

    def python(self, name: str, tokens: int, size: int, local: bool, shared: bool = True) -> Get:
        client = self.open.enter_context(hx.Client(self.address, local=local))
        out, chain = client.empty(size) if shared else np.ones(size, np.uint8), hx.Chain(name, np.arange(tokens))
        return lambda: client.get(chain, out).groups

    def c(self, name: str, tokens: int, size: int, local: bool, connections: int = 1) -> Get:
        library, client, buffer = self.library, c_void_p(), c_void_p()
        options = struct_of((c_uint32, 0), (c_uint32, 0), (c_bool, not local))
        assert not library.hx_client_connect(self.address.encode(), ctypes.byref(options), ctypes.byref(client))
        self.open.callback(library.hx_client_close, client)
        assert not library.hx_client_buffer_create(client, c_uint64(size), ctypes.byref(buffer))
        self.open.callback(library.hx_client_buffer_free, buffer)
        ids = (c_uint32 * tokens)(*range(tokens))
        chain = struct_of((c_char_p, name.encode()), (ctypes.POINTER(c_uint32), ids), (c_size_t, tokens))
        # From `source` to `write_id`, and then `durable` and `by_layer`.
        unset = [(c_uint64, 0)] * 7 + [(c_bool, False)] * 2
        transfer = struct_of((c_void_p, buffer), (c_uint64, 0), (c_uint64, size), *unset, (c_uint32, connections))
        result = struct_of((c_uint64, 0))

        def get() -> None:
            assert not library.hx_client_get_into(client, *map(ctypes.byref, (chain, transfer, result)))
            assert result.f1 == tokens

        return get

    def command(self, name: str, tokens: int, size: int, flags: list[str]) -> Get:
        path = self.directory / f"{name}.json"
        path.write_text(json.dumps(list(range(tokens))))
        chain = [f"--server={self.address}", f"--namespace={name}", f"--tokens={path}"]
        command = [str(self.build_dir / "helixkv"), "get", *chain, "--out=/dev/null", *flags]
        return lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def ways(self) -> Iterator[tuple[str, Callable[..., Get], dict[str, Any]]]:
        yield "Python, shared array", self.python, {"local": True}
        yield "Python, ring", self.python, {"local": True, "shared": False}
        yield "Python, gRPC", self.python, {"local": False}
        yield "C, shared buffer", self.c, {"local": True}
        yield "C, gRPC", self.c, {"local": False}
        yield "C, gRPC, 4 connections", self.c, {"local": False, "connections": 4}
        yield "command, ring", self.command, {"flags": []}
        yield "command, gRPC", self.command, {"flags": ["--grpc-only"]}


def median_ms(gets: list[Get]) -> list[float]:
    times: list[list[float]] = [[] for _ in gets]
    end = time.monotonic() + SECONDS
    while time.monotonic() < end or len(times[0]) < 4:
        for get, own in zip(gets, times, strict=True):
            start = time.perf_counter()
            get()
            own.append(time.perf_counter() - start)
    return [1000 * statistics.median(own[1:]) for own in times]


def measure(interfaces: Interfaces, label: str, spec: hx.Spec, tokens: int) -> None:
    size = hx.Layout(spec, tokens).size_bytes
    lengths = {"grouped": tokens, "plain": size // hx.Layout(PLAIN, 16).size_bytes * 16}
    with hx.Client(interfaces.address) as client:
        for (name, length), each in zip(lengths.items(), (spec, PLAIN), strict=True):
            client.create_namespace(name, each)
            assert client.put(hx.Chain(name, np.arange(length)), np.ones(size, np.uint8)).tokens == length
        print(f"\n{label}, {tokens} tokens, {size / 2**20:.2f} MiB: ms with groups, ms without, ratio of speeds")
        for way, make, settings in interfaces.ways():
            with interfaces.open:
                grouped, plain = median_ms([make(name, length, size, **settings) for name, length in lengths.items()])
            print(f"{way:24}{grouped:9.2f}{plain:9.2f}{plain / grouped:7.2f}", flush=True)
        for name in lengths:
            client.delete_namespace(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-dir", type=Path, default=Path(__file__).parents[1] / "build")
    build_dir = parser.parse_args().build_dir.resolve()
    with tempfile.TemporaryDirectory() as directory:
        flags = ["--json", "--listen=127.0.0.1:0", "--dram=1GiB", "--disk=0", f"--data-dir={directory}/data"]
        with subprocess.Popen([build_dir / "helixkv", "serve", *flags], stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout
                interfaces = Interfaces(build_dir, json.loads(server.stdout.readline())["listen"], Path(directory))
                for case in CASES:
                    measure(interfaces, *case)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
