"""Runs the ```python blocks of each page, top to bottom, as one script. A ```py block is only shown."""

import re
import runpy
import tomllib
from pathlib import Path

import pytest
from support import skipping_unavailable_libraries

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def script_of(markdown):
    """The page's code, on the lines where the page has it, so that a traceback points into the page."""
    lines, inside = [], False
    for line in markdown.splitlines():
        is_fence = line.startswith("```")
        lines.append(line if inside and not is_fence else "")
        if is_fence:
            inside = line.rstrip() == "```python"
    return "\n".join(lines)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def name_of(page):
    return page.name


def test_only_python_blocks_are_taken():
    assert script_of("a\n```python\nb\n```\n```py\nc\n```\nd") == "\n\nb\n\n\n\n\n"


@pytest.mark.parametrize("page", [p for p in PAGES if script_of(p.read_text("utf-8")).strip()], ids=name_of)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(script_of(page.read_text("utf-8")), "utf-8")
    with skipping_unavailable_libraries():
        runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose)
    targets = [(page.parent / (file or page.name), anchor) for file, anchor in links]
    assert [file for file, _ in targets if not file.exists()] == []
    assert [(file.name, anchor) for file, anchor in targets if anchor and anchor not in anchors_of(file)] == []


def test_the_architecture_lists_the_layers_in_their_order():
    (contract,) = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]["contracts"]
    table = (ROOT / "docs" / "architecture.md").read_text("utf-8").split("## Layers")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    listed = [name.strip("/").replace("/", ".") for cell in cells for name in re.findall(r"`([\w/]+)", cell)]
    layers = [name for layer in contract["layers"] for name in layer.split(" | ") if " : " not in name]
    assert listed == layers[1:]  # `__main__` only starts the command
