"""Terminal output that does not interpret markup or escape codes in a server's text."""

import io
import sys
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table


def printable(text: str, limit: int = 300) -> str:
    """One line, with control characters spelled out so that a terminal does not obey them."""
    line = " ".join(text.split())
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line[:limit])
    return shown + "..." * (len(line) > limit)


def plain_console() -> Console:
    """A console that ignores markup. In a pipe it keeps each row on one line, for grep."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be ASCII
    width = None if sys.stdout.isatty() else 1000
    return Console(markup=False, emoji=False, highlight=False, width=width)


def make_table(words: Sequence[str], numbers: Sequence[str] = ()) -> Table:
    """Left-aligned columns with the headings `words`, then right-aligned ones for `numbers`."""
    table = Table(box=None, pad_edge=False)
    for heading in words:
        table.add_column(heading, overflow="fold")
    for heading in numbers:
        table.add_column(heading, justify="right", overflow="fold")
    return table
