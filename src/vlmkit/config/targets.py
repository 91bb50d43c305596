"""Find what a config names: a logger, a callback or an objective by its `_target_`, or a scorer."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hydra.utils import get_class, get_method

from vlmkit.base.errors import InputError, one_line


def named_class[T](key: str, entry: dict[str, Any], base: type[T], example: str) -> tuple[type[T], dict[str, Any]]:
    """Return the class and its arguments. Unlike Hydra's `instantiate`, this leads to no call but that of a `base`."""
    arguments, noun = dict(entry), base.__name__.lower()
    target = arguments.pop("_target_")
    if nested := [name for name, value in arguments.items() if isinstance(value, dict) and "_target_" in value]:
        raise InputError(f"{key}.{nested[0]} is a _target_ too, and only the {noun} is built; give it a plain value")
    kind = _imported(key, target, "class", get_class)
    if not issubclass(kind, base):
        raise InputError(f"{key}: {target} is not a subclass of {base.__name__}; name one, such as {example}")
    return kind, arguments


def named_function(key: str, target: str) -> Callable[..., Any]:
    return _imported(key, target, "function", get_method)


def _imported(key: str, target: str, noun: str, find: Callable[[str], Any]) -> Any:
    sys.path.append(here := str(Path.cwd()))  # For a module that is not installed.
    try:
        return find(target)
    except (ImportError, ValueError) as error:
        reason = one_line(error.__cause__ or error)
        raise InputError(f"{key}: {target} is no {noun} that can be imported ({reason}); check or install it") from None
    finally:
        del sys.path[-1 - sys.path[::-1].index(here)]


@contextlib.contextmanager
def starting(key: str, way_out: str) -> Iterator[None]:
    """Blame the config's key for whatever the class raises."""
    try:
        yield
    except ImportError as error:
        raise InputError(f"{key} needs a package ({one_line(error)}); install it, or {way_out}") from None
    except Exception as error:
        reason = f"{type(error).__name__}: {one_line(error)}"
        raise InputError(f"{key} cannot be started ({reason}); mend that, or {way_out}") from None
