"""Prompts that are too long, and those that only find the store busy."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import grpc
import pytest
from support.binary import Binary, wait_until
from support.grpc_client import failure
from support.served import HELLO, Served, serve_model

CHAT = "/v1/chat/completions"


def peak_bytes(served: Served) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{served.server.process.pid}/status").read_text())[0]) << 10


def with_context(source: Path, helixkv: Binary, tokens: int) -> Path:
    model = shutil.copytree(source, helixkv.directory / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": tokens}))
    return model


@pytest.mark.parametrize("context", [4096, 1 << 17])
def test_a_huge_prompt_costs_little_more_than_its_body(
    helixkv: Binary, scripted_model: Path, sanitized: bool, context: int
) -> None:
    served = serve_model(helixkv, with_context(scripted_model, helixkv, context))
    text, ids = "a" * (4 << 20), [1] * (3 << 20)
    before = peak_bytes(served)
    bodies: list[tuple[str, Any]] = [
        (CHAT, {"messages": [{"role": "user", "content": text}]}),
        (CHAT, {"messages": [{"role": "user", "content": [""] * (2 << 20)}]}),
        (CHAT, {"messages": HELLO, "tools": [{"function": {"name": "f", "description": text}}]}),
        *[("/v1/completions", {"prompt": prompt}) for prompt in (text, ids)],
        *[("/v1/contexts", {"name": "c", "prompt": text, "chat": chat}) for chat in (False, True)],
    ]
    for path, body in bodies:
        status, reply = served.http("POST", path, body)
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
        assert reply["error"]["message"].startswith(f"This model's maximum context length is {context} tokens")
    assert served.http("POST", CHAT, {"messages": HELLO, "metadata": {"a": ids}})[1]["error"]["code"] is None
    for prompt in [{"text": text[: 3 << 20]}, {"token_ids": ids[: 1 << 19]}]:
        assert failure(list, served.generate(prompt=prompt))[0] == grpc.StatusCode.FAILED_PRECONDITION
    assert sanitized or peak_bytes(served) - before < 140 << 20  # encoding one of those texts takes more


def test_a_prompt_of_long_tokens_may_fill_the_context(helixkv: Binary, scripted_model: Path) -> None:
    served = serve_model(helixkv, with_context(scripted_model, helixkv, 256))
    assert served.complete("Let me see." * 256, max_tokens=1).usage.prompt_tokens == 256
    error = served.http("POST", "/v1/completions", {"prompt": "Let me see." * 257})[1]["error"]
    assert error["code"] == "context_length_exceeded" and "has 257 tokens" in error["message"]


def test_rendering_stops_when_its_client_has_gone(helixkv: Binary, scripted_model: Path) -> None:
    model = with_context(scripted_model, helixkv, 4096)
    loop = "{% for i in range(turns or 0) %}{% for j in range(1000) %}{{ '' }}{% endfor %}{% endfor %}"
    (model / "chat_template.jinja").write_text(loop + "{{ raise_exception('rendered to the end') }}")
    served = serve_model(helixkv, model, "--log-level=debug")
    stat = Path(f"/proc/{served.server.process.pid}/stat")
    ticks = int(stat.read_text().split()[13])
    with served.post_and_hold({"messages": HELLO, "chat_template_kwargs": {"turns": 12000}}, CHAT):
        wait_until(lambda: int(stat.read_text().split()[13]) > ticks + 2)
    wait_until(lambda: "has gone" in served.server.log or "chat template" in served.server.log)
    assert "chat template" not in served.server.log


def test_a_store_without_room_is_not_a_long_prompt(helixkv: Binary, scripted_model: Path) -> None:
    """A token's KV takes 64 bytes, so beside its catalog the disk holds one of these prompts, but not two."""
    served = serve_model(helixkv, scripted_model, "--device-mem=64KiB", dram="0", disk="1MiB")
    status, reply = served.http("POST", "/v1/contexts", {"name": "c", "prompt": [1] * 7000})
    assert status == 200, reply
    prompt = [2] * 7000
    status, reply = served.http("POST", "/v1/completions", {"prompt": prompt})
    assert (status, reply["error"]["code"]) == (429, "rate_limit_exceeded"), reply
    assert failure(list, served.generate(prompt={"token_ids": prompt}))[0] == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert (
        served.http("POST", "/v1/completions", {"prompt": prompt * 3})[1]["error"]["code"] == "context_length_exceeded"
    )
    assert served.http("DELETE", "/v1/contexts/c")[0] == 200
    assert served.complete(prompt).usage.prompt_tokens == len(prompt)
