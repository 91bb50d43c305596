"""Where a rank speaks to the user. Imports no torch."""

from dataclasses import dataclass
from typing import TextIO


@dataclass(frozen=True)
class Console:
    out: TextIO  # Leads nowhere on ranks other than the first.
    interactive: bool = False
    is_first_rank: bool = True

    def say(self, text: str) -> None:
        print(text, file=self.out, flush=True)
