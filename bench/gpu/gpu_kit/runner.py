"""Runs the steps in a worker, under time limits, and replaces a worker that fails, crashes or hangs.

It imports neither torch nor CUDA, so that nothing on the GPU can stop it from writing the report.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from . import worker
from .host import Host
from .plan import STAGE_LIMIT_S, STAGES, Step
from .report import Check, Report, StepReport

NO_GPU = 77
_CARD_S, _DEATH_S = 60, 3
_MODELS_BYTES = 20 << 30
_REHEARSAL_PATIENCE = 5  # the emulator has only the CPU, which may be busy


class Worker:
    def __init__(self, host: Host) -> None:
        context = multiprocessing.get_context("spawn")
        self._link, theirs = context.Pipe()
        self._process = context.Process(target=worker.serve, args=(host, theirs))
        self._process.start()
        theirs.close()

    def run(self, step: Step, limit_s: float, found: StepReport) -> worker.End:
        deadline = time.monotonic() + limit_s
        try:
            self._link.send(step)
            while self._link.poll(max(deadline - time.monotonic(), 0)):
                if isinstance(message := self._link.recv(), worker.End):
                    return message
                found.findings.append(message)
        except (EOFError, OSError):
            self._process.join(_DEATH_S)
            return worker.End(f"its Python process died with status {self._process.exitcode}")
        self._signal(os.kill, signal.SIGUSR1)
        time.sleep(0.2)  # for its stacks to reach the log
        return worker.End(f"it was ended after {limit_s:.0f} s; log.txt shows where it was")

    def _signal(self, send: Callable[[int, int], None], number: int) -> None:
        assert self._process.pid
        with contextlib.suppress(ProcessLookupError):
            send(self._process.pid, number)

    def close(self) -> None:
        """A process that is stuck in the driver may outlive even this."""
        self._signal(os.killpg, signal.SIGKILL)
        self._process.kill()
        self._process.join(_DEATH_S)


def _run_stage(host: Host, stage: str, steps: list[Step], started: float, patience: float, report: Report) -> None:
    deadline, current = started + STAGE_LIMIT_S * patience, None
    try:
        for step in steps:
            report.steps.append(found := StepReport(stage, step.name))
            start = time.monotonic()
            if start < deadline:
                current = current or Worker(host)
                end = current.run(step, min(step.limit_s * patience, deadline - start), found)
            else:
                end = worker.End("the stage had no time left for it")
            if end.lacks_package and host.emulated:
                found.skipped = f"{end.error}; rehearse with a Python that has torch and transformers"
            elif end.error:
                found.findings.append(Check("the step", False, end.error))
                if current:  # an error in CUDA lasts as long as the process
                    current.close()
                    current = None
            found.seconds = time.monotonic() - start
            print("", *found.lines(host.emulated), sep="\n", flush=True)
            report.write(host.out)
    finally:
        if current:
            current.close()


@contextlib.contextmanager
def _host_for(kit: Path, options: argparse.Namespace) -> Iterator[Host]:
    """Models go to shared memory if that has room, since a drive may take minutes to write them."""
    memory = Path("/dev/shm")
    has_room = not options.rehearse and os.access(memory, os.W_OK) and shutil.disk_usage(memory).free >= _MODELS_BYTES
    with contextlib.ExitStack() as stack:
        on_disk, in_memory = (
            Path(stack.enter_context(tempfile.TemporaryDirectory("", "gpu-kit-", parent, ignore_cleanup_errors=True)))
            for parent in (options.work, memory if has_room else options.work)
        )
        yield Host(kit, options.rehearse, options.out, on_disk, in_memory)


def _find_card(host: Host, patience: float, report: Report) -> bool:
    """Whether there may be one. If the probe crashes or hangs, the steps may say more."""
    command, environment = [str(host.kit / "bin/gpu_probe"), "card"], os.environ | host.variables()
    try:
        probe = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_CARD_S * patience)
        status, said = probe.returncode, probe.stdout.strip() or probe.stderr.strip()
    except (OSError, subprocess.TimeoutExpired) as error:
        status, said = 1, str(error)
    if status:
        report.steps.append(StepReport("host", "card", [Check("finding a GPU", False, said)]))
    else:
        card = json.loads(said)
        report.host["card"] = f"{card['count']} x {card['name']}, {card['memory_bytes'] / 2**30:.0f} GiB"
    return status != NO_GPU


def _parse() -> tuple[argparse.Namespace, dict[str, list[Step]]]:
    parser = argparse.ArgumentParser(prog="gpu-kit/run", description="Checks and measures helixkv on this host's GPU.")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets the report and the log")
    parser.add_argument("--stage", choices=STAGES, action="append", help="run only this stage; may be repeated")
    parser.add_argument("--only", action="append", metavar="TEXT", help="run only the steps with this in their names")
    parser.add_argument("--rehearse", action="store_true", help="use the emulator and tiny sizes, with no GPU")
    parser.add_argument("--work", type=Path, metavar="DIR", help="a place on the drive to measure (default: /var/tmp)")
    parser.add_argument("--patience", type=float, metavar="FACTOR", help="multiplies the time limits")
    options = parser.parse_args()
    if options.patience is None:
        options.patience = _REHEARSAL_PATIENCE if options.rehearse else 1
    if not 0 < options.patience <= 1000:
        parser.error("--patience must be above 0, and at most 1000")
    stages = {name: steps for name, steps in STAGES.items() if name in (options.stage or STAGES)}
    names, texts = [step.name for steps in stages.values() for step in steps], options.only or [""]
    for text in texts:
        if not any(text in name for name in names):
            parser.error(f"no step has {text!r} in its name; they are: {', '.join(names)}")
    chosen = {name: [each for each in steps if any(t in each.name for t in texts)] for name, steps in stages.items()}
    # /tmp is often in memory.
    work = options.work or Path("/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir())
    options.out, options.work = options.out.resolve(), work.resolve()
    try:
        for directory in (options.out, options.work):
            directory.mkdir(parents=True, exist_ok=True)
        (options.out / "log.txt").write_text("")
    except OSError as error:
        parser.error(str(error))
    return options, {name: steps for name, steps in chosen.items() if steps}


def main(kit: Path) -> NoReturn:
    options, stages = _parse()
    started = time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ["HF_HUB_OFFLINE"] = "1"
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):  # CUDA IPC cannot share expandable segments
        os.environ.pop(name, None)
    if options.rehearse:
        os.environ.setdefault("EMULATED_GPUS", "1")
        os.environ["OMP_NUM_THREADS"] = "1"  # on such small tensors, torch's other threads would only spin
    with _host_for(kit, options) as host:
        report = Report(host.emulated, {"card": "no usable GPU", **host.describe()})
        report.write(host.out)
        has_gpu = _find_card(host, options.patience, report)
        (host.out / "log.txt").write_text(f"$ export LD_LIBRARY_PATH={host.variables()['LD_LIBRARY_PATH']}\n")
    print(*report.heading(), sep="\n", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        for stage, steps in stages.items() if has_gpu else ():
            with _host_for(kit, options) as host:
                _run_stage(host, stage, steps, started, options.patience, report)
            started = time.monotonic()
        report.finished = True
    report.write(options.out)
    print("", *report.summary(), f"The report is {options.out / 'report.txt'}", sep="\n", flush=True)
    # An ordinary exit would wait for a worker that cannot be killed.
    os._exit(0 if report.passed else 1 if has_gpu else NO_GPU)
