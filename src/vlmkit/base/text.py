"""Paths and labelled lines, as the terminal shows them."""

from pathlib import Path


def shown(path: Path | str) -> str:
    """A path as short as it can be typed here."""
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else str(path)


def table(lines: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<11}{text}" for label, text in lines)
