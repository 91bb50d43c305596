"""What the keys of weights and of the processor name: a Hugging Face folder, a hub id or a run folder."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from vlmkit.base import hub
from vlmkit.base.errors import InputError, one_line
from vlmkit.base.files import read_json
from vlmkit.config.files import typed_path
from vlmkit.config.schema import ModelConfig
from vlmkit.runs.run import Run
from vlmkit.weights.table import Part

PARTS: tuple[Part, ...] = get_args(Part)
# Of the model group: those that name a folder or a hub id.
WEIGHT_KEYS = ("pretrained", *(f"{part}_from" for part in PARTS))
SOURCE_KEYS = (*WEIGHT_KEYS, "processor")
# In `model.architecture`: the parts that are not `model.pretrained`'s, each with its source or null.
PARTS_NOTE = "_parts"
GENERATION_FILE = "generation_config.json"
# By name, as the hub's `*` also matches the files in folders such as original/ and onnx/.
MEDIA_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
# tokenizer.json and its config say the same, so a cache may do without these.
_OLDER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json")
TEXT_FILES = (*_TOKENIZER_FILES, *_OLDER_TOKENIZER_FILES)
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class ModelSource:
    key: str  # The config key that names it.
    name: str  # An absolute path or a hub id.
    revision: str | None = None  # Of a hub id.

    def __str__(self) -> str:
        return f"{self.key}={self.name}"


def source_of(model: ModelConfig, key: str) -> ModelSource:
    """`key` is one of the `SOURCE_KEYS` that is set."""
    name = getattr(model, key)
    revision = model.revision if name == model.pretrained else None
    return ModelSource(f"model.{key}", name, revision or (model.commits or {}).get(name))


def named_parts(model: ModelConfig) -> dict[Part, ModelSource]:
    return {part: source_of(model, f"{part}_from") for part in PARTS if getattr(model, f"{part}_from")}


def part_sources(model: ModelConfig) -> dict[Part, ModelSource]:
    """Return where each part's weights come from. Parts that start fresh are left out."""
    noted = (model.architecture or {}).get(PARTS_NOTE) or {}
    rest = {part: source_of(model, "pretrained") for part in PARTS if model.pretrained and part not in noted}
    return rest | named_parts(model)


def checked_source(key: str, source: str) -> str:
    """Return a folder's absolute path, or a hub id as it is."""
    path = typed_path(key, source)
    if path.is_dir():
        return str(path)
    if path.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise InputError(f"{key}={source} is not a folder or a hub id; give the folder that holds config.json")
    return source


def is_hub_id(name: str | None) -> bool:
    """For a name that `checked_source` has returned. The default home of runs is never looked for on the hub."""
    return name is not None and not Path(name).is_absolute() and not name.startswith("runs/")


def commit_of(source: ModelSource) -> str:
    with _naming(source):
        return hub.commit_of(source.name, source.revision or hub.MAIN)


def local_folder(source: ModelSource, files: Sequence[str], optional: bool = False) -> Path:
    """Return the folder, after downloading these files if it is on the hub. `optional` ones need not exist."""
    if Path(source.name).is_absolute():
        if not Path(source.name).is_dir():
            raise InputError(
                f"{source} is not a folder any more; put it back, or set {source.key} in the run's config.yaml "
                "to where it is now"
            )
        return Path(source.name)
    if not is_hub_id(source.name):
        recipe = source.name.removeprefix("runs/")
        raise InputError(
            f"{source} has not been trained yet; run `vlmkit train recipe={recipe}` first, "
            f"or set {source.key} to that run's folder"
        )
    with _naming(source):
        return hub.snapshot(source.name, source.revision or hub.MAIN, files, optional)


@contextlib.contextmanager
def _naming(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except hub.HubError as error:
        fresh = f". To start without it, set {source.key}=null" if source.key.startswith("model.") else ""
        raise hub.HubError(f"{source} {error}{fresh}") from None


def source_config(source: ModelSource) -> tuple[dict[str, Any], str]:
    """Return the architecture's settings, and the file that they come from."""
    if run := Run.find(source.name):
        if not run.saved_steps():
            raise InputError(f"{source} is a run with no checkpoint yet; train it first")
        return run.recorded.model.architecture or {}, str(run.config)
    path = local_folder(source, ["config.json"]) / "config.json"
    if not path.is_file():
        raise InputError(f"{source} has no config.json; give a Hugging Face folder or a run folder")
    return read_json(path), str(path)


def processor_folder(source: ModelSource) -> Path:
    if run := Run.find(source.name):
        return run.processor
    folder = local_folder(source, ("config.json", GENERATION_FILE, *_TOKENIZER_FILES, *MEDIA_FILES), optional=True)
    try:
        local_folder(source, _OLDER_TOKENIZER_FILES, optional=True)
    except hub.HubError:
        if not (folder / "tokenizer.json").is_file():
            raise
    return folder


def load_tokenizer(source: ModelSource) -> Any:
    from transformers import AutoTokenizer

    folder, advice = processor_folder(source), "name one with model.processor"
    if not any((folder / name).is_file() for name in _VOCABULARY_FILES):  # transformers would make up an empty one.
        raise InputError(f"{source} has no tokenizer; {advice}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds for a folder that lacks a file.
        raise InputError(f"{source} has no usable tokenizer ({one_line(error)}); {advice}") from None
    if (of_processor := folder / "chat_template.json").is_file():
        tokenizer.chat_template = read_json(of_processor).get("chat_template")
    return tokenizer
