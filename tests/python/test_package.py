"""Installs the package as users do, and uses it outside the checkout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def from_wheel(checkout, pip):
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", checkout, checkout / "python")
    [wheel] = checkout.glob("helixkv-*-py3-none-any.whl")
    return wheel


def from_git(checkout, _):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (["init"], ["add", "."], [*identity, "commit", "--message=test"]):
        run("git", *step, cwd=checkout)
    return f"git+file://{checkout}#subdirectory=python"


@pytest.mark.plain_only
@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_the_documented_example_runs_from_an_install(helixkv, tmp_path, source):
    checkout, site, pip = tmp_path / "checkout", tmp_path / "site", (sys.executable, "-m", "pip")
    for folder in ("python", "proto"):
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("*.binpb", "__pycache__"))
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, source(checkout, pip))
    assert (site / "helixkv/py.typed").exists()
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/guides/clients.md").read_text(), re.DOTALL)[1]
    example = example.replace("127.0.0.1:7470", helixkv.serve().address)
    example += "import sys; assert 'torch' not in sys.modules"
    assert run(sys.executable, "-c", example, cwd=tmp_path, env={"PYTHONPATH": str(site)}) == "matched 32 True\n"
