import pytest


@pytest.fixture(scope="session")
def emulate(build_dir):
    """Makes the environment in which a program finds emulated GPUs. runtime/emulated.h lists the settings."""
    directory = build_dir / "tests/cuda/emulated"
    if not directory.exists():
        pytest.skip("this build has no CUDA back end")

    def environment(**settings):
        driver = {"LD_LIBRARY_PATH": str(directory), "LD_PRELOAD": str(directory / "libcuda.so.1")}
        return driver | {f"EMULATED_{name.upper()}": str(value) for name, value in settings.items()}

    return environment
