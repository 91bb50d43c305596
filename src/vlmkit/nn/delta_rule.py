"""The gated delta rule and the convolution before it, both of which start anew at each packed sample.

A value head's state S is [key size, value size]. With unit queries and keys, each token does

    S *= exp(decay);  u = sigmoid(rate) * (value - key @ S);  S += outer(key, u);  output = query @ S / sqrt(key size)

Within a chunk of tokens, all the corrections u follow from one triangular system, so only chunks take turns.
"""

import functools
import importlib.util
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlmkit.data.batch import Segments
from vlmkit.specs.costs import SCAN_CHUNK

_EPS = 1e-6  # Under the root of a query's or a key's length.


class DeltaInputs(NamedTuple):
    mixed: Tensor  # [tokens, key heads, channels]: each one's query, key and values, before the convolution.
    rate: Tensor  # [tokens, key heads, value heads of each], before the sigmoid.
    decay: Tensor  # The same shape: a logarithm, in fp32.
    taps: Tensor  # [key heads, channels, taps]. The last is the token's own.
    key_dim: int


def delta_rule(inputs: DeltaInputs, samples: Segments, keeps_states: bool = False) -> tuple[Tensor, Tensor | None]:
    """Return [tokens, value heads, size] and, if asked, each sample's last [value heads, key size, value size]."""
    mixed, rate, decay, taps, key_dim = inputs
    if mixed.is_cuda and mixed.dtype != torch.float32 and has_fla():  # Its kernels multiply fp32 as tf32.
        return _with_fla(inputs, samples, keeps_states)
    convolved = _Convolution.apply(mixed, taps, samples.lengths)
    return _ChunkedRule.apply(convolved, rate, decay, key_dim, samples.lengths, keeps_states)


def delta_step(inputs: DeltaInputs, earlier: Tensor, states: Tensor) -> Tensor:
    """One more token of each sample. Its `states` change, and its `earlier` [key heads, channels, taps - 1] inputs."""
    mixed, rate, decay, taps, key_dim = inputs
    window = torch.cat([earlier, mixed.unsqueeze(-1)], dim=-1)
    earlier.copy_(window[..., 1:])
    activated = F.silu((window.float() * taps).sum(dim=-1))
    pairs = activated[..., : 2 * key_dim].unflatten(-1, (1, 2, key_dim))
    pairs, states = pairs * _inverse_length(pairs), states.unflatten(1, rate.shape[1:])
    (query, key), values = pairs.split(1, dim=-2), activated[..., 2 * key_dim :].unflatten(-1, (rate.shape[2], 1, -1))
    states.mul_(decay.exp()[..., None, None])
    states.addcmul_(key.mT, (values - key @ states) * rate.float().sigmoid()[..., None, None])
    return (query @ states * key_dim**-0.5).flatten(1, 3).to(mixed.dtype)


@functools.cache
def has_fla() -> bool:
    return importlib.util.find_spec("fla") is not None


def _with_fla(inputs: DeltaInputs, samples: Segments, keeps_states: bool) -> tuple[Tensor, Tensor | None]:
    """Given the boundaries on the host too, its kernels do not wait for the device."""
    from fla.modules.conv import causal_conv1d
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    mixed, rate, decay, taps, key_dim = inputs
    bounds = _fla_bounds(samples.lengths, mixed.device)
    activated, _ = causal_conv1d(mixed.flatten(1)[None], taps.flatten(0, 1), activation="silu", **bounds)
    query, key, values = activated.unflatten(2, mixed.shape[1:]).tensor_split([key_dim, 2 * key_dim], dim=-1)
    output, states = chunk_gated_delta_rule(
        query,
        key,
        values.unflatten(-1, (rate.shape[2], -1)).flatten(2, 3),
        g=decay.flatten(1)[None],
        beta=rate.flatten(1)[None].float().sigmoid(),
        output_final_state=keeps_states,
        use_qk_l2norm_in_kernel=True,
        **bounds,
    )
    return output[0], states


@functools.lru_cache(maxsize=1)  # It keeps what it derives from them by their identity, so the layers share them.
def _fla_bounds(lengths: tuple[int, ...], device: torch.device) -> dict[str, Tensor]:
    on_host = torch.tensor([0, *itertools.accumulate(lengths)], device="cpu")
    return {"cu_seqlens": on_host.to(device, non_blocking=True), "cu_seqlens_cpu": on_host}


def _inverse_length(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).square_().add_(_EPS).rsqrt_()


