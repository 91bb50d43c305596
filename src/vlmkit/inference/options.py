"""What a user can ask of generation. Imports no torch."""

import math
from dataclasses import dataclass

from vlmkit.base.errors import InputError


@dataclass(frozen=True)
class Options:
    max_new_tokens: int = 256
    temperature: float | None = None  # 0 is greedy, and so is None unless top_p or top_k is set.
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    batch_size: int = 32
    special_tokens: bool = False  # Whether an answer's text shows them.
    thinking: bool | None = None  # For a template with that switch. None follows a sample's answer, or the template.

    def __post_init__(self) -> None:
        for name, least in (("max_new_tokens", 1), ("batch_size", 1), ("top_k", 1), ("seed", 0)):
            value = getattr(self, name)
            if (type(value) is not int or value < least) and (value is not None or name not in ("top_k", "seed")):
                raise InputError(f"{name} is {value!r}; give a whole number of at least {least}")
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature is {self.temperature}; give a number such as 0.7, or 0 for greedy decoding")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top_p is {self.top_p}; give a share above 0 and up to 1, such as 0.9")

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or (self.temperature, self.top_p, self.top_k) == (None, None, None)
