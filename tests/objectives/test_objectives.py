"""An objective from the config, against the formula over transformers' logits."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.support.commands import make_job, metrics, train_on_ranks, vlmkit
from tests.support.measuring import assert_equal, fine_tune, measured, on_grid
from tests.support.runs import lines_of, short_run, write_samples
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.nn import loss
from vlmkit.objectives.supervised import Supervised
from vlmkit.verification import oracle

EXAMPLE = Path(__file__).parents[2] / "examples/label_smoothing.py"
SMOOTHED = ("objective._target_=label_smoothing.LabelSmoothing", "objective.smoothing=0.3")
OWN = """
import vlmkit
from vlmkit.objectives.supervised import Supervised

class FirstOnlyBySample(Supervised):
    def prepare(self, batches):
        return batches[:1]

    def count(self, batch):
        return batch.sample_count / 64

class Unsummed(Supervised):
    def score(self, head, batch):
        return vlmkit.Loss(head.map_log_probs(lambda log_probs: log_probs[:, 0]))
"""


@pytest.fixture(autouse=True)
def modules_in_the_current_folder(in_temporary_folder):
    shutil.copy(EXAMPLE, ".")
    Path("own.py").write_text(OWN)


def smoothed_by_torch(words):
    job, plain = make_job(*words), F.cross_entropy

    def measure(grid):
        F.cross_entropy = lambda *given, **more: plain(*given, **more, label_smoothing=0.3)  # In this fork only.
        return oracle.measure_transformers(job)

    return on_grid(job, measure)[0]


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("qwen3_vl_tied", "parallel=single"),
        ("smolvlm", "parallel.tp=2"),  # Its vocabulary is odd, and so padded.
        pytest.param("smolvlm", "parallel.tp=2 parallel.sp=false parallel.cp=2", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_vl_tied", "parallel.pp=2 launcher.devices=4", marks=pytest.mark.exhaustive),
    ],
)
def test_label_smoothing_has_torchs_loss_and_gradients(kind, layout, checkpoint, chats, monkeypatch):
    monkeypatch.setattr(loss, "_chunk_rows", lambda *_: 5)
    words = fine_tune(checkpoint(kind), chats)
    assert_equal(measured(*words, *SMOOTHED, *layout.split(), steps=1), smoothed_by_torch(words))
    assert len(EXAMPLE.read_text().splitlines()) < 40


@pytest.mark.exhaustive
def test_a_context_rank_with_no_supervised_token_keeps_step(checkpoint, tmp_path):
    sample = chat("<image>", "A.", images=[noise_image(tmp_path / "a.png", 120, 90)])
    words = (*fine_tune(checkpoint("qwen3_vl"), write_jsonl(tmp_path / "one.jsonl", [sample])), "train.global_batch=1")
    assert_equal(measured(*words, *SMOOTHED, "parallel.tp=2", "parallel.cp=2", steps=1), smoothed_by_torch(words))


def test_the_head_keeps_no_log_probabilities_for_the_backward_pass(checkpoint, chats):
    def kept_widths(grid):
        hidden, weight, kept = torch.randn(600, 8, requires_grad=True), torch.randn(1 << 15, 8), []
        head, chunks = loss.Head(torch.arange(600), hidden, weight, len(weight), grid.decoder.tp), []

        def of_label(log_probs, labels):
            chunks.append(len(log_probs))
            return log_probs.gather(1, labels[:, None])

        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.numel()) or each, lambda t: t):
            total = -head.map_log_probs(of_label, head.labels).sum()
        assert chunks == [256, 256, 88] and max(kept) == 256 * 8
        fused = Supervised().score(head, None).total
        torch.testing.assert_close(total, fused)
        torch.testing.assert_close(*(torch.autograd.grad(each, hidden) for each in (total, fused)), atol=1e-4, rtol=0)

    on_grid(make_job(*fine_tune(checkpoint("qwen3_vl"), chats)), kept_widths)


def test_an_objective_chooses_the_batches_and_the_divisor(checkpoint, chats):
    words = (*fine_tune(checkpoint("qwen3_vl"), chats), "train.steps=1", "data.pack=false", "data.shuffle=false")
    (own,) = train_on_ranks(*words, "objective._target_=own.FirstOnlyBySample", "run.dir=own")
    (line,) = train_on_ranks(*words, "train.global_batch=1", "run.dir=first")
    factor = 64 * line["supervised_tokens"]
    assert (own["samples"], own["tokens"]) == (1, line["tokens"])
    assert [own["loss"], own["grad_norm"]] == pytest.approx([factor * line["loss"], factor * line["grad_norm"]], 1e-5)


def test_eval_takes_the_runs_objective_and_generate_needs_none_of_its_code(tmp_path):
    data = write_samples(tmp_path / "data", count=4)
    words = short_run(data, "run", "train.steps=2", f"data.val={data}", "eval.samples=0", "eval.generate=false")
    assert vlmkit("train", *words, *SMOOTHED).status == 0
    smoothed = vlmkit("eval", "recipe=run/config.yaml", "--json").json()["loss"]
    assert smoothed == pytest.approx(metrics("run")[-1]["val_loss"], rel=1e-6)
    assert vlmkit("eval", *words, "--json").json()["loss"] != pytest.approx(smoothed, rel=1e-3)
    Path(EXAMPLE.name).unlink()
    assert vlmkit("generate", "run", "--prompt", "Hi", "--max-new-tokens", 2).status == 0
    assert len(lines_of("run")) == 2


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("objective.smoothing=0.1", "objective names no class"),
        ("objective._target_=pathlib.Path", "not a subclass of Objective"),
        (f"{SMOOTHED[0]} objective.smoothing=2", "smoothing is 2, and must be from 0 to 1"),
        ("objective._target_=own.Unsummed", "Unsummed.score must return vlmkit.Loss(the sum"),
    ],
)
def test_a_bad_objective_is_refused(words, phrase, tmp_path):
    vlmkit("train", *short_run(write_samples(tmp_path / "data", count=4), "run", *words.split())).refused(phrase)
