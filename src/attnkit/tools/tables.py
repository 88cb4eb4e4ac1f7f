"""Plain tables that read the same in a terminal and in a file."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table


def show(text: str = "", style: str | None = None) -> None:
    Console(markup=False, highlight=False, emoji=False).print(text, style=style, soft_wrap=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> None:
    """The first `labels` columns are text, and the others figures. No cell is ever wrapped or cut."""
    table = Table(box=None, pad_edge=False)
    for number, title in enumerate(header):
        table.add_column(title, justify="left" if number < labels else "right")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False, width=1000).print(table)


def figure(value: float) -> str:
    """Three significant digits or more, with no exponent for a large number."""
    return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
