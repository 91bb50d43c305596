"""Load a teacher or a reference, which reads the micro-batches that were made for the model that trains."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from vlmkit.base.errors import InputError
from vlmkit.config.objectives import objective_keys
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.engine.chat_data import ChatData
from vlmkit.engine.engine import Engine
from vlmkit.engine.inputs import task_encoder
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import StepFunctions
from vlmkit.job.job import Job
from vlmkit.parallel.groups import Grid
from vlmkit.resolve.settle import second_job

_PROBES = ((64, 64), (300, 500))  # Heights and widths.


@contextlib.contextmanager
def about_second_model(job: Job) -> Iterator[None]:
    """Its job has it as model.pretrained, so advice on that job's keys would mislead."""
    try:
        yield
    except InputError as error:
        if not ((keys := objective_keys(job.config)) and keys.source):
            raise
        key = f"objective.{keys.source_key}"
        fault = str(error).partition(";")[0].replace("model.pretrained", key)
        raise InputError(f"{fault}; {key} must be a whole model, and stay where the run found it") from None


def check_second_model(job: Job, encoder: ChatTaskEncoder) -> None:
    if not ((keys := objective_keys(job.config)) and job.config.second_model):
        return
    with about_second_model(job):
        theirs = task_encoder(second_job(job))
    if misfit := _misfit(encoder, theirs):
        raise InputError(
            f"objective.{keys.source_key}={keys.source} {misfit}; it must have the model's token ids and image tokens, "
            "as another size of the same family does"
        )


def second_engine(data: ChatData, grid: Grid, functions: StepFunctions) -> Engine:
    check_second_model(data.job, data.encoder)
    job = second_job(data.job)
    with about_second_model(data.job):
        fill = starting_weights(job)
    return Engine(job, replace(grid, layout=job.layout), fill, StepFunctions(functions.data_step))


def _misfit(ours: ChatTaskEncoder, theirs: ChatTaskEncoder) -> str | None:
    if type(ours) is not type(theirs):
        return f"is {theirs.architecture.title}, which writes images otherwise than {ours.architecture.title}"
    ids, their_ids = (each.processor.tokenizer.get_vocab() for each in (ours, theirs))
    if strangers := [token for token in ids if their_ids.get(token) != ids[token]]:
        token = min(strangers, key=ids.__getitem__)
        return f"gives the token {token!r} the id {their_ids.get(token)}, and not {ids[token]}"
    if (ours.form.chunk, ours.form.position_axes) != (theirs.form.chunk, theirs.form.position_axes):
        return "has other positions or attention chunks"
    for grid in (ours.image_grid(size, None) for size in _PROBES):
        if not np.array_equal(ours.image_tokens(grid), theirs.image_tokens(grid)):
            return f"takes {len(theirs.image_tokens(grid))} tokens for an image of {len(ours.image_tokens(grid))}"
        patches, their_patches = ours.image_patches(grid), theirs.image_patches(grid)
        if not torch.equal(patches.table_rows, their_patches.table_rows) or ours.patch_values != theirs.patch_values:
            return "cuts images into other patches"
    return None if torch.equal(ours.palette, theirs.palette) else "normalizes pixels otherwise"