def _dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=-1, keepdim=True)


class _Convolution(torch.autograd.Function):
    """Sample by sample, with the tokens first as they are, and sums in fp32."""

    @staticmethod
    def forward(ctx: Any, mixed: Tensor, taps: Tensor, lengths: tuple[int, ...]) -> Tensor:
        ctx.save_for_backward(mixed, taps)
        ctx.lengths, output, (own, *others) = lengths, mixed.new_empty(mixed.shape, dtype=torch.float32), _by_age(taps)
        for sample, result in zip(mixed.split(lengths), output.split(lengths), strict=True):
            torch.mul(sample, own, out=result)
            for age, weight in enumerate(others, start=1):
                result[age:].addcmul_(sample[:-age], weight)
        return output.to(mixed.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        mixed, taps = ctx.saved_tensors
        weights, of_mixed = _by_age(taps), mixed.new_empty(mixed.shape, dtype=torch.float32)
        of_taps = torch.zeros_like(weights) if ctx.needs_input_grad[1] else None
        splits = (each.split(ctx.lengths) for each in (mixed, gradient.float(), of_mixed))
        for sample, upstream, result in zip(*splits, strict=True):
            torch.mul(upstream, weights[0], out=result)
            for age in range(1, len(weights)):
                result[:-age].addcmul_(upstream[age:], weights[age])
            for age, total in enumerate(() if of_taps is None else of_taps):
                total += (upstream[age:] * sample[: -age or None]).sum(dim=0)
        return of_mixed, None if of_taps is None else of_taps.flip(0).movedim(0, -1), None


def _by_age(taps: Tensor) -> Tensor:
    return taps.float().movedim(-1, 0).flip(0).contiguous()


class _Turn(NamedTuple):
    """The n-th chunk of each sample that has one. Longer samples come first, so those that go on are the first."""

    rows: Tensor  # [samples, 1, tokens]. Past a sample's end, the row after the sequence's last.
    samples: Tensor
    going_on: int


@functools.lru_cache(maxsize=1)  # The layers share them.
def _turns(lengths: tuple[int, ...], device: torch.device) -> list[_Turn]:
    order = np.argsort([-length for length in lengths], kind="stable")
    sizes, stops = np.array(lengths)[order], np.cumsum(lengths)[order]
    places = np.arange(sizes[0])
    rows = np.where(places < sizes[:, None], (stops - sizes)[:, None] + places, sum(lengths))
    grid, samples = (torch.from_numpy(each).to(device, non_blocking=True) for each in (rows, order))
    counts = [int((sizes > start).sum()) for start in range(0, sizes[0] + SCAN_CHUNK, SCAN_CHUNK)]
    pairs = zip(grid.unsqueeze(1).split(SCAN_CHUNK, dim=2), itertools.pairwise(counts), strict=True)
    return [_Turn(chunk[:count], samples[:count], going_on) for chunk, (count, going_on) in pairs]


class _Chunk:
    """What both passes make of a turn's tokens, in fp32. Axes are [samples x key heads, value heads of each, ...]."""

    def __init__(self, convolved: Tensor, rate: Tensor, decay: Tensor, key_dim: int, turn: _Turn) -> None:
        (tokens, heads, self.served), self.size = rate.shape, turn.rows.shape[2]
        self.going_on = turn.going_on * heads
        self._written = (turn.rows * heads + torch.arange(heads, device=rate.device).unsqueeze(1)).flatten()
        self._read = self._written.clamp(max=tokens * heads - 1)
        self.is_real = (self._written < tokens * heads).view(-1, 1, self.size, 1)
        self.convolved = self.gathered(convolved)
        activated = F.silu(self.convolved)
        pairs, self.values = self.split(activated, key_dim)
        self.scale = _inverse_length(pairs)
        self.pairs = torch.mul(pairs, self.scale, out=pairs.new_empty(pairs.shape))  # [.., query or key, tokens, size]
        self.keys = self.pairs[:, 1:]

        self.rate = self.gathered(rate).mT.unsqueeze(-1).sigmoid().contiguous() * self.is_real
        logs = (self.gathered(decay).mT.unsqueeze(-1).contiguous() * self.is_real).cumsum(dim=2)
        self.from_start, self.to_end = logs.exp(), (logs[:, :, -1:] - logs).exp()[: self.going_on]
        self.over_all = self.from_start[: self.going_on, :, -1:]
        causal = logs.new_ones(self.size, self.size).tril_()
        self.between = (logs - logs.mT).clamp_(max=0).exp_().mul_(causal).unsqueeze(2)
        products = self.pairs.flatten(1, 2) @ self.pairs[:, 1].mT
        self.scores = products.view(-1, 1, 2, self.size, self.size) * self.between  # Of queries, and of keys.
        self.writers = self.keys[: self.going_on] * self.to_end

    def gathered(self, source: Tensor) -> Tensor:
        """[tokens, key heads, channels] to [samples x key heads, tokens of the chunk, channels]."""
        return source.flatten(0, 1).index_select(0, self._read).view(-1, self.size, source.shape[2]).float()

    def scatter(self, chunk: Tensor, target: Tensor) -> None:
        """The reverse, into a tensor with a spare last row."""
        target.flatten(0, 1).index_copy_(0, self._written, chunk.reshape(-1, target.shape[2]).to(target.dtype))

    def split(self, channels: Tensor, key_dim: int) -> tuple[Tensor, Tensor]:
        """Return views of the queries with the keys, and of the values."""
        pairs, values = channels[..., : 2 * key_dim], channels[..., 2 * key_dim :]
        return pairs.unflatten(-1, (2, -1)).transpose(1, 2), values.unflatten(-1, (self.served, -1)).transpose(1, 2)

    def readers(self) -> Tensor:
        """The queries and then the keys, as they meet the state from before the chunk."""
        return (self.pairs.unsqueeze(1) * self.from_start.unsqueeze(2)).flatten(2, 3)

    def inverse(self) -> Tensor:
        """Of the system in which each correction allows for the earlier ones. The solver takes columns first."""
        system, identity = self.scores[:, :, 1] * self.rate, torch.eye(self.size, device=self.rate.device)
        return torch.linalg.solve_triangular(system.mT, identity, upper=True, unitriangular=True).mT

    def corrections(self, inverse: Tensor, predicted: Tensor | None) -> Tensor:
        errors = self.values.new_empty(self.values.shape)
        if predicted is None:
            return inverse @ torch.mul(self.values, self.rate, out=errors)
        return inverse @ torch.sub(self.values, predicted, out=errors).mul_(self.rate)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    total.flatten(0, 1).baddbmm_(left.flatten(0, 1), right.flatten(0, 1))
    return total


class _ChunkedRule(torch.autograd.Function):
    """Keeps its inputs, and for each chunk the state before it and its system's inverse."""

    @staticmethod
    def forward(
        ctx: Any, convolved: Tensor, rate: Tensor, decay: Tensor, key_dim: int, lengths: Any, keeps_states: bool
    ) -> tuple[Tensor, Tensor | None]:
        inputs, (tokens, heads, served) = (convolved, rate.contiguous(), decay.contiguous()), rate.shape
        output = convolved.new_empty(tokens + 1, heads, convolved.shape[2] - 2 * key_dim)
        shape = (len(lengths), heads * served, key_dim, output.shape[2] // served)
        last_states = decay.new_empty(shape) if keeps_states else None
        ctx.turns, ctx.key_dim, kept = _turns(lengths, rate.device), key_dim, []
        state: Tensor | None = None
        for turn in ctx.turns:
            chunk = _Chunk(*inputs, key_dim, turn._replace(going_on=len(turn.rows)) if keeps_states else turn)
            inverse, read = chunk.inverse(), None if state is None else chunk.readers() @ state
            corrections = chunk.corrections(inverse, None if read is None else read[:, :, chunk.size :])
            result = chunk.scores[:, :, 0] @ corrections
            if read is not None:
                result += read[:, :, : chunk.size]
            chunk.scatter(result.mul_(key_dim**-0.5).transpose(1, 2), output)
            kept += [inverse, state] if any(ctx.needs_input_grad) and not keeps_states else []
            written = chunk.writers.mT @ corrections[: chunk.going_on]
            state = written if state is None else written.addcmul_(state[: chunk.going_on], chunk.over_all)
            if last_states is not None:
                last_states.index_copy_(0, turn.samples, state.view(-1, *shape[1:]))
                state = state[: turn.going_on * heads]
        ctx.save_for_backward(*inputs, *kept)
        return output[:tokens].view(tokens, heads * served, -1), last_states

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        convolved, rate, decay, *kept = ctx.saved_tensors
        inputs, of_state = (convolved, rate, decay), None
        totals = [each.new_empty(len(each) + 1, *each.shape[1:]) for each in inputs]
        gradient = gradient.contiguous().view(*inputs[1].shape[:2], -1)
        for turn, (inverse, state) in reversed(list(zip(ctx.turns, itertools.batched(kept, 2), strict=True))):
            chunk = _Chunk(*inputs, ctx.key_dim, turn)
            *results, of_state = _gradients(chunk, inverse, state, chunk.gathered(gradient), of_state)
            for result, total in zip(results, totals, strict=True):
                chunk.scatter(result, total)
        return *(total[:-1] for total in totals), None, None, None


def _gradients(
    chunk: _Chunk, inverse: Tensor, state: Tensor | None, of_output: Tensor, of_next: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return those of the chunk's three inputs and of the state before it, from those of its output and the next."""
    size, going_on, key_dim = chunk.size, chunk.going_on, chunk.pairs.shape[-1]
    readers = None if state is None else chunk.readers()
    predicted = None if readers is None or state is None else readers[:, :, size:] @ state
    corrections = chunk.corrections(inverse, predicted)
    of_reads = corrections.new_empty(*corrections.shape[:2], 2 * size, corrections.shape[3])  # By queries, then keys.
    of_output = of_output.unflatten(-1, (chunk.served, -1)).transpose(1, 2)
    of_output = torch.mul(of_output, chunk.is_real * key_dim**-0.5, out=of_reads[:, :, :size])
    of_corrections = chunk.scores[:, :, 0].mT @ of_output
    if of_next is not None:
        _add_product(of_corrections[:going_on], chunk.writers, of_next)
    of_errors = inverse.mT @ of_corrections
    of_rate = _dots(of_errors, corrections).mul_(1 - chunk.rate)
    of_activated = torch.empty_like(chunk.convolved)
    of_raw_pairs, of_values = chunk.split(of_activated, key_dim)
    torch.neg(torch.mul(of_errors, chunk.rate, out=of_values), out=of_reads[:, :, size:])

    of_scores = (of_reads @ corrections.mT).view_as(chunk.scores)
    of_scores[:, :, 1].diagonal(dim1=-2, dim2=-1).zero_()  # A correction does not allow for itself.
    of_gaps = (of_scores[:, :, 0] * chunk.scores[:, :, 0]).addcmul_(of_scores[:, :, 1], chunk.scores[:, :, 1])
    of_logs = (of_gaps.sum(dim=-1) - of_gaps.sum(dim=-2)).unsqueeze(-1)
    of_products = of_scores.mul_(chunk.between).sum(dim=1).flatten(1, 2)
    of_pairs = (of_products @ chunk.pairs[:, 1]).view_as(chunk.pairs)
    of_pairs[:, 1] += of_products.mT @ chunk.pairs.flatten(1, 2)
    of_state = None
    if readers is not None and state is not None:
        of_readers, of_state = of_reads @ state.mT, readers.mT @ of_reads
        of_logs += _dots(of_readers, readers).unflatten(2, (2, size)).sum(dim=2)
        _add_heads(of_pairs, of_readers.unflatten(2, (2, size)), chunk.from_start.unsqueeze(2))
    if of_next is not None:
        of_writers = corrections[:going_on] @ of_next.mT
        _add_heads(of_pairs[:going_on, 1], of_writers, chunk.to_end)
        of_remaining = _dots(of_writers, chunk.writers)
        of_logs[:going_on] -= of_remaining
        of_logs[:going_on, :, -1] += of_remaining.sum(dim=2)
        if of_state is not None and state is not None:
            of_logs[:going_on, :, -1:] += _dots(state[:going_on], of_next).sum(dim=2, keepdim=True) * chunk.over_all
            of_state[:going_on].addcmul_(of_next, chunk.over_all)

    of_pairs.addcmul_(chunk.pairs, _dots(chunk.pairs, of_pairs), value=-1)
    torch.mul(of_pairs, chunk.scale, out=of_raw_pairs)
    of_decay = of_logs.flip(2).cumsum(dim=2).flip(2)
    of_convolved = torch.ops.aten.silu_backward.grad_input(of_activated, chunk.convolved, grad_input=of_activated)
    return of_convolved, of_rate.squeeze(-1).mT, of_decay.squeeze(-1).mT, of_state


def _add_heads(total: Tensor, gradients: Tensor, scales: Tensor) -> None:
    """Add what each of its value heads sends back to a key head."""
    for gradient, scale in zip(gradients.unbind(1), scales.unbind(1), strict=True):
        total.addcmul_(gradient, scale)
