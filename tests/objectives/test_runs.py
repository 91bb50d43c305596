"""Whole runs of each built-in objective: their work, their files, their traps and their resumes."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file, save_file

from tests.support.commands import make_job, metrics, train_on_ranks, vlmkit
from tests.support.image_work import counted_run, write_shown
from tests.support.marks import rarely
from tests.support.measuring import assert_equal, fine_tune, measured
from tests.support.post_training import GRPO, NOTED, drawn, post_tune
from tests.support.runs import assert_same_tensors, saved_tensors, signal_after, untimed
from tests.support.samples import write_jsonl
from vlmkit.base.errors import InputError
from vlmkit.config.compose import compose
from vlmkit.engine.inputs import task_encoder
from vlmkit.planning.devices import named_gpu
from vlmkit.planning.estimate import planner_of
from vlmkit.scoring.panel import Answered
from vlmkit.scoring.rewards import RewardFault, Rewards

FROZEN = ("peft=lora", "freeze.vision=true", "freeze.projector=true")
OWN_REWARDS = """
def same(completions, **_):
    return [1.0] * len(completions)

def late(completions, level, **_):
    return [len(text) / each for text, each in zip(completions, level)]
"""


class Passes(Callback):
    """Notes the rows of each pass through the decoder, and the tokens that the training passes are to predict."""

    def on_fit_start(self, trainer, module):
        def note(decoder, inputs):
            batch = inputs[2]
            labels = batch.labels.tolist() if decoder.training else None
            with Path("passes.jsonl").open("a") as file:
                file.write(json.dumps([len(batch.image_slots), labels]) + "\n")

        module.chunk_0.language_model.register_forward_pre_hook(note)

    @staticmethod
    def noted():
        return [json.loads(line) for line in Path("passes.jsonl").read_text().splitlines()]


def one_epoch(model, data, *more):
    words = [word for word in fine_tune(model, data) if "steps" not in word]
    return (*words, "data.pack=false", "train.epochs=1", "data.workers=0", *more)


@pytest.mark.parametrize(
    ("objective", "more", "towers", "prompts"),
    [("dpo", FROZEN, 1, 2), ("dpo", (), 1, 1), ("grpo", FROZEN, 1, 2), rarely("grpo", (), 2, 2), ("distill", (), 1, 1)],
)
def test_a_step_takes_each_image_and_prompt_once_for_each_pass(objective, more, towers, prompts, checkpoint, tmp_path):
    """LoRA's DPO has a pass for the reference, and GRPO one for the answers. A frozen tower serves both."""
    model, data = checkpoint("qwen3_vl"), write_shown(tmp_path, ["a", "bc", "d", "e"])
    once = counted_run(*one_epoch(model, data)).encoded
    keys = {"dpo": ["objective=dpo"], "grpo": GRPO, "distill": ["objective=distill", f"objective.teacher={model}"]}
    if objective == "dpo":
        write_jsonl(data, [json.loads(line) | {"rejected": "no"} for line in data.read_text().splitlines()])
    counted = counted_run(*one_epoch(model, data, *keys[objective], *more), callbacks=[Passes()])
    assert counted.encoded == towers * once and sum(slots for slots, _ in Passes.noted()) == prompts * once
    assert len(counted.decoded) == 5 * (2 if (objective, more) == ("dpo", ()) else 1)  # Once more, for its reference.


def test_training_takes_the_drawn_ids_among_which_is_no_placeholder(checkpoint, chats):
    """This model would write little else. Random bytes are no UTF-8, so their text would give other ids."""
    model = Path(shutil.copytree(checkpoint("qwen3_vl"), "eager"))
    words = (*fine_tune(model, chats), *GRPO, "train.steps=1", "data.pack=false", "objective.max_completion_length=12")
    encoder, tensors = task_encoder(make_job(*words)), load_file(model / "model.safetensors")
    first, second = sorted(encoder.slot_ids)
    tensors["lm_head.weight"][first] *= 1000
    tensors["lm_head.weight"][second] = -tensors["lm_head.weight"][first]
    save_file(tensors, model / "model.safetensors")
    train_on_ranks(*words, "run.dir=run", callbacks=[Passes()])
    answers = [ids for group in drawn().values() for ids in group]
    assert [each for _, labels in Passes.noted() for each in labels or ()] == [each for ids in answers for each in ids]
    assert not encoder.media_ids & {each for ids in answers for each in ids}
    assert max(map(max, answers)) < encoder.vocabulary < len(tensors["lm_head.weight"])
    assert any(encoder.chat.ids(encoder.text_of(ids)) != ids for ids in answers)


