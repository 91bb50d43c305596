"""Index a job's training data before its ranks start, for the keys that follow from it."""

import os
import sys
from pathlib import Path

from vlmkit.base.allocation import allocation
from vlmkit.base.console import Console
from vlmkit.job.job import Job
from vlmkit.launch.output import copy_of, output_to
from vlmkit.resolve.defaults import SampleSizes


def sample_sizes(job: Job) -> SampleSizes | None:
    """The ranks find the index in the cache. Bad samples are theirs to report, and None means that all are bad."""
    launcher, tasks = job.config.launcher, allocation()
    if launcher.kind == "local":  # A lone rank runs in this process, and torch reads its variables as it loads.
        os.environ.update({name: str(value) for name, value in launcher.env.items()})
    with copy_of(sys.stderr) as notes, output_to(Path(os.devnull)):
        from vlmkit.data.splits import open_corpus
        from vlmkit.engine.inputs import task_encoder

        say = Console(sys.stderr if tasks and tasks.rank else notes).say
        corpus = open_corpus("train", task_encoder(job), say)
    return SampleSizes(corpus.lengths, corpus.image_tokens()[:, 0]) if corpus and len(corpus.lengths) else None
