"""Prompts, and the order in which they are let in."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from vlmkit.data.batch import EncodedSample
from vlmkit.inference.sampling import TokenChooser

_WINDOW_BATCHES = 8  # Prompts are read this far ahead, to be sorted,
_WINDOW_BYTES = 1 << 30  # or until their pixels take this much.
_PASS_TOKENS = 4096  # More prompts in one pass would take more memory, and no less time.


@dataclass(eq=False)
class Completion:
    """A prompt, and its answer so far."""

    prompt: EncodedSample  # It loses its images once the model has read it.
    limit: int  # Of new tokens, the one that ends the answer among them. It may be lowered between steps.
    choose: TokenChooser | None = None  # None is greedy.
    tokens: list[int] = field(default_factory=list)  # Without the one that ends the answer.
    ended: bool = False  # By the model, and not by the limit.

    @property
    def is_live(self) -> bool:
        return not self.ended and len(self.tokens) < self.limit


class Waiting:
    """Each window of prompts goes in longest first, so that those in flight are alike and the first sizes the cache."""

    def __init__(self, completions: Iterable[Completion], slots: int) -> None:
        self._unread, self._slots = iter(completions), slots
        self.window: deque[Completion] = deque()

    def read_ahead(self) -> bool:
        """Return whether there is a new window."""
        if self.window:
            return False
        read, pixels = [], 0
        for completion in self._unread:
            read.append(completion)
            pixels += sum(image.pixels.nbytes for image in completion.prompt.images)
            if len(read) == _WINDOW_BATCHES * self._slots or pixels >= _WINDOW_BYTES:
                break
        self.window.extend(sorted(read, key=lambda completion: -len(completion.prompt.tokens)))
        return bool(read)

    def take(self, free: int) -> list[Completion]:
        """Return the prompts for one pass."""
        taken, tokens = list[Completion](), 0
        while self.window and len(taken) < free:
            tokens += len(self.window[0].prompt.tokens)
            if taken and tokens > _PASS_TOKENS:
                break
            taken.append(self.window.popleft())
        return taken
