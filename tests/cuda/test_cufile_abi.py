"""The module declares cuFile's ABI itself. This compares that with NVIDIA's header, from a toolkit or a wheel."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FIELDS = [
    ("hx_cufile_result", "error", "CUfileError_t", "err"),
    ("hx_cufile_result", "cuda_error", "CUfileError_t", "cu_err"),
    ("hx_cufile_properties", "storage_flags", "CUfileDrvProps_t", "nvfs.dstatusflags"),
    ("hx_cufile_description", "type", "CUfileDescr_t", "type"),
    ("hx_cufile_description", "handle.fd", "CUfileDescr_t", "handle.fd"),
    ("hx_cufile_description", "operations", "CUfileDescr_t", "fs_ops"),
]
FACTS = [
    "sizeof(hx_cufile_result) == sizeof(CUfileError_t)",
    "sizeof(hx_cufile_properties) >= sizeof(CUfileDrvProps_t)",
    "sizeof(hx_cufile_description) == sizeof(CUfileDescr_t)",
    "(int)HX_CUFILE_SUCCESS == CU_FILE_SUCCESS && (int)HX_CUFILE_OPAQUE_FD == CU_FILE_HANDLE_TYPE_OPAQUE_FD",
    *(f"offsetof({a}, {x}) == offsetof({b}, {y})" for a, x, b, y in FIELDS),
    *(f"sizeof((({a} *)0)->{x}) == sizeof((({b} *)0)->{y})" for a, x, b, y in FIELDS),
]


def test_the_declarations_match_nvidias(build_dir):
    wheels = build_dir.glob("interop/*/lib/*/site-packages/nvidia/*/include/cufile.h")
    header = next((path for path in [Path("/usr/local/cuda/include/cufile.h"), *wheels] if path.exists()), None)
    if not header:
        pytest.skip("neither the CUDA toolkit nor an interop environment has cufile.h")
    types, functions = re.split(
        r"\n(?=hx_cufile_result cuFile)", (ROOT / "gpu/cuda/cufile_abi.h").read_text(), maxsplit=1
    )
    for ours, _, theirs, _ in FIELDS:  # so that the compiler refuses any other difference in a signature
        functions = functions.replace(ours, theirs)
    checks = "".join(f'_Static_assert({fact}, "");\n' for fact in FACTS)
    compiler = ["cc", "-fsyntax-only", "-D_GNU_SOURCE", "-I/usr/local/cuda/include", "-xc", "-"]
    subprocess.run(compiler, input=f'#include "{header}"\n{types}\n{functions}{checks}', text=True, check=True)
