"""Models to serve, and the clients of a server that has one."""

import contextlib
import functools
import http.client
import json
import shutil
import socket
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import openai
from reference.tiny_models import END_TOKEN
from safetensors.numpy import save_file
from support.binary import PATIENCE_S, Binary, Server
from support.grpc_client import Client

engine_pb, engine_services = grpc.protos_and_services("helixkv/v1/engine.proto")

# In Qwen's manner. A marker opens each reply, and tells the scripted model what to say.
TEMPLATE = """
{%- for message in messages %}
{{- '<|start|>' + message.role + '\\n' }}
{%- if message.role == 'assistant' %}{{ '<|call|>' if message.tool_calls else '<|say|>' }}{% endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}</tool_call>' }}
{%- endfor %}
{%- if loop.first and tools %}{{ '\\n\\nCall these with <tool_call>: ' + tools | tojson }}{% endif %}
{{- '<|end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|start|>assistant\\n' }}
{%- if ponder or reasoning_effort == "high" %}<|ponder|>
{%- elif tools and messages[-1].role != 'tool' %}<|call|>{% else %}<|say|>{% endif %}
{%- endif %}"""

# A text is one token, and a number is that byte.
SCRIPTS: list[list[str | int]] = [
    ["<|say|>", "It costs", " 3 ", *"€".encode(), " today."],
    ["<|ponder|>", "<think>", "Let me see.", "</think>", "Surely."],
    [
        "<|call|>",
        *["<tool_call>", '{"name": "add", "arguments": ', '{"a": 1, "b": 2}}', "</tool_call>"],
        '<tool_call>{"name": "wait", "arguments": {}}</tool_call>',
    ],
]
SAYING = "It costs 3 € today."
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ["add", "wait"]]
HELLO = [{"role": "user", "content": "Hello"}]
# On the scripted model, this runs until it is cancelled.
ENDLESS = {"prompt": "a", "max_tokens": 1 << 22, "ignore_eos": True}


def write_random(source: Path, directory: Path) -> Path:
    shutil.copytree(source, directory)
    (directory / "chat_template.jinja").write_text(TEMPLATE)
    return directory


def write_scripted(source: Path, directory: Path, scripts: list[list[str | int]] = SCRIPTS) -> Path:
    """Its one layer adds nothing to a one-hot embedding, so the output matrix is a table of which token follows which.
    Whatever is in no script is followed by the end of the text."""
    directory.mkdir()
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    texts = [step for script in scripts for step in script if isinstance(step, str)]
    ids = {text: END_TOKEN + 1 + i for i, text in enumerate(texts)}
    plain = tokenizer["added_tokens"][0] | {"special": False}
    tokenizer["added_tokens"] += [plain | {"id": token, "content": text} for text, token in ids.items()]
    size, width = END_TOKEN + 1 + len(ids), 16
    following = np.full(size, END_TOKEN)
    for script in scripts:
        tokens = [ids[step] if isinstance(step, str) else step for step in script]
        following[tokens[:-1]] = tokens[1:]
    hidden = -(-size // 16) * 16
    embedding = np.eye(size, hidden)
    tensors = {"model.embed_tokens": embedding, "lm_head": 4 * np.eye(size)[following].T @ embedding}
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{name}"] = np.ones(hidden)
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"]:
        shape = (hidden, width) if name in ["self_attn.o", "mlp.down"] else (width, hidden)
        tensors[f"model.layers.0.{name}_proj"] = np.zeros(shape)
    weights = {f"{name}.weight": np.ascontiguousarray(values, np.float16) for name, values in tensors.items()}
    save_file(weights, directory / "model.safetensors")
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
    config |= {"hidden_size": hidden, "intermediate_size": width, "num_attention_heads": 1, "head_dim": width}
    config |= {"vocab_size": size, "max_position_embeddings": 1 << 22, "eos_token_id": END_TOKEN}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "chat_template.jinja").write_text(TEMPLATE)
    return directory


def model_flags(model: Path | str) -> list[str]:
    return [f"--model={model}", "--http=127.0.0.1:0", "--device=cpu", "--threads=1", "--device-mem=32MiB"]


class Served:
    """The official clients, plain HTTP and stock grpcio, for one server."""

    def __init__(self, server: Server, token: str | None = None) -> None:
        self.server = server
        self.model = server.ready["model"]
        self.token = token
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.openai = openai.OpenAI(
            base_url=f"http://{server.ready['http']}/v1",
            api_key=token or "none",
            max_retries=0,
            timeout=PATIENCE_S,
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )
        self.store = Client(server.address, token=token)
        self.engine = engine_services.EngineStub(self.store.channel)
        self.metadata = [(name.lower(), value) for name, value in self.headers.items()]

    @functools.cached_property
    def anthropic(self) -> Any:
        import anthropic  # slow to import, and few tests need it

        return anthropic.Anthropic(
            base_url=f"http://{self.server.ready['http']}",
            api_key=self.token or "none",
            max_retries=0,
            timeout=PATIENCE_S,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )

    def respond(self, prompt: Any, **options: Any) -> Any:
        return self.openai.responses.create(model=self.model, input=prompt, **options)

    def chat(self, messages: list[Any] = HELLO, extra: dict[str, Any] | None = None, **options: Any) -> Any:
        return self.openai.chat.completions.create(model=self.model, messages=messages, extra_body=extra, **options)

    def complete(self, prompt: Any, extra: dict[str, Any] | None = None, **options: Any) -> Any:
        # The client's type for a completion demands a finish_reason, which OpenAI's own chunks lack.
        client = self.openai.with_options(_extra_kwargs={"_strict_response_validation": not options.get("stream")})
        return client.completions.create(model=self.model, prompt=prompt, extra_body=extra, **options)

    def generate(self, **fields: Any) -> Any:
        return self.engine.Generate(engine_pb.GenerateRequest(**fields), timeout=PATIENCE_S, metadata=self.metadata)

    def http(self, method: str, path: str, body: Any = None) -> tuple[int, Any]:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        with contextlib.closing(http.client.HTTPConnection(self.server.ready["http"], timeout=PATIENCE_S)) as link:
            link.request(method, path, data, self.headers)
            response = link.getresponse()
            return response.status, json.loads(response.read())

    def post_and_hold(self, body: dict[str, Any], path: str = "/v1/completions") -> socket.socket:
        """Sends a request, and reads nothing."""
        data = json.dumps(body)
        headers = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
        link = socket.create_connection(("127.0.0.1", int(self.server.ready["http"].rpartition(":")[2])), PATIENCE_S)
        link.sendall(f"POST {path} HTTP/1.1\r\n{headers}Content-Length: {len(data)}\r\n\r\n{data}".encode())
        return link

    def engine_stats(self, *names: str) -> tuple[int, ...]:
        stats = self.store.stats()
        return tuple(stats[f"engine_{name}"] for name in names)


def serve_model(helixkv: Binary, model: Path | str, *arguments: object, **options: Any) -> Served:
    return Served(helixkv.serve(*model_flags(model), *arguments, **options))
