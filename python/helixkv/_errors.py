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
