"""Count the images that a run decodes and the features that its tower makes, in whichever process."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from lightning.pytorch import Callback

from tests.support.commands import metrics, train_on_ranks
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.data.encoding import task_encoder


class Counted(NamedTuple):
    losses: list[float]  # Of the steps and the validations, with the steps' gradient norms.
    decoded: list[str]  # The files' stems.
    encoded: int  # The features that the tower made, as its first rank saw them.


def _note(path, word):
    with path.open("a") as file:
        file.write(f"{word}\n")


class _TowerCounter(Callback):
    def __init__(self, path):
        self.path = path

    def on_fit_start(self, trainer, module):
        if trainer.global_rank == 0:
            tower = module.chunk_0.vision_model
            tower.register_forward_pre_hook(lambda _, inputs: _note(self.path, inputs[0].images.features))


def counted_run(*words, callbacks=(), **options):
    folder, load = Path(tempfile.mkdtemp(dir=".")).absolute(), task_encoder.load_image
    decoded, encoded = folder / "decoded", folder / "encoded"
    decoded.touch()
    encoded.touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(task_encoder, "load_image", lambda *each: (_note(decoded, Path(each[0]).stem), load(*each))[1])
        words = (*words, "eval.samples=0", f"run.dir={folder}/run")
        train_on_ranks(*words, callbacks=[_TowerCounter(encoded), *callbacks], **options)
    lines = metrics(folder / "run")
    losses = [line[key] for line in lines for key in ("loss", "grad_norm", "val_loss") if key in line]
    return Counted(losses, decoded.read_text().split(), sum(map(int, encoded.read_text().split())))


def assert_same_losses(found, expected):
    assert found.losses == pytest.approx(expected.losses, rel=1e-5) and found.losses


def write_shown(folder, shown, name="chats"):
    """Each of `shown` is a sample, with an image for each letter. A letter has its own size and noise."""
    for letter in set("".join(shown)):
        if not (folder / f"{letter}.png").exists():
            noise_image(folder / f"{letter}.png", 40 + ord(letter) % 3 * 30, 50 + ord(letter) % 2 * 45, ord(letter))
    samples = [
        chat(f"{'<image>' * len(letters)}{number}?", "ab" * (1 + number), images=[f"{each}.png" for each in letters])
        for number, letters in enumerate(shown)
    ]
    return write_jsonl(folder / f"{name}.jsonl", samples)
