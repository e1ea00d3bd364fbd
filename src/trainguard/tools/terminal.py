"""Tables and progress bars. Whatever comes from users is shown as text, never as markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from ..incidents.text import printable


def console(stderr: bool = False) -> Console:
    plain = Console(markup=False, highlight=False, emoji=False, stderr=stderr)
    if not plain.is_terminal:
        # Wrapping would split ids, and the output is going to a file or to grep.
        plain.width = 10_000
    return plain


def say(text: str, style: str = "") -> None:
    console().print(Text(printable(text), style), soft_wrap=True)


def show_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    out = console()
    rule = box.SIMPLE_HEAD if out.is_terminal else None
    table = Table(box=rule, pad_edge=False, show_edge=False)
    every = list(rows)
    for index, column in enumerate(columns):
        numeric = all(isinstance(row[index], int) for row in every)
        short = all(len(str(row[index])) <= 24 for row in every)
        table.add_column(
            column, justify="right" if numeric else "left", overflow="fold", no_wrap=short
        )
    for row in every:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    say(title, "bold")
    with out.capture() as captured:
        out.print(table)
    print("\n".join(line.rstrip() for line in captured.get().split("\n")))


def progress() -> Progress:
    """On stderr, and only on a terminal."""
    errors = Console(stderr=True)
    return Progress(
        console=errors, transient=True, disable=not errors.is_terminal, redirect_stdout=False
    )
