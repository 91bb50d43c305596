"""What a training run is made of, and what it computes."""

import math
import traceback
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.energon import TaskEncoder
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.commands import make_job, metrics, step_metrics, train_on_ranks, vlmkit
from tests.support.marks import rarely
from tests.support.measuring import fine_tune, on_grid
from tests.support.samples import chat, write_jsonl
from vlmkit.config import files
from vlmkit.config.schema import OptimConfig
from vlmkit.data.encoding.task_encoder import cook_record
from vlmkit.data.order import Cursor
from vlmkit.engine.optimizer import rate_factor
from vlmkit.engine.steps import StepFunctions
from vlmkit.verification import oracle
from vlmkit.verification.measure import gather_published, training_data


def column(lines, *keys):
    return [line[key] for line in lines for key in keys]


def test_megatrons_blocks_and_schedule_train_under_lightning_fed_by_energon(checkpoint, chats):
    class Inspect(Callback):
        def on_train_start(self, trainer, module):
            self.stacks = []
            assert isinstance(trainer, Trainer) and isinstance(module, LightningModule)
            assert isinstance(trainer.datamodule.encoder, TaskEncoder)
            assert isinstance(module.engine.wrapped[0], DistributedDataParallel)
            assert isinstance(module.optimizer.megatron.chained_optimizers[0], DistributedOptimizer)
            assert not [each for each in module.modules() if type(each).__module__.startswith("transformers")]
            for block in (each for each in module.modules() if isinstance(each, TransformerBlock)):
                block.layers[0].register_forward_hook(lambda *_: self.stacks.append(traceback.extract_stack()))

        def on_train_end(self, trainer, module):
            callers = [{frame.name for frame in stack} for stack in self.stacks]
            assert len(callers) > 6  # The decoder in each of 3 x 2 micro-batches, and the tower in some.
            assert all({"fit", "training_step", "forward_backward_no_pipelining"} <= names for names in callers)
            Path("inspected").touch()

    train_on_ranks(*fine_tune(checkpoint("llama4"), chats), callbacks=[Inspect()])
    assert Path("inspected").exists()


def test_steps_follow_transformers_under_torchs_adamw_with_clipping_and_part_rates(checkpoint, chats):
    rates = {"model.visual.merger": 3e-4, "model.visual.deepstack": 3e-4, "model.visual": 5e-5, "": 1e-4}
    words = (*fine_tune(checkpoint("qwen3_vl_tied"), chats), "train.steps=4", "optim.warmup=2", "optim.min_lr=2e-5")
    words += ("optim.vision_lr=5e-5", "optim.projector_lr=3e-4", "optim.weight_decay=5", "optim.clip=0.5")
    job, factors = make_job(*words), [0.5, 1.0, 0.6, 0.2]

    def plain_loop(grid):
        model, data, figures = oracle.load_oracle(checkpoint("qwen3_vl_tied")), training_data(job), []
        peaks = [
            next(rate for stem, rate in rates.items() if name.startswith(stem)) for name, _ in model.named_parameters()
        ]
        groups = [{"params": [each], "weight_decay": 5.0 * (each.ndim > 1)} for each in model.parameters()]
        optimizer, reader = torch.optim.AdamW(groups, betas=(0.9, 0.95)), data.train_corpus.reader()
        for factor, (rows, _) in zip(factors, data.train_dataloader().plan.steps(Cursor(), 2), strict=False):
            samples = [cook_record(reader[number]) for row in rows for number in row]
            logits = torch.cat([oracle.oracle_logits(model, data.encoder.processor, sample) for sample in samples])
            labels = torch.cat([torch.from_numpy(data.encoder.encode_sample(sample).labels) for sample in samples])
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(logits, labels)).backward()
            figures += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item(), 1e-4 * factor]
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * factor
            optimizer.step()
        return figures

    expected = on_grid(job, plain_loop)[0]
    assert column(train_on_ranks(*words), "loss", "grad_norm", "lr") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", rarely("llama4")])
