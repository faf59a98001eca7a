"""The blocking client."""

import contextlib
import hashlib
import math
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _wire as wire
from ._channel import Channel, call_limit
from ._errors import Error, ExistsError, InvalidError
from ._layout import Fetched, Layout
from ._memory import bytes_of
from ._model import namespace_name
from ._ring import Rings
from ._shared import SharedMemory
from ._transfer import Get, Put
from ._types import Chain, Context, File, Match, Memory, Namespace, Part, Spec, Stored, Tier, Tls
from ._wire import Message, pb

_OFFER_S = 1


def _identity(spec: Spec) -> object:
    return spec.layer_groups, spec.fingerprint, spec.opaque_block_bytes


class Client:
    """A connection to a helixkv server, which any number of threads may share. It does not survive a fork.

    The connection is made by the first call, and again whenever it was lost, so the server may start later. `address`
    and `token` default to HELIXKV_SERVER and HELIXKV_TOKEN. `timeout` is the seconds that a call may take, unless it
    gives its own. With `local`, bytes go through shared memory, and most calls over a Unix socket, whenever the server
    is on this host. Otherwise a large transfer takes up to `stripes` more connections: 1 is none, and 0 is several
    unless the server is on loopback.
    """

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
        address = address or os.environ.get("HELIXKV_SERVER") or "127.0.0.1:7470"
        if "," in address and not address.startswith("unix:"):
            raise InvalidError(f"the server's address is {address!r}; a client has one server, and connectors several")
        if not address.startswith("unix:") and ("/" in address or not address.rpartition(":")[2].isdigit()):
            raise InvalidError(f"the server's address is {address!r}; give HOST:PORT or unix:PATH")
        self.address, self.timeout = address, timeout
        self._deadline(timeout)
        local = local and hasattr(os, "memfd_create")
        self._channel = Channel(address, token or os.environ.get("HELIXKV_TOKEN"), tls, local, stripes)
        self._shared = SharedMemory(self._channel, local)
        self._rings = Rings(self._shared)

    def close(self) -> None:
        """Ends the calls that are running."""
        self._channel.close()
        self._rings.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _deadline(self, timeout: float | None) -> float:
        seconds = self.timeout if timeout is None else timeout
        if not seconds > 0:
            raise InvalidError(f"timeout is {seconds}; give more than 0 seconds")
        return time.monotonic() + min(seconds, call_limit.get() or 1e7)

    def _ask(self, method: str, timeout: float | None, **fields: Any) -> Message:
        deadline = self._deadline(timeout)
        return self._channel.retrying(lambda: self._channel.ask(method, deadline, **fields))

    def _chain(self, chain: Chain, timeout: float | None) -> Message:
        # A server from before extras would ignore them, and serve one image's KV for another's.
        if chain.extras and not self._ask("GetNamespace", timeout, name=chain.namespace).namespace.max_extra_bytes:
            raise InvalidError("this namespace takes no extras; if it is not opaque, upgrade the server")
        return wire.chain_message(chain)

    def _part(self, chain: Message, part: Part | None, timeout: float | None) -> tuple[Message, int]:
        """Without groups a server takes no `first_token`, so that becomes a later first block, by these tokens."""
        message = wire.part_message(part)
        if not (part and len(message.groups) == 1 and not message.groups[0].group and message.groups[0].first_token):
            return message, 0
        spec = self.get_namespace(chain.namespace, timeout=timeout).spec
        if spec.groups:
            return message, 0
        tokens = len(chain.token_ids) or len(chain.keys)
        blocks = Layout(spec, tokens, part).groups[0].blocks
        message.first_block, message.blocks = blocks.start if blocks else tokens, len(blocks)  # a count of 0 is all
        message.groups[0].first_token = 0
        return message, max(blocks.start - part.first_block, 0) * spec.step_tokens

    def create_namespace(self, name: str, spec: Spec, *, timeout: float | None = None) -> Namespace:
        """Repeating it does no harm; `ExistsError` means that the name has another spec."""
        try:
            response = self._ask("CreateNamespace", timeout, name=name, spec=wire.spec_message(spec))
        except InvalidError as error:
            if spec.groups and str(error).startswith("the spec's dtype is 0"):  # it saw a spec with nothing in it
                raise InvalidError("this server is too old for layer groups; upgrade it") from None
            raise
        return wire.read_namespace(response.namespace)

    def find_namespace(self, model: File, spec: Spec, *, timeout: float | None = None) -> Namespace:
        """Any that has this spec, or else a new one that is named after the model's hub id or directory."""
        wanted = _identity(spec)
        for known in self.list_namespaces(timeout=timeout):
            if _identity(known.spec) == wanted:
                return known
        name = namespace_name(model)
        with contextlib.suppress(ExistsError):
            return self.create_namespace(name, spec, timeout=timeout)
        suffix = hashlib.sha256(wire.spec_message(spec).SerializeToString()).hexdigest()[:8]
        return self.create_namespace(f"{name}@{suffix}", spec, timeout=timeout)

    def get_namespace(self, name: str, *, timeout: float | None = None) -> Namespace:
        return wire.read_namespace(self._ask("GetNamespace", timeout, name=name).namespace)

    def list_namespaces(self, *, timeout: float | None = None) -> list[Namespace]:
        return [wire.read_namespace(each) for each in self._ask("ListNamespaces", timeout).namespaces]

    def delete_namespace(self, name: str, *, timeout: float | None = None) -> None:
        self._ask("DeleteNamespace", timeout, name=name)

    def lookup(self, chain: Chain, *, before_put: bool = False, timeout: float | None = None) -> Match:
        """The longest cached prefix, or with layer groups the last resume point. It promises nothing about a later get.

        With `before_put` it only asks where a put should start, and does not count in the server's hit rate.
        """
        return wire.read_match(self._ask("Lookup", timeout, chain=self._chain(chain, timeout), before_put=before_put))

    def prefetch(self, chain: Chain, *, first_block: int = 0, blocks: int = 0, timeout: float | None = None) -> Match:
        """Starts bringing blocks from the server's disk into its DRAM, and does not wait for them."""
        fields = {"chain": self._chain(chain, timeout), "first_block": first_block, "blocks": blocks}
        return wire.read_match(self._ask("Prefetch", timeout, **fields).match)

    def get(
        self, chain: Chain, out: Memory = None, *, part: Part | None = None, timeout: float | None = None
    ) -> Fetched:
        """The longest cached prefix; a miss has 0 tokens. `out` needs room for all that could match.

        That is `Layout.max_bytes`. With layer groups, it gives what each needs to resume at the match.
        """
        deadline, target = self._deadline(timeout), None if out is None else bytes_of(out, writable=True)
        named = self._chain(chain, timeout)
        chosen, skipped_tokens = self._part(named, part, timeout)
        request = pb.GetRequest(chain=named, part=chosen, checked=True)
        get = Get(self._channel, self._shared, self._rings, request, part or Part(), target, deadline, skipped_tokens)
        return self._channel.retrying(get.run)

    def put(
        self,
        chain: Chain,
        data: Memory,
        *,
        part: Part | None = None,
        write_id: int = 0,
        durable: bool = False,
        timeout: float | None = None,
    ) -> Stored:
        """Stores whole blocks, back to back. Parts that lack layers or heads join if they have one `write_id`.

        With layer groups, it stores the resume point at the chain's end, and `Layout` says what goes where in `data`.
        """
        return self._put(chain, data, timeout, part, write_id=write_id, durable=durable)

    def _put(
        self, chain: Chain, data: Memory, timeout: float | None, part: Part | None = None, **fields: Any
    ) -> Stored:
        deadline, source = self._deadline(timeout), bytes_of(data, writable=False)
        named = self._chain(chain, timeout)
        request = pb.PutRequest(
            chain=named, part=self._part(named, part, timeout)[0], total_bytes=source.size, **fields
        )
        put = Put(self._channel, self._shared, self._rings, request, source, deadline)
        return self._channel.retrying(put.run, resend=not request.write_id)  # slices must not overlap

    def delete(self, chain: Chain, *, first_block: int = 0, purge: bool = False, timeout: float | None = None) -> int:
        """Removes blocks durably, and gives their number. `purge` also erases them from the server's files."""
        fields = {"chain": self._chain(chain, timeout), "first_block": first_block, "purge": purge}
        return int(self._ask("Delete", timeout, **fields).deleted_blocks)

    def create_context(
        self,
        name: str,
        chain: Chain,
        data: Memory = b"",
        *,
        pin: Tier = "disk",
        ttl: float = 0,
        timeout: float | None = None,
    ) -> Stored:
        """Keeps a chain under a name, for `ttl` seconds or for ever. Without `data`, its blocks must be cached."""
        options = pb.ContextOptions(name=name, pin=wire.tier_message(pin), ttl_ms=wire.ttl_ms(ttl))
        return self._put(chain, data, timeout, context=options)

    def get_context(self, name: str, *, timeout: float | None = None) -> tuple[Context, Chain]:
        """The chain has its tokens, and `get` fetches all of it or fails."""
        response = self._ask("GetContext", timeout, name=name)
        return wire.read_context(response.context), wire.read_chain(response.chain)

    def list_contexts(self, *, timeout: float | None = None) -> list[Context]:
        contexts, after = [], ""
        while True:
            page = self._ask("ListContexts", timeout, after=after)
            contexts += [wire.read_context(each) for each in page.contexts]
            if not (after := page.next_after):
                return contexts

    def update_context(
        self, name: str, *, pin: Tier | None = None, ttl: float | None = None, timeout: float | None = None
    ) -> None:
        """None leaves a setting as it is. A `ttl` counts from now, and 0 is for ever."""
        ttl_ms = None if ttl is None else wire.ttl_ms(ttl)
        self._ask("UpdateContext", timeout, name=name, pin=wire.tier_message(pin), ttl_ms=ttl_ms)

    def delete_context(self, name: str, *, purge: bool = False, timeout: float | None = None) -> int:
        """Removes it and the blocks that no other named context uses, and gives their number."""
        return int(self._ask("DeleteContext", timeout, name=name, purge=purge).deleted_blocks)

    def stats(self, *, timeout: float | None = None) -> dict[str, int]:
        return dict(self._ask("Stats", timeout).metrics)

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.uint8) -> NDArray[Any]:
        """An array that a server on this host copies straight into and out of, through any contiguous view or tensor.

        Making one is slow, so keep it. With any other server it is an ordinary array.
        """
        size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
        if size <= 0 or not self._shared.enabled:
            return np.empty(shape, dtype)
        buffer = self._shared.allocate(size)
        if call_limit.get() is None:
            with contextlib.suppress(Error):  # the first transfer offers it again
                self._shared.offer(buffer, self._deadline(min(self.timeout, _OFFER_S)))
        return np.frombuffer(buffer, dtype).reshape(shape)

    def reclaim(self, array: Memory, timeout: float = 0) -> bool:
        """Whether an array from `empty` is yours again after a call that failed.

        Only a stalled server keeps one past the call's end. It may then still read or write it, and calls that are
        given it raise `BusyError`. Dropping the array is always safe.
        """
        buffer = self._shared.owner_of(bytes_of(array, writable=True))
        return buffer is None or buffer.reclaim(timeout)
