"""Tables for a terminal."""

import io
from collections.abc import Collection, Iterable, Sequence


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a terminal does not obey them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str]) -> str:
    """Aligned columns. Those named in `right` hold numbers."""
    from rich import box  # on first use, as rich is slow to import
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(name, justify="right" if name in right else "left") for name in header]
    grid = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    file = io.StringIO()
    Console(file=file, width=10_000, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def scaled(number: int, unit: str = "") -> str:
    """Three digits and a decimal prefix, such as "1.25 GB"."""
    value = float(f"{number:.3g}")
    power = min((len(str(int(value))) - 1) // 3, 6)
    return f"{value / 1000**power:g} {' kMGTPE'[power].strip()}{unit}".strip()
