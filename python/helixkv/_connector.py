"""What the engine connectors share: their options, their namespace, and the identity of an adapter."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._errors import InvalidError
from ._model import file_digest, model_directory, namespace_name
from ._types import File, Spec

_STAGING_BYTES = 32 << 20


def digest(*facts: object) -> bytes:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).digest()


def after_each_call(owner: Any, name: str, action: Callable[[], object]) -> None:
    """Wraps a method, for what an engine tells no connector of. A call that fails may have done part of its work."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def watched(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        finally:
            action()

    setattr(owner, name, watched)


def rows_at_a_time(row_bytes: int) -> int:
    return max(_STAGING_BYTES // row_bytes, 1)


def adapter_files(adapter: File) -> list[Path]:
    """Of a LoRA adapter, from its directory or the hub id of one that has been downloaded."""
    directory = model_directory(adapter, config_name="adapter_config.json")
    files = sorted(file for file in directory.glob("adapter_*") if file.is_file())
    if not any(file.stem == "adapter_model" for file in files):
        raise InvalidError(f"{directory} has no adapter_model file")
    return files


def adapter_digest(adapter: File) -> bytes:
    return digest([(file.name, file_digest(file)) for file in adapter_files(adapter)])


def _is_one_or_more_strings(value: object) -> bool:
    values = value if isinstance(value, list | tuple) else [value]
    return bool(values) and all(isinstance(each, str) for each in values)


@dataclass(frozen=True, kw_only=True)
class Options:
    server: str | Sequence[str] | None = None  # several are in order of preference
    timeout: float = 2  # seconds, for a lookup or for one staging buffer's worth of blocks
    model_id: str | None = None  # stands for the weights, in place of their fingerprint
    cuda_ipc: bool = True  # for an engine whose KV is on a GPU
    pin_share: float = 0.1  # of each of the server's tiers, that an engine's clients may pin
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Options":
        if not isinstance(given, Mapping):
            raise InvalidError(f"helixkv's options are {given!r}; give a JSON object")
        known = [field.name for field in dataclasses.fields(cls)]
        for name, value in given.items():
            if name not in known:
                raise InvalidError(f"helixkv has no option {name!r}; it has {', '.join(known)}")
            if name == "timeout" and not (type(value) in (int, float) and value > 0):
                raise InvalidError(f"helixkv's timeout is {value!r}; give a number of seconds above 0")
            if name == "pin_share" and not (type(value) in (int, float) and 0 <= value <= 1):
                raise InvalidError(f"helixkv's pin_share is {value!r}; give a number from 0 to 1")
            if name == "cuda_ipc" and not isinstance(value, bool):
                raise InvalidError(f"helixkv's cuda_ipc is {value!r}; give true or false")
            if name == "server" and not _is_one_or_more_strings(value):
                raise InvalidError(f"helixkv's server is {value!r}; give a string, or a list of one or more strings")
            if name not in ("server", "timeout", "cuda_ipc", "pin_share") and not isinstance(value, str):
                raise InvalidError(f"helixkv's {name} is {value!r}; give a string")
        return cls(**given)


@dataclass(frozen=True)
class Space:
    """A namespace that is created when it is found missing."""

    name: str
    spec: Spec

    @classmethod
    def of(cls, model: str, spec: Spec) -> "Space":
        # With the spec in it, the name cannot come to mean other KV after a server has forgotten it.
        fields = {name: value for name, value in dataclasses.asdict(spec).items() if value}
        return cls(f"{namespace_name(model)[:110]}@{digest(fields).hex()[:16]}", spec)