def test_two_ranks_and_micro_batch_4_give_one_ranks_metrics(kind, checkpoint, chats):
    words = (*fine_tune(checkpoint(kind), chats), f"data.val={chats}", "train.val_every=2", "train.global_batch=4")
    keys = ("loss", "grad_norm", "aux_loss", "samples", "tokens", "supervised_tokens")
    alone = train_on_ranks(*words, "run.dir=alone")
    for name, change in (("ranks", "launcher.devices=2"), ("micro", "train.micro_batch=4")):
        assert column(train_on_ranks(*words, change, f"run.dir={name}"), *keys) == pytest.approx(
            column(alone, *keys), rel=1e-5
        )
        ours, theirs = ([line for line in metrics(run) if "val_loss" in line] for run in (name, "alone"))
        assert column(ours, "step", "val_samples") == [2, 11, 3, 11]
        assert column(ours, "val_loss") == pytest.approx(column(theirs, "val_loss"), rel=1e-5)


def test_bf16_keeps_fp32_master_weights(checkpoint, chats):
    class Inspect(Callback):
        def on_train_end(self, trainer, module):
            assert {parameter.dtype for parameter in module.parameters()} == {torch.bfloat16}
            masters = [each.local for each in module.optimizer.state_tensors() if ".param." in each.key]
            assert {master.dtype for master in masters} == {torch.float32}
            # Steps this small vanish in bf16, and only the masters can hold them.
            assert all(not torch.equal(master, master.bfloat16().float()) for master in masters if master.numel() > 500)

    words = (*fine_tune(checkpoint("qwen3_vl"), chats), "optim.lr=1e-6")
    low = train_on_ranks(*words, "train.precision=bf16", "run.dir=low", callbacks=[Inspect()])
    assert column(low, "loss") == pytest.approx(column(train_on_ranks(*words), "loss"), rel=2**-7)


@pytest.mark.parametrize(
    ("kind", "freeze", "trained"),
    [
        ("llama4", "vision", ("multi_modal_projector", "language_model")),
        ("llama4", "language", ("vision_model", "multi_modal_projector")),
        ("mllama", "language", ("vision_model", "multi_modal_projector")),
        ("qwen3_vl", "projector_only", ("model.visual.merger", "model.visual.deepstack")),
        ("qwen3_vl", "language_only", ("model.language_model", "lm_head")),
        (
            "qwen3_vl_tied",
            "vision_except_positions",
            ("model.visual.pos_embed", "model.visual.merger", "model.visual.deepstack", "model.language_model"),
        ),
    ],
)
def test_a_freeze_policy_changes_exactly_the_weights_that_it_leaves(kind, freeze, trained, checkpoint, chats):
    class Compare(Callback):
        def on_train_start(self, trainer, module):
            self.before = gather_published(module.engine.parameters, module.job.architecture.weights)

        def on_train_end(self, trainer, module):
            after = gather_published(module.engine.parameters, module.job.architecture.weights)
            changed = {name for name, tensor in after.items() if not torch.equal(tensor, self.before[name])}
            assert changed == {name for name in after if name.startswith(trained)}

    train_on_ranks(*fine_tune(checkpoint(kind), chats), f"freeze={freeze}", callbacks=[Compare()])


def test_data_step_forward_step_and_model_transform_are_replaceable(checkpoint, chats):
    def add_gain(model):
        model.gain = torch.nn.Parameter(torch.tensor([2.0]))

    def forward_step(model, batch):
        assert batch.tokens.dtype == torch.int32
        loss = model(batch)
        return loss._replace(total=loss.total * model.module.gain[0])

    def data_step(batch, device):
        return type(batch)(**vars(batch) | {"tokens": batch.tokens.int()})

    words = (*fine_tune(checkpoint("qwen3_vl"), chats), "optim.schedule=constant")
    functions = StepFunctions(data_step, forward_step, add_gain)
    doubled = train_on_ranks(*words, "run.dir=doubled", functions=functions)
    assert doubled[0]["loss"] == pytest.approx(2 * train_on_ranks(*words, "run.dir=plain")[0]["loss"], rel=1e-6)
    train_on_ranks(*words, "train.steps=2", functions=functions)  # The added parameter trains, and resumes.
    assert column(train_on_ranks(*words, functions=functions), "loss") == column(doubled, "loss")
    without = (*words, "run.dir=doubled", f"data.val={chats}", "train.steps=4")
    for command in (("export", "doubled", "out"), ("eval", *without), ("train", *without)):
        vlmkit(*command).refused("holds gain, which a model_transform added")
    with pytest.raises(pytest.fail.Exception, match="lacks gain, which the model_transform adds"):
        train_on_ranks(*words, "run.dir=plain", "train.steps=4", functions=functions)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"warmup": 2, "schedule": "linear", "min_lr": 0.0}, [0.5, 1, 0.75, 0.5, 0.25, 0]),
        ({"warmup": 0.5, "schedule": "constant"}, [1 / 3, 2 / 3, 1, 1, 1, 1]),
        ({"warmup": 3, "schedule": "cosine"}, [1 / 3, 2 / 3, 1, 0.775, 0.325, 0.1]),
        ({"warmup": 12}, [step / 12 for step in range(1, 7)]),
    ],
)
def test_the_rate_warms_up_and_decays(settings, expected):
    assert [rate_factor(OptimConfig(**settings), step, 6) for step in range(1, 7)] == pytest.approx(expected)


