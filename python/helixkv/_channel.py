"""Calls on one server, with deadlines, cancellation and reconnection. Any thread."""

import contextlib
import ipaddress
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import grpc
import numpy as np

from . import _errors as errors
from ._local_calls import METHODS, LocalCalls
from ._types import Tls
from ._watchdog import Watchdog, seconds_left
from ._wire import Message, decode, encode, pb

T = TypeVar("T")

_DAMAGE_TRIES = 3
_MOST_STRIPES, _STRIPES_AGAIN_S = 16, 60
_NO_STRIPES = grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.PERMISSION_DENIED  # as an older server answers one
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.max_receive_message_length", 16 << 20),
    ("grpc.http2.max_frame_size", 4 << 20),
    # A stream's first window, which gRPC would otherwise take many round trips to widen.
    ("grpc.http2.lookahead_bytes", 4 << 20),
    # Reads responses on the caller's thread, which saves starting and waking another.
    ("SingleThreadedUnaryStream", 1),
    # Or a new channel would inherit the back-off of the one that it replaces.
    ("grpc.use_local_subchannel_pool", 1),
]


class Canceller:
    """Lets another thread end the calls that are made while this is `current_canceller`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: weakref.WeakSet[Any] = weakref.WeakSet()
        self.fired = False

    def watch(self, call: Any) -> None:
        with self._lock:
            self._calls.add(call)
            if self.fired:
                call.cancel()

    def fire(self) -> None:
        with self._lock:
            self.fired = True
            for call in self._calls:
                call.cancel()


current_canceller: ContextVar[Canceller | None] = ContextVar("helixkv_canceller", default=None)
# Seconds for each call, while a connector has other servers to try. Nothing else may then wait for a silent server.
call_limit: ContextVar[float | None] = ContextVar("helixkv_call_limit", default=None)


def _credentials(tls: Tls) -> Any:
    try:
        ca, key, cert = (Path(file).read_bytes() if file else None for file in (tls.ca, tls.key, tls.cert))
    except OSError as error:
        raise errors.InvalidError(f"cannot read {error.filename}: {error.strerror}") from None
    if bool(key) != bool(cert):
        raise errors.InvalidError("mutual TLS needs both a cert and a key")
    return grpc.ssl_channel_credentials(ca, key, cert)


def _keep_read_buffers() -> None:
    """grpcio allocates and frees several buffers for each message, and faulting them in again would halve its speed.

    Once glibc has seen a block this large freed, it keeps up to twice as much.
    """
    np.empty(31 << 20, np.uint8)  # it learns from none above 32 MiB


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or address.startswith("unix:")


class Channel:
    def __init__(self, address: str, token: str | None, tls: Tls | None, local: bool, stripes: int) -> None:
        if stripes not in range(_MOST_STRIPES + 1):
            raise errors.InvalidError(f"stripes is {stripes!r}; give 1 for none, up to {_MOST_STRIPES}, or else 0")
        if token and not (token.isascii() and token.isprintable()):
            raise errors.InvalidError("the token holds a line break or some other character that no token has")
        self.address = address
        self._metadata = [("authorization", f"Bearer {token}")] if token else []
        self._local = LocalCalls(address, f"Bearer {token}" if token else "") if local else None
        self._credentials = _credentials(tls) if tls else None
        self._closed = False
        _keep_read_buffers()
        self._watchdog = Watchdog(address)
        self._connections = {0: self._open()}  # the others are for stripes
        self.stripes = int(stripes)
        # The time from which large transfers try them.
        self.stripes_from = math.inf if stripes == 1 or (not stripes and _is_loopback(address)) else 0.0
        self.last_get_was_short = False
        self._replaced: weakref.WeakSet[Any] = weakref.WeakSet()

    def _open(self) -> Any:
        target = self.address if self.address.startswith("unix:") else f"dns:///{self.address}"
        if self._credentials:
            return grpc.secure_channel(target, self._credentials, _OPTIONS)
        return grpc.insecure_channel(target, _OPTIONS)

    def close(self) -> None:
        self._closed = True
        if self._local:
            self._local.close()
        for channel in [*self._connections.values(), *self._replaced]:
            channel.close()

    def do_without_stripes(self) -> None:
        self.stripes_from = time.monotonic() + _STRIPES_AGAIN_S

    def _is_cancelled(self) -> bool:
        return self._closed or ((canceller := current_canceller.get()) is not None and canceller.fired)

    def is_over(self, deadline: float) -> bool:
        """Whether this thread's call has been ended from this side."""
        return self._is_cancelled() or time.monotonic() >= deadline

    def retrying(self, attempt: Callable[[], T], resend: bool = True) -> T:
        """With `resend`, a call that the network damages is made again."""
        for _ in range(_DAMAGE_TRIES - 1 if resend else 0):
            with contextlib.suppress(errors.DamagedError):
                return self._reconnecting(attempt)
        return self._reconnecting(attempt)

    def _reconnecting(self, attempt: Callable[[], T]) -> T:
        """A connection that was lost is made again at once, so the first call after a restart works."""
        used = self._connections
        try:
            return attempt()
        except errors.UnavailableError:
            if self._is_cancelled():
                raise
            if self._connections is used:
                self._replaced.update(list(used.values()))  # each ends with the last call that other threads have on it
                self._connections = {0: self._open()}
        return attempt()

    @contextlib.contextmanager
    def stream(
        self,
        method: str,
        requests: Message | Iterator[Message],
        deadline: float,
        silence: float | None = None,
        headers: Sequence[tuple[str, str]] = (),
        connection: int = 0,
    ) -> Iterator[Any]:
        """The responses, each within `silence` seconds if that is set. Starting such a call waits for no answer."""
        if self._closed:
            raise errors.InvalidError("the client is closed")
        response = getattr(pb, "StripeMessage" if method == "Stripe" else f"{method.removesuffix('Local')}Response")
        call = None
        if self._local and method in METHODS:
            requests = encode(requests)
            call = self._local.start(method, requests, deadline, silence, None if silence else self.local_socket)
        if call is None:
            with self._grpc_stream(method, requests, deadline, silence, headers, connection) as messages:
                yield (decode(response, received) for received in messages)
            return
        try:
            if canceller := current_canceller.get():
                canceller.watch(call)
            yield (decode(response, received) for received in call)
        finally:
            call.close()

    @contextlib.contextmanager
    def _grpc_stream(
        self,
        method: str,
        requests: Message | Iterator[Message],
        deadline: float,
        silence: float | None,
        headers: Sequence[tuple[str, str]],
        connection: int,
    ) -> Iterator[Iterator[bytes]]:
        """On the wire, one message is a stream of one, so this serves every kind of method."""
        if self._closed:
            raise errors.UnavailableError(f"{self.address}: the call was cancelled")
        known = self._connections
        channel = known.get(connection) or known.setdefault(connection, self._open())
        shape = channel.stream_stream if isinstance(requests, Iterator) else channel.unary_stream
        start = shape(f"/helixkv.v1.Store/{method}", encode)
        call = None
        try:
            call = start(requests, timeout=seconds_left(deadline), metadata=[*self._metadata, *headers])
            if canceller := current_canceller.get():
                canceller.watch(call)
            yield call if silence is None else self._watchdog.responses(call, silence)
        except grpc.RpcError as error:
            raise errors.error_of(error.code().value[0], error.details(), self.address) from None
        finally:
            if call:
                if connection and call.done() and call.code() in _NO_STRIPES:
                    self.do_without_stripes()
                call.cancel()

    def ask(self, method: str, deadline: float, **fields: Any) -> Message:
        """The response, merged if it comes in pieces."""
        request = getattr(pb, f"{method}Request")(**fields)
        with self.stream(method, request, deadline) as responses:
            first, *rest = responses
        for piece in rest:
            first.MergeFrom(piece)
        return first

    def local_socket(self, deadline: float) -> Message:
        """Where the server listens on its host; nowhere, if it takes no buffers."""
        try:
            place = self.ask("GetLocalSocket", deadline)
        except errors.InvalidError:
            place = pb.GetLocalSocketResponse()
        if self.address.startswith("unix:") and not place.path:
            place.path = self.address.removeprefix("unix:") + ".local"
        if self._local:
            self._local.learn(place)
        return place
