"""A connector's servers, as one store whose every failure is a miss. Any thread."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from ._channel import call_limit
from ._client import Client
from ._connector import Options, Space, rows_at_a_time
from ._counters import Counters
from ._errors import BusyError, Error, InvalidError, NoSpaceError, NotFoundError
from ._types import Bytes, File, Spec, Tls

T = TypeVar("T")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 30
_PROBE_S = 1


def addresses(servers: str | Sequence[str] | None) -> list[str]:
    """From a list or one text with commas, or else from HELIXKV_SERVER. The empty address is the client's default."""
    servers = servers or os.environ.get("HELIXKV_SERVER") or ""
    listed = [each.strip() for text in ([servers] if isinstance(servers, str) else servers) for each in text.split(",")]
    if servers and not all(listed):
        raise InvalidError(f"helixkv's servers are {servers!r}, of which one is empty; give HOST:PORT or unix:PATH")
    return list(dict.fromkeys(listed))


@dataclass
class _Pause:
    seconds: int = 0  # 0 once it has worked
    until: float = 0

    def begin(self, grows: bool = True) -> None:
        if time.monotonic() >= self.until:  # or else several threads have met one fault
            self.seconds = min(2 * self.seconds * grows or _FIRST_PAUSE_S, _LONGEST_PAUSE_S)
            self.until = time.monotonic() + self.seconds

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self.until


@dataclass(eq=False)
class _Server:
    client: Client
    is_up: bool = True
    pause: _Pause = field(default_factory=_Pause)
    probing: threading.Lock = field(default_factory=threading.Lock)
    namespaces: dict[Spec, str] = field(default_factory=dict)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.server: _Server | None = None  # during an attempt
        self.staging: dict[_Server, Bytes] = {}


