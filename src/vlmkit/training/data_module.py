"""Lightning's view of the data: its place in a checkpoint, and what becomes of samples that fail to load."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningDataModule

from vlmkit.base.errors import BadSamples
from vlmkit.base.process import heartbeat
from vlmkit.data.corpus import too_many_skipped
from vlmkit.data.loader import StepBatch, StepLoader
from vlmkit.data.order import Cursor
from vlmkit.data.tower_input import Failures
from vlmkit.engine.chat_data import ChatData
from vlmkit.engine.engine import Totals
from vlmkit.engine.ranks import from_all
from vlmkit.parallel.groups import local_device

log = logging.getLogger(__name__)

_WAY_OUT = "Mend the file, or go on without such samples with data.on_error=skip."
_SAMPLES_TO_JUDGE_BY = 1000  # So that a few bad samples at the start do not look like a large share.


class ChatDataModule(ChatData, LightningDataModule):
    _tried = _failed = 0  # Training samples on all ranks, counted under data.on_error=skip.

    @functools.cached_property
    def _known_bad(self) -> dict[bool, set[int]]:
        """The samples that have failed in training and in validation. They are not tried again."""
        return {True: set(), False: set()}

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.steps_taken, "cursor": self.cursor._asdict(), "skips": [self._tried, self._failed]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_taken, self.cursor = state["step"], Cursor(**state["cursor"])
        self._tried, self._failed = state.get("skips", (0, 0))

    def train_dataloader(self) -> StepLoader:
        heartbeat.beat(self.job.config.train.stall_seconds)  # Lightning draws a batch before it calls any hook.
        return super().train_dataloader()

    def val_dataloader(self) -> StepLoader | list[Any]:
        heartbeat.beat(self.job.config.train.stall_seconds)
        return super().val_dataloader()

    def teardown(self, stage: str | None = None) -> None:
        self.train_workers.close()
        self.val_workers.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def transfer_batch_to_device(self, batch: StepBatch, device: torch.device, dataloader_idx: int) -> StepBatch:
        return batch  # The data step moves each micro-batch in its turn.

    def without_failures(self, step: StepBatch, run: Callable[[], Totals], training: bool) -> tuple[Totals, int]:
        """Return what `run` gives once all of the step's samples have loaded, and how many were skipped for that.

        A bad image shows only in its micro-batch's turn, and only to the ranks that decode it. The gradients before it
        are then scaled for another number of tokens, so the step is run again.
        """
        corpus = self.train_corpus if training else self.val_corpus
        assert corpus
        skipped = self._known_bad[training]
        step.leave_out(skipped)
        totals = run()
        while failures := self._of_all_ranks(step.failures):
            for _, problem in sorted(failures.items()):
                if self.job.config.data.on_error == "fail":
                    raise BadSamples(
                        f"{problem}\nMend the file, or go on without such samples with data.on_error=skip."
                    )
                log.warning("skipped %s", problem)
            skipped.update(failures)
            step.leave_out(failures)
            heartbeat.beat(self.job.config.train.stall_seconds)
            totals = run()
        count = sum(number in skipped or number in corpus.lost for number in step.numbers)
        if training and self.job.config.data.on_error == "skip":
            self._count_skips(len(step.numbers), count)
        return totals, count

    def _of_all_ranks(self, own: Failures) -> Failures:
        count = torch.tensor(len(own), device="cpu")
        if self.job.layout.world > 1:
            count = count.to(local_device(self.job.config.launcher.accelerator))
            torch.distributed.all_reduce(count)
        return {number: problem for each in from_all(own) for number, problem in each.items()} if count else {}

    def _count_skips(self, tried: int, failed: int) -> None:
        assert self.train_corpus
        data, known = self.job.config.data, self.train_corpus.bad_share
        at_least = min(len(self.train_corpus.lengths), _SAMPLES_TO_JUDGE_BY)
        share = known + (1 - known) * (self._failed + failed) / max(self._tried + tried, at_least)
        if failed and share > data.max_skipped:
            raise BadSamples(f"{too_many_skipped(share, data)}. `vlmkit data check` lists them")
        self._tried, self._failed = self._tried + tried, self._failed + failed
