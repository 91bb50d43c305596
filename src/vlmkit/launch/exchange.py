"""The files through which a launcher and its ranks talk, so that no user text passes through a shell."""

from dataclasses import dataclass
from pathlib import Path

from vlmkit.config.run_folder import read_json
from vlmkit.errors import InputError, RunError


@dataclass(frozen=True)
class Exchange:
    folder: Path

    @property
    def config(self) -> Path:
        return self.folder / "config.yaml"

    @property
    def console(self) -> Path:
        """What the first rank says to the user."""
        return self.folder / "console.txt"

    @property
    def interactive(self) -> Path:
        """Exists if the console is shown on a terminal."""
        return self.folder / "interactive"

    @property
    def result(self) -> Path:
        return self.folder / "result.json"

    def failure(self, rank: int | str) -> Path:
        return self.folder / f"failure_{rank}.json"

    def first_failure(self) -> RunError | None:
        """Return the earliest failure. Later ones are ranks that lost touch with it."""
        failures = [read_json(path) for path in self.folder.glob(self.failure("*").name)]
        if not failures:
            return None
        first = min(failures, key=lambda failure: failure["time"])
        if first["status"] == InputError.exit_status:
            return InputError(first["message"])
        return RunError(f"rank {first['rank']} failed: {first['message']}")
