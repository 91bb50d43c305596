"""Layouts, the tiny scale and the memory check, all before a process starts."""

import shlex

import pytest

from tests.support.commands import make_job, vlmkit
from vlmkit.base.errors import InputError
from vlmkit.config import files
from vlmkit.config.compose import compose
from vlmkit.job.job import Task
from vlmkit.planning import devices
from vlmkit.resolve.settle import job_for, resolve


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("qwen3_vl_8b parallel.tp=3", "parallel.tp=3 does not divide the 8 KV heads of qwen3_vl_8b; use 1, 2, 4 or 8"),
        ("qwen3_vl_8b parallel.tp=3 scale=tiny", "parallel.tp=3 does not divide the 8 KV heads"),
        ("qwen3_vl_8b parallel.encoder_tp=4", "parallel.encoder_tp=4 does not divide parallel.tp=2; use 1 or 2"),
        ("qwen3_vl_8b parallel.ep=2", "has none; use 1"),
        ("llama4_scout parallel.ep=3", "the 16 experts of llama4_scout; use 1, 2, 4, 8 or 16"),
        ("llama4_scout parallel.etp=3", "parallel.etp=3 does not divide"),
        ("qwen3_vl_2b parallel.vpp=2", "set parallel.pp to 2 or more"),
        ("qwen3_vl_2b parallel.pp=29", "more than the 28 layers"),
        ("qwen3_vl_2b parallel.pp=2 parallel.pp_layers=[3,4]", "for example, [14,14]"),
        ("qwen3_vl_2b parallel.encoder_pp=2", "use 0 or 1"),
        ("qwen3_vl_32b launcher.devices=6", "needs a multiple of 8 ranks"),
        ("qwen3_vl_2b launcher.devices=3", "train.global_batch=128 is not a multiple of 3 data-parallel ranks"),
        ("qwen3_vl_2b parallel.pp=3 parallel.vpp=2", "x 3 interleaved stages; use 126 or 129"),
        ("qwen3_vl_2b model.capacity_factor=1", "has none"),
        ("llama4_scout model.pad_to_capacity=true", "set model.capacity_factor"),
    ],
)
def test_a_layout_error_names_the_numbers_and_values_that_work(words, message):
    with pytest.raises(InputError) as error:
        make_job(*f"recipe={words}".split())
    assert message in str(error.value)


def test_odd_layers_go_to_the_stages_without_the_tower_or_the_loss():
    assert make_job("recipe=qwen3_vl_235b_a22b").layout.stage_layers == (23, 24, 24, 23)


@pytest.mark.parametrize("recipe", files.shipped("recipe"))
def test_tiny_keeps_the_features_and_the_kinds_of_parallelism_within_8_ranks(recipe):
    full, tiny = make_job(f"recipe={recipe}"), make_job(f"recipe={recipe}", "scale=tiny")
    for degree in ("tp", "sp", "pp", "vpp", "cp", "ep", "etp", "encoder_pp"):
        assert getattr(tiny.layout, degree) == min(getattr(full.layout, degree), 2)
    assert tiny.layout.world <= 8 and tiny.architecture.parameters < 3e6 and tiny.config.model.pretrained is None
    assert tiny.run.path.name == f"{recipe}-tiny"

    def features(job):
        decoder = job.architecture.decoder
        kinds = {(type(each.mixer), type(each.mlp)) for each in decoder.stack}
        kinds |= {(each.rotary, each.chunked, each.qk_norm) for each in decoder.attentions}
        return kinds, decoder.tied, decoder.rotary.scaling, decoder.deepstack_levels

    assert features(tiny) == features(full)


def test_typed_keys_win_over_tiny(checkpoint):
    words = ("parallel.tp=4", "train.epochs=2", "data.seq_length=99", "train.global_batch=6", "run.dir=here")
    job = make_job("recipe=qwen3_vl_8b", "scale=tiny", *words, "model.overrides.text_config.num_hidden_layers=5")
    config = job.config
    assert (job.layout.tp, config.train.steps, config.train.epochs, config.train.global_batch) == (4, None, 2, 6)
    assert (config.data.seq_length, config.data.max_sample_length, job.run.path.name) == (99, None, "here")
    assert job.architecture.decoder.layers == 5
    kept = make_job("recipe=qwen3_vl_8b", "scale=tiny", f"model.pretrained={checkpoint('llama4')}")
    assert (kept.architecture.title, kept.architecture.decoder.hidden) == ("Llama 4 Omni", 128)


def test_patterns_for_layers_that_tiny_lacks_are_checked_against_the_real_model():
    words = ("recipe=qwen3_vl_8b", "scale=tiny")
    job = make_job(*words, "freeze.patterns=[*.layers.20.*,*.layers.1.*]")
    assert {job.architecture.weights[key].layer for key in job.frozen} == {1}
    with pytest.raises(InputError, match="matches no weight"):
        make_job(*words, "freeze.patterns=[*.layers.36.*]")


def test_a_small_machine_is_told_what_is_needed_and_what_runs_there(monkeypatch):
    monkeypatch.setattr(devices, "host_memory", lambda: 24 << 30)
    outcome = vlmkit("train", "recipe=llama4_omni_8b", "launcher.accelerator=cpu")
    outcome.refused(f"{7_765_371_392 * 16 / 2**30:.1f} GiB", "24.0 GiB", "scale=tiny", "freeze=projector_only")
    commands = [shlex.split(line) for line in outcome.err.splitlines() if line.startswith("  vlmkit")]
    assert [resolve(compose(command[2:])).architecture.parameters > 7e9 for command in commands] == [False, True]


@pytest.mark.parametrize("task", [Task.TRAIN, Task.VERIFY])
def test_settling_leaves_the_command_as_it_was_and_gives_the_same_job_again(task):
    words = ["recipe=qwen3_vl_8b", "scale=tiny", "parallel=auto", "launcher.accelerator=cpu"]
    command = compose(words)
    job = job_for(command, task)
    assert command == compose(words) and command.config.parallel.auto and not job.config.parallel.auto
    assert job_for(command, task).config == job.config
