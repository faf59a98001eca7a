"""Steps that only run one of the kit's programs, and so need no torch."""

from .report import Check
from .worker import Session


def passes(session: Session, program: str, *arguments: str) -> None:
    """The emulator is too slow for the long cases."""
    if session.host.emulated:
        arguments = tuple(each for each in arguments if each.lstrip("-") != "long")
    lines = session.run(program, *arguments)
    session.add(Check(" ".join([program, *arguments]), True, lines[-1]))
