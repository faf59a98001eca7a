"""Measures a hit through helixkv beside its peers, under one vLLM on the CPU: `./run bench --vllm`.

The model is random, with the KV of Llama 3.2 1B and next to no weights. A hit is a prompt of 4,096 cached tokens and
one more, timed at vLLM's front end. Each is paired with a hit in the prefix cache of an engine that has no connector,
which is the floor, and must give the same token and log-probability.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from helixkv import Chain, Client, Spec
from store_peers import MIB, running

ROOT = Path(__file__).resolve().parent.parent
LAYERS, HEADS, HEAD_DIM, WIDTH, VOCABULARY = 16, 8, 64, 64, 256
TOKENS, PROMPTS = 4096, 3
HIT_BYTES = TOKENS * LAYERS * HEADS * HEAD_DIM * 2 * 2
SETTLE_S = 0.5  # for saves to end, which a peer does not report
Transfer = dict[str, Any]
# What to do before each pass over the prompts, by the place that their KV should then come from.
Places = dict[str, Callable[[], object]]

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # or the CPU back end gives the worker a third process
    "TORCH_COMPILE_DISABLE": "1",
}
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("LMCACHE_LOG_LEVEL", "ERROR")


def write_model(directory: Path) -> Path:
    from transformers import LlamaConfig, LlamaForCausalLM, set_seed

    set_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": VOCABULARY, "head_dim": HEAD_DIM}
    sizes |= {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "max_position_embeddings": 2 * TOKENS}
    LlamaForCausalLM(LlamaConfig(**sizes, initializer_range=0.1)).save_pretrained(directory)
    return directory


@contextlib.contextmanager
def engine(model: Path, transfer: Transfer | None) -> Iterator[Any]:
    """As on one GPU, a process of its own has the scheduler and the worker."""
    from vllm import EngineArgs, LLMEngine
    from vllm.config import KVTransferConfig

    arguments = EngineArgs(
        str(model),
        dtype="bfloat16",
        kv_transfer_config=transfer and KVTransferConfig(kv_role="kv_both", **transfer),
        kv_cache_memory_bytes=(PROMPTS + 1) * HIT_BYTES,
        max_model_len=TOKENS + 128,
        max_num_seqs=8,
        enforce_eager=True,
        skip_tokenizer_init=True,
        disable_log_stats=True,
    )
    llm = LLMEngine.from_engine_args(arguments, enable_multiprocessing=True)
    try:
        yield llm
    finally:
        llm.engine_core.shutdown()


def generate(llm: Any, prompts: Any, tokens: int) -> tuple[float, list[Any]]:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, logprobs=0)
    inputs = [{"type": "token", "prompt_token_ids": prompt.tolist()} for prompt in prompts]
    start, outputs = time.perf_counter(), []
    for each in inputs:
        llm.add_request(uuid.uuid4().hex, each, sampling)
    while llm.has_unfinished_requests():
        outputs += [output for output in llm.step() if output.finished]
    return time.perf_counter() - start, outputs


def empty_prefix_cache(llm: Any) -> None:
    for _ in range(600):
        if llm.reset_prefix_cache():
            return
        time.sleep(0.1)
    sys.exit("vLLM's prefix cache cannot be emptied, as a connector still holds blocks")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def drop_page_cache(directory: Path) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read_from_drives() -> int:
    return 1024 * int(dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())["pgpgin"])


def offloading(spec: str, pool_bytes: int, *tiers: dict[str, Any]) -> Transfer:
    extra = {"spec_name": spec, "spec_module_path": "support.host_offload", "cpu_bytes_to_use": pool_bytes}
    return {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra | {"secondary_tiers": [*tiers]}}


def tiering(tier: dict[str, Any]) -> Transfer:
    """The CPU pool has room for one prompt, so the prompts, taken in turn, must come from the tier."""
    return offloading("Tiering", HIT_BYTES * 9 // 8, tier)


def touch_dram(address: str, mib: int) -> None:
    """A new server's memory has yet to be faulted in, unlike a running one's or vLLM's CPU pool."""
    with Client(address) as client:
        chain = Chain(
            client.create_namespace("filler", Spec(opaque_block_bytes=MIB)).name,
            keys=[b"%d" % key for key in range(mib)],
        )
        client.put(chain, np.zeros(mib * MIB, np.uint8), durable=True)
        client.delete(chain)


