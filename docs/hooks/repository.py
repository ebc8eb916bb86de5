"""Brings into the site what lies outside docs/: the README, and each file that a page links to.

So the same relative links work in a checkout and in the site.
"""

import json
import os
import pathlib
import re

from mkdocs.structure.files import File

ROOT = pathlib.Path(__file__).resolve().parents[2]
DOCS, README = ROOT / "docs", ROOT / "README.md"
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+\.\w+(?=[)#])")


def on_files(files, config):
    linked = {
        (page.parent / link).resolve()
        for page in [README, *DOCS.rglob("*.md")]
        for link in LINK.findall(page.read_text("utf-8"))
    }
    for path in sorted({README, *linked}):
        if not path.is_relative_to(DOCS):
            files.append(File.generated(config, _address(path), content=_markdown(path)))


def on_page_markdown(markdown, page, **_):
    address = pathlib.PurePath(page.file.src_uri)
    if address.parts[0] == "repository":
        page.meta["search"] = {"boost": 0.2}  # below the pages that explain the same names
        return markdown
    folder = ROOT if page.is_homepage else DOCS / address.parent

    def moved(link):
        target = _address((folder / link[0]).resolve())
        return os.path.relpath(target, address.parent).replace(os.sep, "/")

    return LINK.sub(moved, markdown)


def _address(path):
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return "index.md" if path == README else f"repository/{path.relative_to(ROOT).as_posix()}.md"


def _markdown(path):
    text = path.read_text("utf-8")
    if path.suffix == ".md":
        return text
    if path.suffix == ".ipynb":
        return "\n\n".join(
            "".join(cell["source"]) if cell["cell_type"] == "markdown" else _code(cell["source"])
            for cell in json.loads(text)["cells"]
        )
    return f"# {path.relative_to(ROOT).as_posix()}\n\n{_code([text])}"


def _code(lines):
    return f"````python\n{''.join(lines).rstrip()}\n````"
