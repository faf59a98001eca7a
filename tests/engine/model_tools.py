"""Runs `helixkv tokenize` and model_probe, and reads their results."""

import json
import subprocess

TIMEOUT_SECONDS = 120


def probe(build_dir, *arguments, **options):
    command = [build_dir / "tests" / "model_probe", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=TIMEOUT_SECONDS, **options)


def tokenize(build_dir, model, text, **options):
    command = [build_dir / "helixkv", "tokenize", "--model", model, "--prompt-file", "/dev/stdin", "--json"]
    data = text if isinstance(text, bytes) else text.encode()
    return subprocess.run(command, input=data, capture_output=True, timeout=TIMEOUT_SECONDS, **options)


def answer(result):
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout)


def complaint(result):
    """The one line that a failure prints."""
    lines = result.stderr.decode(errors="replace").splitlines()
    assert (result.returncode, len(lines), result.stdout) == (1, 1, b""), lines
    return lines[0]
