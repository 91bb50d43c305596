"""Pin each of a job's hub sources to a commit: the one that its run started from, or else the hub's."""

from collections.abc import Collection
from dataclasses import replace

from vlmkit.base.errors import InputError
from vlmkit.config.sections.model import ModelConfig
from vlmkit.job import hub
from vlmkit.job.sources import SOURCE_KEYS, commit_of, is_hub_id, source_of
from vlmkit.runs.run import Run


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
