"""Cancels calls whose server has been silent for too long, since gRPC's deadline can only bound a whole call."""

import math
import threading
import time
from collections.abc import Iterator
from typing import Any

from ._errors import DeadlineError


def seconds_left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 1e-6)


def silence_error(address: str, seconds: float) -> DeadlineError:
    return DeadlineError(f"{address}: the server was silent for {seconds:g} s")


class Watchdog:
    """Any thread. Its own runs only while there have been waits of late, and sleeps through those that end in time."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._changed = threading.Condition(threading.Lock())
        self._deadlines: dict[Any, float] = {}
        self._wakes_at = math.inf

    def responses(self, call: Any, seconds: float) -> Iterator[bytes]:
        """Only the time that the caller spends waiting for one counts."""
        while True:
            self._watch(call, time.monotonic() + seconds)
            try:
                received = next(call, None)
            finally:
                if self._deadlines.pop(call, None) is None:
                    raise silence_error(self._address, seconds) from None
            if received is None:
                return
            yield received

    def _watch(self, call: Any, deadline: float) -> None:
        with self._changed:
            self._deadlines[call] = deadline
            if deadline < self._wakes_at:
                if self._wakes_at == math.inf:
                    threading.Thread(target=self._run, name="helixkv watchdog", daemon=True).start()
                self._wakes_at = deadline
                self._changed.notify()

    def _run(self) -> None:
        with self._changed:
            while self._wakes_at < math.inf:
                if self._changed.wait(self._wakes_at - time.monotonic()):
                    continue
                now, self._wakes_at = time.monotonic(), math.inf
                for call, deadline in self._deadlines.copy().items():
                    if deadline > now:
                        self._wakes_at = min(self._wakes_at, deadline)
                    elif self._deadlines.pop(call, None) is not None:
                        call.cancel()
