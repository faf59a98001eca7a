"""Anthropic's Messages API through the official client, on a model that follows a script."""

from pathlib import Path
from typing import Any

import anthropic
import pytest
from support.binary import Binary
from support.served import HELLO, SAYING, TOOLS, Served, model_flags, write_scripted
from support.tenants import serve_tenants, tenant, token_of

SCHEMAS = [{"name": tool["function"]["name"], "input_schema": tool["function"]["parameters"]} for tool in TOOLS]
CALLS = [("add", {"a": 1, "b": 2}), ("wait", {})]


def ask(served: Served, stream: bool, messages: list[Any] = HELLO, **options: Any) -> Any:
    """A whole message, which the client's own code assembles if it was streamed."""
    options = {"model": served.model, "max_tokens": 50, "messages": messages} | options
    if not stream:
        return served.anthropic.messages.create(**options)
    with served.anthropic.messages.stream(**options) as events:
        start = next(events).message.usage.model_copy()
        message = events.get_final_message()
    assert start == message.usage.model_copy(update={"output_tokens": 0})
    return message


def input_tokens(usage: Any) -> int:
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def calls_of(message: Any) -> list[tuple[str, Any]]:
    return [(block.name, block.input) for block in message.content if block.type == "tool_use"]


@pytest.mark.parametrize("stream", [False, True])
def test_how_a_message_ends(scripted: Served, stream: bool) -> None:
    for options, *expected in [
        ({}, [SAYING], "end_turn", None, 7),
        ({"max_tokens": 2}, ["It costs 3 "], "max_tokens", None, 2),
        ({"max_tokens": 0}, [], "max_tokens", None, 0),
        ({"stop_sequences": ["never", "3 €"]}, ["It costs "], "stop_sequence", "3 €", 5),
    ]:
        reply = ask(scripted, stream, **options)
        texts = [block.text for block in reply.content]
        assert [texts, reply.stop_reason, reply.stop_sequence, reply.usage.output_tokens] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_the_choice_of_tools(scripted: Served, stream: bool) -> None:
    thought, text = ask(scripted, stream, thinking={"type": "enabled", "budget_tokens": 30000}).content
    assert (thought.thinking, text.text) == ("Let me see.", "Surely.") and thought.signature
    hidden = {"thinking": {"type": "adaptive", "display": "omitted"}, "output_config": {"effort": "high"}}
    assert ask(scripted, stream, **hidden).content[0].thinking == ""
    assert ask(scripted, stream, **hidden | {"thinking": {"type": "disabled"}}).content[0].text == SAYING
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert calls_of(ask(scripted, stream, tools=SCHEMAS, tool_choice=single)) == CALLS[:1]
    assert ask(scripted, stream, tools=SCHEMAS, tool_choice={"type": "none"}).content[0].text == SAYING


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_computes_nothing_twice(scripted: Served, stream: bool) -> None:
    messages: list[Any] = []
    computed = 0

    def turn(content: Any) -> Any:
        nonlocal computed
        messages.append({"role": "user", "content": content})
        # Claude Code's first block differs in every request.
        system = [{"type": "text", "text": text} for text in [f"x-anthropic-billing-header: cch={computed};", "Add."]]
        options = {"system": system, "tools": SCHEMAS}
        reply = ask(scripted, stream, messages, extra_body={"cache_salt": f"messages {stream}"}, **options)
        count = scripted.anthropic.messages.count_tokens(model=scripted.model, messages=messages, **options)
        assert count.input_tokens == input_tokens(reply.usage)
        assert reply.usage.cache_read_input_tokens == computed // 16 * 16
        computed = count.input_tokens + reply.usage.output_tokens - 1
        messages.append({"role": "assistant", "content": reply.content})
        return reply

    for number in range(3):
        reply = turn(f"Question {number}")
        assert (calls_of(reply), reply.stop_reason) == (CALLS, "tool_use")
        results = [{"type": "tool_result", "tool_use_id": block.id, "content": "3"} for block in reply.content]
        assert turn(results).content[0].text == SAYING


