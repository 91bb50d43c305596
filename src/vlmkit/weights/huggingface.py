"""Published tensors to ours and back, and a folder of them, whose files are mapped and read only where needed."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from vlmkit.base.errors import InputError
from vlmkit.base.files import read_json
from vlmkit.weights.stored import StoredWeights
from vlmkit.weights.table import AllBut, GateUp, Interleaved, Plain, Qkv, StackedExperts, Weight

_FLOATS = ("F64", "F32", "F16", "BF16")
_NAMES_SHOWN = 4


def published_shapes(weight: Weight) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in to_published(weight, torch.empty(weight.shape, device="meta"))]


def from_published(weight: Weight, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    match weight.packing:
        case Plain():
            return tensors[0].reshape(weight.shape)
        case GateUp():
            return torch.cat(list(tensors))
        case Qkv(groups=groups):
            parts = tensors if len(tensors) > 1 else tensors[0].chunk(3)
            return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)
        case Interleaved(groups=groups, sections=sections):
            splits = (each.split([groups * rows for rows in own]) for each, own in zip(tensors, sections, strict=True))
            slices = [section.unflatten(0, (groups, -1)) for split in splits for section in split]
            return torch.cat(slices, dim=1).reshape(weight.shape)
        case StackedExperts(transposed=transposed):
            return tensors[0].mT if transposed else tensors[0]


def to_published(weight: Weight, tensor: torch.Tensor) -> list[torch.Tensor]:
    match weight.packing:
        case Plain(published_shape=shape):
            return [tensor.reshape(weight.shape if shape is None else shape)]
        case GateUp():
            return list(tensor.chunk(2))
        case Qkv(groups=groups, queries_per_group=queries):
            by_head = tensor.unflatten(0, (groups, queries + 2, -1))
            parts = [part.flatten(0, 2) for part in by_head.split([queries, 1, 1], dim=1) if part.numel()]
            return parts if len(weight.published) > 1 else [torch.cat(parts)]
        case Interleaved(groups=groups, sections=sections, published_row=row):
            by_group = tensor.reshape(groups, -1, *(row or weight.shape[1:])).split(list(map(sum, sections)), dim=1)
            splits = (each.split(list(own), dim=1) for each, own in zip(by_group, sections, strict=True))
            return [torch.cat([section.flatten(0, 1) for section in split]) for split in splits]
        case StackedExperts(transposed=transposed):
            return [tensor.mT if transposed else tensor]


class PublishedWeights(StoredWeights):
    """Checks every name and shape against the weight table when it is opened, before anything is allocated."""

    def __init__(self, folder: Path, table: Mapping[str, Weight], unused: Container[str] = frozenset()) -> None:
        """`unused` names tensors that the folder may also hold, such as those of its other parts."""
        self._folder, self._table, self._unused = folder, table, unused
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        for file in weight_files(folder, unused):
            self._read_header(file)
        self._single_experts = {key: names for key in table if (names := self._experts_one_by_one(table[key]))}
        self._transposed_experts = self._experts_are_transposed()
        self._check()

    def read(self, key: str) -> torch.Tensor:
        weight = self._table[key]
        if names := self._single_experts.get(key):
            return torch.cat([self._tensor(name, weight) for name in names]).view(weight.shape)
        return from_published(weight, [self._tensor(name, weight) for name in weight.published])

    def _read_header(self, file: Path) -> None:
        try:
            with safe_open(file, "pt") as tensors:
                for name in sorted(name for name in list(tensors.keys()) if name not in self._unused):
                    header = tensors.get_slice(name)
                    if header.get_dtype() not in _FLOATS:
                        raise InputError(f"{file}: {name} is {header.get_dtype()}; use weights that are not quantized")
                    if name in self._files:
                        raise InputError(f"{name} is in both {self._files[name]} and {file}; download the model again")
                    self._files[name], self._shapes[name] = file, tuple(header.get_shape())
        except (OSError, SafetensorError) as error:
            raise InputError(f"{file} cannot be read ({error}); download it again") from None

    def _tensor(self, name: str, weight: Weight) -> torch.Tensor:
        with safe_open(self._files[name], "pt") as tensors:
            tensor = tensors.get_tensor(name)
        return tensor.mT if self._is_transposed(weight) else tensor

    def _is_transposed(self, weight: Weight) -> bool:
        return self._transposed_experts and weight.is_transposed

    def _experts_one_by_one(self, weight: Weight) -> dict[str, tuple[int, ...]]:
        """Return each matrix's name and shape, if the folder has this stack as transformers saves a new model's."""
        if not isinstance(weight.packing, StackedExperts):
            return {}
        (module, _, stack), (count, outputs, inputs) = weight.published[0].rpartition("."), weight.shape
        halves = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        names = [f"{module}.{expert}.{half}.weight" for expert in range(count) for half in halves]
        return dict.fromkeys(names, (outputs // len(halves), inputs)) if names[0] in self._files else {}

    def _expected(self, weight: Weight) -> dict[str, tuple[int, ...]]:
        shapes = [weight.shape] if self._is_transposed(weight) else published_shapes(weight)
        return self._single_experts.get(weight.key) or dict(zip(weight.published, shapes, strict=True))

    def _experts_are_transposed(self) -> bool:
        """One of a layer's two expert matrices may be square, but never both, so all are judged together."""
        experts = [weight for weight in self._table.values() if weight.is_transposed]
        return all(self._shapes.get(weight.published[0]) == weight.shape for weight in experts)

    def _check(self) -> None:
        needed = {name: shape for weight in self._table.values() for name, shape in self._expected(weight).items()}
        aliases = {alias: weight for weight in self._table.values() for alias in weight.aliases if alias in self._files}
        faults = [
            f"{label} {', '.join(sorted(names)[:_NAMES_SHOWN])} ({len(names)} in all)"
            for label, names in (
                ("lacks", needed.keys() - self._files.keys()),
                ("holds tensors that the model has no place for:", self._files.keys() - needed - aliases.keys()),
            )
            if names
        ]
        if faults:
            raise InputError(f"{self._folder} {'; and '.join(faults)}. Check that config.json belongs to these weights")
        for name, shape in needed.items():
            if self._shapes[name] != shape:
                raise InputError(
                    f"{self._files[name]}: {name} is {list(self._shapes[name])} where the config makes it "
                    f"{list(shape)}. Check that config.json belongs to these weights"
                )
        for alias, weight in aliases.items():
            if not torch.equal(self._tensor(alias, weight), self._tensor(weight.published[0], weight)):
                raise InputError(
                    f"{self._folder}: the config ties {alias} to {weight.name}, but they differ; "
                    "set model.overrides.tie_word_embeddings=false"
                )


def weight_files(folder: Path, unused: Container[str] = frozenset()) -> list[Path]:
    """Leaves out the files that hold only `unused` tensors."""
    index = folder / "model.safetensors.index.json"
    if index.is_file():
        files = read_json(index).get("weight_map", {})
        if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
            raise InputError(f"{index}: weight_map must name a file for each tensor; download it again")
        return sorted({folder / file for name, file in files.items() if name not in unused})
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    raise InputError(
        f"{folder} has no model.safetensors or index of them; vlmkit loads no pickles, so convert .bin files"
    )


def tensors_named(folder: Path, names: Container[str]) -> dict[str, torch.Tensor]:
    """Return those of these names that the folder has, as they are: views of the mapped files."""
    found: dict[str, torch.Tensor] = {}
    for file in weight_files(folder, AllBut(names)):
        try:
            with safe_open(file, "pt") as tensors:
                found |= {name: tensors.get_tensor(name) for name in list(tensors.keys()) if name in names}
        except (OSError, SafetensorError) as error:
            raise InputError(f"{file} cannot be read ({error}); download it again") from None
    return found
