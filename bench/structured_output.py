"""What a schema costs in decode speed: `structured_output.py [--model MODEL] [more flags of helixkv serve]`.

Replies of one length, with and without the schema, take turns on one server. Each time is a whole request's, so it
includes compiling the schema. They are greedy, for which a free reply needs no sampling at all.
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from agents import PATIENCE_S, Server
from store_peers import running

PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "born": {"type": "string", "format": "date"},
    "role": {"enum": ["author", "editor", "translator"]},
    "books": {"type": "integer", "minimum": 0},
    "motto": {"type": "string", "maxLength": 100},
}
ITEM = {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 200}  # so that no reply ends early
WITH_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}}
QUESTION = {"messages": [{"role": "user", "content": "List some writers as JSON."}], "temperature": 0}


def tokens_per_s(server: Server, fields: dict[str, Any], streams: int, tokens: int) -> float:
    def ask(_: int) -> None:
        request = QUESTION | fields | {"model": server.model, "max_tokens": tokens}
        with closing(HTTPConnection(server.address, timeout=PATIENCE_S)) as link:
            link.request("POST", "/v1/chat/completions", json.dumps(request), {"Content-Type": "application/json"})
            reply = json.load(link.getresponse())
        if reply.get("usage", {}).get("completion_tokens") != tokens:
            sys.exit(f"asked for {tokens} tokens, and got {reply}")

    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(ask, range(streams)))
    return streams * tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-0.6B")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=64)
    options, flags = parser.parse_known_args()
    helixkv = Path(__file__).parent.parent / "build/helixkv"
    flags += [
        "--json",
        f"--model={options.model}",
        "--listen=127.0.0.1:0",
        "--http=127.0.0.1:0",
        "--dram=0",
        "--disk=0",
    ]
    with running(helixkv, "serve", *flags) as process:
        assert process.stdout
        ready = json.loads(process.stdout.readline() or sys.exit("helixkv serve did not start"))
        server = Server(ready["http"], ready["model"])
        tokens_per_s(server, WITH_SCHEMA, 1, 4)
        for streams in (1, 8):
            sides: list[dict[str, Any]] = [{"ignore_eos": True}, WITH_SCHEMA]
            rounds = [
                [tokens_per_s(server, side, streams, options.tokens) for side in sides] for _ in range(options.rounds)
            ]
            free, held = (statistics.median(side) for side in zip(*rounds, strict=True))
            costs = sorted(1 - with_schema / without for without, with_schema in rounds)
            print(
                f"{streams} at once: {free:.1f} tokens/s free, {held:.1f} with the schema; "
                f"it costs {statistics.median(costs):.1%} ({costs[0]:.1%} to {costs[-1]:.1%})"
            )


if __name__ == "__main__":
    main()
