"""What the driver asks of a contender, and what it gets back. A peer's environment has none of vlmkit's packages."""

import json
import os
import resource
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NoReturn

LEARNING_RATE, BETAS, WEIGHT_DECAY, CLIP = 1e-5, (0.9, 0.95), 0.1, 1.0
LORA_RANK, LORA_ALPHA = 16, 32
WARM_UP_STEPS = 2  # The second finds that Adam's state has taken the first's memory, and faults in more.


@dataclass(frozen=True)
class Trial:
    model: str
    data: str
    out: str
    mode: str  # "full", "frozen tower" or "LoRA"
    frozen: list[str]  # transformers' names of the parameters that do not train, without LoRA.
    targets: dict[str, str]  # The modules that take adapters: transformers' name by the published one.
    on_gpu: bool
    seq_length: int
    steps: int
    per_step: int  # Samples
    batch: int = 1  # Samples in one forward pass.
    attention: str = "sdpa"

    @property
    def workers(self) -> int:
        return 4 * self.on_gpu


@dataclass
class Result:
    trainable: int = 0
    first_loss: float = 0.0
    step_ends: list[float] = field(default_factory=list)  # Seconds from the interpreter's start.
    tokens: list[int] = field(default_factory=list)  # Of each step. These two are vlmkit's to count.
    flops: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    error: str | None = None


class Recorder:
    def __init__(self, trial: Trial, import_seconds: float) -> None:
        self.trial, self.result, self._start = trial, Result(), time.perf_counter() - import_seconds

    def step_ended(self, loss: float) -> None:
        """Ends the process after the last step, as saving is no part of the measurement."""
        self.result.first_loss = self.result.first_loss or loss
        self.result.step_ends.append(time.perf_counter() - self._start)
        if len(self.result.step_ends) == self.trial.steps:
            self.finish()

    def finish(self, error: str | None = None) -> NoReturn:
        import torch

        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        self.result.error = error
        self.result.peak_bytes = torch.cuda.max_memory_allocated() if self.trial.on_gpu else resident
        (Path(self.trial.out) / "result.json").write_text(json.dumps(asdict(self.result)))
        os._exit(0)


def serve(train: Callable[[Trial, Recorder], None]) -> None:
    """Take one trial from each line of stdin. On CPU each gets a fork, so that imports are paid for once."""
    import_seconds = time.time() - float(sys.argv[1])
    with os.fdopen(int(sys.argv[2]), "w", buffering=1) as replies:
        print("ready", file=replies)
        for line in sys.stdin:
            trial = Trial(**json.loads(line))
            if trial.on_gpu or not (child := os.fork()):
                recorder = Recorder(trial, import_seconds)
                try:
                    train(trial, recorder)
                    recorder.finish("ended early")
                except Exception as error:
                    traceback.print_exc()
                    recorder.finish(f"{type(error).__name__}: {str(error)[:100]}")
            os.waitpid(child, 0)
            print("done", file=replies)