@pytest.mark.parametrize("recipe", sorted(files.shipped("recipe")))
def test_every_recipe_rehearses_at_tiny_scale(recipe, chats):
    (line,) = train_on_ranks(f"recipe={recipe}", "scale=tiny", "train.steps=1", f"data.train={chats}")
    assert math.isfinite(line["loss"]) and Path(f"runs/{recipe}-tiny/checkpoints/step_1").is_dir()


def test_a_run_says_what_it_does_and_logs_each_step():
    outcome = vlmkit("train", "recipe=llama4_omni_8b", "scale=tiny")
    assert (outcome.status, outcome.err) == (0, "")
    assert "demo set" in outcome.out and "byte-level" in outcome.out and len(outcome.out.splitlines()) < 20
    lines = step_metrics("runs/llama4_omni_8b-tiny")
    assert column(lines, "step") == list(range(1, 11))
    assert set(lines[0]) >= {"lr", "samples", "tokens", "step_seconds", "tokens_per_second", "aux_loss"}
    assert lines[0]["supervised_tokens"] == 2 * lines[0]["samples"]  # A digit and the end of the turn.
    events = EventAccumulator("runs/llama4_omni_8b-tiny/tensorboard").Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(column(lines, "loss"))


def test_the_demo_reads_nine_in_ten_held_out_digits():
    assert vlmkit("train", "recipe=demo").status == 0
    result = vlmkit("eval", "recipe=demo", "--json").json()
    assert result["samples"] == 360 and result["exact_match"] >= 0.9
    assert result["loss"] == pytest.approx(metrics("runs/demo")[-1]["val_loss"], rel=1e-6)


@pytest.mark.parametrize("layout", ["parallel=single", "parallel.cp=2 parallel.tp=2 parallel.pp=2"])
def test_exact_match_counts_taught_answers_and_not_shorter_longer_or_other_ones(layout, checkpoint, tmp_path):
    taught = [chat(f"Say {word}.", word) for word in ("ab", "cd", "ef", "gh")]
    asked = [*taught, chat("Say ab.", "a"), chat("Say cd.", "cde"), chat("Say ef.", "xf")]
    train, val = write_jsonl(tmp_path / "train.jsonl", taught), write_jsonl(tmp_path / "val.jsonl", asked)
    words = (
        *fine_tune(checkpoint("qwen3_vl"), train),
        "train.global_batch=1",
        "optim.lr=1e-3",
        "optim.schedule=constant",
    )
    train_on_ranks(*words, "train.steps=30")
    train_on_ranks(*words, "train.steps=31", f"data.val={val}", "eval.generate=true", *layout.split())
    assert metrics("runs/demo")[-1]["val_exact_match"] == 4 / 7


def test_a_run_folder_serves_as_pretrained_weights(chats):
    tiny = ("recipe=qwen3_vl_2b", "scale=tiny", f"data.val={chats}")
    train_on_ranks(*tiny, "train.steps=2", "run.dir=first")
    result = vlmkit("eval", *tiny, "model.pretrained=first", "--json").json()
    assert result["loss"] == pytest.approx(metrics("first")[-1]["val_loss"], rel=1e-6)
    assert result["samples"] == 11
