"""Load a model in this process, to ask it questions. Megatron is imported only once the backend is chosen."""

from pathlib import Path
from typing import TYPE_CHECKING

from vlmkit.base.errors import InputError
from vlmkit.base.files import read_json
from vlmkit.job.job import Job
from vlmkit.job.sources import GENERATION_FILE, processor_folder, source_of

if TYPE_CHECKING:
    from vlmkit.inference.model import Model


def load_job(job: Job, checkpoint: Path | None, in_script: bool = False) -> "Model":
    from vlmkit.engine.backend_choice import choose_backend

    job, _ = choose_backend(job, in_script)
    from vlmkit.engine.engine import build_chunks, lora_transform
    from vlmkit.engine.inputs import task_encoder
    from vlmkit.engine.starting_weights import saved_weights, starting_weights
    from vlmkit.inference.generator import Generator
    from vlmkit.inference.model import Model
    from vlmkit.nn.lora import adapter_parameters
    from vlmkit.parallel.groups import alone, local_device

    encoder = task_encoder(job)
    end_ids = encoder.end_ids if checkpoint else encoder.end_ids | _published_end_ids(job)
    fill = saved_weights(job, checkpoint).load_into if checkpoint else starting_weights(job)
    with alone(job.layout, local_device(job.config.launcher.accelerator)) as grid:
        (chunk,) = build_chunks(job, grid, fill)
        if job.adapters:
            lora_transform(job)(chunk)
            fill(adapter_parameters([chunk]))
    return Model(Generator([chunk], encoder, end_ids))


def _published_end_ids(job: Job) -> set[int]:
    path = processor_folder(source_of(job.config.model, "pretrained")) / GENERATION_FILE
    named = read_json(path).get("eos_token_id") if path.is_file() else None
    ids = named if isinstance(named, list) else [] if named is None else [named]
    if not all(type(id_) is int for id_ in ids):
        raise InputError(f"{path}: eos_token_id is {named!r}; make it a token's id, or a list of them")
    return set(ids)
