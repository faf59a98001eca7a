"""A TCP relay on loopback, which stands in for a network that fails."""

import contextlib
import math
import socket
import threading
import time


class Relay:
    def __init__(self, port: int) -> None:
        self.target = ("127.0.0.1", port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.accepted = self.relayed_bytes = self.flips = 0
        self.marker: bytes | None = None  # wherever these bytes pass, in either direction, one bit of them is flipped
        self.max_flips = math.inf
        self.last_words: bytes | None = None  # a connection is closed in place of carrying these
        self.held_words: bytes | None = None  # a connection waits before it carries these, until they are None again
        self.is_holding = False
        self._is_cut = self._drops_responses = False
        self._lost: set[socket.socket] = set()
        self._sockets: list[socket.socket] = []
        self._threads: list[threading.Thread] = []
        self._spawn(self._accept)

    def lose_connections(self) -> None:
        """The open ones carry nothing more, and neither end is told."""
        self._lost.update(self._sockets)

    def cut(self) -> None:
        """The same for new ones too."""
        self._is_cut = True
        self.lose_connections()

    def drop_responses(self) -> None:
        """Requests still arrive, on new connections too, but nothing comes back."""
        self._drops_responses = True
        self._lost.update(self._sockets[1::2])

    def mend(self) -> None:
        """Each end then finds its old connections closed."""
        self._is_cut = self._drops_responses = False
        ends = list(self._sockets)
        for near, far in zip(ends[::2], ends[1::2], strict=True):
            if far in self._lost:
                _shut(near)
                _shut(far)

    def close(self) -> None:
        self.held_words = None
        _shut(self.listener)
        self._threads[0].join()
        for end in self._sockets:
            _shut(end)
        for thread in self._threads:
            thread.join()
        for end in [self.listener, *self._sockets]:
            end.close()

    def _spawn(self, job, *arguments) -> None:
        self._threads.append(threading.Thread(target=job, args=arguments, daemon=True))
        self._threads[-1].start()

    def _accept(self) -> None:
        while True:
            try:
                near = self.listener.accept()[0]
            except OSError:
                return
            self.accepted += 1
            try:
                far = socket.create_connection(self.target)
            except OSError:
                near.close()
                continue
            self._sockets += [near, far]
            if self._is_cut:
                self._lost.update([near, far])
            if self._drops_responses:
                self._lost.add(far)
            for source, sink in [(near, far), (far, near)]:
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._spawn(self._pump, source, sink)

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                if source in self._lost:
                    continue
                if self.last_words and self.last_words in data:
                    break
                while (words := self.held_words) and words in data:
                    self.is_holding = True
                    time.sleep(0.01)
                if (marker := self.marker) and marker in data and self.flips < self.max_flips:
                    data = data.replace(marker, bytes([marker[0] ^ 1]) + marker[1:])
                    self.flips += 1
                self.relayed_bytes += len(data)
                sink.sendall(data)
        if source not in self._lost:
            _shut(sink)


def _shut(end: socket.socket) -> None:
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
