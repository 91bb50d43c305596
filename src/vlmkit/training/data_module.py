"""Lightning's view of the data: its place in a checkpoint, and what becomes of samples that fail to load."""

import logging
from typing import Any

import torch
from lightning.pytorch import LightningDataModule

from vlmkit.base.errors import InputError
from vlmkit.data.corpus import too_many_skipped
from vlmkit.data.loader import StepBatch
from vlmkit.data.order import Cursor
from vlmkit.engine.chat_data import ChatData

log = logging.getLogger(__name__)

_SAMPLES_TO_JUDGE_BY = 1000  # So that a few bad samples at the start do not look like a large share.


class ChatDataModule(ChatData, LightningDataModule):
    _tried = _failed = 0  # Training samples on all ranks, counted under data.on_error=skip.

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.steps_taken, "cursor": self.cursor._asdict(), "skips": [self._tried, self._failed]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_taken, self.cursor = state["step"], Cursor(**state["cursor"])
        self._tried, self._failed = state.get("skips", (0, 0))

    def transfer_batch_to_device(self, batch: StepBatch, device: torch.device, dataloader_idx: int) -> StepBatch:
        """Moves nothing, as the data step does that. It is the last stop before the model, so problems end here."""
        for problem in batch.problems:
            if self.job.config.data.on_error == "fail":
                raise InputError(f"{problem}\nMend the file, or go on without such samples with data.on_error=skip.")
            log.warning("skipped %s", problem)
        if self.job.config.data.on_error == "skip" and self.trainer and self.trainer.training:
            self._count_skips(batch, device)
        return batch

    def _count_skips(self, batch: StepBatch, device: torch.device) -> None:
        """All ranks add up the same numbers, so all stop at the same step."""
        assert self.train_index
        layout, data = self.job.layout, self.job.config.data
        counts = torch.tensor([len(batch.sources) + len(batch.problems), len(batch.problems)], device=device)
        if layout.world > 1:
            torch.distributed.all_reduce(counts)
        tried, failed = (count * layout.dp // layout.world for count in counts.tolist())
        self._tried, self._failed = self._tried + tried, self._failed + failed
        at_least, known = min(len(self.train_index.lengths), _SAMPLES_TO_JUDGE_BY), self.train_index.bad_share
        share = known + (1 - known) * self._failed / max(self._tried, at_least)
        if failed and share > data.max_skipped:
            raise InputError(f"{too_many_skipped(share, data)}. `vlmkit data check` lists them")
