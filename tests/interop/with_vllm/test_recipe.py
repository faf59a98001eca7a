"""docs/guides/vllm.md's recipes in vLLM's API server, whose front end, scheduler and workers are each a process."""

import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
from helixkv import Chain, Client, model_spec
from processes import PATIENCE_S
from reference import continuation
from support.binary import wait_until
from support.etcd import free_port
from whole_engine import Engine

ROOT = Path(__file__).parents[3]


def from_guide(pattern):
    return re.search(pattern, (ROOT / "docs/guides/vllm.md").read_text(), re.S)[1]


def guide_config(server):
    transfer = json.loads(from_guide("--kv-transfer-config '(.*?)'"))
    transfer["kv_connector_extra_config"] |= {"server": server, "timeout": 60}
    return transfer


@pytest.fixture
def recipe(monkeypatch):
    """The functions of the guide's program."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(from_guide("```python\n(import json.*?)```"), functions := {})
    return SimpleNamespace(**functions)


@pytest.fixture
def vllm_serve():
    """Starts a server for each transfer config, and gives their URLs."""
    processes = []

    def start(model, *transfers, ranks=1):
        command = [Path(sys.executable).with_name("vllm"), "serve", model, f"--tensor-parallel-size={ranks}"]
        command += ["--dtype=float32", "--block-size=32", "--max-model-len=1024", "--enforce-eager", "--host=127.0.0.1"]
        command += ["--kv-cache-memory-bytes=16M", "--gpu-memory-utilization=0.05", "--enable-prompt-tokens-details"]
        env = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "PYTHONPATH": str(ROOT / "python")}
        ports, deadline = [free_port() for _ in transfers], time.monotonic() + PATIENCE_S
        for port, transfer in zip(ports, transfers, strict=True):
            own = [f"--port={port}", "--kv-transfer-config", json.dumps(transfer)]
            processes.append(subprocess.Popen([*command, *own], env=env, process_group=0))
        for port in ports:
            while not is_listening(port):
                assert all(each.poll() is None for each in processes) and time.monotonic() < deadline, "no vLLM"
                time.sleep(0.5)
        return [f"http://127.0.0.1:{port}" for port in ports]

    yield start
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def metric(url, name, label=""):
    with urllib.request.urlopen(f"{url}/metrics") as response:
        lines = response.read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:helixkv_{name}{{") and label in line)


def test_two_ranks_continue_one_and_one_continues_two(helixkv, spawn, tiny_models, vllm_serve, recipe):
    server, model, reference = helixkv.serve(), tiny_models["qwen3"], continuation("qwen3", 600)
    single, tokens = spawn(Engine, model, guide_config(server.address), max_model_len=1024), len(reference.token_ids)
    single.generate(reference.prompt_ids[:330], tokens=1)

    (url,) = vllm_serve(model, guide_config(server.address), ranks=2)
    request = {"prompt": reference.prompt_ids, "max_tokens": tokens, "temperature": 0}
    body = recipe.post(url, request | {"ignore_eos": True, "return_token_ids": True})
    assert body["choices"][0]["token_ids"] == reference.token_ids
    assert body["usage"]["prompt_tokens_details"]["cached_tokens"] == 320
    with Client(server.address) as client:
        space = client.create_namespace("plain", model_spec(model, "fp32"))
        wait_until(lambda: client.lookup(Chain(space.name, reference.prompt_ids)).tokens >= 576)
    wait_until(lambda: metric(url, "load_bytes_total") == 320 // 16 * space.block_bytes)
    assert (metric(url, "asked_tokens_total"), metric(url, "hit_tokens_total", 'tier="dram"')) == (576, 320)

    answer = single.generate(reference.prompt_ids, tokens=tokens)
    assert (answer.replies, answer.prompt_tokens_computed) == ([reference.token_ids], 600 - 576)


def test_the_decode_instance_hits_every_time(helixkv, pool, tiny_models, vllm_serve, recipe):
    """Each instance starts on a member of a pool, and goes on to one lone server once the members have gone."""
    members, lone = pool.start(2), helixkv.serve()
    urls = vllm_serve(tiny_models["qwen3"], *(guide_config([each.address, lone.address]) for each in members))

    def hits(seeds):
        for seed in seeds:
            prompt = random.Random(seed).choices(range(256), k=900)
            body = recipe.complete(*urls, {"prompt": prompt, "max_tokens": 2})
            yield body["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert list(hits(range(20))) == [896] * 20
    for member in members:
        member.kill()
    assert list(hits(range(20, 40))) == [896] * 20
