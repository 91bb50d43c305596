"""What a spec says is what is built and planned."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.support.commands import make_job
from tests.support.measuring import on_grid
from vlmkit.base.errors import InputError
from vlmkit.engine.engine import build_chunks
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.planning import blocks
from vlmkit.planning.devices import GPUS
from vlmkit.planning.estimate import planner_of
from vlmkit.planning.layout import check_degrees
from vlmkit.specs import layers
from vlmkit.weights.placement import placed_parameters

TINY_MOE = ("recipe=qwen3_vl_30b_a3b", "scale=tiny", "parallel=single")


def with_last_layer(job, sublayer, **changes):
    decoder = job.architecture.decoder
    *others, last = decoder.stack
    last = replace(last, **{sublayer: replace(getattr(last, sublayer), **changes)})
    return replace(job, architecture=replace(job.architecture, decoder=replace(decoder, stack=(*others, last))))


def test_a_geglu_layer_of_its_own_width_is_built_as_its_spec_says():
    job = with_last_layer(make_job("recipe=demo"), "mlp", activation="gelu_pytorch_tanh", ffn=48)

    def check(grid):
        (model,) = build_chunks(job, grid, starting_weights(job))
        built = {placed.key: placed.global_shape for placed in placed_parameters([model])}
        assert built == {key: weight.shape for key, weight in job.weights.items()}
        hidden, activations = torch.randn(5, 1, 64), (F.silu, lambda gate: F.gelu(gate, approximate="tanh"))
        for layer, activation, width in zip(model.language_model.decoder.layers, activations, (192, 48), strict=True):
            first, second = layer.mlp.linear_fc1.weight, layer.mlp.linear_fc2.weight
            gate, up = F.linear(hidden, first).split(width, dim=-1)
            ours, expected = layer.mlp(hidden)[0], F.linear(activation(gate) * up, second)
            torch.testing.assert_close(ours, expected)
            torch.testing.assert_close(*(torch.autograd.grad(each.sum(), first) for each in (ours, expected)))

    on_grid(job, check)


@pytest.mark.parametrize(
    ("sublayer", "changes", "phrase"),
    [
        ("mlp", {"activation": "gelu"}, "differ in Megatron's activation_func"),
        ("mlp", {"top_k": 1}, "differ in Megatron's moe_router_topk"),
        ("mixer", {"head_dim": 16}, "differ in Megatron's kv_channels"),
    ],
)
def test_what_a_builder_cannot_make_is_refused(sublayer, changes, phrase):
    job = with_last_layer(make_job(*TINY_MOE), sublayer, **changes)

    def check(grid):
        with pytest.raises(InputError, match=phrase):
            build_chunks(job, grid, None)

    on_grid(job, check)


def test_each_layer_limits_the_layout():
    job = make_job("recipe=demo", "parallel.tp=2", "launcher.devices=2")
    with pytest.raises(InputError, match=r"parallel\.tp=2 does not divide the 33 feed-forward channels"):
        check_degrees(job.config.parallel, with_last_layer(job, "mlp", ffn=33).architecture, "demo")


@pytest.mark.parametrize("recipe", ["qwen3_vl_30b_a3b", "mllama_11b"])
def test_a_plan_does_not_depend_on_what_the_layers_weights_are_called(recipe, monkeypatch):
    def planned():
        job = make_job(f"recipe={recipe}", "scale=tiny", "parallel=single", "peft=lora", "freeze=none")
        estimate = planner_of(job, GPUS["h100"]).estimate(job.layout, "none")
        return job.weights.keys(), blocks.block_uses(job), estimate

    def scrambled(weight, **changes):
        """`under` is what gives a weight its layer along with its full key."""
        return replace(weight, **changes | ({"key": changes["key"][::-1]} if "layer" in changes else {}))

    keys, *figures = planned()
    monkeypatch.setattr(layers, "replace", scrambled)
    other_keys, *other_figures = planned()
    assert len(keys & other_keys) < len(keys) / 10 and other_figures == figures
