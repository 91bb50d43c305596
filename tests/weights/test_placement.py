"""Stretches of a flat tensor as boxes of a global one."""

import math
import random

import torch

from vlmkit.weights.placement import Slab


def test_any_stretch_becomes_few_boxes_that_hold_exactly_its_entries():
    draw = random.Random(0)
    for _ in range(300):
        shape = tuple(draw.randint(1, 5) for _ in range(draw.randint(1, 3)))
        block = Slab(tuple(draw.randint(0, 3) for _ in shape), shape, start=draw.randint(0, 9))
        local = torch.arange(1, block.start + math.prod(shape) + 6)
        entries = range(*sorted(draw.sample(range(len(local) + 1), 2)))

        expected, found = torch.zeros(2, *(8,) * len(shape), dtype=torch.int64)
        expected[block.slices] = block.view(local * torch.tensor([place in entries for place in range(len(local))]))
        boxes = list(block.within(entries))
        for box in boxes:
            found[box.slices] += box.view(local[entries.start : entries.stop])
        assert torch.equal(found, expected)
        assert len(boxes) < 2 * len(shape)
