"""A job's data, opened and checked, and this rank's loaders. One batch is one optimizer step's micro-batches."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from megatron.core import parallel_state

from vlmkit.base.errors import InputError
from vlmkit.data.corpus import Corpus, open_corpus
from vlmkit.data.loader import Share, StepLoader
from vlmkit.data.order import Cursor, RowPlan
from vlmkit.engine.inputs import data_lines, skipped_lines, task_encoder, training_plan
from vlmkit.job.job import Job
from vlmkit.planning.layout import micro_batch_multiple
from vlmkit.planning.work import sample_costs

log = logging.getLogger(__name__)


class ChatData:
    def __init__(self, job: Job, splits: Sequence[str], say: Callable[[str], None]) -> None:
        """Opens and checks the splits, of "train" and "val", that the task reads."""
        super().__init__()
        self.job, self.encoder = job, task_encoder(job)
        indexes = {split: open_corpus(split, self.encoder, say) for split in splits}
        for opened in filter(None, indexes.values()):
            opened.check(job.config.data)
        train = self.train_index = indexes.get("train")
        self.val_index = indexes.get("val")
        if not (train or self.val_index):
            raise InputError("there is nothing to evaluate on; add data.val=FILE or data.val_fraction=0.05")
        for corpus in [train or self.val_index] if job.config.data.val_fraction else indexes.values():
            for problem in corpus.problems() if corpus else ():
                log.warning("skipped %s", problem)
        self.cursor, self.steps_taken = Cursor(), 0  # Where the training loader starts.
        self.total_steps = job.config.train.steps or 0
        if train and not self.total_steps:
            rows = train.count_rows(training_plan(job.config, train, job.config.train.epochs))
            self.total_steps = math.ceil(rows / job.config.train.global_batch)

    @property
    def validates(self) -> bool:
        return self.val_index is not None

    @property
    def unreadable_validation_samples(self) -> int:
        return self.val_index.bad_samples if self.val_index and not self.job.config.data.val_fraction else 0

    def summary(self) -> list[tuple[str, str]]:
        data, lines = self.job.config.data, []
        for split, corpus in (("train", self.train_index), ("val", self.val_index)):
            if corpus:
                said_already = split == "val" and data.val_fraction and self.train_index
                lines += data_lines(split, corpus, data) + ([] if said_already else skipped_lines(corpus))
        return lines

    def identity(self) -> dict[str, Any]:
        """All that the order depends on. A checkpoint's cursor means nothing under another."""
        assert self.train_index
        config = self.job.config
        return {f"data.{key}": getattr(config.data, key) for key in ("seq_length", "pack", "shuffle")} | {
            "data.train (samples)": len(self.train_index.lengths),
            "data.train (digest)": self.train_index.digest[:16],
            "train.seed": config.train.seed,
        }

    def train_dataloader(self) -> StepLoader:
        corpus, config = self.train_index, self.job.config
        assert corpus
        loader = self._loader(corpus, training_plan(config, corpus, config.train.epochs))
        loader.start, loader.steps = self.cursor, self.total_steps - self.steps_taken
        return loader

    def val_dataloader(self) -> StepLoader | list[Any]:
        data, corpus = self.job.config.data, self.val_index
        if not corpus:
            return []
        return self._loader(corpus, RowPlan(corpus.lengths, data.seq_length if data.pack else None, None, epochs=1))

    def _loader(self, index: Corpus, plan: RowPlan) -> StepLoader:
        config, layout = self.job.config, self.job.layout
        rank = parallel_state.get_data_parallel_rank()
        costs = sample_costs(self.job, index.lengths, index.image_tokens()) if layout.dp > 1 else None
        share = Share(
            config.train.global_batch, config.train.micro_batch, rank, layout.dp, micro_batch_multiple(layout), costs
        )
        return StepLoader(
            index, self.encoder, plan, share, config.data.workers or 0, config.launcher.accelerator == "cuda"
        )
