"""Settle a job's architecture from its sources, and pin those on the hub to the run's commit or else the hub's."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlmkit.base import hub
from vlmkit.base.errors import InputError
from vlmkit.config.keys import with_keys
from vlmkit.config.schema import Config, ModelConfig
from vlmkit.job.sources import PARTS_NOTE, SOURCE_KEYS, WEIGHT_KEYS, checked_source, commit_of, is_hub_id, source_of
from vlmkit.job.trainable import targets_within, what_trains, within
from vlmkit.models.architecture import Architecture
from vlmkit.models.family import read_architecture, shrunk
from vlmkit.resolve.parts import assembled, without_source
from vlmkit.runs.run import Run

# What each source decides, so that typing it would have no effect.
_SET_BY = {
    "pretrained": "model.architecture",
    "language_from": "model.architecture.text_config",
    "vision_from": "model.architecture.vision_config",
}


def is_on_hub(model: ModelConfig) -> bool:
    return any(not Path(getattr(model, key) or "/").is_absolute() for key in SOURCE_KEYS)


def architecture_of(config: Config) -> Architecture:
    return read_architecture(config.model.architecture or {})


def with_architecture(config: Config, typed: Collection[str], run: Run | None, download: bool) -> Config:
    """Settle the sources, their commits and `model.architecture`, which takes in `model.overrides`."""
    model, own = config.model, config.model.architecture or {}
    if not isinstance(own.get(PARTS_NOTE) or {}, dict):
        raise InputError(f"model.architecture.{PARTS_NOTE} must map parts to their sources; remove it")
    known, noted = own, [own.get("_name_or_path"), *(own.get(PARTS_NOTE) or {}).values()]
    used = [key for key in SOURCE_KEYS if config.scale == "full" or f"model.{key}" in typed]
    checked: dict[str, Any] = {
        key: checked_source(f"model.{key}", source)
        for key in SOURCE_KEYS
        if (source := getattr(model, key)) and (key in used or (key in WEIGHT_KEYS and source not in noted))
    }
    model = replace(model, **checked)
    recorded = (model.commits or {}).get(str(model.pretrained))
    model = with_recalled_commits(model, typed, run)
    for key in filter(vars(model).get, WEIGHT_KEYS):
        is_used, has_moved = key in used, key == "pretrained" and recorded not in (None, model.revision)
        if is_used and download and (has_moved or not config.resolved_format):  # The source has the last word.
            known = without_source(known, getattr(model, key))
        if is_used and key in _SET_BY and any(word.startswith(_SET_BY[key]) for word in typed):
            raise InputError(f"model.{key} sets {_SET_BY[key]}; change a setting with model.overrides.NAME")
    # At scale=tiny a projector has to fit the shrunk parts, and `at_small_width` sees to that.
    settings = assembled(model, own, known, model.overrides or {}, config.scale == "full", used)
    model = replace(model, architecture=settings, overrides=None)
    return replace(config, model=with_pinned_commits(model, used, ask=download))


def at_small_width(config: Config, real: Architecture, typed: Mapping[str, Any]) -> Config:
    """Shrink the parts that have no source. Typed settings of the architecture win here too."""
    what_trains(config, real)  # Patterns must match the real model.
    model, full = without_unused_commits(config.model), config.model.architecture or {}
    small = Config(model=ModelConfig(architecture=shrunk(full, config.parallel)))
    fresh = with_keys(small, {key: value for key, value in typed.items() if key.startswith("model.")}).model
    settings = assembled(model, fresh.architecture or {}, full, fresh.overrides or {})
    weights = read_architecture(settings).weights
    freeze, peft = within(config.freeze, weights), targets_within(config.peft, weights)
    return replace(config, model=replace(model, architecture=settings), freeze=freeze, peft=peft)


def with_recalled_commits(model: ModelConfig, typed: Collection[str], run: Run | None) -> ModelConfig:
    """Take over the commits that the recipe or the run folder records. It asks the hub nothing."""
    model = _with_own_revision(model, typed)
    if not any(is_hub_id(getattr(model, key)) for key in SOURCE_KEYS):
        return model
    own, earlier = dict(model.commits or {}), run.recorded.model if run and run.can_resume else ModelConfig()
    if "model.revision" in typed:
        own.pop(str(model.pretrained), None)
    commits = (earlier.commits or {}) | own
    commit = commits.get(str(model.pretrained))
    if commit and model.revision in (None, commit, earlier.revision_name):
        name = earlier.revision_name or model.revision_name
        return replace(model, commits=commits, revision=commit, revision_name=name)
    return replace(model, commits=commits, revision_name=None if model.revision else model.revision_name)


def with_pinned_commits(model: ModelConfig, keys: Collection[str], ask: bool) -> ModelConfig:
    """Unless it may `ask` the hub, it records only the commits that are known by now."""
    commits = dict(model.commits or {})
    for key in keys:
        if not is_hub_id(getattr(model, key)):
            continue
        source = source_of(model, key)
        revision = source.revision or hub.MAIN
        if not (commit := commit_of(source) if ask else hub.known_commit(source.name, revision)):
            continue
        commits[source.name] = commit
        if key == "pretrained" and commit != revision:
            model = replace(model, revision=commit, revision_name=revision)
    return without_unused_commits(replace(model, commits=commits))


def without_unused_commits(model: ModelConfig) -> ModelConfig:
    names = [getattr(model, key) for key in SOURCE_KEYS]
    commits = {name: commit for name, commit in (model.commits or {}).items() if name in names}
    model = replace(model, commits=commits or None)
    return model if is_hub_id(model.pretrained) else replace(model, revision=None, revision_name=None)


def _with_own_revision(model: ModelConfig, typed: Collection[str]) -> ModelConfig:
    """A recipe's revision goes with its model, when another takes that one's place."""
    commits = model.commits or {}
    if not all(isinstance(commit, str) and hub.is_commit(commit) for commit in commits.values()):
        raise InputError("model.commits must map hub ids to whole commit hashes; correct it, or set it to null")
    if not model.revision:
        return model
    is_inherited = "model.revision" not in typed
    is_another_models = model.revision in commits.values() and model.pretrained not in commits
    if is_inherited and (is_another_models or ("model.pretrained" in typed and not is_hub_id(model.pretrained))):
        return replace(model, revision=None, revision_name=None)
    if not is_hub_id(model.pretrained):
        raise InputError(
            f"model.revision={model.revision} has no effect, as model.pretrained={model.pretrained or 'null'} is not "
            "a hub id; leave model.revision out"
        )
    return model
