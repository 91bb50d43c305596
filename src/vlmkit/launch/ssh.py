"""Run a command on a login node. There, `python -m vlmkit.cli.remote` takes the request from its input.

It is checked and submitted where its paths mean something. The user's own `ssh` carries it, since NeMo-Run's tunnel
accepts any host key.
"""

import json
import shlex
import subprocess
from collections.abc import Sequence
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.config.compose import compose
from vlmkit.config.files import as_literal, to_yaml
from vlmkit.config.overrides import POINT, parse_overrides, split_word
from vlmkit.config.schema import LauncherConfig

REQUEST_FORMAT = 1
_SSH_FAILED, _NOT_FOUND = 255, 127


def remote_launcher(words: Sequence[str]) -> LauncherConfig | None:
    launcher = compose(words).config.launcher
    return launcher if launcher.ssh_host else None


def forward_job(launcher: LauncherConfig, command: Sequence[str], words: Sequence[str]) -> int:
    """Recipes, presets and interpolations are read here, and typed keys stay typed."""
    written, values, typed = parse_overrides(words).keys, compose(words).typed, []
    for word in words:
        key = split_word(word)[0]
        if key == POINT or (key in written and ("${" not in word or written[key] == as_literal(values[key]))):
            typed.append(word)
        elif isinstance(values.get(key), str | int | float):
            typed.append(f"{key}={values[key]}")
    config = compose([word for word in words if split_word(word)[0] != "scale"]).config
    typed = [word for word in typed if not word.startswith("~")]
    return forward(launcher, [*command, *typed, "launcher.ssh_host=null"], to_yaml(config))


def forward(launcher: LauncherConfig, argv: Sequence[str], recipe: str | None = None) -> int:
    request: dict[str, Any] = {"format": REQUEST_FORMAT, "folder": launcher.ssh_dir, "argv": argv, "recipe": recipe}
    python = launcher.ssh_python
    remote = f"~/{shlex.quote(python[2:])}" if python.startswith("~/") else shlex.quote(python)
    command = ["ssh", *launcher.ssh_options, "--", str(launcher.ssh_host), f"{remote} -m vlmkit.cli.remote"]
    try:
        status = subprocess.run(command, input=json.dumps(request), text=True).returncode
    except FileNotFoundError:
        raise InputError("launcher.ssh_host needs the ssh command; install OpenSSH's client") from None
    if status == _SSH_FAILED:
        raise InputError(f"ssh did not reach launcher.ssh_host={launcher.ssh_host}; check it and launcher.ssh_options")
    if status == _NOT_FOUND:
        raise InputError(f"{launcher.ssh_host} has no {python}; set launcher.ssh_python to a Python that has vlmkit")
    return status
