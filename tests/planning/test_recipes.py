"""Each shipped recipe on the cluster that it is sized for, without that cluster."""

import dataclasses
import functools
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support.ranks import run_alone
from tests.support.resources import state_of
from vlmkit.config import files
from vlmkit.config.keys import with_keys
from vlmkit.engine import engine as building
from vlmkit.engine.engine import Engine
from vlmkit.engine.steps import StepFunctions
from vlmkit.parallel import cpu, groups
from vlmkit.planning.blocks import holder_of
from vlmkit.planning.devices import GPUS
from vlmkit.planning.estimate import planner_of
from vlmkit.planning.memory import exact_state, in_module_order, slices, weights_by_chunk
from vlmkit.resolve.settle import settle

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools/recipe-table"))
RECIPES = list(files.shipped("recipe"))
META = torch.device("meta")
sized_job = functools.cache(TOOL["sized_job"])


@pytest.mark.parametrize("backend", ["torch", "te"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_fits_the_whole_of_its_stated_cluster(recipe, backend):
    job = sized_job(recipe)
    job = dataclasses.replace(job, config=with_keys(job.config, {"model.backend": backend}))
    assert job.layout.world == job.config.sized_for.nodes * job.config.sized_for.devices
    assert planner_of(job, GPUS["h100"]).estimate(job.layout, job.config.train.recompute).fits


def test_the_table_in_the_docs_is_current():
    page = TOOL["PAGE"].read_text()
    assert all(f"| `{recipe}` |" in page for recipe in RECIPES)
    assert TOOL["with_table"](page, [sized_job(recipe) for recipe in RECIPES]) == page, "run tools/recipe-table"


@pytest.mark.exhaustive
def test_so_is_the_table_of_cards():
    page = TOOL["PAGE"].read_text()
    assert "| Qwen3-VL | QLoRA |" in page and TOOL["with_cards"](page) == page, "run tools/recipe-table"


def rehearse(job, stage):
    """Build a stage's first rank with its DDP buffers and optimizer, among all the other ranks, with no memory."""
    model = dataclasses.replace(job.config.model, backend="torch")
    layout, job = job.layout, dataclasses.replace(job, config=dataclasses.replace(job.config, model=model))
    dist.init_process_group("fake", store=FakeStore(), rank=stage * layout.ranks_per_stage, world_size=layout.world)
    grid = groups.join(layout, torch.device("cpu"), seed=0)
    cpu._CPU = META  # Where Megatron puts its buffers.
    building.fill_fresh = lambda *_: None  # The adapters' values.
    engine = Engine(job, dataclasses.replace(grid, device=META), None, StepFunctions())
    keys = {placed.local: placed.key for placed in engine.parameters}
    shards = [[(keys[each], each.numel()) for each in chunk.parameters()] for chunk in engine.chunks]
    optimizer = engine.prepare_training()
    return grid.stage, shards, state_of(engine, optimizer)


def assert_as_planned(job):
    layout, chunks = job.layout, weights_by_chunk(job, job.layout, in_module_order(job))

    def buffers_last(shards):
        """They never train, so their place decides nothing."""
        return sorted(shards, key=lambda shard: shard[0] if job.weights[shard[0]].buffer else "")

    for stage, planned in enumerate(exact_state(job, layout)):
        place, shards, state = run_alone(functools.partial(rehearse, job, stage))
        assert place == stage
        assert list(map(buffers_last, shards)) == [
            buffers_last((weight.key, weight.size // slices(holder_of(weight), layout)) for weight in chunk)
            for chunk in chunks[stage :: layout.stages]
        ]
        assert state[:2] == planned[:2]
        # The plan is of the fullest rank, and another's share of a bucket can hold a little more padding.
        assert planned.optimizer * (1 - 1e-4) <= state.optimizer <= planned.optimizer


USUAL = ("llama4_maverick", "qwen3_vl_2b", "mllama_11b")


@pytest.mark.parametrize(
    "recipe", [name if name in USUAL else pytest.param(name, marks=pytest.mark.exhaustive) for name in RECIPES]
)
def test_a_rank_of_each_stage_holds_the_planned_shards_at_full_size(recipe):
    assert_as_planned(sized_job(recipe))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "words",
    [
        "recipe=qwen3_vl_30b_a3b peft=lora parallel.tp=2 parallel.etp=2",
        "recipe=qwen3_vl_4b parallel.pp=2 parallel.vpp=2 parallel.pp_layers=[3,12,11,10] freeze=vision",
        "recipe=mllama_11b parallel.encoder_pp=1 launcher.nodes=3 train.global_batch=96 peft=lora",
    ],
)
def test_so_does_a_rank_of_a_changed_recipe(words):
    assert_as_planned(settle(words.split(), for_plan=True))
