"""What a request asks of the connector in its kv_transfer_params; docs/guides/vllm.md lists the fields."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._errors import InvalidError
from .._types import Tier

_NAME = r"[A-Za-z0-9._-]{1,100}"
_CHECKS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "pin": ("disk or dram", lambda value: value in ("disk", "dram")),
    "ttl": ("seconds above 0", lambda value: type(value) in (int, float) and 0 < value < 1e12),
    "tokens": ("a whole number above 0", lambda value: type(value) is int and value > 0),
    "name": ("1 to 100 of A-Z a-z 0-9 . _ -", lambda value: type(value) is str and re.fullmatch(_NAME, value)),
    "await_tokens": ("a whole number", lambda value: type(value) is int and value >= 0),
}


@dataclass(frozen=True)
class Hints:
    pin: Tier | None = None
    ttl: float = 0
    tokens: int = 0  # of the prompt, to pin; 0 is all
    name: str = ""
    await_tokens: int = 0  # that a prefill instance is still saving

    @property
    def keeps_prefix(self) -> bool:
        return bool(self.pin or self.ttl)


NO_HINTS = Hints()


def read_hints(request: Any) -> Hints:
    params = request.kv_transfer_params
    if not isinstance(params, dict) or "helixkv" not in params:
        return NO_HINTS
    given = params["helixkv"]
    if not isinstance(given, dict):
        raise InvalidError(f"kv_transfer_params.helixkv is {given!r}; give a JSON object")
    for name, value in given.items():
        if name not in _CHECKS:
            raise InvalidError(f"kv_transfer_params.helixkv has no field {name!r}; it has {', '.join(_CHECKS)}")
        if not _CHECKS[name][1](value):
            raise InvalidError(f"kv_transfer_params.helixkv.{name} is {value!r}; give {_CHECKS[name][0]}")
    if given and params.get("do_remote_prefill"):  # another connector brings the KV, and sooner
        given = given | {"await_tokens": 0}
    return Hints(**given)


def is_remote_prefill(request: Any) -> bool:
    """Whether a proxy will pass the answer's kv_transfer_params on to a decode instance."""
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get("do_remote_decode"))
