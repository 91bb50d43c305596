"""Read a prepared Energon dataset.

Energon's own loader would import and call whatever `dataset.yaml` names, and unpickle parts, so we read that file as
plain data, and use Energon for the splits, the field map and the shards.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from megatron.energon.epathlib import EPath
from megatron.energon.flavors.webdataset.empty_dataset_error import EmptyDatasetError
from megatron.energon.flavors.webdataset.field_access import FieldAccessError, field_access, split_field_access
from megatron.energon.flavors.webdataset.metadata import WebdatasetMeta

from vlmkit.base.errors import InputError, alternatives, one_line
from vlmkit.data.conversation import SampleError, ShardPart
from vlmkit.data.media.images import read_shard_sample
from vlmkit.data.paths import ENERGON_FOLDER
from vlmkit.data.readers.record import RawSample, Record, parse_json

SHARD_FORMAT = 1
FORMAT_KEY = "vlmkit_format"
# Energon's fields, under the names that a flat row has.
_SAMPLE_TYPES = {
    "VQASample": {"image": "image", "context": "question", "answers": "answers", "answer_weights": "answer_weights"},
    "CaptioningSample": {"image": "image", "caption": "caption"},
}
_CRUDE = ("CrudeWebdataset", "CrudeSample")
_TEXT_PARTS = ("txt", "text", "cls")


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as YAML: {one_line(error)}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold keys and values")
    return content


@dataclass(frozen=True)
class ShardRecord(Record):
    shard_name: str
    sample_type: str | None  # None where each sample's JSON is a row in one of our formats.
    field_map: dict[str, str]
    excluded: frozenset[str]

    def read(self) -> RawSample | None:
        number = self.line - 1
        stored = read_shard_sample(self.file, number, kept=lambda key: f"{self.shard_name}/{key}" not in self.excluded)
        if stored is None:
            return None
        values = {name: _decoded(name, content) for name, content in stored.items()}
        parts = {name: ShardPart(shard=self.file, sample=number, part=name) for name in stored if values[name] is name}
        if self.sample_type is None:
            if "json" not in values:
                raise SampleError(f"has no json part, only {', '.join(stored)}; give the dataset a sample_type")
            return RawSample(values["json"], parts)
        fields = {}
        for name, access in self.field_map.items():
            try:
                fields[_SAMPLE_TYPES[self.sample_type][name]] = _first_present(values, access)
            except LookupError:
                raise SampleError(f"has no {access} for its {name}; mend it, or the field_map") from None
        return RawSample(fields, parts, self.sample_type)


def _first_present(values: dict[str, Any], access: str) -> Any:
    for option in split_field_access(access):  # One by one, as Energon stops at a first choice that is missing.
        try:
            return field_access(values, [option])
        except (FieldAccessError, LookupError, ValueError):
            continue
    raise LookupError


def _decoded(name: str, content: bytes) -> Any:
    """JSON and text are parsed. Any other part stands for itself, by name."""
    suffix = name.rpartition(".")[2].lower()
    if suffix not in ("json", *_TEXT_PARTS):
        return name
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError:
        raise SampleError(f"its {name} part is not UTF-8; write it again") from None
    return parse_json(text, f"mend its {name} part") if suffix == "json" else text


def _split(folder: Path, split: str) -> WebdatasetMeta | None:
    try:
        return WebdatasetMeta.from_config(EPath(folder), split_part=split)
    except EmptyDatasetError:
        return None
    except Exception as error:  # Energon raises many kinds for a file that is missing or wrong.
        if isinstance(error, AssertionError) and "split part" in str(error):
            return None
        reason = one_line(error)
        raise InputError(f"{folder / ENERGON_FOLDER} cannot be read ({reason}); rerun `energon prepare`") from None


def shard_files(folder: Path, split: str) -> list[Path]:
    """Empty if the dataset has no such split."""
    meta = _split(folder, split)
    return [folder / shard.name for shard in meta.shards] if meta else []


def read_shards(folder: Path, split: str) -> Iterator[Record]:
    meta = _split(folder, split)
    assert meta, "a source names only splits that exist"
    schema = *_sample_type(folder / ENERGON_FOLDER / "dataset.yaml"), frozenset(meta.sample_excludes)
    for shard in meta.shards:
        for number in range(shard.count):
            yield ShardRecord(str(folder / shard.name), number + 1, 0, 0, shard.name, *schema)


def _sample_type(path: Path) -> tuple[str | None, dict[str, str]]:
    settings = read_yaml(path)
    subflavors = settings.get("subflavors")
    version = subflavors.get(FORMAT_KEY, SHARD_FORMAT) if isinstance(subflavors, dict) else SHARD_FORMAT
    if not isinstance(version, int) or version > SHARD_FORMAT:
        raise InputError(f"{path.parents[1]} was written by a newer vlmkit, in format {version}; upgrade to read it")
    named = settings.get("sample_type", settings)
    kind = str(named.get("__class__") if isinstance(named, dict) else named)
    if kind in _CRUDE:
        return None, {}
    kind = kind.replace("Webdataset", "Sample")  # The older spelling.
    if kind not in _SAMPLE_TYPES:
        raise InputError(f"{path}: the sample type is {kind}; vlmkit reads {alternatives([*_SAMPLE_TYPES, _CRUDE[0]])}")
    field_map = settings.get("field_map")
    if not isinstance(field_map, dict):
        raise InputError(
            f"{path} has no field_map, and vlmkit runs no sample_loader code from a dataset; add one that names "
            f"{', '.join(list(_SAMPLE_TYPES[kind])[:3])}, as in `image: jpg`"
        )
    if unknown := [name for name in field_map if name not in _SAMPLE_TYPES[kind]]:
        raise InputError(f"{path}: {kind} has no field {unknown[0]}; use {alternatives(_SAMPLE_TYPES[kind])}")
    return kind, {name: str(access) for name, access in field_map.items()}
