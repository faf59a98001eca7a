"""OpenAI's Responses API through the official client, on a model that follows a script."""

import json
from pathlib import Path
from typing import Any

import openai
import pytest
from support.binary import Binary
from support.served import SAYING, TOOLS, Served, model_flags, serve_model
from support.tenants import serve_tenants, tenant, token_of

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
CALLS = [("add", {"a": 1, "b": 2}), ("wait", {})]


def ask(served: Served, stream: bool, prompt: Any, **options: Any) -> Any:
    """A whole response. The events of a streamed one must add up to it."""
    if not stream:
        return served.respond(prompt, **options)
    events = list(served.respond(prompt, stream=True, **options))
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].type) == ("response.output_item.added", "response.output_item.done")
        assert {event.item_id for event in own[1:-1]} == {item.id}
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text
    return response


def calls_of(response: Any) -> list[tuple[str, Any]]:
    return [(item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"]


def results_for(response: Any) -> list[Any]:
    return [{"type": "function_call_output", "call_id": item.call_id, "output": "3"} for item in response.output]


def is_stored(served: Served, response: Any) -> bool:
    try:
        assert served.openai.responses.retrieve(response.id) == response
    except openai.NotFoundError:
        return False
    return True


@pytest.mark.parametrize("stream", [False, True])
def test_text_reasoning_and_length(scripted: Served, stream: bool) -> None:
    reply = ask(scripted, stream, "Hello", instructions="Be brief.", temperature=0.7, metadata={"run": "1"})
    assert (reply.output_text, reply.status, reply.usage.output_tokens) == (SAYING, "completed", 7)
    assert (reply.instructions, reply.temperature, reply.metadata) == ("Be brief.", 0.7, {"run": "1"})
    reply = ask(scripted, stream, "Hello", max_output_tokens=2)
    assert (reply.output_text, reply.incomplete_details.reason) == ("It costs 3 ", "max_output_tokens")
    assert reply.status == reply.output[0].status == "incomplete"
    reply = ask(scripted, stream, "Hello", reasoning={"effort": "high", "summary": "auto"})
    assert [(item.type, item.content[0].text) for item in reply.output] == [
        ("reasoning", "Let me see."),
        ("message", "Surely."),
    ]
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens


def test_the_clients_own_stream_helper(scripted: Served) -> None:
    for options in [{"tools": FUNCTIONS}, {"reasoning": {"effort": "high"}}]:
        with scripted.openai.responses.stream(model=scripted.model, input="Hello", **options) as stream:
            assert len(stream.get_final_response().output) == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stored", [False, True])
def test_a_tool_loop_computes_nothing_twice(scripted: Served, stream: bool, stored: bool) -> None:
    options = {"tools": FUNCTIONS, "instructions": "You add.", "store": stored}
    options["extra_body"] = {"cache_salt": f"responses {stream} {stored}"}
    history: list[Any] = []
    computed = 0

    def turn(items: list[Any]) -> Any:
        nonlocal computed
        history.extend(items)
        reply = ask(scripted, stream, items if stored else history, **options)
        assert reply.usage.input_tokens_details.cached_tokens == computed // 16 * 16
        computed = reply.usage.total_tokens - 1
        history.extend(reply.output)
        options.update({"previous_response_id": reply.id} if stored else {})
        assert is_stored(scripted, reply) == stored
        return reply

    for number in range(3):
        reply = turn([{"role": "user", "content": [{"type": "input_text", "text": f"Question {number}"}]}])
        assert calls_of(reply) == CALLS
        assert turn(results_for(reply)).output_text == SAYING


def test_the_choice_of_tools(scripted: Served) -> None:
    assert calls_of(scripted.respond("Hello", tools=FUNCTIONS, parallel_tool_calls=False)) == CALLS[:1]
    assert scripted.respond("Hello", tools=FUNCTIONS, tool_choice="none").output_text == SAYING
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "add"}]}
    some, one = [
        scripted.respond("Hello", tools=FUNCTIONS, tool_choice=allowed),
        scripted.respond("Hello", tools=FUNCTIONS[:1]),
    ]
    assert some.usage.input_tokens == one.usage.input_tokens


