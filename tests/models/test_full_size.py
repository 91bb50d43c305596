"""The shipped recipes at their real shapes, on the meta device."""

import dataclasses

import pytest
import torch
import transformers

from tests.support.commands import make_job
from tests.support.measuring import on_grid
from vlmkit.config import files
from vlmkit.engine.engine import build_chunks
from vlmkit.weights.placement import placed_parameters

PUBLISHED_COUNTS = {
    "qwen3_vl_2b": 2_127_532_032,
    "qwen3_vl_4b": 4_437_815_808,
    "qwen3_vl_8b": 8_767_123_696,
    "qwen3_vl_32b": 33_357_390_064,
    "qwen3_vl_30b_a3b": 31_070_754_032,
    "qwen3_vl_235b_a22b": 235_670_022_896,
    "qwen3_5_2b": 2_213_241_664,
    "qwen3_5_9b": 9_409_813_744,
    "qwen3_5_27b": 27_356_728_560,
    "qwen3_5_35b_a3b": 35_107_181_936,
    "gemma4_e2b": 5_104_297_504,
    "gemma4_26b_a4b": 25_805_933_872,
    "gemma4_31b": 31_273_086_512,
    "llama4_scout": 108_641_793_536,
    "llama4_maverick": 401_583_781_376,
    "llama4_omni_8b": 7_765_371_392,
    "llama4_omni_align": 8_898_523_648,
    "llama4_omni_tune": 8_898_523_648,
    "llava_align": 4_429_723_680,
    "llava_tune": 4_429_723_680,
    "smolvlm_256m": 256_484_928,
    "mllama_11b": 10_670_220_835,
    "mllama_90b": 88_593_355_323,
}


def test_every_full_size_recipe_has_a_count():
    assert set(files.shipped("recipe")) == {*PUBLISHED_COUNTS, "demo", "fashion_mnist"}


@pytest.mark.parametrize(("recipe", "count"), PUBLISHED_COUNTS.items())
def test_the_built_model_its_table_and_transformers_agree_on_the_count(recipe, count):
    job = make_job(f"recipe={recipe}", "parallel=single")

    def check(grid):
        (model,) = build_chunks(job, dataclasses.replace(grid, device=torch.device("meta")), None)
        buffers = sum(weight.size for weight in job.architecture.weights.values() if weight.buffer)
        held = sum(parameter.numel() for parameter in model.parameters()) - buffers
        assert held == job.architecture.parameters == count - job.architecture.carried_parameters
        shapes = {placed.key: placed.global_shape for placed in placed_parameters([model])}
        assert shapes == {key: weight.shape for key, weight in job.architecture.weights.items()}
        with torch.device("meta"):
            config = transformers.AutoConfig.for_model(**job.config.model.architecture)
            assert transformers.AutoModelForImageTextToText.from_config(config).num_parameters() == count

    on_grid(job, check)