def test_equal_rewards_give_no_gradient_and_the_run_and_its_report_say_so(checkpoint, chats):
    Path("own.py").write_text(OWN_REWARDS)
    words = (*fine_tune(checkpoint("qwen3_vl"), chats), *GRPO, "objective.rewards=[own.same,cer]", "run.dir=run")
    outcome = vlmkit("train", *words, "objective.reward_weights=[1,0]", "train.steps=2", "data.pack=false")
    assert "100% of the groups had equal rewards, so the run is learning nothing" in outcome.out
    for line in metrics("run"):
        assert [line[key] for key in ("loss", "grad_norm", "reward", "reward_std", "equal_share")] == [0, 0, 1, 0, 1]
        assert line["reward.same"] == 1 and line["reward.cer"] < 0 and 0 <= line["cut_share"] <= 1
    assert vlmkit("report", "run").status == 0
    page = Path("run/report.html").read_text()
    assert all(text in page for text in ("learning nothing", "Reward same", "Reward cer", "Groups of answers"))


def test_a_reward_that_raises_is_named_with_its_sample_and_the_run_is_saved(checkpoint):
    Path("own.py").write_text(OWN_REWARDS)
    data = write_jsonl(Path("tasks.jsonl"), [{"prompt": "Go", "level": level} for level in (1, 2, 3, 0)])
    words = one_epoch(checkpoint("qwen3_vl"), data, *GRPO, "objective.rewards=own.late", "data.shuffle=false")
    vlmkit("train", *words, "run.dir=run").refused("own.late", "tasks.jsonl:4", "ZeroDivisionError", "step_1")


def earned(*functions, weights=None):
    rewards = Rewards(["cer"] * len(functions), weights)
    rewards._scorers = dict(zip("ab", functions, strict=False))
    answers = [Answered("file:1", "?", "", [], {}, text, False) for text in "xyz"]
    return rewards.of([answers], [[[1], [2], [3]]], [])[0]


def test_none_means_that_a_reward_does_not_apply():
    group = earned(lambda **_: [1, None, 4], lambda **_: [None, None, 1], weights=[1.0, 2.0])
    assert group.figures()["reward"] == 3.5 and group.figures()["reward.b"] == 1
    assert group.advantages().tolist() == pytest.approx([-(0.5**0.5), 0, 0.5**0.5], rel=1e-4)
    assert earned(lambda **_: [None] * 3).advantages().tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (lambda **_: [1, 2], "not a list of 3"),
        (lambda completions, **_: [{1: 0.0}[len(completions)]], "raised KeyError: 3"),
        (lambda completions, **_: [len(each[0]["content"]) for each in completions], "plain text"),
    ],
)
def test_a_reward_of_another_shape_is_named(function, phrase):
    with pytest.raises(RewardFault, match=f"the reward a, on file:1, .*{phrase}"):
        earned(function)


@pytest.mark.parametrize(
    ("objective", "more"),
    [("grpo", ()), ("dpo", ()), rarely("distill", ("objective.on_policy=0.5", "objective.max_completion_length=4"))],
)
def test_a_killed_run_resumes_to_the_same_samples_and_weights(objective, more, checkpoint, chats):
    other = shutil.copytree(checkpoint("qwen3_vl", seed=1), "other")
    words = (
        *post_tune(objective, checkpoint("qwen3_vl"), other, chats),
        *more,
        "checkpoint.every=1",
        "checkpoint.async_save=false",
    )
    straight, answers = train_on_ranks(*words, "run.dir=straight"), NOTED.exists() and drawn(2)
    with pytest.raises(pytest.fail.Exception, match="-9"):
        train_on_ranks(*words, "run.dir=broken", callbacks=[signal_after(2, signal.SIGKILL)])
    if objective == "dpo":  # Its log-probabilities are in the run's folder.
        Path("other/model.safetensors").unlink()
    assert untimed(train_on_ranks(*words, "run.dir=broken")) == untimed(straight)
    assert_same_tensors(saved_tensors("broken"), saved_tensors("straight"))
    assert not answers or drawn(-1) == answers


