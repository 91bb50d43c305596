"""Build this rank's chunks of a job's model."""

import torch

from vlmkit.engine.inputs import parameter_dtype
from vlmkit.engine.starting_weights import Fill
from vlmkit.engine.steps import ModelTransform
from vlmkit.job.job import Job
from vlmkit.models.cross_attending import CrossAttendingModel
from vlmkit.models.vision_language import VisionLanguageModel
from vlmkit.nn.backend import BuildOptions, load_backend
from vlmkit.nn.builders import decoder_config
from vlmkit.nn.lora import adapter_parameters, add_adapters
from vlmkit.parallel.groups import Grid
from vlmkit.weights.fresh import fill_fresh
from vlmkit.weights.placement import placed_parameters


def build_chunks(job: Job, grid: Grid, fill: Fill | None) -> list[VisionLanguageModel]:
    """With no `fill` the weights are left empty, for a checkpoint."""
    config = job.config
    options = BuildOptions(
        grid=grid,
        backend=load_backend(config.model.backend, for_adapters=bool(job.adapters)),
        dtype=parameter_dtype(job),
        fp8=config.train.precision == "fp8",
        recompute=config.train.recompute,
        router_loss=config.model.router_loss,
        capacity_factor=config.model.capacity_factor,
        pad_to_capacity=config.model.pad_to_capacity,
    )
    megatron_config = decoder_config(job.architecture.decoder, options)
    model_class = CrossAttendingModel if job.architecture.decoder.cross_layers else VisionLanguageModel
    with torch.device(grid.device):
        chunks = [model_class(megatron_config, job.architecture, options, chunk) for chunk in grid.chunks]
    parameters = placed_parameters(chunks)
    for placed in parameters:
        placed.local.requires_grad_(placed.key not in job.frozen)
    if fill:
        fill(parameters)
    return chunks


def lora_transform(job: Job) -> ModelTransform:
    """The model transform of `peft=lora`. Its adapters start as no change to the model."""

    def transform(chunk: torch.nn.Module) -> None:
        add_adapters(chunk, job.adapters, job.config.peft)
        fill_fresh(adapter_parameters([chunk]), job.weights, job.config.train.seed)

    return transform
