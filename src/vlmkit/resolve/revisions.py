"""Pin each of a job's hub sources to a commit: the one that its run started from, or else the hub's."""

from collections.abc import Collection, Mapping
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.config import files
from vlmkit.config.schema import Config
from vlmkit.config.sections.model import ModelConfig
from vlmkit.job import hub
from vlmkit.job.sources import SOURCE_KEYS, commit_of, is_hub_id, source_of
from vlmkit.runs.folder import RunFolder


def recall_commits(config: Config, typed: Mapping[str, Any]) -> None:
    """Take over the commits that the recipe or the run folder records. It asks the hub nothing."""
    model = config.model
    _check_revision(config, typed)
    if not any(is_hub_id(getattr(model, key)) for key in SOURCE_KEYS):
        return
    own, earlier = dict(model.commits or {}), _recorded_model(config, typed)
    if "model.revision" in typed:
        own.pop(str(model.pretrained), None)
    model.commits = (earlier.get("commits") or {}) | own
    commit = model.commits.get(str(model.pretrained))
    if commit and model.revision in (None, commit, earlier.get("revision_name")):
        model.revision, model.revision_name = commit, earlier.get("revision_name") or model.revision_name
    elif model.revision:
        model.revision_name = None


def pin_commits(model: ModelConfig, keys: Collection[str], ask: bool) -> None:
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
            model.revision, model.revision_name = commit, revision
    model.commits = commits
    drop_unused_commits(model)


def drop_unused_commits(model: ModelConfig) -> None:
    names = [getattr(model, key) for key in SOURCE_KEYS]
    model.commits = {name: commit for name, commit in (model.commits or {}).items() if name in names} or None
    if not is_hub_id(model.pretrained):
        model.revision = model.revision_name = None


def _check_revision(config: Config, typed: Mapping[str, Any]) -> None:
    """A recipe's revision goes with its model, when another takes that one's place."""
    model, commits = config.model, config.model.commits or {}
    if not all(isinstance(commit, str) and hub.is_commit(commit) for commit in commits.values()):
        raise InputError("model.commits must map hub ids to whole commit hashes; correct it, or set it to null")
    if not model.revision:
        return
    is_inherited = "model.revision" not in typed
    is_another_models = model.revision in commits.values() and model.pretrained not in commits
    if is_inherited and (is_another_models or ("model.pretrained" in typed and not is_hub_id(model.pretrained))):
        model.revision = model.revision_name = None
    elif not is_hub_id(model.pretrained):
        raise InputError(
            f"model.revision={model.revision} has no effect, as model.pretrained={model.pretrained or 'null'} is not "
            "a hub id; leave model.revision out"
        )


def _recorded_model(config: Config, typed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model's keys in the run that this job goes on with, if there is one."""
    if not config.run.dir:
        return {}
    has_own_folder = config.scale == "tiny" and not config.resolved_format and "run.dir" not in typed
    run = RunFolder(files.typed_path("run.dir", f"{config.run.dir}-tiny" if has_own_folder else config.run.dir))
    if not (run.saved_steps() and run.config.is_file()):
        return {}
    run.check_format()
    recorded: dict[str, Any] = files.read(run.config).get("model") or {}
    return recorded
