"""libhelixkv as a program outside the project sees it, and the examples that the docs give."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.binary import PATIENCE_S

ROOT = Path(__file__).parents[2]


def output_of(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, timeout=PATIENCE_S, **options).stdout


def example(page: str, language: str, index: int = 0) -> str:
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[index]


def test_it_exports_the_public_functions_and_nothing_else(build_dir):
    headers = "".join(path.read_text() for path in (ROOT / "include/helixkv").glob("*.h"))
    declared = set(re.findall(r"^HX_PUBLIC .*?(hx_\w+)\(", headers, re.MULTILINE))
    symbols = output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols", build_dir / "libhelixkv.so")
    assert "hx_client_get" in declared and set(symbols.split()) == declared


def test_a_program_that_only_connects_loads_no_store(build_dir):
    assert not re.search("rocksdb|uring|yaml|helixkv_store", output_of("ldd", build_dir / "libhelixkv.so"))
    module = build_dir / "libhelixkv_store.so"
    assert "rocksdb" in output_of("ldd", module)
    symbols = output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols", module).split()
    assert [name for name in symbols if not name.startswith("__odr_asan")] == ["hx_store_module_entry"]


@pytest.mark.parametrize(
    ("index", "printed"),
    [
        (0, "matched 32 tokens, same bytes\n"),
        (1, "first layer of 16 tokens\nsecond layer of 16 tokens\n"),
        (2, "matched 992 tokens; the window has blocks 54 to 61 at offset 1015808\n"),
        (3, "matched 32 tokens\n"),
    ],
)
def test_the_c_examples(helixkv, build_dir, tmp_path, index, printed):
    sanitizers = re.search(r"^HELIXKV_SANITIZE:\w+=(.*)", (build_dir / "CMakeCache.txt").read_text(), re.MULTILINE)[1]
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", *([f"-fsanitize={sanitizers}"] if sanitizers else [])]
    linking = [f"-I{ROOT}/include", f"-L{build_dir}", f"-Wl,-rpath,{build_dir}", "-lhelixkv"]
    (tmp_path / "example.c").write_text(example("guides/clients.md", "c", index))
    output_of(os.environ.get("CC", "cc"), *flags, "example.c", *linking, "-o", "example", cwd=tmp_path)
    assert output_of(tmp_path / "example", helixkv.serve().address, cwd=tmp_path) == printed


@pytest.mark.parametrize("index", [0, 1], ids=["grpc", "shared_memory"])
def test_the_python_examples(helixkv, tmp_path, index):
    outputs = ["--python_out=.", "--grpc_python_out=."]
    output_of(
        sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/proto", *outputs, "helixkv/v1/store.proto", cwd=tmp_path
    )
    (tmp_path / "example.py").write_text(example("reference/protocols.md", "python", index))
    printed = output_of(sys.executable, "example.py", helixkv.serve().address, cwd=tmp_path)
    assert printed == "stored 32\nmatched 32 True\n"
