"""A `Summary` as text and as HTML. A run of equal, numbered layers shows as one, added up."""

import html
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax

from fnn.core.errors import describe
from fnn.ir import text

if TYPE_CHECKING:
    from fnn.tools.summaries import Summary

HEADER = ("path", "layer", "output", "parameters", "bytes", "FLOPs")

# Every colour comes from the page's text colour, so it suits any theme.
STYLE = """
.fnn-summary { font: 12.5px/1.75 ui-monospace, monospace; overflow-x: auto; max-width: 90em; }
.fnn-summary .fnn-row { display: grid; column-gap: 1.2em; min-width: 60em; box-sizing: border-box;
  grid-template-columns: minmax(0, 6fr) minmax(0, 6fr) minmax(0, 5fr) 8.5em 5em 5.5em;
  padding: 0 .5em; border-bottom: 1px solid color-mix(in srgb, currentColor 12%, transparent); }
.fnn-summary .fnn-row > * { overflow-wrap: anywhere; }
.fnn-summary .fnn-row > :nth-child(n + 4) { text-align: right; }
.fnn-summary .fnn-row > :first-child::before { content: ""; display: inline-block; width: 1.2em; }
.fnn-summary .fnn-row:hover { background: color-mix(in srgb, currentColor 7%, transparent); }
.fnn-summary > .fnn-row { font-weight: bold; border-bottom-color: currentColor; }
.fnn-summary summary { cursor: pointer; }
.fnn-summary summary.fnn-row > :first-child::before { content: "\\25B8"; }
.fnn-summary [open] > summary.fnn-row > :first-child::before { content: "\\25BE"; }
"""


def _groups(row: "Summary") -> Iterator[tuple[str, "Summary", int]]:
    """Each run of equal children: its name, its first member and its length."""

    def likeness(item: tuple[str, "Summary"]) -> object:
        stem, _, last = item[0].rpartition("/")
        return (stem, item[1]) if last.isdecimal() else item[0]

    for _, run in itertools.groupby(row.children.items(), likeness):
        (name, first), *rest = run
        yield name + (f"..{rest[-1][0].rpartition('/')[2]}" if rest else ""), first, 1 + len(rest)


def _cells(name: str, row: "Summary", copies: int) -> list[str]:
    return [
        name,
        row.layer,
        "not called"
        if row.output is None
        else ", ".join(map(describe, jax.tree.leaves(row.output))),
        f"{copies * row.parameters:,}" if row.parameters else "",
        text.scaled(copies * row.bytes, "B") if row.bytes else "",
        (text.scaled(copies * row.flops) if row.flops else "") + "+" * (not row.is_exact),
    ]


def as_text(summary: "Summary") -> str:
    def lines(name: str, row: "Summary", copies: int, depth: int) -> Iterator[list[str]]:
        yield _cells("  " * depth + name, row, copies)
        for name, child, count in _groups(row):
            yield from lines(name, child, copies * count, depth + 1)

    return text.table(HEADER, lines(summary.path or "(model)", summary, 1, 0), HEADER[3:])


def as_html(summary: "Summary") -> str:
    def line(tag: str, cells: list[str], depth: int) -> str:
        name, *rest = (html.escape(text.printable(cell)) for cell in cells)
        first = f'<span style="padding-left: {depth}em">{name}</span>'
        return f'<{tag} class="fnn-row">{first}{"".join(f"<span>{x}</span>" for x in rest)}</{tag}>'

    def tree(name: str, row: "Summary", copies: int, depth: int) -> str:
        cells = _cells(name, row, copies)
        if not row.children:
            return line("div", cells, depth)
        inside = (tree(name, child, copies * n, depth + 1) for name, child, n in _groups(row))
        opened = " open" * (depth < 2)
        return f"<details{opened}>{line('summary', cells, depth)}{''.join(inside)}</details>"

    body = line("div", list(HEADER), 0) + tree(summary.path or "(model)", summary, 1, 0)
    return f'<style>{STYLE}</style><div class="fnn-summary">{body}</div>'