class BestEffort:
    """Uses the first of its servers that works, and leaves out one that fails, so that it costs one timeout in all.

    An action has one server from start to end, and starts again on the next. Each server has its own client, and so its
    own buffers and namespaces. The servers therefore need not be one pool.
    """

    def __init__(
        self,
        servers: Options | Sequence[Client],
        log: logging.Logger,
        purpose: str,
        counters: Counters | None = None,
        *,
        raises: tuple[type[Exception], ...] = (),
        always_tries: bool = False,
    ) -> None:
        """`raises` are errors of the caller's own making. With `always_tries`, a pause only changes the order."""
        if isinstance(options := servers, Options):
            files = {"ca": options.tls_ca, "cert": options.tls_cert, "key": options.tls_key}
            tls = Tls(**files) if any(files.values()) else None
            self.clients = [Client(each, timeout=options.timeout, tls=tls) for each in addresses(options.server)]
        else:
            self.clients = list(options)
        if not self.clients:
            raise InvalidError("the list of helixkv's servers is empty; give one or more")
        self.counters = counters or Counters()
        self._servers = [_Server(client) for client in self.clients]
        self._log, self._purpose, self._raises, self._always_tries = log, purpose, raises, always_tries
        self._pause = _Pause()  # for what another server would not cure
        self._thread = _Thread()

    @property
    def _server(self) -> _Server:
        return self._thread.server or next((each for each in self._servers if each.is_up), self._servers[0])

    @property
    def client(self) -> Client:
        """That of the attempt which this thread is in, or else of the server that an attempt would start with."""
        return self._server.client

    def close(self) -> None:
        for client in self.clients:
            client.close()

    def attempt(self, space: Space | None, action: Callable[[], T], miss: T) -> T:
        """Never raises, since an exception would end the engine's thread or leave its request waiting for ever.

        `action` may run several times, and takes `client`, `staging` and `namespace` anew each time. While other
        servers are left, a call gets half of what earlier ones have left of the timeout.
        """
        servers, share = self._candidates(), 1.0
        if not servers:
            self.counters.failed("paused")
        for server in servers:
            is_last, start = server is servers[-1], time.monotonic()
            timeout = server.client.timeout
            limit = call_limit.set(None if len(servers) == 1 else timeout * share / (1 if is_last else 2))
            self._thread.server = server
            try:
                result = self._run(server, space, action)
            except Exception as error:
                self._thread.staging.pop(server, None)  # a stalled server may still use it
                if isinstance(error, self._raises):
                    raise
                if not self._failed(server, error, is_last):
                    break
                share -= min((time.monotonic() - start) / timeout, share / 2)
            else:
                self._worked(server)
                return result
            finally:
                self._thread.server = None
                call_limit.reset(limit)
        return miss

    def blame(self, client: Client, error: Exception) -> None:
        """For the failure of a call that outlasted its attempt. The caller goes on to no other server."""
        self._failed(self._servers[self.clients.index(client)], error, is_last=True)

    def _candidates(self) -> list[_Server]:
        """No request waits to learn whether a server is back, while another is up."""
        if not (self._pause.is_over or self._always_tries):
            return []
        up, down = [each for each in self._servers if each.is_up], [each for each in self._servers if not each.is_up]
        for server in down if up else ():
            if server.pause.is_over and server.probing.acquire(blocking=False):
                threading.Thread(target=self._probe, args=[server], name="helixkv-probe", daemon=True).start()
        return up + [each for each in down if each.pause.is_over or self._always_tries]

    def _probe(self, server: _Server) -> None:
        try:
            server.client.list_namespaces(timeout=min(server.client.timeout / 2, _PROBE_S))
            server.is_up = True
        except (Error, ValueError):  # the latter from gRPC, once the client is closed
            server.pause.until = time.monotonic() + _FIRST_PAUSE_S
        finally:
            server.probing.release()

    def _run(self, server: _Server, space: Space | None, action: Callable[[], T]) -> T:
        try:
            return action()
        except NotFoundError:
            server.namespaces.clear()
            if space:
                server.client.create_namespace(space.name, space.spec)
            return action()

    def _worked(self, server: _Server) -> None:
        if server.pause.seconds or self._pause.seconds:
            self._log.info("helixkv: %s work again, on %s", self._purpose, server.client.address)
        server.is_up, server.pause.seconds, self._pause.seconds = True, 0, 0

    def _failed(self, server: _Server, error: Exception, is_last: bool) -> bool:
        """Whether to go on to the next server."""
        self.counters.failed(error)
        server.namespaces.clear()  # a server that comes back may have given a name to another spec
        is_full = isinstance(error, BusyError | NoSpaceError)  # it answered at once, and may soon have room
        is_down = isinstance(error, Error) and not is_full
        pause = server.pause if is_down else self._pause
        pause.begin(grows=not is_full)
        server.is_up &= not is_down
        if is_down and not is_last:
            self.counters.add("failovers")
            self._log.warning("helixkv: %s leave %s for the next server: %s", self._purpose, self.client.address, error)
        elif self._always_tries:
            self._log.warning("helixkv could not %s: %s", self._purpose, error, exc_info=not isinstance(error, Error))
        else:
            message = "helixkv: skipping %s for %d s: %s"
            self._log.warning(message, self._purpose, pause.seconds, error, exc_info=not isinstance(error, Error))
        return is_down

    def namespace(self, model: File, spec: Spec) -> str:
        """In an attempt without a `Space`: the name that this server has for the spec, as `find_namespace` gives it."""
        server = self._server
        if not (name := server.namespaces.get(spec)):
            name = server.namespaces[spec] = server.client.find_namespace(model, spec).name
        return name

    def staging(self, row_bytes: int) -> Bytes:
        """This thread's buffer, which a server on this host reads and writes directly, as one or more rows."""
        server, shape = self._server, (rows_at_a_time(row_bytes), row_bytes)
        buffer = self._thread.staging.get(server)
        if buffer is None or buffer.size < shape[0] * row_bytes:
            buffer = server.client.empty(max(rows_at_a_time(1), row_bytes))
            self._thread.staging = {server: buffer}
        return buffer[: shape[0] * row_bytes].reshape(shape)
