"""The asyncio client. Calls run on threads, since copying gigabytes would stop an event loop."""

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

from ._channel import Canceller, current_canceller
from ._client import Client
from ._types import Tls

P = ParamSpec("P")
T = TypeVar("T")

_THREADS = 16


def _awaitable(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: "AsyncClient", /, *arguments: P.args, **options: P.kwargs) -> T:
        canceller, context = Canceller(), contextvars.copy_context()
        context.run(current_canceller.set, canceller)
        work = self._threads.submit(lambda: context.run(method, self._client, *arguments, **options))
        result = asyncio.wrap_future(work)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            canceller.fire()
            work.cancel()
            while not result.done():  # until its thread ends, it may use the caller's memory
                with contextlib.suppress(Exception, asyncio.CancelledError):
                    await asyncio.shield(result)
            raise

    return call


class AsyncClient:
    """`Client`, with every call awaited. Up to 16 run at once, and a call's timeout starts when it does."""

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        timeout: float = 60,
        local: bool = True,
        stripes: int = 0,
    ) -> None:
        self._client = Client(address, token=token, tls=tls, timeout=timeout, local=local, stripes=stripes)
        self._threads = ThreadPoolExecutor(_THREADS, "helixkv")

    async def close(self) -> None:
        await asyncio.to_thread(self._client.close)
        await asyncio.to_thread(self._threads.shutdown)

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    create_namespace = _awaitable(Client.create_namespace)
    find_namespace = _awaitable(Client.find_namespace)
    get_namespace = _awaitable(Client.get_namespace)
    list_namespaces = _awaitable(Client.list_namespaces)
    delete_namespace = _awaitable(Client.delete_namespace)
    lookup = _awaitable(Client.lookup)
    prefetch = _awaitable(Client.prefetch)
    get = _awaitable(Client.get)
    put = _awaitable(Client.put)
    delete = _awaitable(Client.delete)
    create_context = _awaitable(Client.create_context)
    get_context = _awaitable(Client.get_context)
    list_contexts = _awaitable(Client.list_contexts)
    update_context = _awaitable(Client.update_context)
    delete_context = _awaitable(Client.delete_context)
    stats = _awaitable(Client.stats)
    empty = _awaitable(Client.empty)
    reclaim = _awaitable(Client.reclaim)
