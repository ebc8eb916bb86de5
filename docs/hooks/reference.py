"""Writes the reference's pages from what fnn exports, so that no list of names can go stale."""

from mkdocs.structure.files import File

import fnn

# The names in `fnn` itself, by the package that defines them.
TOP = {"core": "Configs", "layers": "Layers", "tools": "Tools", "checkpoint": "Checkpoints"}
MODULES = ["initializers", "training", "pretrained", "ir", "testing", "burn"]

# Types that callers receive and never build, and so are not exported.
RESULTS = {
    "tools": ["fnn.tools.summaries.Summary"],
    "training": ["fnn.training.loop.Report", "fnn.training.history.Table"],
}

# Every layer inherits `replace`, `save` and `load`, so they are shown once.
OPTIONS = {"fnn.Config": "\n    options:\n      inherited_members: true"}


def on_files(files, config):
    pages = {name: (title, _defined_in(fnn, f"fnn.{name}")) for name, title in TOP.items()}
    for name in MODULES:
        module = getattr(fnn, name)
        names = getattr(module, "__all__", None) or _defined_in(module, module.__name__)
        pages[name] = f"fnn.{name}", [f"{name}.{member}" for member in names]
    for name, (title, members) in pages.items():
        paths = [*(f"fnn.{member}" for member in members), *RESULTS.get(name, [])]
        blocks = [f"# {title}", *(f"::: {path}{OPTIONS.get(path, '')}" for path in paths)]
        files.append(File.generated(config, f"reference/{name}.md", content="\n\n".join(blocks)))


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "reference/burn.md":
        page.meta["search"] = {"boost": 0.05}  # or its shortcuts rank above the layers
    return markdown


def _defined_in(module, package):
    return [
        name
        for name in sorted(vars(module), key=str.lower)
        if name[0] != "_" and getattr(vars(module)[name], "__module__", "").startswith(package)
    ]
