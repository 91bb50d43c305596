"""Self-contained HTML pages, from the templates that lie beside their code. Imports no torch."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined


def render(template: str, **values: object) -> str:
    """`template` is a path within the package. Every value is escaped."""
    loader = FileSystemLoader(Path(__file__).parents[1])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["spelled"] = format
    page = environment.get_template(template).render(values)
    return page.encode(errors="backslashreplace").decode()  # A path or an answer can hold half a character.
