"""Read a prepared Energon dataset.

Energon's own loader would import and call whatever `dataset.yaml` names, and unpickle parts, so we read that file as
plain data, and use Energon for the splits, the field map and the shards.
"""

import contextlib
import dataclasses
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
from vlmkit.data.conversation import Media, SampleError, ShardPart
from vlmkit.data.media.images import read_shard_sample
from vlmkit.data.paths import ENERGON_FOLDER
from vlmkit.data.readers.containers.parts import is_text_part, part_value, sample_of_parts
from vlmkit.data.readers.containers.sample_types import SAMPLE_TYPES, is_unread
from vlmkit.data.readers.record import RawSample, Record

SHARD_FORMAT = 1
FORMAT_KEY = "vlmkit_format"
_CRUDE = ("CrudeWebdataset", "CrudeSample")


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
        values = {name: part_value(name, stored[name]) if is_text_part(name) else name for name in stored}
        parts: dict[str, Media] = {
            name: ShardPart(shard=self.file, sample=number, part=name) for name in stored if not is_text_part(name)
        }
        return self._typed(self.sample_type, values, parts) if self.sample_type else sample_of_parts(values, parts)

    def _typed(self, sample_type: str, values: dict[str, Any], parts: dict[str, Media]) -> RawSample:
        kind, as_row = SAMPLE_TYPES[sample_type]
        fields, paths = dict.fromkeys(_field_names(kind)), []
        for name, access in self.field_map.items():
            if not (found := _first_present(values, access)):
                if sample_type == "ChatMLSample" and name != "conversation":  # A chat has either kind, or none.
                    continue
                raise SampleError(f"has no {access} for its {name}; mend it, or the field_map")
            fields[name] = found[1]
            paths.append(found[0])
        if sample_type == "ChatMLSample" and (pickled := {"jpgs", "videos"}.intersection(parts)):
            raise SampleError(f"its {min(pickled)} part is a pickle, which could run code; store each file as a part")
        row = as_row(kind(__key__=f"{self.file}:{self.line}", __restore_key__=(), **fields), parts)
        unread = {name: fields[name] for name in self.field_map if is_unread(sample_type, name)}
        for name, value in values.items():
            read = [path[1:2] for path in paths if path[0] == name]
            if not read:
                unread[name] = value
            elif isinstance(value, dict) and all(read):
                unread |= {key: item for key, item in value.items() if [key] not in read}
        return RawSample(row, parts, sample_type, unread)


def _field_names(kind: Any) -> list[str]:
    return [each.name for each in dataclasses.fields(kind) if not each.name.startswith("__")]


def _first_present(values: dict[str, Any], access: str) -> tuple[list[str], Any] | None:
    """Return where a field was found, and its value."""
    for option in split_field_access(access):  # One by one, as Energon stops at a first choice that is missing.
        with contextlib.suppress(FieldAccessError, LookupError, ValueError):
            return option, field_access(values, [option])
    return None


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
    if kind not in SAMPLE_TYPES:
        raise InputError(f"{path}: the sample type is {kind}; vlmkit reads {alternatives([*SAMPLE_TYPES, _CRUDE[0]])}")
    field_map, names = settings.get("field_map"), _field_names(SAMPLE_TYPES[kind][0])
    if not isinstance(field_map, dict):
        raise InputError(
            f"{path} has no field_map, and vlmkit runs no sample_loader code from a dataset; add one that names "
            f"{', '.join(names[:3])}, as in `image: jpg`"
        )
    if unknown := [name for name in field_map if name not in names]:
        raise InputError(f"{path}: {kind} has no field {unknown[0]}; use {alternatives(names)}")
    return kind, {name: str(access) for name, access in field_map.items()}
