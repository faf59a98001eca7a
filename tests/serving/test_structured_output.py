"""A model with random weights keeps to a schema on every layout of ranks. tests/engine/test_grammar.py has the
keywords."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from engine.test_processes import stop
from support.mpirun import processes
from support.schemas import check, tool
from support.served import TOOLS, serve_model

# Every part is short, so that chance comes to an end.
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 4},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 300}, "maxItems": 2},
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
}
WAYS = [{"temperature": 0}, {"top_p": 0.5}, {"frequency_penalty": 1}, {"logprobs": True}, {}, {"temperature": 2}]


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "thing", "schema": schema, "strict": True}}


def answer(served, seed, schema=SCHEMA):
    [choice] = served.chat(response_format=format_of(schema), max_tokens=900, seed=seed, **WAYS[seed]).choices
    assert choice.finish_reason == "stop"
    check(schema, choice.message.content)
    return choice.message.content


def answers(served):
    with ThreadPoolExecutor(len(WAYS)) as pool:
        return list(pool.map(lambda seed: answer(served, seed), range(len(WAYS))))


def test_a_batch_changes_no_reply(random_server):
    def free():
        return random_server.chat(max_tokens=60, seed=1).choices[0].message.content

    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(free)
        together = answers(random_server)
    assert together == [answer(random_server, seed) for seed in range(len(WAYS))]
    assert len(set(together)) > len(WAYS) / 2 and beside.result() == free()


def test_shares_of_the_vocabulary_in_threads_and_in_processes(helixkv, random_model):
    layout = ["--kvp=3", "--tpa=2"]
    threads = serve_model(helixkv, random_model, *layout)
    expected = [answer(threads, seed) for seed in range(2)]
    with processes(helixkv, 3):
        served = serve_model(helixkv, random_model, *layout)
    assert [answer(served, seed) for seed in range(2)] == expected
    stop(served)


def test_forced_calls(random_server):
    tools = [tool("make", SCHEMA), tool("other", SCHEMA, strict=False)]
    for choice, names in [
        ("required", {"make", "other"}),
        ({"type": "function", "function": {"name": "other"}}, {"other"}),
    ]:
        reply = random_server.chat(tools=tools, tool_choice=choice, parallel_tool_calls=False, max_tokens=900, seed=1)
        [call] = reply.choices[0].message.tool_calls
        assert call.function.name in names
        check(SCHEMA, call.function.arguments)


def test_a_strict_tool_leaves_a_model_its_own_white_space(scripted):
    tools = [tool(each["function"]["name"], {"type": "object"}) for each in TOOLS]
    calls = scripted.chat(tools=tools, temperature=0).choices[0].message.tool_calls
    assert [(call.function.name, call.function.arguments) for call in calls] == [
        ("add", '{"a": 1, "b": 2}'),
        ("wait", "{}"),
    ]


def test_end_tokens_wait_for_the_end(random_server):
    """Without ignore_eos or with it, and whichever tokens the caller adds."""
    colours = format_of({"enum": ["red", "rose"]})
    extra = {"ignore_eos": True, "stop_token_ids": [*b"\n \t"]}
    [choice] = random_server.chat(extra=extra, response_format=colours, max_tokens=50).choices
    assert choice.finish_reason == "stop" and json.loads(choice.message.content) in ["red", "rose"]
    with pytest.raises(openai.BadRequestError, match="no token can come next"):
        random_server.chat(extra={"stop_token_ids": [*b'"\n \t']}, response_format=colours, max_tokens=50)
