"""Every failure of a call is an `Error`, whose text names the cause."""


class Error(Exception):
    """Raised as it is when the server's drive fails, or a named context has lost blocks."""


class DamagedError(Error):
    """A message did not match its checksum. Sending it again may do better, so the client does that first."""


class InvalidError(Error, ValueError):
    """Bad input, or something that this release cannot do."""


class NotFoundError(Error):
    """No such namespace or context. A cache miss is no error."""


class ExistsError(Error):
    """The name has another spec."""


class BusyError(Error):
    """Others hold all the room; try again."""


class NoSpaceError(Error):
    """It cannot fit the server's budgets, however long you wait."""


class DeniedError(Error):
    """The token is missing or unknown, or lacks the right."""


class DeadlineError(Error, TimeoutError):
    """The call's time ran out."""


class UnavailableError(Error, ConnectionError):
    """The server is absent or stopping."""


# By gRPC's status code.
_KINDS: dict[int, type[Error]] = {
    1: UnavailableError,  # CANCELLED
    3: InvalidError,  # INVALID_ARGUMENT
    4: DeadlineError,  # DEADLINE_EXCEEDED
    5: NotFoundError,  # NOT_FOUND
    6: ExistsError,  # ALREADY_EXISTS
    7: DeniedError,  # PERMISSION_DENIED
    8: BusyError,  # RESOURCE_EXHAUSTED
    9: NoSpaceError,  # FAILED_PRECONDITION
    12: InvalidError,  # UNIMPLEMENTED
    14: UnavailableError,  # UNAVAILABLE
    16: DeniedError,  # UNAUTHENTICATED
}
_DATA_LOSS = 15


def error_of(code: int, details: str, address: str) -> Error:
    """For a call that ended with this gRPC status."""
    is_damage = code == _DATA_LOSS and details.startswith("the network damaged")
    kind = DamagedError if is_damage else _KINDS.get(code, Error)
    return kind(f"{address}: {details}" if kind in (UnavailableError, DeadlineError) else details)
