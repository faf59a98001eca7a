"""Objects that live in processes of their own. These fork from one that has imported vLLM, which takes long."""

import multiprocessing
import traceback
from functools import partial

PATIENCE_S = 900

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["vllm.entrypoints.llm", "vllm.v1.engine.core", "vllm.v1.worker.cpu_worker"])


class RemoteError(Exception):
    pass


def _serve(pipe, kind):
    target = None
    while call := pipe.recv():
        name, arguments, options = call
        try:
            if target is None:
                target, result = kind(*arguments, **options), None
            else:
                result = getattr(target, name)(*arguments, **options)
            pipe.send((True, result))
        except Exception:
            pipe.send((False, traceback.format_exc()))


class Remote:
    """Its methods are those of the object. EOFError means that the process has died."""

    def __init__(self, kind):
        self._pipe, theirs = _context.Pipe()
        self.process = _context.Process(target=_serve, args=(theirs, kind))
        self.process.start()
        theirs.close()

    def call(self, name, *arguments, **options):
        self._pipe.send((name, arguments, options))
        assert self._pipe.poll(PATIENCE_S), f"{name} hangs"
        succeeded, result = self._pipe.recv()
        if not succeeded:
            raise RemoteError(result)
        return result

    def __getattr__(self, name):
        return partial(self.call, name)

    def kill(self):
        self.process.kill()
        self.process.join()