@contextlib.contextmanager
def helixkv(directory: Path, as_tier: bool = False) -> Iterator[tuple[Transfer, Places]]:
    address, budget = f"127.0.0.1:{free_port()}", (PROMPTS + 2) * HIT_BYTES // MIB
    flags = [f"--listen={address}", f"--dram={budget}MiB", f"--disk={4 * budget}MiB", f"--data-dir={directory}"]
    with contextlib.ExitStack() as stack:

        def restart() -> None:
            stack.close()
            drop_page_cache(directory)
            server = stack.enter_context(
                running(ROOT / "build/helixkv", "serve", "--json", "--log-level=error", *flags)
            )
            assert server.stdout
            server.stdout.readline()
            stack.callback(server.wait)
            stack.callback(server.terminate)
            touch_dram(address, budget)

        restart()
        connector = {"kv_connector": "HelixKVConnector", "kv_connector_module_path": "helixkv.vllm"}
        transfer: Transfer = connector | {"kv_load_failure_policy": "recompute"}
        transfer["kv_connector_extra_config"] = {"server": address}
        tier = {"type": "HelixKVTier", "module_path": "helixkv.vllm.tier", "server": address}
        yield tiering(tier) if as_tier else transfer, {"DRAM": lambda: None, "disk": restart}


@contextlib.contextmanager
def vllm_cpu(_: Path) -> Iterator[tuple[Transfer, Places]]:
    yield offloading("Offloading", (PROMPTS + 1) * HIT_BYTES), {"DRAM": lambda: None}


@contextlib.contextmanager
def vllm_files(directory: Path) -> Iterator[tuple[Transfer, Places]]:
    yield tiering({"type": "fs", "root_dir": str(directory)}), {"disk": lambda: drop_page_cache(directory)}


@contextlib.contextmanager
def lmcache(directory: Path, on_disk: bool = False) -> Iterator[tuple[Transfer, Places]]:
    """Its server and the connector for it, which is the one that has a path for the CPU."""
    port, files = free_port(), {"type": "fs_native", "base_path": str(directory), "use_odirect": True}
    flags = ["--host=127.0.0.1", f"--port={port}", "--l1-size-gb=1", "--eviction-policy=LRU", "--disable-observability"]
    flags += ["--supported-transfer-mode=auto"]
    flags += ["--l2-store-policy=skip_l1", f"--l2-adapter={json.dumps(files)}"] * on_disk
    with subprocess.Popen([sys.executable, "-m", "lmcache.v1.multiprocess.server", *flags]) as server:
        try:
            connector = {"kv_connector": "LMCacheMPConnector"}
            connector["kv_connector_module_path"] = "lmcache.integration.vllm.lmcache_mp_connector"
            extra = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
            places: Places = {"disk": lambda: drop_page_cache(directory)} if on_disk else {"DRAM": lambda: None}
            yield {**connector, "kv_connector_extra_config": extra}, places
        finally:
            server.terminate()


STORES: dict[str, Callable[[Path], contextlib.AbstractContextManager[tuple[Transfer, Places]]]] = {
    "helixkv": helixkv,
    "helixkv-tier": lambda directory: helixkv(directory, as_tier=True),
    "vllm-cpu": vllm_cpu,
    "vllm-files": vllm_files,
    "lmcache": lmcache,
    "lmcache-files": lambda directory: lmcache(directory, on_disk=True),
}


def answer(output: Any) -> object:
    return {token: each.logprob for token, each in output.outputs[0].logprobs[0].items()}


def time_hit(llm: Any, plain: Any, prompt: Any) -> tuple[float, float, int]:
    """The seconds through the store and at the floor, and the bytes that the first read from drives."""
    empty_prefix_cache(llm)
    for each in (llm, plain):  # so that what follows a reset is not timed, and both engines have just run
        generate(each, [prompt[-2:]], 1)
    time.sleep(0.05)
    before = bytes_read_from_drives()
    seconds, [loaded] = generate(llm, [prompt], 1)
    read = bytes_read_from_drives() - before
    time.sleep(0.05)
    floor_seconds, [kept] = generate(plain, [prompt], 1)
    if (loaded.num_cached_tokens, kept.num_cached_tokens) != (TOKENS, TOKENS):
        sys.exit(f"the hits were {loaded.num_cached_tokens} and {kept.num_cached_tokens} tokens, not {TOKENS}")
    if answer(loaded) != answer(kept):
        sys.exit(f"a hit gave {answer(loaded)}, and vLLM's own cache gave {answer(kept)}")
    return seconds, floor_seconds, read


