"""Prompts, the order in which they are let in, and the room that they get."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from vlmkit.base.hardware import SLOT_TOKENS
from vlmkit.data.encoding.visuals import Prompt
from vlmkit.inference.sampling import TokenChooser
from vlmkit.nn.cache import Cache

_WINDOW_BATCHES = 8  # Prompts are read this far ahead, to be sorted,
_WINDOW_BYTES = 1 << 29  # or until their pixels take this much.
_PASS_TOKENS = 4096  # More prompts in one pass would take more memory, and no less time.
_FREE_SHARE = 8  # Prompts wait until one slot in so many is free, since a pass of their own reads all the weights.
_ANSWER_ROOM = 512  # Tokens. A higher limit is seldom reached, so this doubles only for an answer that needs it.
_LEAST_CACHE_TOKENS = 16384


@dataclass(eq=False)
class Completion:
    """A prompt, and its answer so far."""

    prompt: Prompt  # It loses its pixels once the model has read it.
    limit: int  # Of new tokens, the one that ends the answer among them. It may be lowered between steps.
    choose: TokenChooser | None = None  # None is greedy.
    tokens: list[int] = field(default_factory=list)  # Without the one that ends the answer.
    end: int | None = None  # That one, unless the limit came first.
    twins: Sequence["Completion"] = ()  # More answers to the same prompt, which share its pass.

    @property
    def ended(self) -> bool:
        return self.end is not None

    @property
    def width(self) -> int:
        return 1 + len(self.twins)

    @property
    def is_live(self) -> bool:
        return not self.ended and len(self.tokens) < self.limit

    @property
    def room(self) -> int:
        """The tokens that its slot should hold."""
        doublings = (len(self.tokens) // _ANSWER_ROOM).bit_length()
        return len(self.prompt.tokens) + min(self.limit, _ANSWER_ROOM << doublings)


class Waiting:
    """A window of prompts goes in longest first, so that those in flight are alike and the first sizes the cache.

    Those that begin with the same image stay together.
    """

    def __init__(self, completions: Iterable[Completion], slots: int) -> None:
        self._unread, self._slots = iter(completions), slots
        self._cache_tokens = max(_LEAST_CACHE_TOKENS, slots * SLOT_TOKENS)
        self._window: deque[Completion] = deque()

    def admit(self, live: Sequence[Completion], cache: Cache) -> list[Completion]:
        """Return the prompts for the next pass, or none if that is to be a step. The cache is sized for either."""
        if not self._window:
            self._read_ahead()
        taken = self._take(self._free_slots(live, cache)) if self._window else []
        if not taken and cache.lengths.max(initial=-1) >= cache.tokens:
            cache.slots, cache.tokens = len(live), max(completion.room for completion in live)
        return taken

    def _read_ahead(self) -> None:
        groups: dict[object, list[Completion]] = {}
        sizes: dict[str, int] = {}
        for completion in itertools.islice(self._unread, _WINDOW_BATCHES * self._slots):
            shown = completion.prompt.shown
            groups.setdefault(shown[0].key if shown else completion, []).append(completion)
            sizes |= {each.key: sum(run.values.nbytes for run in each.runs) for each in shown}
            if sum(sizes.values()) >= _WINDOW_BYTES:
                break
        for group in sorted(groups.values(), key=lambda group: -max(len(each.prompt.tokens) for each in group)):
            self._window += group

    def _free_slots(self, live: Sequence[Completion], cache: Cache) -> int:
        tokens = max(completion.room for completion in (*live, *self._window))
        width = self._window[0].width
        most = max(width, min(self._slots, self._cache_tokens // tokens))
        slots = min(most, len(live) + sum(each.width for each in self._window))
        if slots <= len(live):
            return 0
        if (
            tokens > cache.tokens or not width <= cache.slots <= most or slots > 1.5 * cache.slots
        ):  # Not for a small gain.
            cache.slots, cache.tokens = slots, tokens
        free = cache.slots - len(live)
        return free if free * _FREE_SHARE >= cache.slots else 0

    def _take(self, free: int) -> list[Completion]:
        taken, tokens = list[Completion](), 0
        while self._window and (free := free - self._window[0].width) >= 0:
            tokens += len(self._window[0].prompt.tokens)
            if taken and tokens > _PASS_TOKENS:
                break
            taken.append(self._window.popleft())
        return taken
