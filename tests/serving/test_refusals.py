"""Bad and unsupported requests, and servers that lack a part of the model."""

import json
import shutil
from pathlib import Path
from typing import Any

import grpc
from support.binary import Binary
from support.grpc_client import Client, failure
from support.served import HELLO, SAYING, TOOLS, Served, engine_pb, engine_services, model_flags, serve_model

CHAT = "/v1/chat/completions"
UNSUPPORTED: dict[str, Any] = {
    "best_of": 2,
    "logit_bias": {"1": 5},
    "tool_choice": "some",
    "reasoning_effort": "heroic",
    "prompt_cache_retention": "1y",
    "min_tokens": 1,
    "prompt": "a",
    "made up é": 1,
}
INVALID: list[tuple[str, Any]] = [
    *[("messages", value) for value in [None, [], "Hello"]],
    *[("temperature", value) for value in [-1, "1", 1e300]],
    *[("max_tokens", value) for value in [0, 1.5, True]],
    *[("stop", value) for value in [5, [5], ["x"] * 17, "x" * 1025]],
    *[("top_logprobs", value) for value in [2, 21]],
    *[("stop_token_ids", value) for value in [1, [-1], [10**6], [1] * 17]],
    *[("n", value) for value in [0, 129, 1.5]],
    *[("response_format", value) for value in ["json", {}, {"type": "json_schema"}]],
    *[("tool_choice", value) for value in ["required", 1, {"type": "function"}]],
    ("top_p", 1.1),
    ("min_p", 1.1),
    ("top_k", -2),
    ("presence_penalty", 3),
    ("repetition_penalty", 0),
    ("stream", "yes"),
    ("model", "scripted\0"),
    ("cache_salt", "x" * 1025),
    ("tools", "add"),
]


def error_of(served: Served, path: str, body: Any, method: str = "POST") -> tuple[int, str | None, str | None]:
    status, reply = served.http(method, path, body)
    error = reply["error"]
    assert set(error) == {"message", "type", "param", "code"} and error["message"].startswith(error["param"] or "")
    return status, error["param"], error["code"]


def test_an_option_is_refused_by_name(scripted: Served) -> None:
    def refusal(**fields: Any) -> Any:
        return error_of(scripted, CHAT, {"messages": HELLO} | fields)

    for name, value in UNSUPPORTED.items():
        assert refusal(**{name: value}) == (400, name, "unsupported_parameter")
    for name, value in INVALID:
        assert refusal(**{name: value}) == (400, name, None), value
    assert refusal(tools=TOOLS[1:], tool_choice=TOOLS[0])[1] == "tool_choice"
    assert refusal(stream=True, stream_options={"more": True})[1] == "stream_options.more"
    assert refusal(messages=[*HELLO, {"role": "user", "content": 5}])[1] == "messages[1].content"
    for name, value in [("echo", True), ("suffix", "a"), ("logprobs", 21), ("logprobs", True), ("tools", TOOLS)]:
        assert error_of(scripted, "/v1/completions", {"prompt": "a", name: value})[:2] == (400, name)
    for prompt, param in [*[(value, "prompt") for value in [None, "", [], 5, ["a", "b"]]], ([1, -1], "prompt[1]")]:
        assert error_of(scripted, "/v1/completions", {"prompt": prompt})[:2] == (400, param)


def test_neutral_values_are_accepted(scripted: Served) -> None:
    neutral = {"n": 1, "response_format": {"type": "text"}, "parallel_tool_calls": True, "store": False, "min_p": 0.0}
    neutral |= {"user": "u", "metadata": {"run": "1"}, "logit_bias": {}, "tools": [], "stop": [], "max_tokens": 50.0}
    neutral |= {"service_tier": "flex", "prediction": {"type": "content", "content": "It"}, "store": True}
    for fields in [neutral | {"seed": -1, "top_k": -1}, dict.fromkeys([*neutral, *UNSUPPORTED, "temperature"])]:
        assert scripted.chat(extra=fields).choices[0].message.content == SAYING


def test_bodies_paths_and_methods(scripted: Served) -> None:
    for body in [b"", b"[]", b'{"messages": [', b'{"\xff": 1}', b"[" * 100000]:
        assert error_of(scripted, CHAT, body) == (400, None, None)
    assert error_of(scripted, CHAT, {"messages": HELLO, "metadata": {"a": [{}] * (1 << 19)}}) == (400, None, None)
    assert error_of(scripted, CHAT, b" " * ((16 << 20) + 1)) == (413, None, "request_too_large")
    assert error_of(scripted, CHAT, None, "GET")[0] == 405
    assert error_of(scripted, "/chat/completions", {}) == (404, None, "unknown_url")
    assert error_of(scripted, "/v1/models/%ff", None, "GET") == (404, "model", "model_not_found")
    padded = json.dumps({"messages": HELLO}).encode() + b" " * (1 << 20)
    assert scripted.http("POST", CHAT + "?api-version=1", padded)[0] == 200


def test_a_model_with_parts_missing_still_starts(helixkv: Binary, tiny_models: dict[str, Path]) -> None:
    model = shutil.copytree(tiny_models["qwen2"], helixkv.directory / "model")
    served = serve_model(helixkv, model)
    assert "template" in served.http("POST", CHAT, {"messages": HELLO})[1]["error"]["message"]
    assert served.complete("a").usage.completion_tokens

    (model / "tokenizer.json").unlink()
    served = serve_model(helixkv, model)
    assert "tokenizer" in served.http("POST", "/v1/completions", {"prompt": [1]})[1]["error"]["message"]
    assert failure(list, served.generate(prompt={"text": "a"}))[0] == grpc.StatusCode.UNIMPLEMENTED
    assert len(list(served.generate(prompt={"token_ids": [1]}, max_tokens=3, ignore_eos=True))) == 4

    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    line = helixkv.error("serve", *model_flags(model), "--listen=127.0.0.1:0", "--disk=0", "--dram=8MiB")
    assert "layers.2" in line and "--device-mem 0" in line
    for flags in [[], ["--device-mem=0", "--http=127.0.0.1:0"]]:
        server = helixkv.serve("--model", model, *flags)
        assert server.ready["namespace"] == "model" and "model" not in server.ready
        call = engine_services.EngineStub(Client(server.address).channel).Generate(engine_pb.GenerateRequest())
        assert failure(list, call)[0] == grpc.StatusCode.UNIMPLEMENTED
