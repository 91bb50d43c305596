"""Windows, two-way images and chosen queries, against attention under the whole mask."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from vlmkit.parallel import band_kernels
from vlmkit.parallel.band import Band


def masked(query, key, value, allowed):
    heads = (each.transpose(0, 1) for each in (query, key, value))
    return F.scaled_dot_product_attention(*heads, allowed, enable_gqa=True).transpose(0, 1)


def flash_attention(query, key, value, query_bounds, key_bounds, most_queries, most_keys, window_size, enable_gqa):
    """What torch documents of `varlen_attn`, which needs a GPU: a window counts from the last query and key."""
    (left, right), outputs = window_size, []
    for own, seen in zip(*(itertools.pairwise(each.tolist()) for each in (query_bounds, key_bounds)), strict=True):
        assert own[1] - own[0] <= most_queries and seen[1] - seen[0] <= most_keys
        ahead = torch.arange(*seen) - seen[1] - (torch.arange(*own) - own[1]).unsqueeze(1)
        allowed = (ahead <= right) & ((ahead >= -left) | (left < 0))
        outputs.append(masked(query[slice(*own)], key[slice(*seen)], value[slice(*seen)], allowed))
    return torch.cat(outputs)


def with_sdpa(query, key, value, band):
    return band_kernels.with_sdpa(query, key.repeat_interleave(2, 1), value.repeat_interleave(2, 1), band)


def some_runs(draw, start, stop, count):
    edges = sorted(draw.sample(range(start, stop + 1), min(2 * count, (stop - start + 1) // 2 * 2)))
    return list(map(range, edges[::2], edges[1::2]))


@pytest.mark.parametrize("kernel", [band_kernels.TiledOnCpu.apply, with_sdpa, band_kernels.with_flash])
def test_outputs_and_gradients_are_those_of_the_whole_mask(kernel, monkeypatch):
    monkeypatch.setattr(band_kernels.varlen, "varlen_attn", flash_attention)
    draw = random.Random(0)
    torch.manual_seed(0)
    for window, kind in itertools.product((None, 1, 7, 150), ("all", "images", "chosen")):
        lengths = [draw.choice((1, 5, 40)), draw.randrange(200, 400), draw.randrange(2, 140)]
        bounds, rows = [0, *itertools.accumulate(lengths)], torch.arange(sum(lengths))
        images = [run for ends in itertools.pairwise(bounds) for run in some_runs(draw, *ends, 2) if kind == "images"]
        queries = some_runs(draw, 0, len(rows), 3) if kind == "chosen" else None
        sample, last = torch.arange(3).repeat_interleave(torch.tensor(lengths)), rows.clone()
        for image in images:
            last[image.start : image.stop] = image[-1]
        allowed = (sample[:, None] == sample) & (rows <= last[:, None]) & (rows[:, None] - rows < (window or 999))
        allowed = allowed[list(itertools.chain(*queries))] if queries else allowed
        inputs = [torch.randn(*shape, 8, requires_grad=True) for shape in ((len(allowed), 4), *[(len(rows), 2)] * 2)]
        found, expected = kernel(*inputs, Band.of(lengths, window, queries, images)), masked(*inputs, allowed)
        gradient = torch.randn_like(expected)
        results = ([each, *torch.autograd.grad(each, inputs, gradient)] for each in (found, expected))
        torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


def test_a_long_rows_masks_and_work_grow_only_with_the_window():
    rows, window, images = 65536, 1024, [range(start, start + 280) for start in range(5, 65000, 900)]
    band = Band.of([rows], window, None, images)
    masks = band.masks(torch.float32, torch.device("cpu"))
    (storage,) = {mask.untyped_storage().nbytes() for mask in masks}
    assert storage < 2 << 20 and sum(mask.numel() for mask in masks) < 1.25 * rows * window