def test_an_answer_that_ends_earns_no_less_by_cer_than_one_that_is_cut():
    answers = [Answered("file:1", "?", "7", ["7"], {}, "The digit is 7", is_cut) for is_cut in (False, True)]
    assert Rewards(["cer"], None).of([answers], [[[1], [2]]], [])[0].totals.tolist() == [-1, -1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_a_reference_that_has_changed_is_taken_anew_before_the_first_save_and_refused_after(
    objective, checkpoint, chats
):
    other = Path(shutil.copytree(checkpoint("qwen3_vl", seed=1), "other"))
    words = (*post_tune(objective, checkpoint("qwen3_vl"), other, chats), "train.steps=1")
    first = train_on_ranks(*words, "run.dir=run")
    shutil.copy(checkpoint("qwen3_vl", seed=2) / "model.safetensors", other)
    phrase = "reference's weights have changed" if objective == "dpo" else "the second model's files"
    vlmkit("train", *words, "run.dir=run", "train.steps=3").refused(phrase)
    shutil.rmtree("run/checkpoints")
    assert (
        untimed(train_on_ranks(*words, "run.dir=run"))
        == untimed(train_on_ranks(*words, "run.dir=new"))
        != untimed(first)
    )
    (other / "model.safetensors").unlink()
    vlmkit("train", *words, "run.dir=third").refused("objective.reference")


@pytest.mark.exhaustive
@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_an_image_that_does_not_decode_is_skipped_on_all_ranks(objective, checkpoint, tmp_path):
    data = write_shown(tmp_path, ["a", "b", "c", "d"])
    rows = [json.loads(line) | {"rejected": "no"} for line in data.read_text().splitlines()]
    if objective == "dpo":
        write_jsonl(data, rows)
    image = data.parent / rows[1]["images"][0]
    image.write_bytes(image.read_bytes()[:200])
    keys = ["objective=dpo"] if objective == "dpo" else GRPO
    lines = train_on_ranks(*one_epoch(checkpoint("qwen3_vl"), data, *keys, "data.on_error=skip", "parallel.pp=2"))
    assert sum(line["samples"] for line in lines) == 3 and all(line["loss"] is not None for line in lines)


def test_the_divisor_is_the_whole_steps_under_any_micro_batch(checkpoint, chats):
    words = (*post_tune("dpo", checkpoint("qwen3_vl"), checkpoint("qwen3_vl", seed=1), chats), "train.global_batch=4")
    assert_equal(measured(*words, "train.micro_batch=4", steps=1), measured(*words, steps=1))


def test_a_teacher_may_have_other_sizes_and_padding_but_not_other_tokens(checkpoint, chats):
    student, padded = checkpoint("qwen3_vl"), Path(shutil.copytree(checkpoint("qwen3_vl_moe"), "padded"))
    config, tensors = json.loads((padded / "config.json").read_text()), load_file(padded / "model.safetensors")
    config["text_config"]["vocab_size"] += 8
    (padded / "config.json").write_text(json.dumps(config))
    for name in ("lm_head.weight", "model.language_model.embed_tokens.weight"):
        tensors[name] = torch.cat([tensors[name], tensors[name][:8]])
    save_file(tensors, padded / "model.safetensors")
    with_padding, without = (
        measured(*post_tune("distill", student, each, chats), steps=1) for each in (padded, checkpoint("qwen3_vl_moe"))
    )
    assert_equal(with_padding, without)

    words = (*fine_tune(student, chats), "objective=distill")
    vlmkit("train", *words, f"objective.teacher={checkpoint('smolvlm')}").refused("objective.teacher", "is SmolVLM")
    tokenizer = json.loads((padded / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    (padded / "tokenizer.json").write_text(json.dumps(tokenizer))
    vlmkit("train", *words, "objective.teacher=padded").refused("gives the token 'x' the id")


@pytest.mark.parametrize(
    ("kind", "vision", "processor", "phrase"),
    [
        ("smolvlm", {"patch_size": 4}, {}, "tokens for an image of"),
        ("qwen3_vl", {"patch_size": 8}, {"patch_size": 8}, "cuts images into other patches"),
        ("qwen3_vl", {}, {"image_mean": [0.4] * 3}, "normalizes pixels otherwise"),
    ],
)
def test_a_teacher_that_takes_images_otherwise_is_refused(kind, vision, processor, phrase, checkpoint, chats):
    teacher = Path(shutil.copytree(checkpoint(kind), "teacher"))
    config, settings = (json.loads((teacher / name).read_text()) for name in ("config.json", "processor_config.json"))
    config["vision_config"] |= vision
    for media in settings.keys() & {"image_processor", "video_processor"}:
        settings[media] |= processor
    if "image_seq_len" in settings:
        settings["image_seq_len"] *= 4
    (teacher / "config.json").write_text(json.dumps(config))
    (teacher / "processor_config.json").write_text(json.dumps(settings))
    words = (*fine_tune(checkpoint(kind), chats), "objective=distill", "objective.teacher=teacher")
    vlmkit("train", *words).refused("objective.teacher=", phrase)


def test_a_plan_counts_a_second_model_and_the_cache_of_the_rollouts():
    def stage(*words):
        job = make_job("recipe=qwen3_vl_2b", "parallel=single", "train.precision=bf16", "data.seq_length=512", *words)
        return job, planner_of(job, named_gpu("h100")).estimate(job.layout, "full").stages[0]

    (job, plain), (_, taught) = stage(), stage("objective=grpo", "objective.rewards=cer", "objective.beta=0.1")
    assert taught.parameters - plain.parameters == 2 * job.architecture.parameters
    assert taught.buffers + taught.decoder + taught.tower + taught.loss >= 128 * 512 * 28 * 2 * 1024 * 2


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("objective=dpo objective.bta=1", "no key objective.bta; did you mean beta"),
        ("objective=dpo objective.loss_type=kto", "kto is not known"),
        ("objective=dpo objective.loss_weights=[1,2]", "one number for each"),
        ("objective=grpo", "needs a reward"),
        ("objective=grpo objective.rewards=anl", "did you mean anls"),
        ("objective=grpo objective.rewards=anls objective.num_generations=1", "at least 2"),
        ("objective=distill", "needs a teacher"),
        ("objective=distill objective.teacher=./nowhere", "objective.teacher=./nowhere is not a folder"),
        ("objective=ppo", "objective=ppo is not known"),
        ("objective.beta=0.1", "pick objective=dpo"),
    ],
)
def test_a_wrong_key_is_refused(words, phrase):
    with pytest.raises(InputError, match=phrase):
        make_job("recipe=demo", *words.split())


def test_a_typed_objective_replaces_a_recipes():
    Path("mine.yaml").write_text("defaults: [/recipe: demo, /objective: dpo, _self_]\nobjective: {beta: 0.5}")
    objectives = [
        compose(["recipe=mine.yaml", *more]).config.objective
        for more in ([], ["objective=sft"], ["~objective"], ["objective=grpo"])
    ]
    assert objectives == [{"method": "dpo", "beta": 0.5}, {}, {}, {"method": "grpo"}]


@pytest.mark.parametrize("objective", ["dpo", rarely("grpo"), rarely("distill")])
def test_each_command_goes_with_no_recipe(objective, checkpoint, chats):
    model, teacher = checkpoint("qwen3_vl"), shutil.copytree(checkpoint("qwen3_vl", seed=1), "teacher")
    data = chats.with_name("pairs.jsonl") if objective == "dpo" else chats
    keys = {"dpo": ["objective=dpo"], "grpo": GRPO, "distill": ["objective=distill", f"objective.teacher={teacher}"]}
    words = (f"model.pretrained={model}", f"data.train={data}", f"data.val={data}", *keys[objective])
    assert vlmkit("data", "check", *words).status == 0 and vlmkit("plan", *words).status == 0
    assert ("Rejected: [[No " in vlmkit("data", "show", *words).out) == (objective == "dpo")
    trained, run = vlmkit("train", *words, "train.steps=2", "launcher.devices=1"), f"runs/{model.name}-{objective}"
    headline = {"dpo": "ranked_rightly", "grpo": "reward", "distill": "loss"}[objective]
    assert f"After:  {headline}" in trained.out, trained.out + trained.err
    assert vlmkit("eval", run, "--json").json()["loss"] == pytest.approx(metrics(run)[-1]["val_loss"], rel=1e-5)
    shutil.rmtree(teacher)
    assert (
        vlmkit("export", run, "out").status == 0
        and vlmkit("generate", run, "--prompt", "Hi", "--max-new-tokens", 2).status == 0
    )


@pytest.mark.parametrize(
    "words",
    [
        "objective=grpo objective.rewards=anls objective.num_generations=2",
        rarely("objective=dpo parallel.tp=2"),
        rarely("objective=distill objective.teacher=Qwen/Qwen3-VL-8B-Instruct objective.on_policy=0.5 parallel.pp=2"),
    ],
)
def test_verify_takes_the_objective(words):
    assert vlmkit("verify", "recipe=qwen3_vl_2b", "scale=tiny", *words.split(), "--json").json()["passed"]
