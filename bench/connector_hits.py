"""The time of a hit through PrefixCache or SGLang's back end, beside a bare get of the same bytes.

    PYTHONPATH=python build/interop/transformers/bin/python bench/connector_hits.py transformers
    PYTHONPATH=python build/interop/sglang/bin/python bench/connector_hits.py sglang

All is in DRAM, and each figure is a median. The models have SmolLM2-135M's sizes in bf16, and random weights.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import helixkv as hx
import numpy as np
import torch

LAYERS, KV_HEADS, HEAD_DIM, PAGE_TOKENS = 30, 3, 64, 64
CONTEXTS = (256, 8192)

# Its name, its tokens, the hit, which gives the tokens that it found, and the same blocks for a bare get.
Case = tuple[str, int, Callable[[], int], hx.Chain]


def median_ms(call: Callable[[], object]) -> float:
    seconds = []
    for _ in range(9):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:]) * 1e3


def transformers_cases(client: hx.Client) -> Iterator[Case]:
    from helixkv.transformers import PrefixCache
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"num_hidden_layers": LAYERS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM, "vocab_size": 49152}
    sizes |= {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "tie_word_embeddings": True}
    states = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}

    def hit(prefixes: Any, tokens: int) -> int:
        return int(prefixes.restore(torch.arange(tokens + 1)).get_seq_length())

    for family, own in (("llama", {}), ("gemma3_text", {"sliding_window": 512}), ("qwen3_5_text", states)):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **own), dtype="bfloat16")
        prefixes = PrefixCache(client, model.eval())
        name = client.find_namespace(family, prefixes.spec).name
        for tokens in CONTEXTS:
            chain = hx.Chain(name, range(tokens))
            client.put(chain, np.zeros(hx.Layout(prefixes.spec, tokens).size_bytes, np.uint8))
            yield family, tokens, partial(hit, prefixes, tokens), chain


def sglang_cases(client: hx.Client) -> Iterator[Case]:
    from helixkv.sglang import HelixKVStorage
    from sglang.srt.mem_cache import device_pool_info as info
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
    from sglang.srt.runtime_context import get_context

    kv = tuple(torch.zeros(PAGE_TOKENS, KV_HEADS, HEAD_DIM, dtype=torch.bfloat16) for _ in range(LAYERS))
    places = torch.tensor([each.data_ptr() for each in kv], dtype=torch.uint64)
    buffers = info.KVBuffers(k=kv, v=kv, k_data_ptrs=places, v_data_ptrs=places, layout=info.KVBufferLayout.NHD)
    shape = {"page_size": PAGE_TOKENS, "head_num": KV_HEADS, "head_dim": HEAD_DIM, "v_head_dim": HEAD_DIM}
    device = info.MHABufferInfo(buffers=buffers, dtype=torch.bfloat16, device=torch.device("cpu"), **shape)
    sizes = {"host_to_device_ratio": 1, "host_size": 0, "page_size": PAGE_TOKENS, "pin_memory": False}
    sizes |= {"device_capacity_tokens": max(CONTEXTS), "start_layer": 0, "end_layer": LAYERS}
    extra = {"helixkv": {"server": client.address, "model_id": "bench", "timeout": 60}}
    config = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, True, "bench", extra_config=extra)

    def hit(backend: Any, keys: list[str], slots: Any) -> int:
        return int(sum(backend.batch_get_v1(keys[: backend.batch_exists(keys)], slots))) * PAGE_TOKENS

    page_bytes = 2 * LAYERS * PAGE_TOKENS * KV_HEADS * HEAD_DIM * 2
    client.create_namespace("bare", hx.Spec(opaque_block_bytes=page_bytes))
    for layout in ("page_first", "layer_first"):
        with get_context().override_server_args(model_path="bench"):
            backend = HelixKVStorage(config)
            backend.register_mem_pool_host(MHATokenToKVPoolHost(device, layout=layout, **sizes))
        for tokens in CONTEXTS:
            keys, slots = [f"{page:064x}" for page in range(tokens // PAGE_TOKENS)], torch.arange(tokens)
            backend.batch_set_v1(keys, slots)
            chain = hx.Chain("bare", keys=[key.encode() for key in keys])
            client.put(chain, np.zeros(len(keys) * page_bytes, np.uint8))
            yield layout, tokens, partial(hit, backend, keys, slots), chain


def measure(client: hx.Client, name: str, tokens: int, hit: Callable[[], int], chain: hx.Chain) -> None:
    if hit() != tokens:
        raise SystemExit(f"{name} missed some of {tokens} tokens")
    out = client.empty(client.get(chain).data.size)
    bare_ms = median_ms(lambda: client.get(chain, out))
    print(f"{name:14}{tokens:6} tokens {out.size / 1e6:6.1f} MB: hit {median_ms(hit):6.1f} ms, get {bare_ms:5.1f} ms")


def main() -> None:
    engines = {"transformers": transformers_cases, "sglang": sglang_cases}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=engines)
    parser.add_argument("--build-dir", type=Path, default=Path(__file__).parents[1] / "build")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        flags = ["--json", "--listen=127.0.0.1:0", "--dram=1GiB", "--disk=0", f"--data-dir={directory}/data"]
        with subprocess.Popen([arguments.build_dir / "helixkv", "serve", *flags], stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout
                with hx.Client(json.loads(server.stdout.readline())["listen"]) as client:
                    for case in engines[arguments.engine](client):
                        measure(client, *case)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
