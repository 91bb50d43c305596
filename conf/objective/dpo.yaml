# Learn from pairs of a chosen and a rejected answer.
method: dpo
