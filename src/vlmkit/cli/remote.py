"""The login node's end of a command that came over SSH."""

import json
import os
import sys
import tempfile
from pathlib import Path

from vlmkit.base.errors import InputError
from vlmkit.cli.main import main
from vlmkit.launch.ssh import REQUEST_FORMAT


def serve() -> int:
    request = json.load(sys.stdin)
    folder = Path(request["folder"]).expanduser()
    if request["format"] != REQUEST_FORMAT:
        return InputError("vlmkit's version differs on the login node; install the same on both").show()
    if not folder.is_dir():
        return InputError(f"launcher.ssh_dir={folder} is not a folder on the login node; make or change it").show()
    os.chdir(folder)
    if request["recipe"] is None:
        return main(request["argv"])
    with tempfile.TemporaryDirectory() as temporary:
        recipe = Path(temporary) / "recipe.yaml"
        recipe.write_text(request["recipe"], encoding="utf-8")
        return main([*request["argv"], f"recipe={recipe}"])


if __name__ == "__main__":
    sys.exit(serve())
