"""One pass over the validation samples: their loss, the model's answers, and what the scorers make of those."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from vlmkit.base.errors import InputError, RunError
from vlmkit.base.process import heartbeat
from vlmkit.base.text import counted, shown
from vlmkit.data.conversation import printable
from vlmkit.data.corpus import is_demo
from vlmkit.engine.engine import Totals
from vlmkit.engine.ranks import from_all
from vlmkit.inference.answers import Examiner, Reply
from vlmkit.inference.journal import Journal
from vlmkit.job.job import Job, Task
from vlmkit.runs.run import SHEET_KINDS
from vlmkit.scoring.names import best_figure, headline, lower_is_better, only_matches, scorer_targets
from vlmkit.scoring.panel import Answered, Panel
from vlmkit.scoring.sheet import SHOWN, Entry, Mark, Sheet

# Samples that each data-parallel rank answers between two chances to stop. Rounds grow, as each ends in a lull.
_FIRST_ROUND, _LARGEST_ROUND = 16, {"cpu": 64, "cuda": 1024}
_MOST_TEXTS = 1000


class Validation:
    """All ranks call `add`, `answer` and `finish` together, and get the `results`. Only the first one scores."""

    sheet: Sheet

    def __init__(self, job: Job, examiner: Examiner, step: int, journal: Journal | None) -> None:
        self._job, self._examiner, self._step, self._journal = job, examiner, step, journal
        self._targets, self._is_first = scorer_targets(job.config.eval), dist.get_rank() == 0
        self.count, self.totals, self._skipped = len(examiner.corpus.lengths), Totals(), 0
        self._losses: list[tuple[Sequence[int], torch.Tensor]] = []
        self._marks: list[Mark] = []
        self._replies: dict[int, Reply] = {}
        self.answered: dict[int, Answered] = {}
        self.examples: list[dict[str, Any]] = []
        self.results: dict[str, float] = {}

    def add(
        self,
        totals: Totals,
        skipped: int,
        numbers: Sequence[int],
        by_sample: Sequence[torch.Tensor],
        marks: Sequence[Mark],
    ) -> None:
        self._marks += marks
        self.totals, self._skipped = self.totals + totals, self._skipped + skipped
        if by_sample:
            self._losses.append((numbers, torch.cat(list(by_sample)).cpu()))

    def answer(self) -> Iterator[None]:
        """Yield after each round."""
        config, journal = self._job.config, self._journal
        if not self.totals.samples:
            raise RunError("no validation sample could be loaded; the log names each, and data.on_error=fail the first")
        if not self._targets:
            return
        panel = Panel(config.eval)
        self._score(from_all(journal.earlier() if journal else {})[0], panel)
        waiting, size = [number for number in range(self.count) if number not in self._replies], _FIRST_ROUND
        while waiting:
            numbers, waiting = waiting[: size * self._job.layout.dp], waiting[size * self._job.layout.dp :]
            replies = self._examiner.replies(numbers, only_matches(config.eval))
            if journal:
                journal.note(replies)
            self._score(replies, panel)
            size = min(2 * size, _LARGEST_ROUND[config.launcher.accelerator])
            yield

    def _score(self, replies: Mapping[int, Reply], panel: Panel) -> None:
        self._replies |= replies
        if self._is_first:
            answers = {number: self._examiner.answered(number, reply) for number, reply in replies.items()}
            panel.score(list(answers.values()), self._examiner.corpus.columns)
            self.answered |= answers
            if self._journal:
                self._journal.predict(answers.values())
        heartbeat.beat(self._job.config.train.stall_seconds)

    def finish(self) -> None:
        config = self._job.config
        if self._job.task == Task.TRAIN and config.eval.samples:
            self._take_examples()
        losses = np.zeros((self.count, 2))
        for share in from_all([(numbers, sums.numpy()) for numbers, sums in self._losses]):
            for numbers, sums in share:
                losses[numbers] += sums
        self.answered = dict(sorted(self.answered.items()))
        if self._is_first:
            self._fill_sheet(losses)
        self.results = from_all(self._results() if self._is_first else {})[0]

    def _take_examples(self) -> None:
        """The same few samples each time."""
        numbers = np.linspace(0, self.count - 1, min(self.count, self._job.config.eval.samples), dtype=int).tolist()
        are_whole = self._targets and not only_matches(self._job.config.eval)
        replies = self._replies if are_whole else self._examiner.glimpses(numbers)
        for number in (number for number in numbers if number in replies and self._is_first):
            each, images = self._examiner.answered(number, replies[number]), self._examiner.thumbnails(number)
            texts = {"source": each.source, "prompt": each.prompt, "expected": each.expected}
            self.examples.append(texts | {"answer": each.completion + " [...]" * each.cut, "images": images})

    def _fill_sheet(self, losses: np.ndarray) -> None:
        config, corpus, entries, seen = self._job.config, self._examiner.corpus, {}, Counter[int]()
        self._numbers: dict[str, int] = {}
        marks = {mark.number: mark for mark in self._marks}
        contents, media = corpus.keys(), corpus.media()
        np.add.at(contents, media[:, 0].astype(int), media[:, 1])  # Two folders may each have a 1.png.
        for number, (content, (loss, tokens)) in enumerate(zip(contents.tolist(), losses.tolist(), strict=True)):
            seen[content] += 1
            key, each = f"{content:016x}-{seen[content]}", self.answered.get(number)
            scores = (each.scores if each else {}) | ({"loss": loss / tokens} if tokens else {})
            if mark := marks.get(number):
                scores, tokens = scores | mark.figures, mark.tokens
            entries[key], self._numbers[key] = Entry(scores, round(tokens) or 1, each.texts() if each else {}), number
        data = ", ".join(shown(str(member.index.source)) for member in corpus.members)
        data = "the demo set" if is_demo(config.data, "val") else data
        data = f"samples held out from {data}" if config.data.val_fraction else data
        self.sheet = Sheet(self._step, data, headline(config), lower_is_better(config.eval), entries)

    def _results(self) -> dict[str, float]:
        totals, sheet = self.totals, self.sheet
        results = {"loss": totals.loss, "samples": totals.samples, "supervised_tokens": totals.supervised_tokens}
        results |= dict.fromkeys(self._targets, math.nan)
        for name in (name for name in sheet.figures if name != "loss"):
            results[name] = math.fsum(values := sheet.values(name).values()) / len(values)
        if self._targets and not only_matches(self._job.config.eval):
            results["cut"] = sum(each.cut for each in self.answered.values())
        return results | ({"skipped_samples": self._skipped} if self._skipped else {})

    def faults(self) -> Iterator[str]:
        """Name each of the user's scorers that failed, with the first sample on which it did."""
        for name, target in self._targets.items():
            if failed := [each for each in self.answered.values() if name in each.errors]:
                left_out = f"Its mean leaves out {counted(len(failed), 'sample')} on which it failed."
                yield printable(f"the scorer {target}, on {failed[0].source}, {failed[0].errors[name]}. {left_out}")

    def warnings(self) -> Iterator[str]:
        config, answers = self._job.config, self.answered.values()
        if cut := int(self.results.get("cut", 0)):
            yield f"{cut:,} of {len(answers):,} answers were cut, and score as wrong; see eval.max_new_tokens."
        for name in self._targets if answers else ():
            if math.isnan(self.results[name]) and not any(name in each.errors for each in answers):
                yield f"{name} applies to no sample; check that the expected answers are of the kind that it reads."
        if self._job.task == Task.TRAIN and (name := best_figure(config)[0]) not in self.results:
            yield f"checkpoint.best_by={name} is none of the figures, which metrics.jsonl lists; correct it."

    def keep_scores(self, kind: str) -> None:
        """Write the sheet into the run's folder, with what a report needs of the samples that it will show."""
        run, sheet = self._job.run, self.sheet
        shown_keys = sheet.worst()[:SHOWN]
        other = 0 if sheet.step else max(run.scored_steps(kind), default=0)
        for other_kind in SHEET_KINDS if other != sheet.step else ():
            with contextlib.suppress(InputError):
                before, after = sorted([sheet, Sheet.read(run.sheet(other_kind, other))], key=lambda each: each.step)
                shown_keys += after.worse_than(before)[:SHOWN]
        for key in shown_keys:
            sheet.entries[key].images = self._examiner.thumbnails(self._numbers[key])
        for key in {*shown_keys, *itertools.islice(sheet.entries, _MOST_TEXTS)}:  # A comparison may show any.
            if not (entry := sheet.entries[key]).texts:
                texts = self._examiner.answered(self._numbers[key]).texts()
                entry.texts = {name: texts[name] for name in ("source", "prompt", "expected")}
        sheet.write(run.sheet(kind, sheet.step))
