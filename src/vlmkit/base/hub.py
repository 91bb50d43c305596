"""The Hugging Face hub: which commit a revision is, and that commit's files in the hub's cache.

A name is a model's id, or `datasets/` and a dataset's.

The hub's client waits without limit for some answers and retries others for minutes. So the cache is looked at first,
and a download starts only once the hub has answered one request of ours in time.
"""

import contextlib
import gc
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from multiprocessing.pool import ThreadPool
from pathlib import Path

from vlmkit.base.errors import InputError
from vlmkit.base.files import write_whole
from vlmkit.base.hardware import allocation

MAIN = "main"
_PATIENCE_SECONDS = 10.0
_PATIENCE_SECONDS_IF_CACHED = 3.0
_SECONDS_TO_LIST_A_DATASET = 300.0  # It may have a file for each image, and they are listed page by page.
_FRESH_SECONDS = 60  # An answer lasts for one command's checks, and not for the life of a notebook.
_USUAL_FILES = {"model": "config.json", "dataset": "README.md"}
_CARD = ("README.md*",)  # As a pattern, it is never taken to be cached without the list of files.


class HubError(InputError):
    """Neither the hub nor its cache has what is needed."""


@dataclass(frozen=True)
class _Answer:
    commit: str | None = None
    fault: Exception | None = None
    given_at: float = field(default_factory=time.monotonic)


_answers: dict[tuple[str, str], _Answer] = {}  # By hub id and revision.


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision))


def known_commit(name: str, revision: str) -> str | None:
    """Return the commit, if that needs no request."""
    if is_commit(revision):
        return revision
    answer = _fresh_answer(name, revision)
    return answer.commit if answer else None


def commit_of(name: str, revision: str) -> str:
    """Return the hub's commit for a branch or tag, or else the cache's."""
    if commit := known_commit(name, revision):
        return commit
    cached = _cached_commit(name, revision)
    answer = _ask(name, revision, is_cached=bool(cached))
    commit = answer.commit or cached
    if not commit:
        raise _refusal(name, revision, answer.fault)
    if not cached:
        _write_ref(name, revision, commit)
    if answer.fault:
        _say(f"Using the cached commit {commit[:7]} of {name}, as {_explained(name, revision, answer.fault)[0]}.")
    _answers[name, revision] = _answers[name, commit] = _Answer(commit, answer.fault)
    return commit


def snapshot(name: str, revision: str, patterns: Sequence[str], optional: bool = False) -> Path:
    """Return the commit's folder, with those of these files that the model has.

    A cache that another program filled may not say which files the model has. With the hub out of reach too, all are
    then taken to exist, unless they are `optional`.
    """
    commit = commit_of(name, revision)
    folder, are_weights = _snapshot_folder(name, commit), any(each.endswith(".safetensors") for each in patterns)
    is_large = are_weights or (_kind(name) == "dataset" and patterns != _CARD)
    if _lacking(name, commit, patterns):
        fault = _ask(name, commit, is_cached=folder.is_dir()).fault or _download(name, commit, patterns, is_large)
        may_not_exist = optional and folder.is_dir() and _listing(name, commit) is None
        if (lacking := _lacking(name, commit, patterns)) and not may_not_exist:
            raise _refusal(name, commit, fault, lacking if folder.is_dir() else [])
    if is_large:  # Only now does the cache's branch move, or a mere plan would spoil the cache for offline use.
        for (asked, ref), answer in _answers.items():
            if (asked, answer.commit) == (name, commit) and ref != commit:
                _write_ref(name, ref, commit)
    return folder


def dataset_files(name: str, revision: str) -> tuple[Path, list[str]]:
    """Return the commit's folder, with its card in it, and the names of all the files that the hub has for it."""
    folder = snapshot(name, revision, _CARD)
    return folder, sorted(_listing(name, folder.name) or ())


