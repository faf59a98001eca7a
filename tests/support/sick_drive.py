"""Makes a running server's writes fail, with no help from the server."""

import contextlib
import resource
from collections.abc import Iterator

from support.binary import Server


@contextlib.contextmanager
def limit_file_size(server: Server, most_bytes: int = 0) -> Iterator[None]:
    """Meanwhile the kernel refuses every write past that much of a file."""
    before = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (most_bytes, before[1]))
    try:
        yield
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, before)
