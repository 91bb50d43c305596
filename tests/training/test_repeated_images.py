"""An image that a step shows twice is encoded once, and the tower's gradient is that of every use."""

import random

import pytest

from tests.support.image_work import assert_same_losses, counted_run, write_shown
from tests.support.measuring import KINDS, assert_equal, fine_tune, measured
from vlmkit.data.encoding import visuals
from vlmkit.data.repeats import Use, spans
from vlmkit.engine.chat_data import ChatData
from vlmkit.engine.steps import StepFunctions

SHOWN = ["aa", "b", "", "ca", "b", "", "d", "cd"]
EACH_USE = StepFunctions(data_step=lambda batch, device: batch.to(device))


def words_of(model, data):
    return (*fine_tune(model, data), "data.pack=false", "data.seq_length=8192", "train.global_batch=8", "train.steps=2")


def test_the_tower_takes_each_of_a_steps_images_once(checkpoint, tmp_path):
    common = (*words_of(checkpoint("qwen3_vl"), write_shown(tmp_path, SHOWN)), "data.max_sample_length=null")
    (tmp_path / "d.png").write_bytes((tmp_path / "b.png").read_bytes())  # The same image under another name.
    shared, each = counted_run(*common), counted_run(*common, functions=EACH_USE)
    assert (len(shared.decoded), len(each.decoded)) == (2 * 3, 2 * 9)
    alone = counted_run(*common, f"data.train={write_shown(tmp_path, ['a', 'b', 'c', *[''] * 5], 'once')}")
    assert shared.encoded == alone.encoded < each.encoded / 2
    assert_same_losses(shared, each)


def test_a_read_that_fails_once_leaves_a_files_uses_equal(checkpoint, tmp_path, monkeypatch):
    """Or this rank would encode more images than the others that share the tower's work."""
    words = (*words_of(checkpoint("qwen3_vl"), write_shown(tmp_path, SHOWN)), "data.max_sample_length=null")
    usual, failures, content = counted_run(*words), ["stale"], visuals._content
    monkeypatch.setattr(visuals, "_content", lambda *media: failures.pop() if failures else content(*media))
    assert counted_run(*words).encoded == usual.encoded


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("qwen3_vl", "launcher.devices=4 parallel.pp=2 parallel.vpp=2 train.recompute=full"),
        ("mllama", "parallel.tp=2 train.micro_batch=2"),
        pytest.param("llama4", "launcher.devices=4 parallel.cp=2 parallel.ep=2", marks=pytest.mark.exhaustive),
        *(
            pytest.param(kind, layout, marks=pytest.mark.exhaustive)
            for kind in KINDS
            for layout in ("", "launcher.devices=4 parallel.tp=2 parallel.sp=false")
        ),
    ],
)
def test_each_gradient_equals_that_with_every_use_encoded(kind, layout, checkpoint, tmp_path, monkeypatch):
    common = words_of(checkpoint(kind), write_shown(tmp_path, SHOWN))
    shared = measured(*common, *layout.split(), steps=2)
    monkeypatch.setattr(ChatData, "_sharing", lambda self: None)
    assert_equal(shared, measured(*common, steps=2))


@pytest.mark.parametrize("seed", range(20))
def test_a_span_holds_no_more_than_it_may(seed):
    rng = random.Random(seed)
    images = [Use(str(number), 0, 0, rng.randint(1, 9), 1) for number in range(6)]
    batches, most = [rng.choices(images, k=rng.randint(0, 3)) for _ in range(12)], rng.randint(0, 30)
    found = spans(batches, most)
    assert [place for span in found for place in span] == list(range(12))
    for span in (span for span in found if len(span) > 1):
        earlier, last = {use for place in span[:-1] for use in batches[place]}, set(batches[span[-1]])
        assert earlier & last and sum(use.patches for use in earlier | last) <= most
    encoded = [use for span in spans(batches, 99) for use in {use for place in span for use in batches[place]}]
    assert len(encoded) == len(set(encoded))