def _kind(name: str) -> str:
    return "dataset" if re.fullmatch("datasets/[^/]+/[^/]+", name) else "model"


def _id(name: str) -> str:
    return name.removeprefix("datasets/") if _kind(name) == "dataset" else name


def _fresh_answer(name: str, revision: str) -> _Answer | None:
    answer = _answers.get((name, revision))
    return answer if answer and time.monotonic() - answer.given_at < _FRESH_SECONDS else None


def _ask(name: str, revision: str, is_cached: bool) -> _Answer:
    """The headers of one file give the commit, and unlike the model's page they also show whether we may read it."""
    if answer := _fresh_answer(name, revision):
        return answer
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    seconds = _PATIENCE_SECONDS_IF_CACHED if is_cached else _PATIENCE_SECONDS
    try:
        url = hf_hub_url(_id(name), _USUAL_FILES[_kind(name)], repo_type=_kind(name), revision=revision)
        commit = _in_time(seconds, lambda: get_hf_file_metadata(url, timeout=2 * seconds)).commit_hash
        fault: Exception = ValueError("its answer names no commit")
    except errors.RemoteEntryNotFoundError as error:  # A processor needs no config.json.
        commit, fault = error.response.headers.get("X-Repo-Commit"), error
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        commit, fault = None, error
    _answers[name, revision] = _Answer(commit) if is_commit(commit or "") else _Answer(fault=fault)
    return _answers[name, revision]


def _in_time[T](seconds: float, request: Callable[[], T]) -> T:
    """The client's own limits cover neither DNS nor the list of files, and start anew for each address."""
    with ThreadPool(1) as pool:  # Unlike an executor's, its thread does not hold up the exit.
        (outcome := pool.apply_async(request)).wait(seconds)
    if not outcome.ready():
        raise TimeoutError(f"no answer in {seconds:g} seconds")
    return outcome.get()


def _download(name: str, commit: str, patterns: Sequence[str], is_large: bool) -> Exception | None:
    """Return what went wrong, if anything."""
    from huggingface_hub import snapshot_download, utils

    def fetch(*more: str) -> None:  # The client warns if no file matches, hence the usual one.
        wanted = [_USUAL_FILES[_kind(name)], *more]
        snapshot_download(_id(name), repo_type=_kind(name), revision=commit, allow_patterns=wanted)

    repository = _repository(name)
    lock = repository.parent / ".locks" / repository.name / f"{commit}.lock"
    try:
        if _listing(name, commit) is None:
            with utils.disable_progress_bars():
                _in_time(_PATIENCE_SECONDS if _kind(name) == "model" else _SECONDS_TO_LIST_A_DATASET, fetch)
        if is_large:
            sizes, what = _listing(name, commit) or {}, "weights" if _kind(name) == "model" else "files"
            size = sum(sizes.get(file, 0) for file in _lacking(name, commit, patterns))
            _say(f"Downloading the {what} of {name}{f' ({size / 1e6:,.0f} MB)' if size else ''}")
            lock.parent.mkdir(parents=True, exist_ok=True)
        # Of the processes that share a cache, one downloads and shows the bar, and the others find the files there.
        with utils.WeakFileLock(lock) if is_large else utils.disable_progress_bars():
            if _lacking(name, commit, patterns):
                fetch(*patterns)
    except Exception as error:
        return error
    if is_large:
        gc.collect()  # The client leaves its bars open, and they would draw over what is printed next.
    return None


