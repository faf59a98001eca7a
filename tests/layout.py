"""Holds the sources to the order that CMake declares, and each type's name to one definition: `layout.py BUILD_DIR`.

A file may include from its own folder, from those that its folder uses, and from what those use. A folder that declares
nothing belongs to the one above it.
"""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

# The top-level folders, each of which may use only those before it.
ORDER = [
    "base",
    "gpu",
    "tiers",
    "kvstore",
    "engine",
    "proto",
    "rpc",
    "cluster",
    "client",
    "plan",
    "server",
    "embedded",
    "cli",
]
MOST_SOURCES = 22
SUFFIXES = {".c", ".cu", ".h"}
INCLUDE = re.compile(r'^#\s*include "(.+)"', re.MULTILINE)
DEFINITION = re.compile(
    r"^(?:typedef )?(?:struct|enum|union) (\w+) \{|^typedef (?!struct|enum|union).*?(\w+)(?: __attribute__|[(;])", re.M
)


def read_uses(manifest: Path) -> dict[str, set[str]]:
    """With all that each folder uses through others."""
    uses: dict[str, set[str]] = {}
    for line in manifest.read_text().splitlines():
        folder, _, direct = line.partition(":")
        uses[folder] = {folder}.union(*(uses[each] for each in direct.split()))
    return uses


def part_of(file: Path, uses: dict[str, set[str]]) -> str | None:
    return next((str(folder) for folder in file.parents if str(folder) in uses), None)


def rank(folder: str) -> int:
    return ORDER.index(folder.partition("/")[0])


def faults(root: Path, uses: dict[str, set[str]]) -> Iterator[str]:
    files = sorted(
        file.relative_to(root) for top in ORDER for file in (root / top).rglob("*") if file.suffix in SUFFIXES
    )
    for folder, used in uses.items():
        yield from (f"{folder} uses {other}, which comes later" for other in used if rank(other) > rank(folder))
    for folder, count in Counter(str(file.parent) for file in files if file.suffix != ".h").items():
        if count > MOST_SOURCES:
            yield f"{folder} has {count} sources; split it"
    definitions = defaultdict(set)
    for file in files:
        text, part = (root / file).read_text(), part_of(file, uses)
        if not part:
            yield f"{file}: its folder does not say what it uses; call hx_part in its CMakeLists.txt"
            continue
        for name in map(Path, INCLUDE.findall(text)):
            if name in files and part_of(name, uses) not in uses[part]:
                yield f"{file} includes {name}, but {part} does not use {part_of(name, uses) or name.parent}"
            if name.name == "private.h" and name.parent != file.parent:
                yield f"{file} includes {name}, which is only for that folder's own files"
        if not file.name.startswith("isa_"):  # one is compiled for each instruction set
            for names in DEFINITION.findall(text):
                definitions["".join(names)].add(str(file))
    for type_name, places in definitions.items():
        if len(places) > 1:
            yield f"the type {type_name} is defined in {' and '.join(sorted(places))}"


def main() -> int:
    found = list(faults(Path(__file__).parents[1], read_uses(Path(sys.argv[1]) / "parts.txt")))
    print(*found, f"layout: {len(found)} faults", sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
