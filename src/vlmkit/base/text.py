"""What users are shown: paths, counts, tables and pages, and where a rank speaks. Imports no torch."""

import io
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from jinja2 import Environment, FileSystemLoader, StrictUndefined

# What opens and closes a model's reasoning: tags in its text, and then the tokens of channels, as Gemma 4 has them.
THOUGHT_MARKS = (("<think>", "</think>"), ("<|channel>", "<channel|>"))


def shown(path: Path | str) -> str:
    """A path as short as it can be typed here."""
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else str(path)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def table(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """Plain text, never wrapped. `right` numbers the columns of figures. Labels line up from one table to the next."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(justify="right" if place in right else "left") for place in range(max(map(len, rows), default=1))]
    grid, columns[0].min_width = Table.grid(*columns, padding=(0, 1)), 10
    for row in rows:
        grid.add_row(*row)
    out = io.StringIO()
    Console(file=out, width=1 << 20, color_system=None, force_jupyter=False, markup=False, emoji=False).print(grid)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


@dataclass(frozen=True)
class Console:
    out: TextIO  # Leads nowhere on ranks other than the first.
    interactive: bool = False
    is_first_rank: bool = True

    def say(self, text: str) -> None:
        print(text, file=self.out, flush=True)


def render(template: str, **values: object) -> str:
    """`template` is a path within the package. Every value is escaped."""
    loader = FileSystemLoader(Path(__file__).parents[1])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["spelled"] = format
    page = environment.get_template(template).render(values)
    return page.encode(errors="backslashreplace").decode()  # A path or an answer can hold half a character.
