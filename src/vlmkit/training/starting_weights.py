"""Where a job's first weights come from. Files are checked here, before any weight is allocated."""

from collections.abc import Callable

from vlmkit.planning.job import Job
from vlmkit.planning.sources import WEIGHT_FILES, as_run, local_folder
from vlmkit.weights.checkpoint import load_tensors, read_state
from vlmkit.weights.fresh import fill_fresh
from vlmkit.weights.huggingface import PublishedWeights
from vlmkit.weights.placement import Placed

Fill = Callable[[list[Placed]], None]


def starting_weights(job: Job) -> Fill:
    source, table = job.config.model.pretrained, job.architecture.weights
    if source is None:
        return lambda parameters: fill_fresh(parameters, table, job.config.train.seed)
    if (run := as_run(source)) and (checkpoint := run.latest_checkpoint()):
        read_state(checkpoint)
        return lambda parameters: load_tensors(checkpoint, parameters)
    return PublishedWeights(local_folder("model.pretrained", source, WEIGHT_FILES), table).load_into
