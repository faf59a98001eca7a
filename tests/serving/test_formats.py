"""Formats and demanded calls in each API, on a model with random weights, which fits no schema by itself."""

import json
from typing import Any, Literal

import pytest
from pydantic import BaseModel, ConfigDict
from support.served import HELLO, Served


class Verdict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    mood: Literal["good", "bad"]
    sure: bool


SCHEMA = Verdict.model_json_schema()
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = {"judge": SCHEMA, "wait": NOTHING}


def chat(served: Served, seed: int, choice: str | None) -> Any:
    if not choice:
        parse = served.openai.chat.completions.parse
        return parse(model=served.model, messages=HELLO, response_format=Verdict, seed=seed).choices[0].message.parsed
    tools = [{"type": "function", "function": {"name": n, "parameters": s, "strict": True}} for n, s in TOOLS.items()]
    named = "required" if choice == "any" else {"type": "function", "function": {"name": choice}}
    (only,) = served.chat(tools=tools, tool_choice=named, parallel_tool_calls=False, seed=seed).choices
    (call,) = only.message.tool_calls
    assert only.finish_reason == "tool_calls"
    return call.function.name, json.loads(call.function.arguments)


def responses(served: Served, seed: int, choice: str | None) -> Any:
    options = {"model": served.model, "input": "Hello", "extra_body": {"seed": seed}}
    if not choice:
        return served.openai.responses.parse(text_format=Verdict, **options).output_parsed
    tools = [{"type": "function", "name": name, "parameters": schema, "strict": True} for name, schema in TOOLS.items()]
    named = "required" if choice == "any" else {"type": "function", "name": choice}
    (call,) = served.openai.responses.create(
        tools=tools, tool_choice=named, parallel_tool_calls=False, **options
    ).output
    return call.name, json.loads(call.arguments)


def messages(served: Served, seed: int, choice: str | None) -> Any:
    options = {"model": served.model, "messages": HELLO, "max_tokens": 500, "extra_body": {"seed": seed}}
    if not choice:
        return served.anthropic.messages.parse(output_format=Verdict, **options).parsed_output
    tools = [{"name": name, "input_schema": schema, "strict": True} for name, schema in TOOLS.items()]
    named = {"type": "any", "disable_parallel_tool_use": True} if choice == "any" else {"type": "tool", "name": choice}
    reply = served.anthropic.messages.create(tools=tools, tool_choice=named, **options)
    (call,) = reply.content
    assert reply.stop_reason == "tool_use"
    return call.name, call.input


@pytest.mark.parametrize("ask", [chat, responses, messages])
def test_a_reply_fits(random_server: Served, ask: Any) -> None:
    for seed in range(3):
        assert isinstance(ask(random_server, seed, None), Verdict)
        for choice in ["any", *TOOLS]:
            name, arguments = ask(random_server, seed, choice)
            assert name in (TOOLS if choice == "any" else [choice])
            assert Verdict(**arguments) if name == "judge" else arguments == {}


def test_every_choice_fits_and_a_cut_one_says_so(random_server: Served) -> None:
    shape = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": SCHEMA}}
    for choice in random_server.chat(response_format=shape, n=3).choices:
        assert Verdict.model_validate_json(choice.message.content) and choice.finish_reason == "stop"
    assert Verdict.model_validate_json(
        random_server.complete("a", {"response_format": shape}, max_tokens=200).choices[0].text
    )
    assert random_server.chat(response_format=shape, stop="sure").choices[0].finish_reason == "length"
    for seed in range(3):
        choice = random_server.chat(response_format={"type": "json_object"}, max_tokens=40, seed=seed).choices[0]
        assert choice.message.content.lstrip().startswith("{")
        assert choice.finish_reason == "length" or isinstance(json.loads(choice.message.content), dict)


def test_a_keyword_that_is_not_enforced_is_refused_at_its_path(random_server: Served) -> None:
    bad = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    shape, tool = {"type": "json_schema", "name": "bad", "schema": bad}, {"name": "bad", "strict": True}
    for path, fields, start in [
        ("chat/completions", {"response_format": {"type": "json_schema", "json_schema": shape}}, "response_format."),
        ("responses", {"text": {"format": shape}}, "text.format.schema"),
        ("responses", {"tools": [tool | {"type": "function", "parameters": bad}]}, "tools[0].parameters"),
        ("messages", {"output_config": {"format": {"type": "json_schema", "schema": bad}}}, "output_config.format."),
        ("messages", {"tools": [tool | {"input_schema": bad}]}, "tools[0].input_schema"),
    ]:
        prompt = {"input": "Hello"} if path == "responses" else {"messages": HELLO, "max_tokens": 1}
        status, reply = random_server.http("POST", f"/v1/{path}", prompt | fields)
        assert status == 400 and reply["error"]["message"].startswith(start), reply
        assert "uniqueItems" in reply["error"]["message"]


def test_a_function_in_a_namespace_comes_back_in_it(random_server: Served) -> None:
    function = {"type": "function", "name": "wait", "parameters": NOTHING, "strict": True}
    tools = [{"type": "namespace", "name": "clock", "description": "", "tools": [function]}]
    (call,) = random_server.respond("Hello", tools=tools, tool_choice="required", parallel_tool_calls=False).output
    assert (call.namespace, call.name) == ("clock", "wait")
