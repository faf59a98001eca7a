"""Traces and GPU timings that others published. The page on testing says where they go."""

from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[3] / "shared/data"


def public_data(name: str) -> Path:
    if not (FOLDER / name).exists():
        pytest.skip(f"{FOLDER / name} is absent")
    return FOLDER / name
