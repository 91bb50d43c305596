"""`vlmkit report`: read a run, and write its page."""

from pathlib import Path

from vlmkit.base.errors import InputError
from vlmkit.base.files import write_whole
from vlmkit.report.content import read_content
from vlmkit.report.page import as_page
from vlmkit.runs.run import Run


def write_report(run: Run, out: Path) -> list[str]:
    """Return a warning for each part of the run that could not be read."""
    if not any(path.exists() for path in (run.manifest, run.metrics, run.logs / "launches")):
        raise InputError(f"{run.path} is not a run folder; give the run.dir of a `vlmkit train`")
    if out.is_dir() or (out.exists() and out.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"{out} exists and is not a page to replace; give --out a name such as report.html")
    content = read_content(run)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, as_page(content))
    except OSError as error:
        raise InputError(f"{out} cannot be written ({error.strerror}); choose another place with --out") from None
    return content.warnings
