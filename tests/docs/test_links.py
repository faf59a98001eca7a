"""The manual's links lead somewhere, and the source files and functions that it names exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# The changelog also names what is gone.
MANUAL = [page for page in PAGES if page.name != "CHANGELOG.md"]
FOLDERS = (
    "base bench cli client cluster deploy docs engine gpu include kvstore plan proto python rpc server tests tiers"
)
SOURCE_PATH = re.compile(rf"(?<![\w/.-])(?:{FOLDERS.replace(' ', '|')})/[\w/.-]*")
C_NAME = re.compile(r"\b(?:hx|HX)_\w+")


def page_id(page: Path) -> str:
    return str(page.relative_to(ROOT))


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page: Path, link: str) -> bool:
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_relative_links_and_anchors_resolve(page: Path) -> None:
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


@pytest.mark.parametrize("page", MANUAL, ids=page_id)
def test_source_paths_exist(page: Path) -> None:
    code = re.findall(r"^```sh\n.*?^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    code += re.findall(r"`[^`]+`", prose(page))
    paths = {path for text in code for path in SOURCE_PATH.findall(text)}
    assert sorted(path for path in paths if not (ROOT / path).exists()) == []


def test_each_step_of_a_path_is_in_its_file() -> None:
    page = prose(ROOT / "docs/internals/architecture.md")
    steps = re.findall(r"^\|(?: \d+ \|)? `(\S+\.c)` \| ([^|]+) \|", page, re.MULTILINE)
    named = [(file, name) for file, names in steps for name in re.findall(r"`(\w+)`", names)]
    assert named
    defined = {file: re.findall(r"^\w.*?(\w+)\(", (ROOT / file).read_text(), re.MULTILINE) for file, _ in steps}
    assert [(file, name) for file, name in named if name not in defined[file]] == []


def test_the_c_names_exist() -> None:
    sources = [
        file for folder in FOLDERS.split() for file in (ROOT / folder).rglob("*") if file.suffix in (".c", ".cpp", ".h")
    ]
    known = {name for file in [*sources, ROOT / "parts.cmake"] for name in C_NAME.findall(file.read_text())}
    named = {name for page in MANUAL for name in C_NAME.findall(prose(page))}
    assert sorted(named - known) == []


def test_the_readme_links_to_every_page() -> None:
    readme = (ROOT / "README.md").read_text()
    assert [page for page in map(page_id, ROOT.glob("docs/**/*.md")) if f"({page})" not in readme] == []