def test_what_codex_sends(scripted: Served) -> None:
    def said(role: str, text: str) -> dict[str, Any]:
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    body = {
        "instructions": "You are a coding agent.",
        "input": [said("developer", "No network."), said("user", "<cwd>/</cwd>"), said("user", "Add.")],
        "tools": [*FUNCTIONS, {"type": "namespace", "name": "mcp__files", "description": "", "tools": FUNCTIONS}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": None,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"x-codex-installation-id": "1"},
    }
    status, reply = scripted.http("POST", "/v1/responses", body)
    assert status == 200 and [(item["name"], item.get("namespace")) for item in reply["output"]] == [("add", None)]


def test_refusals_name_their_field(scripted: Served) -> None:
    image = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]
    for fields, param in [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [5]}, "input[0]"),
        ({"input": image}, "input[0].content[0].type"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input[0].type"),
        ({"input": [{"type": "function_call", "name": "add"}]}, "input[0]"),
        ({"input": [{"type": "function_call_output", "output": "3"}]}, "input[0].call_id"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": FUNCTIONS, "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"reasoning": {"effort": "heroic"}}, "reasoning.effort"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]"),
        *[({name: value}, name) for name, value in [("background", True), ("conversation", "c"), ("messages", [])]],
        *[({"previous_response_id": name}, "previous_response_id") for name in ["", "resp_" + "f" * 44, "é" * 99]],
    ]:
        status, reply = scripted.http("POST", "/v1/responses", {"input": "Hello"} | fields)
        assert (status, reply["error"]["param"]) == (400, param), reply


def test_a_stream_that_fails_says_so(helixkv: Binary, scripted_model: Path) -> None:
    served = serve_model(helixkv, scripted_model)
    stream = served.respond("Hello", stream=True, extra_body={"ignore_eos": True})
    assert next(stream).type == "response.created"
    served.server.process.terminate()
    with pytest.raises(openai.APIError, match="stopping"):
        list(stream)


def test_records_are_durable_private_and_bounded(helixkv: Binary, scripted_model: Path) -> None:
    def start() -> list[Served]:
        server = serve_tenants(helixkv, [tenant("a"), tenant("b")], *model_flags(scripted_model), disk="32MiB")
        owners = [("a", "write"), ("b", "write"), ("a", "read"), ("a", "scoped")]
        return [Served(server, token_of(*owner)) for owner in owners]

    own, *_ = start()
    first = own.respond("\0é " * 2000, tools=FUNCTIONS)
    own.server.kill()
    own, other, reader, scoped = start()
    assert is_stored(reader, first) and not is_stored(other, first)
    path = f"/v1/responses/{first.id}"
    assert [served.http("DELETE", path)[0] for served in [other, reader, scoped]] == [404, 403, 403]
    assert scoped.http("GET", path)[0] == 403
    with pytest.raises(openai.BadRequestError) as error:
        other.respond("Hello", previous_response_id=first.id)
    assert error.value.code == "previous_response_not_found"

    second = own.respond(results_for(first), tools=FUNCTIONS, previous_response_id=first.id)
    own.openai.responses.delete(first.id)
    assert not is_stored(own, first) and own.http("DELETE", path)[0] == 404
    third = own.respond("More", tools=FUNCTIONS, previous_response_id=second.id)
    assert third.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens

    # Each tenant has half of one record for each MiB of the disk.
    flood = [other.respond("Hello") for _ in range(19)]
    assert [is_stored(other, response) for response in flood] == [False] * 3 + [True] * 16
    assert is_stored(own, third)


def test_a_record_without_a_disk_can_be_deleted(scripted: Served) -> None:
    response = scripted.respond("a" * 5000)
    assert is_stored(scripted, response)
    scripted.openai.responses.delete(response.id)
    assert not is_stored(scripted, response)
