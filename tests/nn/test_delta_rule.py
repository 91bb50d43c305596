"""The chunked delta rule over a packed row, against the recurrence as it is defined, in fp64 on each sample alone."""

import pytest
import torch
import torch.nn.functional as F

from vlmkit.data.batch import Segments
from vlmkit.nn.delta_rule import DeltaInputs, delta_rule, delta_step

HEADS, KEY, VALUE, TAPS = 2, 8, 12, 4
LENGTHS = [1, 130, 2, 64, 65, 7]  # Shorter than the convolution, and on both sides of a chunk's end.


def random_inputs(served, fastest_decay):
    generator, tokens, channels = torch.Generator().manual_seed(0), sum(LENGTHS), 2 * KEY + served * VALUE
    shapes = (tokens, HEADS, channels), (tokens, HEADS, served), (tokens, HEADS, served), (HEADS, channels, TAPS)
    mixed, rate, decay, taps = (torch.randn(shape, generator=generator) for shape in shapes)
    return [each.requires_grad_() for each in (mixed, rate, -fastest_decay * decay.sigmoid(), taps)]


def recurrence(mixed, rate, decay, taps):
    """Return one sample's outputs and its last state."""
    channels = F.pad(mixed.flatten(1).T, (TAPS - 1, 0))
    activated = F.silu(F.conv1d(channels, taps.flatten(0, 1).unsqueeze(1), groups=len(channels))).T.view_as(mixed)
    *pair, values = activated.unsqueeze(2).tensor_split([KEY, 2 * KEY], dim=-1)
    queries, keys = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in pair)
    state, outputs = mixed.new_zeros(*rate.shape[1:], KEY, VALUE), []
    for query, key, value, logit, log in zip(queries, keys, values, rate, decay, strict=True):
        state = state * log.exp()[..., None, None]
        error = value.view(HEADS, -1, VALUE) - (key.unsqueeze(-1) * state).sum(-2)
        state = state + key.unsqueeze(-1) * (logit.sigmoid().unsqueeze(-1) * error).unsqueeze(-2)
        outputs.append((query.unsqueeze(-1) * state).sum(-2) / KEY**0.5)
    return torch.stack(outputs).flatten(1, 2), state.flatten(0, 1)


def each_alone(*inputs):
    *per_token, taps = (each.double() for each in inputs)
    samples = zip(*(each.split(LENGTHS) for each in per_token), strict=True)
    outputs, states = zip(*(recurrence(*sample, taps) for sample in samples), strict=True)
    return torch.cat(outputs).float(), torch.stack(states).float()


def assert_near(found, expected):
    assert (found - expected).abs().max() <= 1e-5 * expected.abs().max()


@pytest.mark.parametrize(("served", "fastest_decay"), [(1, 0.05), (3, 0.05), (2, 5.0)])
def test_outputs_last_states_and_every_gradient(served, fastest_decay):
    inputs = random_inputs(served, fastest_decay)
    packed, (expected, last_states) = (DeltaInputs(*inputs, KEY), Segments.of(LENGTHS)), each_alone(*inputs)
    found, upstream = delta_rule(*packed)[0], torch.randn(expected.shape, generator=torch.Generator().manual_seed(1))
    assert_near(found, expected)
    for pair in zip(*(torch.autograd.grad(each, inputs, upstream) for each in (found, expected)), strict=True):
        assert_near(*pair)
    with torch.no_grad():
        assert_near(delta_rule(*packed, keeps_states=True)[1], last_states)


@torch.no_grad()
def test_steps_give_what_whole_samples_do():
    *per_token, taps = inputs = random_inputs(2, 0.05)
    earlier, states = torch.zeros(1, *taps.shape[:2], TAPS - 1), torch.zeros(1, 2 * HEADS, KEY, VALUE)
    rows = slice(LENGTHS[0], LENGTHS[0] + 20)
    tokens = zip(*(each[rows].split(1) for each in per_token), strict=True)
    found = torch.cat([delta_step(DeltaInputs(*token, taps, KEY), earlier, states) for token in tokens])
    assert_near(found, each_alone(*inputs)[0][rows])
