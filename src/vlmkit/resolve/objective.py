"""Settle a built-in objective's keys, and the second model that it may run: a teacher, or a reference."""

import dataclasses
from dataclasses import replace

from vlmkit.base.errors import InputError
from vlmkit.config.objectives import DistillKeys, GrpoKeys, method_of, objective_keys
from vlmkit.config.schema import Config, ModelConfig
from vlmkit.job.sources import checked_source, part_sources
from vlmkit.resolve.architecture import with_architecture
from vlmkit.runs.run import Run
from vlmkit.scoring.names import check_scorer_names


def with_objective(config: Config, run: Run, download: bool, is_small: bool) -> Config:
    """Write out its defaults, and record `second_model`. In a rehearsal, fresh weights stand in for that."""
    if not (keys := objective_keys(config)):
        return replace(config, second_model=None)
    if isinstance(keys, GrpoKeys):
        if not keys.rewards:
            raise InputError("objective=grpo needs a reward; add 'objective.rewards=[exact_match]', or module.function")
        check_scorer_names("objective.rewards", keys.rewards)
    is_rehearsal = is_small and not part_sources(config.model)
    if isinstance(keys, DistillKeys) and not (keys.teacher or is_rehearsal):
        raise InputError("objective=distill needs a teacher; add objective.teacher=FOLDER, HUB_ID or RUN_DIR")
    second = None
    if keys.source and not is_rehearsal:
        name, model = _second_model(config, f"objective.{keys.source_key}", keys.source, run, download)
        second = dataclasses.asdict(model)
        setattr(keys, keys.source_key, name)
    return replace(config, objective={"method": method_of(config), **dataclasses.asdict(keys)}, second_model=second)


def _second_model(config: Config, key: str, source: str, run: Run, download: bool) -> tuple[str, ModelConfig]:
    """A run keeps the one that it began with, at its commit. It need not be there for an export."""
    if (own := config.second_model or {}).get("pretrained") == source:
        return source, ModelConfig(**own)
    source = checked_source(key, source)
    if run.can_resume and (recorded := run.recorded.second_model or {}).get("pretrained") == source:
        return source, ModelConfig(**recorded)
    try:
        return source, with_architecture(Config(model=ModelConfig(pretrained=source)), (), None, download).model
    except InputError as error:
        raise InputError(str(error).replace("model.pretrained", key)) from None
