"""Runs clang-tidy on every source that a build compiles: `tidy.py BUILD_DIR`.

CUDA kernels are checked as the emulated build compiles them, since clang-tidy 14 cannot read nvcc's commands.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    # A source that is built twice is checked twice only if that is for other instruction sets.
    commands = {
        (entry["file"], *re.findall(r" -m\S+", entry["command"])): entry
        for entry in json.loads((build / "compile_commands.json").read_text())
        if "nvcc" not in entry["command"].split()[0] and not Path(entry["file"]).is_relative_to(build)
    }.values()
    (build / "tidy").mkdir(exist_ok=True)
    (build / "tidy/compile_commands.json").write_text(json.dumps(list(commands)))

    def passes(source: str) -> bool:
        command = ["clang-tidy", "-p", str(build / "tidy"), "--quiet", source]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            print(result.stdout, result.stderr, flush=True)
        return result.returncode == 0

    sources = sorted({entry["file"] for entry in commands})
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = sum(pool.map(passes, sources))
    print(f"clang-tidy: {clean} of {len(sources)} sources are clean")
    return int(clean < len(sources))


if __name__ == "__main__":
    sys.exit(main())
