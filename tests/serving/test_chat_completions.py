"""Chat completions through the official client, on a model that follows a script."""

import json
from typing import Any

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from support.served import HELLO, SAYING, TOOLS, Served

CALLS = [("add", {"a": 1, "b": 2}), ("wait", {})]


def ask(served: Served, stream: bool, *arguments: Any, **options: Any) -> Any:
    """A whole completion, which the client's own code assembles if it was streamed."""
    if not stream:
        return served.chat(*arguments, **options)
    state = ChatCompletionStreamState()
    for chunk in served.chat(*arguments, stream=True, stream_options={"include_usage": True}, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def calls_of(message: Any) -> list[tuple[str, Any]]:
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


def test_models(scripted: Served) -> None:
    (model,) = scripted.openai.models.list()
    assert model.id == "scripted" and scripted.openai.models.retrieve(model.id) == model
    with pytest.raises(openai.NotFoundError) as error:
        scripted.openai.chat.completions.create(model="gpt-4o", messages=HELLO)
    assert (error.value.code, error.value.param) == ("model_not_found", "model") and "scripted" in error.value.message


@pytest.mark.parametrize("stream", [False, True])
def test_how_a_reply_ends(scripted: Served, stream: bool) -> None:
    for options, content, reason, tokens in [
        ({}, SAYING, "stop", 7),
        ({"max_completion_tokens": 2}, "It costs 3 ", "length", 2),
        ({"max_tokens": 4}, "It costs 3 \ufffd", "length", 4),
        ({"stop": ["never", "3 €"]}, "It costs ", "stop", 5),
        ({"stop": "today.x"}, SAYING, "stop", 7),
        ({"max_tokens": 9, "extra": {"ignore_eos": True}}, SAYING, "length", 9),
    ]:
        reply = ask(scripted, stream, **options)
        choice, usage = reply.choices[0], reply.usage
        assert (choice.message.content, choice.finish_reason, usage.completion_tokens) == (content, reason, tokens)
        assert choice.message.role == "assistant" and usage.total_tokens == usage.prompt_tokens + tokens


def test_the_chunks_of_a_stream(scripted: Served) -> None:
    *chunks, last = scripted.chat(stream=True, stream_options={"include_usage": True})
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", "It costs", " 3 ", "€", " today.", None]
    entries = ask(scripted, True, logprobs=True).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries) == SAYING.encode() and entries[2].token == r"bytes:\xe2"
    assert not any(chunk.usage for chunk in chunks) and last.choices == [] and last.usage.completion_tokens == 7
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    assert all(chunk.choices and not chunk.usage for chunk in scripted.chat(stream=True))
    counted = scripted.chat(stream=True, stream_options={"continuous_usage_stats": True})
    assert [chunk.usage.completion_tokens for chunk in counted] == [1, 1, 2, 5, 6, 7]


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_tool_calls(scripted: Served, stream: bool) -> None:
    message = ask(scripted, stream, extra={"chat_template_kwargs": {"ponder": True}}).choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", "Surely.")
    for options, calls in [({}, CALLS), ({"tool_choice": "auto"}, CALLS), ({"parallel_tool_calls": False}, CALLS[:1])]:
        choice = ask(scripted, stream, tools=TOOLS, **options).choices[0]
        assert (calls_of(choice.message), choice.finish_reason) == (calls, "tool_calls") and not choice.message.content
        assert len({call.id for call in choice.message.tool_calls}) == len(calls)
    numbers = {"type": "object", "properties": {name: {"type": "integer"} for name in "ab"}}
    strict = [{"type": "function", "function": {"name": "add", "strict": True, "parameters": numbers}}]
    assert calls_of(ask(scripted, stream, tools=strict).choices[0].message)[0] == CALLS[0]
    choice = ask(scripted, stream, tools=TOOLS, tool_choice="none").choices[0]
    assert (choice.message.content, calls_of(choice.message), choice.finish_reason) == (SAYING, [], "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_twenty_tool_calling_turns_compute_nothing_twice(scripted: Served, stream: bool) -> None:
    messages: list[Any] = [{"role": "system", "content": "You add."}]
    computed = 0

    def turn() -> Any:
        nonlocal computed
        reply = ask(scripted, stream, messages, tools=TOOLS, extra={"cache_salt": f"turns {stream}"})
        assert reply.usage.prompt_tokens_details.cached_tokens == computed // 16 * 16
        computed = reply.usage.total_tokens - 1  # the last token never goes through the model
        messages.append(reply.choices[0].message)
        return messages[-1]

    for number in range(20):
        messages.append({"role": "user", "content": f"Question {number}"})
        message = turn()
        assert calls_of(message) == CALLS
        messages += [{"role": "tool", "tool_call_id": call.id, "content": "3"} for call in message.tool_calls]
        assert turn().content == SAYING
    other = ask(scripted, stream, messages[:-1], tools=TOOLS, extra={"cache_salt": f"other {stream}"})
    assert other.usage.prompt_tokens > 1000 and other.usage.prompt_tokens_details.cached_tokens == 0
