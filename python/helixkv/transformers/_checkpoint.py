"""Whether a model in memory is exactly what some files hold, so that it may share blocks with all that load them."""

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from safetensors import safe_open
from transformers import AutoConfig

from .._checksum import checksums
from .._model import fingerprint, weight_files
from ._state import State, Structure, core_of

_log = logging.getLogger("helixkv")


@dataclass(frozen=True)
class Checkpoint:
    fingerprint: bytes
    is_rounded: bool  # the model has the files' values in a narrower dtype


class _DifferentError(Exception):
    pass


def _directories(name: str) -> list[Path]:
    """Of a hub id, every revision that has been downloaded."""
    if name and Path(name).is_dir():
        return [Path(name)]
    return sorted(Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--")).glob("snapshots/*"))


def _check_structure(core: Any, state: State, directory: Path) -> set[str]:
    """Beside a model without weights that is made from the config file. Returns the tensors that files must hold."""
    config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    with torch.device("meta"):
        fresh = type(core)._from_config(config, dtype=core.dtype)
    for module in fresh.modules():
        # Such buffers, RoPE's frequencies among them, are computed from the config.
        for name in module._non_persistent_buffers_set:
            module._buffers[name] = torch.empty_like(module._buffers[name], device="cpu")
        if module._non_persistent_buffers_set:
            fresh._init_weights(module)
    expected = Structure(fresh)
    if expected.facts != state.structure.facts or expected.tensors.keys() != state.checksums.keys():
        raise _DifferentError("its config or its modules differ")
    computed = {name: tensor for name, tensor in expected.tensors.items() if not tensor.is_meta}
    if checksums(computed.values()) != [state.checksums[name] for name in computed]:
        raise _DifferentError("its buffers differ")
    return expected.tensors.keys() - computed.keys()


def _as_saved(core: Any, name: str, tensor: Any) -> dict[str, Any]:
    """transformers renames some tensors as it loads them, and joins others, such as a layer's experts."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(core, {name: tensor.detach()}))


def _check_weights(core: Any, state: State, names: set[str], paths: list[Path]) -> bool:
    """Returns whether any were rounded."""
    is_rounded, tensors = False, state.structure.tensors
    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        files = {name: file for file in opened for name in file.keys()}  # noqa: SIM118
        saved = {id(tensors[name]) for name in names & files.keys()}
        for name in sorted(names):
            if name in files:
                parts, sums = {name: tensors[name]}, [state.checksums[name]]
            elif id(tensors[name]) in saved and core.config.get_text_config().tie_word_embeddings:
                continue
            else:
                parts = _as_saved(core, name, tensors[name])
                sums = checksums(part.contiguous() for part in parts.values())
            for (part, tensor), checksum in zip(parts.items(), sums, strict=True):
                original = files[part].get_tensor(part)
                cast = original.to(tensor.dtype)
                if checksums([cast]) != [checksum]:
                    raise _DifferentError(f"its {part} differs")
                if not is_rounded and tensor.dtype not in (original.dtype, torch.float32):
                    is_rounded = not torch.equal(cast.to(original.dtype), original)
    return is_rounded


def find_checkpoint(model: Any, state: State) -> Checkpoint | None:
    """Where the model says that it came from is only a hint of where to look."""
    core = core_of(model)
    for directory in _directories(str(core.name_or_path or "")):
        try:
            paths = [directory / name for name in ["config.json", *weight_files(directory)]]
            before = [path.stat().st_ctime_ns for path in paths]
            is_rounded = _check_weights(core, state, _check_structure(core, state, directory), paths[1:])
            found = Checkpoint(fingerprint(directory), is_rounded)
            if state.autocast is None and before == [path.stat().st_ctime_ns for path in paths]:
                return found
        except Exception as error:  # whatever cannot be compared is not shared
            _log.info("helixkv: the model is not the one in %s: %r", directory, error)
    return None
