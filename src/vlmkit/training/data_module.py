"""Lightning's view of the data: one batch is one optimizer step's micro-batches."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import LightningDataModule
from megatron.core import parallel_state

from vlmkit.data.index import SampleIndex
from vlmkit.data.loader import Share, StepBatch, StepLoader
from vlmkit.data.packing import Cursor, RowPlan
from vlmkit.errors import InputError
from vlmkit.planning.job import Job
from vlmkit.planning.layout import micro_batch_multiple
from vlmkit.training.inputs import data_lines, open_split, task_encoder

log = logging.getLogger(__name__)


class ChatDataModule(LightningDataModule):
    def __init__(self, job: Job, splits: Sequence[str], say: Callable[[str], None]) -> None:
        """Opens and checks the splits, of "train" and "val", that the task reads."""
        super().__init__()
        self.job, self.encoder = job, task_encoder(job)
        indexes = {split: open_split(job, split, self.encoder, say) for split in splits}
        train = self.train_index = indexes.get("train")
        self.val_index = indexes.get("val")
        self.cursor, self.steps_taken = Cursor(), 0
        self.total_steps = job.config.train.steps or 0
        if train and not self.total_steps:
            rows = sum(1 for _ in self._train_plan(train).rows(Cursor()))
            self.total_steps = math.ceil(rows / job.config.train.global_batch)

    @property
    def validates(self) -> bool:
        return self.val_index is not None

    @property
    def unreadable_validation_samples(self) -> int:
        return len(self.val_index.problems) if self.val_index else 0

    def summary(self) -> list[tuple[str, str]]:
        data = self.job.config.data
        splits = (("Data", self.train_index, data.train), ("Validation", self.val_index, data.val))
        return [line for label, index, given in splits if index for line in data_lines(label, index, is_demo=not given)]

    def identity(self) -> dict[str, Any]:
        """All that the order depends on. A checkpoint's cursor means nothing under another."""
        assert self.train_index
        config = self.job.config
        return {f"data.{key}": getattr(config.data, key) for key in ("seq_length", "pack", "shuffle")} | {
            "data.train (samples)": len(self.train_index.lengths),
            "data.train (digest)": self.train_index.digest[:16],
            "train.seed": config.train.seed,
        }

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.steps_taken, "cursor": self.cursor._asdict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_taken, self.cursor = state["step"], Cursor(**state["cursor"])

    def train_dataloader(self) -> StepLoader:
        assert self.train_index
        loader = self._loader(self.train_index, self._train_plan(self.train_index))
        loader.start, loader.steps = self.cursor, self.total_steps - self.steps_taken
        return loader

    def val_dataloader(self) -> StepLoader | list[Any]:
        return self._loader(self.val_index, self._plan(self.val_index, seed=None, epochs=1)) if self.val_index else []

    def transfer_batch_to_device(self, batch: StepBatch, device: Any, dataloader_idx: int) -> StepBatch:
        """Moves nothing, as the data step does that. It is the last stop before the model, so problems end here."""
        for problem in batch.problems:
            if self.job.config.data.on_error == "fail":
                raise InputError(f"{problem}\nMend the file, or go on without such samples with data.on_error=skip.")
            log.warning("skipped %s", problem)
        return batch

    def _train_plan(self, index: SampleIndex) -> RowPlan:
        config = self.job.config
        return self._plan(index, config.train.seed if config.data.shuffle else None, config.train.epochs)

    def _plan(self, index: SampleIndex, seed: int | None, epochs: int | None) -> RowPlan:
        data = self.job.config.data
        return RowPlan(index.lengths, data.seq_length if data.pack else None, seed, epochs)

    def _loader(self, index: SampleIndex, plan: RowPlan) -> StepLoader:
        config, layout = self.job.config, self.job.layout
        rank = parallel_state.get_data_parallel_rank()
        share = Share(
            config.train.global_batch, config.train.micro_batch, rank, layout.dp, micro_batch_multiple(layout)
        )
        return StepLoader(
            index, self.encoder, plan, share, config.data.workers or 0, config.launcher.accelerator == "cuda"
        )
