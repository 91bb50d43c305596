"""How a stack turns its queries and keys by their positions."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_frequency_factor: float
    high_frequency_factor: float
    original_length: int


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_length: int
    attention_factor: float
    beta_fast: float
    beta_slow: float
    truncate: bool


@dataclass(frozen=True)
class Rotary:
    theta: float
    adjacent_pairs: bool  # Whether channel 2i turns with 2i + 1, rather than i with i + half.
    scaling: Llama3Scaling | YarnScaling | None = None
    sections: tuple[int, ...] | None = None  # M-RoPE: the frequencies given to time, height and width.
