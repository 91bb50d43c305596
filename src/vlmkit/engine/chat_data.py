"""A job's data, opened and checked, and this rank's loaders. One batch is one optimizer step's micro-batches."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from megatron.core import parallel_state

from vlmkit.data.corpus import Corpus, is_demo
from vlmkit.data.feature_store import FeatureStore
from vlmkit.data.loader import Share, StepLoader
from vlmkit.data.order import Cursor, RowPlan
from vlmkit.data.pools import Costs
from vlmkit.data.roster import trained_on
from vlmkit.data.tower_input import Sharing
from vlmkit.engine.inputs import (
    checked_corpora,
    data_lines,
    overlap_lines,
    skipped_lines,
    task_encoder,
    total_steps,
    training_plan,
)
from vlmkit.job.job import Job
from vlmkit.planning.layout import micro_batch_multiple, tower_pool
from vlmkit.planning.work import assumed_work, sample_costs

log = logging.getLogger(__name__)


class ChatData:
    def __init__(self, job: Job, splits: Sequence[str], say: Callable[[str], None]) -> None:
        """Opens and checks the splits, of "train" and "val", that the task reads."""
        super().__init__()
        self.job, self.encoder, self.say = job, task_encoder(job), say
        corpora = checked_corpora(job, self.encoder, splits, say)
        train = self.train_corpus = corpora.get("train")
        self.val_corpus = corpora.get("val")
        for corpus in [train or self.val_corpus] if job.config.data.val_fraction else corpora.values():
            for problem in corpus.problems() if corpus else ():
                log.warning("skipped %s", problem)
        self.train_workers, self.val_workers = ExitStack(), ExitStack()  # Closing one ends them.
        self.needs_all_pixels = False  # On every rank, and not only those of its own part of the tower.
        self.caches_features = False
        self.feature_store: Callable[[], FeatureStore | None] = lambda: None  # Asked once the weights are loaded.
        self.cursor, self.steps_taken = Cursor(), 0  # Where the training loader starts.
        self.total_steps = total_steps(job.config, train) if train else 0

    @property
    def validates(self) -> bool:
        return self.val_corpus is not None

    @property
    def unreadable_validation_samples(self) -> int:
        return self.val_corpus.bad_samples if self.val_corpus and not self.job.config.data.val_fraction else 0

    def summary(self) -> list[tuple[str, str]]:
        data, lines = self.job.config.data, []
        for split, corpus in (("train", self.train_corpus), ("val", self.val_corpus)):
            if corpus:
                said_already = split == "val" and data.val_fraction and self.train_corpus
                lines += data_lines(split, corpus, data) + ([] if said_already else skipped_lines(corpus))
        if not self.val_corpus:
            why = "as there are too few samples, or too few different images, to hold some out; add data.val=FILE"
            return lines + [("Validation", f"none, {why}")] * (self._finds_none_to_hold_out())
        train = self.train_corpus
        known = (train.questions(), train.media()[:, 1]) if train else trained_on(self.job.run.roster)
        return lines + (overlap_lines(self.val_corpus, *known) if known else [])

    def _finds_none_to_hold_out(self) -> bool:
        return "data.val_fraction" in self.job.config.chosen and not is_demo(self.job.config.data, "train")

    def identity(self) -> dict[str, Any]:
        """All that the order depends on. A checkpoint's cursor means nothing under another."""
        assert self.train_corpus
        config = self.job.config
        return {f"data.{key}": getattr(config.data, key) for key in ("seq_length", "pack", "shuffle")} | {
            "data.train (samples)": len(self.train_corpus.lengths),
            "data.train (digest)": self.train_corpus.digest[:16],
            "train.seed": config.train.seed,
        }

    def train_dataloader(self) -> StepLoader:
        corpus, config = self.train_corpus, self.job.config
        assert corpus
        loader = self.loader(corpus, training_plan(config, corpus, config.train.epochs))
        loader.start, loader.steps = self.cursor, self.total_steps - self.steps_taken
        loader.stops = self.train_workers
        if loader.share.pool > 1:
            self.say(f"Each {loader.share.pool} data-parallel ranks pool their towers' work (train.pool_towers).")
        elif config.train.pool_towers is True and tower_pool(config, self.job.architecture, self.job.layout) > 1:
            self.say("Warning: train.pool_towers has no effect beside the feature cache, or steps of your own.")
        return loader

    def val_dataloader(self) -> StepLoader | list[Any]:
        data, corpus = self.job.config.data, self.val_corpus
        if not corpus:
            return []
        plan = RowPlan(corpus.lengths, data.seq_length if data.pack else None, None, epochs=1)
        return replace(self.loader(corpus, plan), stops=self.val_workers)

    def loader(self, index: Corpus, plan: RowPlan) -> StepLoader:
        config, layout = self.job.config, self.job.layout
        rank = parallel_state.get_data_parallel_rank()
        train, sharing = config.train, self._sharing()
        share = Share(train.global_batch, train.micro_batch, rank, layout.dp, micro_batch_multiple(layout))
        if layout.dp > 1:
            costs = Costs(*sample_costs(self.job, index.lengths, index.image_tokens()))
            may_pool = bool(sharing and sharing.keeps_order) and not self.caches_features
            share = balanced(share, self.job, costs, plan, may_pool)
        if self.encoder.wanted.room:  # Prompts that the model answers are decoded for that.
            share = replace(share, patch_shards=range(0))
        elif layout.world > 1 and not self.needs_all_pixels:
            shard = parallel_state.get_tensor_and_context_parallel_rank()
            has_tower = parallel_state.get_pipeline_model_parallel_rank() == 0
            share = replace(share, patch_shards=range(shard, shard + has_tower))
        workers, pinned = config.data.workers or 0, config.launcher.accelerator == "cuda"
        return StepLoader(index, self.encoder, plan, share, workers, pinned, sharing)

    def _sharing(self) -> Sharing | None:
        if self.needs_all_pixels:  # A user's step may change each use of an image in its own way.
            return None
        config, architecture = self.job.config, self.job.architecture
        counted = assumed_work(config, architecture)
        # A user's objective may run the micro-batches in another order.
        return Sharing(counted.images.patches, "_target_" not in config.objective, self.feature_store())


def balanced(share: Share, job: Job, costs: Costs, plan: RowPlan, may_pool: bool) -> Share:
    """Return the share with the costs to deal by, and with the towers pooled if that is wanted."""
    share, size = replace(share, costs=costs), tower_pool(job.config, job.architecture, job.layout) if may_pool else 1
    if size == 1 or job.config.train.pool_towers is True:
        return replace(share, pool=size)
    return share.with_pool_that_repays(size, plan)
