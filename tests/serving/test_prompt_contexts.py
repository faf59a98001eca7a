"""Named contexts that the server computes from a prompt, and requests that continue them."""

from pathlib import Path
from typing import Any

import openai
import pytest
from support.binary import Binary, wait_until
from support.served import HELLO, TOOLS, Served, serve_model

DOCUMENT = "".join(f"Rule {number} of the manual is short. " for number in range(40)) + "That is all."
EXACT = {"max_tokens": 8, "temperature": 0}


def cached(reply: Any) -> int:
    return reply.usage.prompt_tokens_details.cached_tokens


def create(helixkv: Binary, served: Served, name: str, *flags: str) -> Any:
    (helixkv.directory / "manual.txt").write_text(DOCUMENT)
    return helixkv.json(
        "context", "create", name, "--prompt-file=manual.txt", "--server", served.server.address, *flags
    )


def test_a_document_outlives_a_crash_and_is_continued(helixkv: Binary, random_model: Path) -> None:
    served = serve_model(helixkv, random_model, disk="128MiB")
    made = create(helixkv, served, "manual", "--salt=pepper")
    stored = made["tokens"] // 16 * 16
    assert made["stored_tokens"] == made["new_tokens"] == stored > 500
    served.server.kill()

    served = serve_model(helixkv, random_model, disk="128MiB")
    reply = served.complete(" Why?", {"context": "manual"}, logprobs=1, **EXACT)
    afresh = served.complete(DOCUMENT + " Why?", logprobs=1, **EXACT)
    assert (cached(reply), cached(afresh), reply.choices) == (stored, 0, afresh.choices)
    responses = list(served.generate(prompt={"context": "manual", "text": " Why?"}, max_tokens=8))
    assert "".join(response.text for response in responses) == reply.choices[0].text
    chat = served.chat(extra={"context": "manual"}, **EXACT)
    assert (
        cached(chat) == stored and chat.usage.prompt_tokens == made["tokens"] + served.chat(**EXACT).usage.prompt_tokens
    )
    assert create(helixkv, served, "copy", "--salt=pepper")["new_tokens"] == 0
    with pytest.raises(openai.BadRequestError, match="cache_salt"):
        served.complete("a", {"context": "manual", "cache_salt": "salt"})
    served.server.stop()

    served = serve_model(helixkv, random_model, "--kv-dtype=bf16", disk="128MiB")
    with pytest.raises(openai.BadRequestError, match="another model"):
        served.complete("a", {"context": "manual"})


def test_a_chat_context_is_the_system_message(helixkv: Binary, random_model: Path) -> None:
    served = serve_model(helixkv, random_model, disk="128MiB")
    tokens = create(helixkv, served, "manual", "--chat", "--salt=pepper")["tokens"]
    for system, options in [(None, {}), ("Be brief.", {}), (None, {"tools": TOOLS}), ("Be kind.", {"tools": TOOLS})]:
        own = [{"role": "system", "content": system}] if system else []
        whole = [{"role": "system", "content": DOCUMENT + (f"\n\n{system}" if system else "")}]
        reply = served.chat(own + HELLO, {"context": "manual"}, logprobs=True, **EXACT, **options)
        spelled_out = served.chat(whole + HELLO, logprobs=True, **EXACT, **options)
        assert (reply.choices, reply.usage.prompt_tokens) == (spelled_out.choices, spelled_out.usage.prompt_tokens)
        assert cached(reply) >= (tokens - 2) // 16 * 16


def test_contexts_over_http(helixkv: Binary, scripted_model: Path) -> None:
    served = serve_model(helixkv, scripted_model, disk="128MiB", dram="8MiB")
    body = {"name": "a/b", "prompt": [7] * 100, "pin": "dram", "ttl_seconds": 3600}
    status, made = served.http("POST", "/v1/contexts", body)
    assert (status, made.pop("cached_tokens"), made["tokens"], made["pin"]) == (200, 0, 100, "dram")
    assert abs(made["expires_at"] - made["created_at"] - 3600) <= 1
    fork = served.http("POST", "/v1/contexts", {"name": "fork", "context": "a/b", "prompt": [8] * 50})[1]
    assert (fork["tokens"], fork.pop("cached_tokens"), fork["expires_at"]) == (150, 96, None)
    assert served.http("GET", "/v1/contexts/a%2Fb")[1] == made
    assert served.http("GET", "/v1/contexts")[1] == {"object": "list", "data": [made, fork], "has_more": False}
    assert served.http("GET", "/v1/contexts?after=a%2Fb")[1]["data"] == [fork]
    assert served.http("DELETE", "/v1/contexts/fork?purge=true")[0] == 400
    assert served.http("DELETE", "/v1/contexts/fork")[1]["deleted"]
    status, reply = served.http("POST", "/v1/completions", {"context": "fork"})
    assert (status, reply["error"]["code"], reply["error"]["param"]) == (404, "context_not_found", "context")
    for name, value in [("name", "a b"), ("pin", "tape"), ("ttl_seconds", -1), ("prompt", None), ("max_tokens", 1)]:
        assert served.http("POST", "/v1/contexts", body | {name: value})[1]["error"]["param"] == name

    steps = served.engine_stats("steps")
    status, reply = served.http("POST", "/v1/contexts", body | {"prompt": [9] * 100000})
    assert status == 400 and "--dram" in reply["error"]["message"] and served.engine_stats("steps") == steps
    pinned = served.store.stats()["disk_pinned_bytes"]
    with served.post_and_hold({"name": "left", "prompt": [9] * 200000}, "/v1/contexts"):
        wait_until(lambda: served.engine_stats("steps") > steps)
    wait_until(lambda: served.store.stats()["disk_pinned_bytes"] == pinned)
    assert served.http("GET", "/v1/contexts/left")[0] == 404


def test_the_command_says_what_is_missing(helixkv: Binary, scripted: Served) -> None:
    command = ["context", "create", "manual"]
    assert "--prompt-file" in helixkv.error(*command, status=2)
    assert "--namespace" in helixkv.error(*command, "--prompt=a", "--namespace=ns", status=2)
    assert "--chat" in helixkv.error(*command, "--tokens=t.json", "--namespace=ns", "--chat", status=2)
    assert "--disk" in helixkv.error(*command, "--prompt=a", "--server", scripted.server.address)
    assert "--model" in helixkv.error(*command, "--prompt=a", "--server", helixkv.serve().address)
