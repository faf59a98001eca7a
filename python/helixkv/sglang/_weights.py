"""Notices when SGLang changes its weights in place, of which it tells a back end nothing."""

import inspect
import logging
import re

from sglang.srt.runtime_context import get_model, get_serving

from .._connector import after_each_call
from .._errors import InvalidError

log = logging.getLogger("helixkv.sglang")

_UPDATES = re.compile("(update|load)_weights.*|begin_weight_update")
_is_watching = _has_updated = False  # of the process, since a back end may be detached and attached again


def _note_update() -> None:
    global _has_updated
    if not _has_updated:
        log.warning("helixkv: the weights have changed, so this process reads and writes no more pages")
    _has_updated = True


def _watch_updates() -> None:
    global _is_watching
    try:
        from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
    except ImportError as error:
        raise InvalidError(f"helixkv cannot see this SGLang's weight updates: {error}; install SGLang 1.0") from error
    for name in filter(_UPDATES.fullmatch, list(vars(WeightUpdater))):
        after_each_call(WeightUpdater, name, _note_update)
    _is_watching = True


class WeightWatcher:
    """An update may leave old pages in the host pool to be written later, so no key is safe after one."""

    def __init__(self, has_model_id: bool) -> None:
        if not _is_watching:
            if not has_model_id and any(
                call.function.startswith("attach_hicache_storage") for call in inspect.stack(0)
            ):
                raise InvalidError(
                    "helixkv cannot tell whether SGLang has updated its weights since it started; "
                    "attach the back end at launch, or set helixkv's model_id to a name for exactly these weights"
                )
            _watch_updates()
        self._model, self._serving = get_model(), get_serving()
        self._first_label = self._label()

    def _label(self) -> tuple[str, str]:
        return self._model.model_path, self._serving.weight_version

    def have_changed(self) -> bool:
        return _has_updated or self._label() != self._first_label