@contextlib.contextmanager
def hits(name: str, model: Path, plain: Any, directory: Path, rounds: int) -> Iterator[Callable[[], None]]:
    """Starts and fills a store and its engine, and gives what measures them."""
    prompts = np.random.default_rng(0).integers(VOCABULARY, size=(PROMPTS, TOKENS + 1))
    warm_up = np.random.default_rng(1).integers(VOCABULARY, size=(1, 257))

    def measure() -> None:
        for place, prepare in places.items():
            samples = []
            for _ in range(rounds):
                prepare()
                for _ in range(2):  # so that connecting to a restarted server is not timed
                    generate(llm, warm_up, 1)
                    empty_prefix_cache(llm)
                samples += [time_hit(llm, plain, prompt) for prompt in prompts]
            seconds, floors, reads = zip(*samples, strict=True)
            if place == "disk" and median(reads) < 0.9 * HIT_BYTES:
                sys.exit(f"{name} read only {median(reads) / MIB:.0f} MiB from drives, so some came from memory")
            added = sorted(1000 * (each - floor) for each, floor in zip(seconds, floors, strict=True))
            print(
                f"{name} from {place}: {1000 * median(seconds):.0f} ms, floor {1000 * median(floors):.0f} ms, adds "
                f"{median(added):.1f} ms ({added[0]:.0f} to {added[-1]:.0f}), drives {median(reads) / MIB:.0f} MiB",
                flush=True,
            )

    with STORES[name](directory) as (transfer, places), engine(model, transfer) as llm:
        for prompt in prompts:
            generate(llm, [prompt], 1)
            generate(plain, [prompt], 1)
            time.sleep(SETTLE_S)
        yield measure


@contextlib.contextmanager
def misses(name: str, model: Path, plain: Any, directory: Path, rounds: int) -> Iterator[Callable[[], None]]:
    """Two engines take turns at the same new prompts, and the one with the store saves them all."""
    random = np.random.default_rng(2)

    def turn(llms: list[Any]) -> dict[Any, float]:
        prompts, seconds = random.integers(VOCABULARY, size=(8, 1024)), {}
        for llm in llms:
            seconds[llm] = generate(llm, prompts, 16)[0]
            time.sleep(SETTLE_S)
        return seconds

    def measure() -> None:
        turns = [turn([plain, saving] if number % 2 else [saving, plain]) for number in range(4 * rounds)]
        costs = sorted(100 * (1 - each[plain] / each[saving]) for each in turns)
        rates = [8 * (1024 + 16) / median(each[llm] for each in turns) for llm in (plain, saving)]
        print(
            f"{name} with no hits: {rates[1]:.0f} tokens/s, and {rates[0]:.0f} without it: it costs "
            f"{median(costs):.1f}% ({costs[0]:.1f} to {costs[-1]:.1f})",
            flush=True,
        )

    with STORES[name](directory) as (transfer, _), engine(model, transfer) as saving:
        turn([plain, saving])
        yield measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hits", nargs="*", choices=STORES, default=list(STORES), help="stores to time hits in")
    parser.add_argument("--misses", nargs="*", choices=STORES, default=["helixkv"], help="and to time with no hits")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", default=ROOT / "build", help="on the drive to measure")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=options.dir) as top,
        engine(model := write_model(Path(top, "model")), None) as plain,
    ):
        for kind, name in [*((hits, each) for each in options.hits), *((misses, each) for each in options.misses)]:
            if name.startswith("lmcache") and not importlib.util.find_spec("lmcache"):
                print(f"{name}: LMCache is not installed")
                continue
            with (
                tempfile.TemporaryDirectory(dir=top) as own,
                kind(name, model, plain, Path(own), options.rounds) as measure,
            ):
                measure()


if __name__ == "__main__":
    main()
