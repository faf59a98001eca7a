"""What Chat Completions, Responses and Messages share: one prompt, pins, and the model's name and template."""

from pathlib import Path
from typing import Any

import pytest
from support.binary import Binary, wait_until
from support.served import HELLO, TEMPLATE, Served, model_flags, serve_model

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
ADD = {"name": "add", "description": "Adds."}


def test_one_conversation_is_one_prompt(helixkv: Binary, random_model: Path) -> None:
    """Under a template that shows every field, each API hits all that the first computed, and gives the same reply."""
    template = helixkv.directory / "other.jinja"
    shown = "{{- message.reasoning_content or '' }}{{ message.tool_call_id or '' }}{{ message.content or '' }}"
    template.write_text(TEMPLATE.replace("{{- message.content or '' }}", shown))
    served = serve_model(helixkv, random_model, "--chat-template", template, "--served-model-name", "small,gpt-4o")
    assert served.model == "small" and [model.id for model in served.openai.models.list()] == ["small", "gpt-4o"]
    greedy = {"temperature": 0, "ignore_eos": True}

    def chat(thought: str) -> Any:
        call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
        messages = [
            {"role": "system", "content": "Be brief."},
            *HELLO,
            {"role": "assistant", "reasoning_content": thought, "content": "So:", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "One"},
        ]
        tools = [{"type": "function", "function": ADD | {"parameters": SCHEMA}}]
        return served.chat(messages, greedy, tools=tools, max_tokens=6)

    first = chat("Hm.")
    tokens, text = first.usage.prompt_tokens, first.choices[0].message.content
    assert chat("").usage.prompt_tokens < tokens
    expected = ("small", text, tokens, (tokens - 1) // 16 * 16)

    response = served.openai.responses.create(
        model="gpt-4o",
        instructions="Be brief.",
        input=[
            *HELLO,
            {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"role": "assistant", "content": "So:"},
            {"type": "function_call", "call_id": "c1", "name": "add", "arguments": '{"a": 1}'},
            {"type": "function_call_output", "call_id": "c1", "output": "One"},
        ],
        tools=[{"type": "function", **ADD, "parameters": SCHEMA, "strict": False}],
        max_output_tokens=6,
        extra_body=greedy,
    )
    usage = response.usage
    assert (response.model, response.output_text, usage.input_tokens) == expected[:3]
    assert usage.input_tokens_details.cached_tokens >= expected[3]

    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "text", "text": "So:"},
        {"type": "tool_use", "id": "c1", "name": "add", "input": {"a": 1}},
    ]
    message = served.anthropic.messages.create(
        model="random",
        system="Be brief.",
        messages=[
            *HELLO,
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "One"}]},
        ],
        tools=[ADD | {"input_schema": SCHEMA}],
        max_tokens=6,
        extra_body=greedy,
    )
    cached = message.usage.cache_read_input_tokens
    assert (message.model, message.content[0].text, message.usage.input_tokens + cached) == expected[:3]
    assert cached >= expected[3]


def test_a_bad_name_or_template_stops_the_start(helixkv: Binary, random_model: Path) -> None:
    flags = ["serve", *model_flags(random_model), "--listen=127.0.0.1:0", "--disk=0", "--dram=8MiB"]
    assert "--served-model-name" in helixkv.error(*flags, "--served-model-name", "a,")
    assert "absent.jinja" in helixkv.error(*flags, "--chat-template", "absent.jinja")


def test_a_reply_goes_on_from_the_assistants_words(random_server: Served) -> None:
    greedy = {"temperature": 0, "ignore_eos": True}
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    message = random_server.anthropic.messages.create(
        model=random_server.model, messages=messages, max_tokens=6, extra_body=greedy
    )
    plain = random_server.complete(
        "<|start|>user\nHello<|end|>\n<|start|>assistant\n<|say|>It is", greedy, max_tokens=6
    )
    assert message.content[0].text == plain.choices[0].text


@pytest.mark.parametrize("stream", [False, True])
def test_choices_are_those_of_the_following_seeds(random_server: Served, stream: bool) -> None:
    options = {"max_tokens": 6, "temperature": 2, "extra": {"cache_salt": f"choices {stream}", "ignore_eos": True}}
    texts = [""] * 11
    if stream:
        *chunks, last = random_server.chat(n=11, seed=5, stream=True, stream_options={"include_usage": True}, **options)
        choices, usage = [choice for chunk in chunks for choice in chunk.choices], last.usage
    else:
        whole = random_server.chat(n=11, seed=5, **options)
        choices, usage = whole.choices, whole.usage
    for choice in choices:
        texts[choice.index] += (choice.delta if stream else choice.message).content or ""
    assert [choice.index for choice in choices if choice.finish_reason] == list(range(11))
    alone = [random_server.chat(seed=5 + index, **options) for index in range(11)]
    assert texts == [reply.choices[0].message.content for reply in alone] and len(set(texts)) > 1
    assert (usage.prompt_tokens, usage.completion_tokens) == (alone[0].usage.prompt_tokens, 66)
    assert usage.prompt_tokens_details.cached_tokens == 0


def test_choices_wait_for_each_other_and_leave_together(helixkv: Binary, scripted_model: Path) -> None:
    served = serve_model(helixkv, scripted_model, "--max-batch=2", "--max-queue=0")
    assert [choice.finish_reason for choice in served.chat(n=5, stop="3").choices] == ["stop"] * 5
    with served.chat(n=5, stream=True, extra={"ignore_eos": True}) as stream:
        next(stream)
    wait_until(lambda: served.engine_stats("running_requests") == (0,))


@pytest.mark.parametrize("disk", ["0", pytest.param("16MiB", marks=pytest.mark.long_only)])
def test_a_pinned_prompt_outlasts_a_flood(helixkv: Binary, random_model: Path, disk: str) -> None:
    served = serve_model(helixkv, random_model, "--device-mem=1MiB", dram="2MiB", disk=disk)
    said = [{"role": "user", "content": "\x01" * 60}]

    def ask(salt: str, **options: Any) -> Any:
        create = served.anthropic.messages.create
        return create(model=served.model, messages=said, max_tokens=1, extra_body={"cache_salt": salt}, **options).usage

    def pinned_bytes() -> int:
        return served.store.stats()["disk_pinned_bytes" if disk != "0" else "dram_pinned_bytes"]

    marked = {"cache_control": {"type": "ephemeral"}}
    written = ask("marked", **marked).cache_creation_input_tokens
    one = pinned_bytes()
    assert written >= 60 and not ask("plain").cache_creation_input_tokens and pinned_bytes() == one
    served.chat(said, {"cache_salt": "retained"}, max_tokens=1, prompt_cache_retention="24h")
    assert pinned_bytes() == 2 * one

    budget = (int(disk.removesuffix("MiB")) or 2) << 20
    flood = [ask(f"flood {number}", **marked) for number in range((budget + (2 << 20)) // one)]
    assert flood[0].cache_creation_input_tokens and not flood[-1].cache_creation_input_tokens
    assert pinned_bytes() <= budget // 4
    assert [ask(salt).cache_read_input_tokens for salt in ["marked", "retained"]] == [written, written]
