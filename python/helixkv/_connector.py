"""What the engine connectors share: their options, their namespace, and a store whose every failure is a miss."""

import dataclasses
import functools
import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ._client import Client
from ._errors import BusyError, Error, InvalidError, NoSpaceError, NotFoundError
from ._model import file_digest, model_directory, namespace_name
from ._types import Bytes, File, Spec, Tls

T = TypeVar("T")

_STAGING_BYTES = 32 << 20
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 30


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


@dataclass(frozen=True, kw_only=True)
class Options:
    server: str | None = None
    timeout: float = 2  # seconds, for a lookup or for one staging buffer's worth of blocks
    model_id: str | None = None  # stands for the weights, in place of their fingerprint
    cuda_ipc: bool = True  # for an engine whose KV is on a GPU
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
            if name == "cuda_ipc" and not isinstance(value, bool):
                raise InvalidError(f"helixkv's cuda_ipc is {value!r}; give true or false")
            if name not in ("timeout", "cuda_ipc") and not isinstance(value, str):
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


class BestEffort:
    """A client that pauses after a failure, so that a dead store costs one timeout and not one for each request."""

    def __init__(self, options: Options, log: logging.Logger, purpose: str) -> None:
        files = {"ca": options.tls_ca, "cert": options.tls_cert, "key": options.tls_key}
        self.client = Client(options.server, timeout=options.timeout, tls=Tls(**files) if any(files.values()) else None)
        self._log, self._purpose = log, purpose
        self._pause_s, self._resume_at = 0, 0.0
        self._threads = threading.local()

    def attempt(self, space: Space, action: Callable[[], T], miss: T) -> T:
        """Never raises, since an exception would end the engine's thread or leave its request waiting for ever."""
        if time.monotonic() < self._resume_at:
            return miss
        try:
            try:
                result = action()
            except NotFoundError:
                self.client.create_namespace(space.name, space.spec)
                result = action()
        except Exception as error:
            self._failed(error)
            return miss
        if self._pause_s:
            self._pause_s = 0
            self._log.info("helixkv: %s work again", self._purpose)
        return result

    def _failed(self, error: Exception) -> None:
        self._threads.staging = None  # a stalled server may still use it
        is_full = isinstance(error, BusyError | NoSpaceError)  # it answered at once, and may soon have room
        self._pause_s = _FIRST_PAUSE_S if is_full else min(2 * self._pause_s or _FIRST_PAUSE_S, _LONGEST_PAUSE_S)
        self._resume_at = time.monotonic() + self._pause_s
        message = "helixkv: skipping %s for %d s: %s"
        self._log.warning(message, self._purpose, self._pause_s, error, exc_info=not isinstance(error, Error))

    def staging(self, row_bytes: int) -> Bytes:
        """This thread's buffer, which a server on this host reads and writes directly, as one or more rows."""
        rows = rows_at_a_time(row_bytes)
        buffer: Bytes | None = getattr(self._threads, "staging", None)
        if buffer is None or buffer.shape != (rows, row_bytes):
            buffer = self._threads.staging = self.client.empty((rows, row_bytes))
        return buffer