def test_what_claude_code_sends(scripted: Served) -> None:
    marked = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": "no"}], "is_error": True}
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    reply = scripted.anthropic.beta.messages.create(
        model=scripted.model,
        max_tokens=32000,
        betas=["claude-code-20250219", "context-management-2025-06-27"],
        system=[{"type": "text", "text": "You are a coding agent.", **marked}],
        messages=[
            *HELLO,
            {"role": "assistant", "content": [thinking, {"type": "tool_use", "id": "t", "name": "add", "input": {}}]},
            {"role": "user", "content": [result, {"type": "text", "text": "Again.", **marked}]},
            {"role": "system", "content": "Few tokens are left."},
        ],
        tools=[{**tool, "description": "Does it.", "eager_input_streaming": True} for tool in SCHEMAS],
        metadata={"user_id": "user"},
        thinking={"type": "adaptive"},
        output_config={"effort": "medium"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    assert calls_of(reply) == CALLS


def test_refusals_name_their_field(scripted: Served) -> None:
    def said(*blocks: Any) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": list(blocks)}]}

    for fields, start in [
        ({"max_tokens": None}, "max_tokens "),
        ({"messages": []}, "messages "),
        ({"messages": [{"role": "tool", "content": "3"}]}, "messages[0].role "),
        ({"messages": [{"role": "user"}]}, "messages[0].content "),
        (said({"type": "image"}), "messages[0].content[0].type "),
        (said({"type": "text", "text": 1}), "messages[0].content[0].text "),
        (said({"type": "tool_result"}), "messages[0].content[0].tool_use_id "),
        (
            said({"type": "text", "text": "a", "cache_control": {"ttl": "1y"}}),
            "messages[0].content[0].cache_control.ttl ",
        ),
        ({"system": 5}, "system "),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type "),
        ({"tools": SCHEMAS, "tool_choice": {"type": "tool"}}, "tool_choice.name "),
        ({"tool_choice": "auto"}, "tool_choice "),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management "),
        ({"container": "c"}, "container "),
    ]:
        status, reply = scripted.http("POST", "/v1/messages", {"messages": HELLO, "max_tokens": 5} | fields)
        assert (status, reply["type"], reply["error"]["type"]) == (400, "error", "invalid_request_error")
        assert reply["error"]["message"].startswith(start)
    with pytest.raises(anthropic.NotFoundError) as error:
        ask(scripted, False, model="other")
    assert error.value.body["error"]["type"] == "not_found_error"


def test_a_prompt_that_is_too_long_can_be_counted(random_server: Served) -> None:
    (model,) = random_server.anthropic.models.list()
    messages = [{"role": "user", "content": "\x01" * model.max_input_tokens}]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(random_server, False, messages)
    count = random_server.anthropic.messages.count_tokens(model=model.id, messages=messages)
    assert count.input_tokens > model.max_input_tokens


def test_keys_exact_numbers_and_a_stream_that_fails(helixkv: Binary, tiny_models: dict[str, Path]) -> None:
    numbers = {"big": 10**30 + 1, "fine": 0.1234567890123456}
    call = f'<tool_call>{{"name": "add", "arguments": {numbers}}}</tool_call>'.replace("'", '"')
    model = write_scripted(tiny_models["qwen3"], helixkv.directory / "model", [["<|call|>", call]])
    server = serve_tenants(helixkv, [tenant("a")], *model_flags(model))
    for token, kind in [("wrong", "authentication_error"), (token_of("a", "read"), "permission_error")]:
        with pytest.raises(anthropic.APIStatusError) as error:
            ask(Served(server, token), False)
        assert error.value.body["error"]["type"] == kind
    served = Served(server, token_of("a"))
    assert calls_of(ask(served, False, tools=SCHEMAS)) == [("add", numbers)]

    options = {"model": served.model, "messages": HELLO, "max_tokens": 1 << 22, "extra_body": {"ignore_eos": True}}
    stream = served.anthropic.messages.create(stream=True, **options)
    assert next(stream).type == "message_start"
    server.process.terminate()
    with pytest.raises(anthropic.APIError, match="stopping"):
        list(stream)
