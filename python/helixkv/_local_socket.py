"""Connects to the server's Unix socket on this host, and to no impostor's; see docs/reference/protocols.md."""

import contextlib
import hmac
import os
import socket
import struct
import time
from pathlib import Path

from ._watchdog import seconds_left
from ._wire import Message

_ACCEPTED, _CHALLENGE = b"\0", b"\4"
_SO_COOKIE = 57
_OVERFLOW_UID = 65534  # of every user that has no id in this user namespace
_PROOF_S = 2


def ask(link: socket.socket, packet: bytes, fd: int | None, deadline: float) -> bytes:
    """What the server's acceptance holds. OSError for a refusal."""
    link.settimeout(seconds_left(deadline))
    with contextlib.suppress(BrokenPipeError):  # a server that refuses at once still says why
        socket.send_fds(link, [packet], [] if fd is None else [fd])
    answer = link.recv(1024)
    if answer[:1] != _ACCEPTED:
        raise ConnectionRefusedError(answer[1:].decode(errors="replace"))
    return answer[1:]


def _is_same_user(link: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid() != _OVERFLOW_UID)


def _challenge(link: socket.socket, ticket: bytes, deadline: float) -> None:
    (cookie,) = struct.unpack("Q", link.getsockopt(socket.SOL_SOCKET, _SO_COOKIE, 8))
    identity = struct.pack("<Q36s", cookie, Path("/proc/sys/kernel/random/boot_id").read_bytes())
    challenge, expected = (hmac.digest(ticket, kind + identity, "sha256")[:16] for kind in (_CHALLENGE, _ACCEPTED))
    if not hmac.compare_digest(ask(link, _CHALLENGE + challenge, link.fileno(), deadline), expected):
        raise PermissionError("another program than the server listens at its local socket")


def _connect_at(address: str, ticket: bytes, deadline: float) -> socket.socket:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        link.settimeout(seconds_left(deadline))
        link.connect(address)
        if not (address.startswith("\0") and _is_same_user(link)):
            _challenge(link, ticket, min(deadline, time.monotonic() + _PROOF_S))
    except BaseException:
        with link, contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)  # whoever listens may have this end too
        raise
    return link


def connect(place: Message, deadline: float) -> socket.socket:
    """By name, or else by the file that reaches other network namespaces. OSError if the server is at neither."""
    if not place.name.startswith("helixkv-") or "\0" in place.path:
        raise ConnectionError("not a helixkv socket")
    try:
        return _connect_at("\0" + place.name, place.ticket, deadline)
    except OSError as error:
        if not place.path:
            raise ConnectionError(f"{error}; a server in another container needs --local-socket") from None
    try:
        return _connect_at(place.path, place.ticket, deadline)
    except OSError as error:
        raise ConnectionError(f"{place.path}: {error}") from None
