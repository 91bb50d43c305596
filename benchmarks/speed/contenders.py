"""The processes that train: vlmkit and its peers."""

import json
import os
import shutil
import subprocess
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks.speed.trial import Result, Trial

_ROOT = Path(__file__).parents[2]


class Contender:
    def __init__(self, name: str, module: str, python: str, log: Path) -> None:
        self.name, self._module, self._python, self._log = name, module, python, log
        self._process: subprocess.Popen[str] | None = None

    def run(self, trial: Trial) -> Result:
        out = Path(trial.out)
        out.mkdir()
        process = self._process or self._start()
        print(json.dumps(asdict(trial)), file=process.stdin, flush=True)
        if not self._replies.readline():  # On a GPU, each trial ends its process.
            self.stop()
        written = out / "result.json"
        result = Result(**json.loads(written.read_text())) if written.exists() else Result(error="was killed")
        shutil.rmtree(out)
        return result

    def _start(self) -> "subprocess.Popen[str]":
        reading, writing = os.pipe()
        command = [self._python, "-m", f"benchmarks.speed.{self._module}", str(time.time()), str(writing)]
        # With more than one GPU in sight, the Trainer would spread a batch over them.
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        env = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": first_gpu}
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                command,
                cwd=_ROOT,
                env=env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[writing],
                text=True,
            )
        os.close(writing)
        self._replies = os.fdopen(reading)
        if not self._replies.readline():
            raise SystemExit(f"{self.name} does not start; see {self._log}")
        return self._process

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.communicate()
            self._replies.close()
