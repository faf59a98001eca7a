"""What identifies the model that vLLM or SGLang serves: the files that it loads, and its environment."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ._connector import digest
from ._errors import InvalidError, NotFoundError
from ._model import file_digest, fingerprint, indexed_files, model_directory, weight_files

_SAFETENSORS_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "layered")
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_MEDIA_FILES = ("*processor_config.json", "tekken.json")
_SET_MODEL_ID = "set helixkv's model_id to a name for exactly these weights"
# Variables that quantise, fake a part of the model, or decode media in another way.
_CHANGES_KV = re.compile("QUANT|FP8|FP4|INT4|INT8|W4A|SIMULAT|FORCE_LOAD_FORMAT|SHUFFLE_KV|VIDEO_LOADER|_PIXELS|RESIZE")


def environment(prefix: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(prefix) and _CHANGES_KV.search(name)}


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    name: str  # a directory or a hub id
    revision: str | None
    model_id: str | None
    load_format: str  # "auto" means Hugging Face's files
    config_name: str = "config.json"
    runs_code: bool
    takes_media: bool

    def directory(self) -> Path | None:
        try:
            return model_directory(self.name, self.revision, self.config_name)
        except NotFoundError as error:
            if self.model_id:
                return None
            raise NotFoundError(f"{error}, or {_SET_MODEL_ID}") from None

    def _weight_files(self, directory: Path) -> list[str]:
        """Both engines read what the index names, or else every file that matches."""
        if self.load_format == "dummy":
            return []
        if self.load_format not in (*_SAFETENSORS_FORMATS, "mistral"):
            raise InvalidError(
                f"helixkv cannot tell which weights --load-format {self.load_format} reads; {_SET_MODEL_ID}"
            )
        stem, pattern = ("consolidated", "consolidated*") if self.load_format == "mistral" else ("model", "*")
        if (index := directory / f"{stem}.safetensors.index.json").exists():
            return indexed_files(index)
        if names := sorted(path.name for path in directory.glob(f"{pattern}.safetensors")):
            return names
        raise NotFoundError(f"{directory} has no safetensors; {_SET_MODEL_ID}")

    def _other_files(self, directory: Path) -> list[Path]:
        patterns = _QUANTIZATION_FILES + _MEDIA_FILES * self.takes_media + ("*.py",) * self.runs_code
        return sorted(path for pattern in patterns for path in directory.glob(pattern))

    def files(self) -> list[Path]:
        """All that the fingerprint depends on."""
        if not (directory := self.directory()):
            return []
        names = [] if self.model_id else [self.config_name, *self._weight_files(directory)]
        return [directory / name for name in names] + self._other_files(directory)

    def fingerprint(self) -> bytes:
        """That of docs/reference/models.md, if the engine reads just the files that the helixkv command does."""
        directory, files = self.directory(), self.files()
        try:
            if directory and files == [directory / name for name in ["config.json", *weight_files(directory)]]:
                return fingerprint(directory)
            digests = [(path.name, file_digest(path)) for path in files]
        except OSError as error:
            raise NotFoundError(f"cannot read {error.filename}: {error.strerror}; {_SET_MODEL_ID}") from None
        if self.model_id:
            return digest("helixkv model id", self.model_id, *digests)
        return digest("helixkv model files", digests)
