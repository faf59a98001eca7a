"""Completions and Generate on a random model, against `generate` and its logits."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from support.binary import Binary
from support.grpc_client import failure
from support.served import Served, engine_pb

PROMPT = "It was the best of times, it was the worst of times"
ON = {"ignore_eos": True}


def test_all_three_agree_with_the_command(helixkv: Binary, random_model: Path, random_server: Served) -> None:
    flags = [f"--model={random_model}", f"--prompt={PROMPT}"]
    expected = helixkv.json("generate", *flags, "--device=cpu", "--max-tokens=40", "--ignore-eos", "--logits=logits")
    ids = helixkv.json("tokenize", *flags)["token_ids"]
    logits = np.fromfile(helixkv.directory / "logits", np.float32).reshape(40, -1).astype(np.float64)
    logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    best = -np.sort(-logprobs)[:, :3]

    for prompt in [PROMPT, [PROMPT], ids, [ids]]:
        reply = random_server.complete(prompt, ON, max_tokens=40, temperature=0, logprobs=3)
        assert (reply.choices[0].text, reply.usage.prompt_tokens) == (expected["text"], len(ids))
    given = reply.choices[0].logprobs
    assert given.token_logprobs == pytest.approx(best[:, 0], abs=1e-4)
    assert [top[token] for token, top in zip(given.tokens, given.top_logprobs, strict=True)] == given.token_logprobs
    assert np.array([list(top.values()) for top in given.top_logprobs]) == pytest.approx(best, abs=1e-4)
    chunks = list(random_server.complete(PROMPT, ON, max_tokens=40, temperature=0, logprobs=3, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected["text"]
    parts = [chunk.choices[0].logprobs for chunk in chunks if chunk.choices[0].logprobs]
    assert [offset for part in parts for offset in part.text_offset] == given.text_offset

    *tokens, last = random_server.generate(prompt={"text": PROMPT}, max_tokens=40, ignore_eos=True, top_logprobs=3)
    assert [response.token.id for response in tokens] == expected["token_ids"]
    assert "".join(response.text for response in [*tokens, last]) == expected["text"]
    assert [[top.id for top in response.top] for response in tokens] == np.argsort(-logprobs)[:, :3].tolist()
    cached = (len(ids) - 1) // 16 * 16
    end = {"finish": "FINISH_LENGTH", "prompt_tokens": len(ids), "cached_tokens": cached, "generated_tokens": 40}
    assert last.end == engine_pb.GenerateEnd(**end)


def test_each_sampling_setting_has_its_effect(random_server: Served) -> None:
    def text(**settings: Any) -> str:
        return random_server.complete(PROMPT, ON | settings, max_tokens=100).choices[0].text

    def over_grpc(**sampling: Any) -> str:
        responses = random_server.generate(prompt={"text": PROMPT}, max_tokens=100, ignore_eos=True, sampling=sampling)
        return "".join(response.text for response in responses)

    greedy, base = text(temperature=0), {"temperature": 1, "seed": 0}
    assert text(top_k=1) == text(top_p=0) == text(top_p=1e-6) == greedy
    assert text() != text() and over_grpc(temperature=1) != over_grpc(temperature=1)
    changes = [{}, {"seed": 1}, {"temperature": 0.5}, {"top_k": 5}, {"top_p": 0.5}]
    changes += [{f"{kind}_penalty": 1.5} for kind in ["presence", "frequency", "repetition"]]
    texts = [text(**base | change) for change in changes]
    assert len({greedy, *texts}) == 1 + len(changes)
    assert [over_grpc(**base | change) for change in changes] == texts


def test_company_does_not_change_a_reply(random_server: Served) -> None:
    def reply(number: int, salt: str) -> Any:
        messages = [{"role": "user", "content": PROMPT * (1 + number % 5)}]
        options = {"max_tokens": 20 + number, "seed": number, "logprobs": True, "top_logprobs": 2}
        return random_server.chat(messages, ON | {"cache_salt": salt}, **options).choices[0]

    alone = [reply(number, f"alone {number}") for number in range(24)]
    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(reply, range(24), ["together"] * 24)) == alone


def test_a_reply_that_ends_on_a_stop_string_stays_cached(random_server: Served) -> None:
    request = {"prompt": {"token_ids": [3] * 5}, "max_tokens": 200, "ignore_eos": True}
    text = "".join(response.text for response in random_server.generate(**request))
    stop = max((c for c in text if c.isascii() and c.isprintable()), key=text.index)
    request["prompt"]["salt"] = b"stopped"
    *responses, last = random_server.generate(**request, stop=[stop])
    assert last.end.finish == engine_pb.FINISH_STOP_STRING and len(responses) > 16
    request["prompt"]["token_ids"] += [response.token.id for response in responses]
    assert list(random_server.generate(**request))[-1].end.cached_tokens == (5 + len(responses) - 1) // 16 * 16


def test_the_end_of_the_context(random_server: Served) -> None:
    reply = random_server.complete([7] * 4090, ON, max_tokens=1 << 40)
    assert reply.choices[0].finish_reason == "length" and 4096 <= reply.usage.total_tokens <= 4097
    for path, field, prompt in [
        ("", "prompt", [7] * 4097),
        ("/chat", "messages", [{"role": "user", "content": "7" * 5000}]),
    ]:
        status, body = random_server.http("POST", f"/v1{path}/completions", {field: prompt, "stream": True})
        assert (status, body["error"]["code"], body["error"]["param"]) == (400, "context_length_exceeded", field)
    assert random_server.complete("a", max_tokens=0).choices[0].text == ""


def test_generate_stops_and_refuses(scripted: Served) -> None:
    for stop, text, finish in [([], "It costs 3 € today.", "END_OF_TEXT"), (["€"], "It costs 3 ", "STOP_STRING")]:
        responses = list(scripted.generate(prompt={"text": "a\0b<|say|>"}, stop=stop))
        assert "".join(response.text for response in responses) == text and responses[-1].end.prompt_tokens == 4
        assert engine_pb.Finish.Name(responses[-1].end.finish) == f"FINISH_{finish}"
    good = {"prompt": {"text": "a"}}
    for fields, word in [
        ({}, "prompt"),
        ({"prompt": {}}, "empty"),
        ({"prompt": {"text": "a", "token_ids": [1]}}, "both"),
        ({"prompt": {"token_ids": [9999]}}, "9999"),
        ({"prompt": {"text": "a", "salt": bytes(1025)}}, "salt"),
        (good | {"sampling": {"temperature": float("nan")}}, "temperature"),
        (good | {"top_logprobs": 21}, "top_logprobs"),
        (good | {"stop": ["x"] * 17}, "stop"),
    ]:
        code, details = failure(list, scripted.generate(**fields))
        assert code == grpc.StatusCode.INVALID_ARGUMENT and word in details, json.dumps(details)


def test_reflection_and_health_know_the_engine(scripted: Served) -> None:
    database = ProtoReflectionDescriptorDatabase(scripted.store.channel)
    assert "helixkv.v1.Engine" in database.get_services()
    assert list(database.FindFileContainingSymbol("helixkv.v1.Engine.Generate").dependency) == [
        "helixkv/v1/store.proto"
    ]
    request = health_pb2.HealthCheckRequest(service="helixkv.v1.Engine")
    assert (
        health_pb2_grpc.HealthStub(scripted.store.channel).Check(request).status
        == health_pb2.HealthCheckResponse.SERVING
    )
