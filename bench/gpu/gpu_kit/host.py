"""Where the kit's programs and files are on this host, and what the host is."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

_TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
_SETTINGS = ("HELIXKV_", "HX_", "CUDA_VISIBLE_DEVICES", "EMULATED_")


@dataclass(frozen=True)
class Host:
    kit: Path
    emulated: bool
    out: Path
    on_disk: Path  # this and `in_memory` are emptied after each stage
    in_memory: Path

    def variables(self) -> dict[str, str]:
        """For the kit's programs alone: its libraries must not take the place of Python's or torch's own.

        The libraries in torch's wheels come before the toolkit's, so that torch and helixkv use one cuBLAS.
        """
        wheels = [folder for site in sys.path for folder in sorted(Path(site).glob("nvidia/*/lib"))]
        folders = [self.kit / "emulator", self.kit / "lib"] if self.emulated else [self.kit / "lib", *wheels]
        path = [*map(str, folders), os.environ.get("LD_LIBRARY_PATH"), str(_TOOLKIT / "lib64")]
        # The host's OpenSSL settings and hwloc plugins are for other versions of those libraries.
        apart = {"OPENSSL_CONF": os.devnull, "HWLOC_PLUGINS_PATH": os.devnull}
        return {"LD_LIBRARY_PATH": ":".join(filter(None, path)), "XDG_CACHE_HOME": str(self.on_disk), **apart}

    def describe(self) -> dict[str, str]:
        facts = {"helixkv": (self.kit / "revision").read_text().strip()}
        facts["system"] = f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores"
        facts["python"] = ", ".join([platform.python_version(), *map(_version_of, ("torch", "transformers"))])
        if not self.emulated and shutil.which("nvidia-smi"):
            facts["nvidia-smi"] = _driver_facts()
        if settings := [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_SETTINGS)]:
            facts["settings"] = " ".join(each for each in settings if not each.startswith("HELIXKV_TOKEN"))
        return facts


def _version_of(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def _driver_facts() -> str:
    fields = ["driver_version", "pcie.link.gen.max", "pcie.link.width.max", "power.limit", "memory.used"]
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader"]
    try:
        values = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        return str(error)
    return ", ".join(map(" ".join, zip(fields, values.partition("\n")[0].split(", "), strict=False)))
