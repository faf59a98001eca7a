"""Watches a worker's model for new weights and adapters, of which vLLM tells a connector nothing."""

import contextlib
import os
from typing import Any

from .._checksum import checksums
from .._connector import adapter_digest, after_each_call
from .._errors import Error
from ._compat import adapter_loader
from ._messages import Plan, Transfer


class WeightWatcher:
    """On the model's thread. Without a worker there is no model to watch."""

    def __init__(self, worker: Any) -> None:
        self._runner = runner = worker and worker.model_runner
        self._adapters: dict[int, bytes] = {}  # of the files, when each was loaded
        self._was_reloaded = self._may_have_changed = False
        self._first_epoch = 0  # that can be of the weights as they are
        self._changed_at: int | None = None
        self._checksums = self._read()
        if runner:
            after_each_call(worker, "apply_model", self._note_access)
            after_each_call(runner, "reload_weights", self._note_reload)
            if hasattr(runner.get_model(), "load_weights"):  # which trainers call directly
                after_each_call(runner.get_model(), "load_weights", self._note_reload)
            if loader := adapter_loader(runner):
                self._watch_adapters(*loader)

    def _read(self) -> list[bytes]:
        parameters = self._runner.get_model().parameters() if self._runner else ()
        try:
            return checksums(parameter for parameter in parameters if not parameter.is_meta)
        except RuntimeError:  # weights that cannot be read never pass for unchanged
            return [os.urandom(16)]

    def _note_reload(self) -> None:
        self._was_reloaded = True

    def _note_access(self) -> None:
        self._may_have_changed = True

    def _watch_adapters(self, owner: Any, name: str) -> None:
        load = getattr(owner, name)

        def watched(lora: Any, *arguments: Any, **options: Any) -> Any:
            loaded = load(lora, *arguments, **options)
            self._adapters[lora.lora_int_id] = b""
            with contextlib.suppress(Error, OSError):
                self._adapters[lora.lora_int_id] = adapter_digest(os.path.expanduser(lora.lora_path))
            return loaded

        setattr(owner, name, watched)

    def check(self, plan: Plan) -> None:
        """Before any of the plan's transfers."""
        if plan.has_work and (self._was_reloaded or self._may_have_changed or plan.follows_reset):
            self._may_have_changed = False
            before, self._checksums = self._checksums, self._read()
            if self._was_reloaded or before != self._checksums:
                self._was_reloaded, self._first_epoch, self._changed_at = False, plan.epoch + 1, plan.step

    def is_current(self, transfer: Transfer) -> bool:
        """Whether its keys name the weights that this worker has."""
        if transfer.epoch < self._first_epoch:
            return False
        return not transfer.adapter or self._adapters.get(transfer.adapter[0]) in (None, transfer.adapter[1])

    def take_change(self) -> int | None:
        """The step at which it found new weights, if it has since the last call."""
        step, self._changed_at = self._changed_at, None
        return step
