"""docs/guides/vllm.md's recipe in vLLM's API server, whose front end, scheduler and two workers are each a process."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from helixkv import Chain, Client, model_spec
from processes import PATIENCE_S
from reference import continuation
from support.binary import wait_until
from whole_engine import Engine

ROOT = Path(__file__).parents[3]


def complete(path, request):
    with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(PATIENCE_S)
        connection.sock.connect(str(path))
        connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
        response = connection.getresponse()
        body = json.load(response)
    assert response.status == 200, body
    return body


@contextlib.contextmanager
def vllm_serve(model, transfer, path):
    command = [Path(sys.executable).with_name("vllm"), "serve", model, f"--uds={path}"]
    command += [
        "--tensor-parallel-size=2",
        "--dtype=float32",
        "--block-size=32",
        "--max-model-len=1024",
        "--enforce-eager",
    ]
    command += ["--kv-cache-memory-bytes=16M", "--gpu-memory-utilization=0.05", "--enable-prompt-tokens-details"]
    env = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "PYTHONPATH": str(ROOT / "python")}
    process = subprocess.Popen([*command, "--kv-transfer-config", json.dumps(transfer)], env=env, process_group=0)
    try:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            assert process.poll() is None and time.monotonic() < deadline, "vLLM did not start"
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(path)) == 0:
                    break
            time.sleep(0.5)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_two_ranks_continue_one_and_one_continues_two(helixkv, spawn, tiny_models, tmp_path):
    server, model, reference = helixkv.serve(), tiny_models["qwen3"], continuation("qwen3", 600)
    page = (ROOT / "docs/guides/vllm.md").read_text()
    transfer = json.loads(re.search("--kv-transfer-config '(.*?)'", page, re.S)[1])
    transfer["kv_connector_extra_config"] |= {"server": server.address, "timeout": 60}
    single, tokens = spawn(Engine, model, transfer, max_model_len=1024), len(reference.token_ids)
    single.generate(reference.prompt_ids[:330], tokens=1)

    request = {"prompt": reference.prompt_ids, "max_tokens": tokens, "temperature": 0}
    with vllm_serve(model, transfer, tmp_path / "http"), Client(server.address) as client:
        body = complete(tmp_path / "http", request | {"ignore_eos": True, "return_token_ids": True})
        assert body["choices"][0]["token_ids"] == reference.token_ids
        assert body["usage"]["prompt_tokens_details"]["cached_tokens"] == 320
        space = client.create_namespace("plain", model_spec(model, "fp32"))
        wait_until(lambda: client.lookup(Chain(space.name, reference.prompt_ids)).tokens >= 576)

    answer = single.generate(reference.prompt_ids, tokens=tokens)
    assert (answer.replies, answer.prompt_tokens_computed) == ([reference.token_ids], 600 - 576)