def _repository(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"{_kind(name)}s--{_id(name).replace('/', '--')}"


def _snapshot_folder(name: str, commit: str) -> Path:
    return _repository(name) / "snapshots" / commit


def _cached_commit(name: str, revision: str) -> str | None:
    try:
        commit = (_repository(name) / "refs" / revision).read_text().strip()
    except (OSError, ValueError):
        return None
    return commit if is_commit(commit) and _snapshot_folder(name, commit).is_dir() else None


def _write_ref(name: str, revision: str, commit: str) -> None:
    """The client notes a branch's commit only when it has asked for that itself."""
    path = _repository(name) / "refs" / revision
    with contextlib.suppress(OSError):  # The cache may be read-only.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, commit)


def _listing(name: str, commit: str) -> dict[str, int] | None:
    """Return the size of each of the commit's files, if a download has left their list in the cache."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        files = get_cached_repo_tree(_id(name), repo_type=_kind(name), revision=commit)
        return {file.path: file.size for file in files}
    except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
        return None


def _lacking(name: str, commit: str, patterns: Sequence[str]) -> list[str]:
    folder, listing = _snapshot_folder(name, commit), _listing(name, commit)
    if listing is None:
        return [pattern for pattern in patterns if "*" in pattern or not (folder / pattern).is_file()]
    wanted = (file for file in listing if any(fnmatchcase(file, pattern) for pattern in patterns))
    return [file for file in wanted if not (folder / file).is_file()]


def _refusal(name: str, revision: str, fault: Exception | None, lacking: Sequence[str] = ()) -> HubError:
    if not isinstance(fault, TimeoutError):  # It is cheap to ask again, and the user may have logged in by then.
        for key in [key for key in _answers if key[0] == name]:
            del _answers[key]
    state = "is not a folder here" if _kind(name) == "model" else "is not cached"
    if lacking:
        more = f" and {len(lacking) - 1} more" if lacking[1:] else ""
        state = f"is cached without {lacking[0]}{more}"
    cause, advice = _explained(name, revision, fault)
    return HubError(f"{state}, and the hub does not serve it: {cause}.\n{advice}")


def _explained(name: str, revision: str, fault: Exception | None) -> tuple[str, str]:
    """Return the cause and the way out."""
    from huggingface_hub import constants, errors

    if isinstance(fault, errors.LocalEntryNotFoundError) and isinstance(fault.__cause__, Exception):
        fault = fault.__cause__
    hub, log_in = re.sub("//.*@", "//", constants.ENDPOINT), "run `hf auth login` or set HF_TOKEN"
    kind, options = _kind(name), "" if revision == MAIN else f" --revision {revision}"
    fetch = f"fill the cache with `hf download {_id(name)}{'' if kind == 'model' else ' --repo-type dataset'}{options}`"
    status = fault.response.status_code if isinstance(fault, errors.HfHubHTTPError) else None
    if isinstance(fault, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set", f"Unset it, {fetch}, or give a folder"
    if isinstance(fault, errors.GatedRepoError):
        return f"the {kind} is gated", f"Ask for access at {hub}/{name}, then {log_in} as that user"
    if isinstance(fault, errors.RevisionNotFoundError):
        key = "model.revision" if kind == "model" else "what follows the @"
        return f"it has no revision {revision}", f"Set {key} to a branch, tag or commit of {hub}/{name}"
    if status == 403 or "Invalid credentials" in str(fault):
        return f"access is refused (HTTP {status})", f"Check the name and the token's rights; to change it, {log_in}"
    if status in (401, 404) or isinstance(fault, errors.HFValidationError):  # A mirror's 404 may not say which.
        what = f"{kind} or revision ({revision})" if status == 404 and revision != MAIN else kind
        return f"there is no such {what}, or it is private", f"Check the name; for a private {kind}, {log_in}"
    if isinstance(fault, OSError) and fault.errno:
        cause = f"the cache {constants.HF_HUB_CACHE} cannot be written ({fault.strerror})"
        return cause, "Make room, or set HF_HUB_CACHE to another folder"
    reason = f"HTTP {status}" if status else str(fault or "it did not list the files").strip().partition("\n")[0][:200]
    return f"{hub} is out of reach ({reason})", f"Check the network and HF_ENDPOINT, {fetch}, or give a folder"


def _say(note: str) -> None:
    if not ((tasks := allocation()) and tasks.rank):
        print(note, file=sys.stderr, flush=True)
