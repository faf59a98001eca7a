"""A process that runs steps one after another, so that torch is imported once. What it prints goes to the log."""

import contextlib
import faulthandler
import importlib
import json
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from .host import Host
from .report import Check, Finding

T = TypeVar("T")
_HOST_PACKAGES = ("numpy", "torch", "transformers", "safetensors")


class ProgramError(Exception):
    def __init__(self, name: str, status: int, lines: list[str]) -> None:
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        telling = [line for line in lines if line.startswith("FAILED")][:3] or lines[-2:]
        super().__init__(f"{name} {how}: {'; '.join(telling) or 'see log.txt'}")


@dataclass(frozen=True)
class End:
    error: str = ""
    lacks_package: bool = False


@dataclass(frozen=True)
class Session:
    """What a step is given."""

    host: Host
    runner: Connection

    def size(self, on_card: T, emulated: T) -> T:
        return emulated if self.host.emulated else on_card

    def add(self, finding: Finding) -> None:
        print(*finding.lines(self.host.emulated), sep="\n")
        self.runner.send(finding)

    def within(self, name: str, error: float, bound: float) -> None:
        self.add(Check(name, error <= bound, f"error {error:.2g}, bound {bound:.2g}"))

    def _start(self, program: str, arguments: tuple[object, ...], settings: dict[str, str], stderr: Any) -> Any:
        command, variables = [str(self.host.kit / "bin" / program), *map(str, arguments)], self.host.variables()
        print("$", shlex.join([*(f"{name}={value}" for name, value in settings.items()), *command]))
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
        environment = os.environ | variables | settings
        return subprocess.Popen(command, cwd=self.host.in_memory, env=environment, errors="replace", **streams)

    def run(self, program: str, *arguments: object, **settings: str) -> list[str]:
        """Gives the lines that it printed."""
        lines = []
        with self._start(program, arguments, settings, subprocess.STDOUT) as process:
            for line in process.stdout:
                print(line, end="")
                lines.append(line.strip())
        if process.returncode:
            raise ProgramError(program, process.returncode, lines)
        return lines

    def json(self, program: str, *arguments: object, **settings: str) -> Any:
        return json.loads(next(line for line in self.run(program, *arguments, **settings) if line.startswith("{")))

    @contextlib.contextmanager
    def server(self, *flags: object) -> Iterator[Any]:
        """Gives what `helixkv serve` prints once it is ready. After a failure the runner ends the server."""
        process = self._start("helixkv", ("serve", "--json", "--listen=127.0.0.1:0", *flags), {}, None)
        if ready := process.stdout.readline():
            yield json.loads(ready)
            process.terminate()
        if process.wait() or not ready:
            logged = (self.host.out / "log.txt").read_text(errors="replace").splitlines()
            raise ProgramError("helixkv serve", process.returncode, logged[-1:])


def _end_with_runner() -> None:
    runner = multiprocessing.parent_process()
    assert runner
    runner.join()
    os.killpg(0, signal.SIGKILL)


def serve(host: Host, runner: Connection) -> None:
    """It leads a process group, which has all the programs that it starts."""
    os.setsid()
    threading.Thread(target=_end_with_runner, daemon=True).start()
    log = os.open(host.out / "log.txt", os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    sys.stdout = sys.stderr  # which holds no line back
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    while True:
        step = runner.recv()
        print(f"\n==== {step.name}")
        try:
            module, function = step.function.split(".")
            getattr(importlib.import_module(f"gpu_kit.{module}"), function)(Session(host, runner), *step.arguments)
            runner.send(End())
        except Exception as error:
            traceback.print_exc()
            lacks_package = isinstance(error, ModuleNotFoundError) and error.name in _HOST_PACKAGES
            runner.send(End(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}", lacks_package))
