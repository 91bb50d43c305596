"""The frozen model that an objective runs beside the one that trains, on the same ranks."""

from dataclasses import replace

from vlmkit.config.objectives import DistillKeys, GrpoKeys, objective_keys
from vlmkit.config.schema import Config, FreezeConfig, ModelConfig, PeftConfig
from vlmkit.job.job import Job


def is_own_reference(job: Job) -> bool:
    """Whether the model is its reference once its adapters are off."""
    keys = objective_keys(job.config)
    trains_adapters_alone = job.frozen.issuperset(job.architecture.weights)
    return trains_adapters_alone and not isinstance(keys, DistillKeys) and not (keys and keys.source)


def keeps_second_model(job: Job) -> bool:
    """Whether one is in memory at each step. That of DPO has left before the first."""
    keys = objective_keys(job.config)
    return isinstance(keys, DistillKeys) or (isinstance(keys, GrpoKeys) and keys.beta > 0 and not is_own_reference(job))


def second_config(job: Job) -> Config:
    """Without a source it is the model as it starts, or in a rehearsal one of its shape from another seed."""
    config, keys = job.config, objective_keys(job.config)
    model, train = config.model, replace(config.train, recompute="none", pool_towers=False)
    if config.second_model:
        model = replace(ModelConfig(**config.second_model), backend=model.backend)
    elif isinstance(keys, DistillKeys) or (keys and keys.source):
        model = ModelConfig(architecture=model.architecture, backend=model.backend)
        train = replace(train, seed=(train.seed + 1) % 2**32)
    frozen = FreezeConfig(language=True, vision=True, projector=True)
    return replace(config, model=model, train=train, freeze=frozen, peft=PeftConfig(), objective={}, second_model=None)
