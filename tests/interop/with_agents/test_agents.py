"""Agent frameworks, unmodified, complete a tool-calling loop with a real model, and find the first turn cached."""

import asyncio
import os
from pathlib import Path
from typing import Any

import pytest
from pydantic import BaseModel
from support.binary import Binary

# Nothing may leave this host.
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "NO_PROXY": "127.0.0.1"}

# SmolLM2's own template has no tools. It is too small to decide on a call, so each test demands the first one.
TEMPLATE = Path(__file__).with_name("tools.jinja")
NAME, QUESTION = "smol", "What is the weather in Paris?"
SAMPLING: Any = {"temperature": 0, "max_tokens": 60}


class Report(BaseModel):
    sunny: bool


@pytest.fixture
def url(helixkv: Binary, smollm2: str) -> str:
    """A server for each test, so that only its own first turn can be cached."""
    flags = [f"--model={smollm2}", f"--served-model-name={NAME}", f"--chat-template={TEMPLATE}", "--http=127.0.0.1:0"]
    flags += ["--device=cpu", "--threads=1", "--device-mem=256MiB"]
    return f"http://{helixkv.serve(*flags, disk='256MiB').ready['http']}"


@pytest.fixture
def weather() -> Any:
    def get_weather(city: str) -> str:
        """Gives the weather in a city."""
        get_weather.cities.append(city)
        return "It is sunny."

    get_weather.cities = []
    return get_weather


def check_loop(weather: Any, answer: Any, first_input_tokens: int, second_cached_tokens: int) -> None:
    print(f"{weather.cities} {answer!r}: {second_cached_tokens} cached after a prompt of {first_input_tokens}")
    assert weather.cities == ["Paris"] and answer
    assert second_cached_tokens >= first_input_tokens // 16 * 16 > 0


@pytest.mark.parametrize("api", ["responses", "responses, stored and streamed", "chat"])
def test_openai_agents(url: str, weather: Any, api: str) -> None:
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)

    async def run() -> Any:
        async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
            kind = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
            settings = agents.ModelSettings(tool_choice="required", parallel_tool_calls=False, **SAMPLING)
            tools = [agents.function_tool(weather)]
            agent = agents.Agent("helper", model=kind(NAME, client), tools=tools, model_settings=settings)
            agent.instructions = "You are a helpful assistant."
            if "stored" not in api:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION, auto_previous_response_id=True)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    first, second = (response.usage for response in result.raw_responses)
    check_loop(weather, result.final_output, first.input_tokens, second.input_tokens_details.cached_tokens)


@pytest.mark.parametrize("api", ["responses", "chat", "messages"])
def test_pydantic_ai(url: str, weather: Any, api: str) -> None:
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if api == "messages":
        model: Any = AnthropicModel(NAME, provider=AnthropicProvider(base_url=url, api_key="none"))
    else:
        kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
        model = kind(NAME, provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none"))

    greedy: Any = {"max_tokens": 60, "extra_body": {"min_p": 1}}  # it sends Anthropic no temperature

    def settings(context: Any) -> Any:
        return greedy | {"parallel_tool_calls": False, "tool_choice": "auto" if weather.cities else "required"}

    agent = Agent(model, instructions="You are a helpful assistant.", tools=[weather], model_settings=settings)
    result = agent.run_sync(QUESTION)
    first, second = (message.usage for message in result.all_messages() if message.kind == "response")
    check_loop(weather, result.output, first.input_tokens, second.cache_read_tokens)
    output = Report if api == "messages" else NativeOutput(Report)
    assert isinstance(Agent(model, output_type=output, model_settings=greedy).run_sync("Is it sunny?").output, Report)


@pytest.mark.parametrize("api", ["responses", "chat", "messages"])
def test_langchain(url: str, weather: Any, api: str) -> None:
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    options = {"model": NAME, "api_key": "none", "streaming": True, "stream_usage": True, **SAMPLING}
    if api == "messages":
        model: Any = ChatAnthropic(base_url=url, **options)
    else:
        model = ChatOpenAI(base_url=f"{url}/v1", use_responses_api=api == "responses", **options)
    function = tool(weather)
    messages: list[Any] = [("system", "You are a helpful assistant."), ("user", QUESTION)]
    first = model.bind_tools([function], tool_choice=function.name).invoke(messages)
    second = model.bind_tools([function]).invoke([*messages, first, *map(function.invoke, first.tool_calls)])
    cached = second.usage_metadata["input_token_details"]["cache_read"]
    check_loop(weather, second.text, first.usage_metadata["input_tokens"], cached)
    assert isinstance(model.with_structured_output(Report, method="json_schema").invoke("Is it sunny?"), Report)
