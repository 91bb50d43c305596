"""Hydra's search path and defaults list, which say what files make up a config, and in what order.

A file that is named by its path goes into Hydra as an option whose name is that path, percent-encoded.
"""

import dataclasses
import glob
import io
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote, unquote

import yaml
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.default_element import ConfigDefault, GroupDefault, InputDefault
from hydra.core.override_parser.types import Override, OverrideType, ValueType
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vlmkit.base.errors import InputError, one_line, suggestion
from vlmkit.config import files
from vlmkit.config.keys import SECTIONS, Tree, nested

PRESET_GROUPS = ("model", "parallel", "freeze", "peft", "data", "launcher", "objective")
# What picking a preset puts back to the default, where that is not its whole group.
_RESET_BY_PRESET = {
    "data": ("train", "blend", "val", "val_fraction", "subset", "split", "val_split", "media_root"),
    "model": (
        *("pretrained", "language_from", "vision_from", "projector_from", "architecture", "processor"),
        *("revision", "revision_name", "commits"),
    ),
}
_ROOT, RESET = "_command_", "_reset_"  # Configs that have no file.
_SUFFIXES = (".yaml", ".yml")


class _Folder(FileConfigSource):
    """A folder of groups, or with `group` one of that group's files."""

    def __init__(self, folder: Path, group: str = "") -> None:
        super().__init__("vlmkit", f"file://{folder}")
        self._group = group

    def _files(self, group: str) -> dict[str, Path]:
        if not Path(group).is_relative_to(self._group):
            return {}
        folder = Path(self.path, Path(group).relative_to(self._group))
        return {Path(name).stem: folder / name for name in glob.glob("*.yaml", root_dir=folder)}  # noqa: PTH207

    def file(self, config_path: str) -> Path | None:
        group, name = posixpath.split(config_path)
        if name.startswith("%2F"):
            return Path(unquote(name, errors="surrogateescape"))
        return self._files(group).get(name.removesuffix(".yaml"))

    def is_config(self, config_path: str) -> bool:
        return self.file(config_path) is not None

    def is_group(self, config_path: str) -> bool:
        return bool(self._files(config_path))

    def list(self, config_path: str, results_filter: Any) -> list[str]:
        return sorted(self._files(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        path, group = cast(Path, self.file(config_path)), posixpath.dirname(config_path).partition("/")[0]
        try:
            text = files.read_text(path)
            content = OmegaConf.load(io.StringIO(text))
        except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
            raise InputError(f"it cannot be read as YAML: {one_line(error)}") from None
        if not isinstance(content, DictConfig):
            raise InputError("it must hold keys and values; `vlmkit recipes demo` prints an example")
        if content.get("defaults") is None:
            content.pop("defaults", None)
        # Recipes and presets have one place in the config, whichever file names them.
        package = (group or "_global_") if group in ("", *PRESET_GROUPS) else None
        if header := re.match(r"\s*#\s*@package\s+(?!_group_)(\S+)", text):
            package = header[1]
        return ConfigResult(self.provider, str(path), content, {"package": package})


class SearchPath(ConfigRepository):
    """What is shipped, then `folders`, then the recipe's own folder, then the current one's."""

    def __init__(self, recipe: str | None = None, folders: Sequence[Path] = ()) -> None:
        self.sources = [*_project(files.SHIPPED), *map(_Folder, folders), *_project(Path())]
        self._loaded: dict[str, ConfigResult | None] = {}
        self._dropped: set[str] = set()  # By `override GROUP: null`.
        self._typed: Mapping[str, str] = {}
        self._recipe = None if recipe is None else self._option("recipe", recipe, Path())
        self.recipe = self._file(self._recipe) if self._recipe else None
        self._reading = self.recipe  # The file that Hydra's next error would be about.
        if self.recipe and not self.recipe.is_relative_to(files.SHIPPED / "recipes"):
            self.sources.insert(-len(_project(Path())), _Folder(self.recipe.parent))

    def contents(
        self, presets: Mapping[str, str], dropped: Mapping[str, str | None], groups: Sequence[Override]
    ) -> Iterator[tuple[str, Tree]]:
        """Yield each file of the defaults list with its keys, in their package. Typed `presets` come last."""
        self._typed = presets
        picks = [
            Override(OverrideType.ADD, group, ValueType.ELEMENT, [RESET, self._option(group, name, Path())])
            for group, name in presets.items()
        ]
        try:
            found = create_defaults_list(self, _ROOT, [*groups, *picks], prepend_hydra=False, skip_missing=False)
        except RecursionError:
            raise InputError(f"{self._reading} includes itself through defaults:; remove that entry") from None
        except InputError as error:
            raise InputError(f"{self._reading}: {error}") from None
        except (ValueError, AssertionError):
            raise InputError(f"{self._reading}: defaults: must be a list of NAME and GROUP: NAME entries") from None
        except HydraException as error:
            said, is_absent, _ = unquote(str(error)).replace(f"In '{_ROOT}': ", "").partition("Config search path")
            advice = ". Check the name, or add its folder with --config-dir" if is_absent else ""
            raise InputError(f"{self.recipe or 'the command'}: {' '.join(said.split())}{advice}") from None
        paths = [str(entry.config_path) for entry in found.defaults]
        for group, name in dropped.items():
            if not any(path == f"{group}/{name or RESET}" for path in paths):
                raise InputError(f"the recipe picks no {group}={name or 'NAME'} to take out; leave ~{group} out")
        left_out = {*dropped, *self._dropped} - {*presets}
        for path, entry in zip(paths, found.defaults, strict=True):
            if posixpath.dirname(path).partition("/")[0] not in left_out:
                loaded = cast(ConfigResult, self.load_config(path))
                content = cast(Tree, OmegaConf.to_container(loaded.config))
                yield loaded.path, nested(entry.package, content) if entry.package else content

    def config_exists(self, config_path: str) -> bool:
        return config_path == _ROOT or super().config_exists(config_path)

    def load_config(self, config_path: str) -> ConfigResult | None:
        self._reading = self._file(config_path) or self._reading
        if config_path not in self._loaded:
            self._loaded[config_path] = self._load(config_path)
        return self._loaded[config_path]

    def _load(self, config_path: str) -> ConfigResult | None:
        group, name = posixpath.split(config_path)
        if name == _ROOT:
            defaults: list[InputDefault] = [ConfigDefault(path=path) for path in (self._recipe, "_self_") if path]
            return ConfigResult("vlmkit", name, OmegaConf.create(), {"package": None}, defaults)
        if name == RESET:
            return ConfigResult("vlmkit", name, OmegaConf.create(_reset(group)), {"package": group}, [])
        if loaded := super().load_config(config_path):
            own, folder = group.partition("/")[0] or "recipe", Path(loaded.path).parent
            entries = [new for entry in loaded.defaults_list or () for new in self._respelled(entry, own, folder)]
            loaded.defaults_list = sorted(entries, key=lambda entry: entry.is_override())  # Hydra wants those last.
        return loaded

    def _respelled(self, entry: InputDefault, own: str, folder: Path) -> list[InputDefault]:
        """A recipe or a preset applies where it stands, with or without `override`, and may be named by its path.

        Hydra allows one choice for each group, so such an entry becomes a plain include. Others stay as they are.
        """
        groups = ("recipe", *PRESET_GROUPS)
        if isinstance(entry, GroupDefault):
            group, name = str(entry.group).lstrip("/"), entry.value
        else:
            written = str(cast(ConfigDefault, entry).path)
            if (entry.package or "").endswith(_SUFFIXES):  # The @ was part of a path.
                written, entry.package = f"{written}@{entry.package}", None
            group, _, name = written.lstrip("/").partition("/")
            if not (name and group in groups):
                group, name = own, written
        if group not in groups or entry.is_self() or entry.package is not None:
            return [entry]
        if name is None and entry.is_override():
            self._dropped.add(group)
        if name is None or (name == "???" and group in self._typed):
            return []
        prefix = "/" if group == "recipe" else f"/{group}/"
        reset: list[InputDefault] = [] if group in (own, "recipe") else [ConfigDefault(path=prefix + RESET)]
        if isinstance(name, list) or name == "???" or "${" in name:
            return [*reset, GroupDefault(group=f"/{group}", value=name, optional=entry.is_optional())]
        try:
            return [*reset, ConfigDefault(path=posixpath.join(prefix, self._option(group, name, folder)))]
        except InputError:
            if entry.is_optional():
                return []
            raise

    def _option(self, group: str, name: str, folder: Path) -> str:
        """Return Hydra's name for what `group=name` means in a file of this folder."""
        prefix, is_path = "" if group == "recipe" else group, name.endswith(_SUFFIXES) or name.startswith((".", "~"))
        if is_path or "/" in name:
            nearby = [files.typed_path(group, name if name.startswith("~") else str(folder / name))]
        else:
            nearby = [folder / f"{name}.yaml", folder / files.folder_of(group) / f"{name}.yaml"]
        for path in nearby:
            if os.path.isfile(path) and name not in files.shipped(group):  # noqa: PTH113 - for too long a name too.
                return quote(str(path.absolute()), safe="", errors="surrogateescape")
        if not is_path and self._file(posixpath.join(prefix, name).lstrip("/")):
            return name
        if is_path or "/" in name:
            raise InputError(f"{group}={name}: there is no file {nearby[0]}; check the path")
        hint = f" To read a file of chats, use data.train={name}" if group == "data" and "." in name else ""
        raise InputError(f"{group}={name} is not known; {suggestion(name, self.get_group_options(prefix))}{hint}")

    def _file(self, config_path: str) -> Path | None:
        return next(filter(None, (cast(_Folder, source).file(config_path) for source in self.sources)), None)


def _project(root: Path) -> list[_Folder]:
    return [_Folder(root / "recipes"), _Folder(root / "conf"), _Folder(root / "launchers", "launcher")]


def _reset(group: str) -> Tree:
    if group not in SECTIONS:  # A free-form mapping, which `compose` empties.
        return {}
    defaults = dataclasses.asdict(SECTIONS[group]())
    if group == "data":
        defaults["blend"] = None  # An empty mapping would be merged into the old one.
    return {key: defaults[key] for key in _RESET_BY_PRESET.get(group, defaults)}
