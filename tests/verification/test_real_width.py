"""`verify`'s run of a few layers at the real width, with data workers, a save and a resume."""

import gc
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.commands import make_job, rank_console, vlmkit
from tests.support.ranks import run_alone, run_ranks
from vlmkit.config import files
from vlmkit.config.keys import with_keys
from vlmkit.data.encoding import task_encoder
from vlmkit.engine.optimizer import ShardedAdamW
from vlmkit.job.job import Task
from vlmkit.models.family import read_architecture, shallow
from vlmkit.nn.attention import PackedAttention
from vlmkit.parallel import groups
from vlmkit.resolve.settle import settle
from vlmkit.specs.delta_net import DeltaNet
from vlmkit.training import strategy
from vlmkit.verification import real_width
from vlmkit.verification.run import on_fixture, verify

# Heads of 128 in the decoder and of 72 in the tower, in a model that is narrow otherwise.
RECIPE = """
defaults: [demo]
model:
  architecture:
    text_config: {head_dim: 128, rope_parameters: {mrope_section: [24, 20, 20]}}
    vision_config: {hidden_size: 144, num_heads: 2}
train: {micro_batch: 1}
verify: {real_width: true}
"""


@pytest.fixture
def recipe():
    Path("wide.yaml").write_text(RECIPE)
    return "recipe=./wide.yaml"


def test_two_ranks_train_at_the_real_heads_with_workers_and_resume(recipe, monkeypatch):
    job, heads = make_job(recipe, "parallel.tp=2", "launcher.devices=2", task=Task.VERIFY), set()

    def attend(module, query, *others, forward=PackedAttention.forward, **options):
        heads.add(query.shape[-1])
        return forward(module, query, *others, **options)

    def decode(*given, load_image=task_encoder.load_image):
        Path(f"encoded_by_{os.getpid()}").touch()
        return load_image(*given)

    def load(folder, tensors, load_tensors=strategy.load_tensors):
        assert sum(type(each) is ShardedAdamW for each in gc.get_objects()) == 1, "an earlier run still holds memory"
        Path(f"loaded_{folder.name}").touch()
        load_tensors(folder, tensors)

    monkeypatch.setattr(PackedAttention, "forward", attend)
    monkeypatch.setattr(task_encoder, "load_image", decode)
    monkeypatch.setattr(strategy, "load_tensors", load)
    ranks = run_ranks(2, lambda: (verify(job, rank_console(), "test"), heads, os.getpid()))
    result, heads, _ = ranks[0]
    assert result["passed"] and result["real_width"]["loss_difference"] == 0 and result["real_width"]["loss"] > 1
    assert heads >= {128, 72}
    encoders = {int(path.name.rpartition("_")[2]) for path in Path().glob("encoded_by_*")}
    assert encoders - {pid for *_, pid in ranks}
    assert {path.name for path in Path().iterdir() if "encoded" not in path.name} == {"wide.yaml", "loaded_step_1"}


@pytest.mark.exhaustive
def test_ranks_that_the_launcher_started_stay_connected_through_both_runs(recipe):
    words = ("parallel.pp=2", "launcher.devices=4", "peft=lora", "train.precision=bf16")
    assert vlmkit("verify", recipe, *words, "--json").json()["real_width"]["passed"]


@pytest.mark.exhaustive
def test_a_resume_that_loses_adams_moments_is_named_and_exits_1(recipe, monkeypatch):
    def load(folder, tensors, load_tensors=strategy.load_tensors):
        load_tensors(folder, [each for each in tensors if "exp_avg_sq" not in each.key])

    monkeypatch.setattr(strategy, "load_tensors", load)
    outcome = vlmkit("verify", recipe, "--json")
    assert outcome.status == 1 and all(row["passed"] for row in json.loads(outcome.out)["comparisons"])
    assert "MISMATCH in resumed vs straight, real width: first in optimizer.state.exp_avg_sq." in outcome.err


def test_it_is_refused_if_asked_for_where_it_cannot_fit(recipe, monkeypatch):
    monkeypatch.setattr(real_width, "shortfall", lambda job: "wide needs 9 GiB.\n(More.)")
    vlmkit("verify", recipe).refused("verify.real_width=true cannot run: even with few layers, wide needs 9 GiB. Use")


def test_by_default_it_runs_on_gpus_at_full_scale_where_it_fits(monkeypatch):
    small = on_fixture(make_job("recipe=smolvlm_256m", task=Task.VERIFY))

    def line(keys, lack=None):
        monkeypatch.setattr(real_width, "shortfall", lambda job: lack)
        job = replace(small, config=with_keys(small.config, keys))
        wide, (_, text) = real_width.real_width_job(job, "bf16", 4)
        return wide and (wide.architecture.decoder.hidden, wide.config.train.precision, wide.config.data.workers), text

    def check():
        groups.connect(groups.local_device("cpu"), 1)
        on_gpu, off = (
            {"launcher.accelerator": "cuda"},
            (None, "a run at the real width, which verify.real_width=true adds"),
        )
        assert line(on_gpu)[0] == (576, "bf16", 4)
        assert line({}) == line(on_gpu | {"scale": "tiny"}) == line(on_gpu | {"verify.real_width": False}) == off
        wide, text = line(on_gpu, "it needs 9 GiB.")
        assert wide is None and "it needs 9 GiB." in text

    run_alone(check)


@pytest.mark.parametrize("name", list(files.shipped("recipe")))
def test_few_layers_keep_every_width_and_kind_of_layer(name):
    job = settle([f"recipe={name}"], for_plan=True)
    real = job.architecture
    few = read_architecture(shallow(job.config.model.architecture, job.config.parallel))

    def head_size(mixer):
        return mixer.key_dim if isinstance(mixer, DeltaNet) else mixer.head_dim

    def widths(architecture):
        stacks = architecture.tower.encoder, architecture.decoder
        layers = {
            (
                stack.hidden,
                layer.mixer.heads,
                head_size(layer.mixer),
                layer.reads_images,
                type(layer.mlp),
                layer.mlp.ffn,
            )
            for stack in stacks
            for layer in stack.stack
        }
        return layers, architecture.tower.patch_values

    assert widths(few) == widths(real)
    fewest = 4 if getattr(real.decoder, "reuses_keys", False) else 2  # Two layers make the keys that two share.
    assert few.decoder.layers == max(fewest, job.layout.pp) and few.tower.encoder.layers <= 4
