"""What the driver asks of a trainer, and what it gets back. A peer's environment has none of vlmkit's packages."""

import os
import resource
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NoReturn

LEARNING_RATE, BETAS, WEIGHT_DECAY, CLIP = 1e-5, (0.9, 0.95), 0.1, 1.0
GROUP, ANSWER_TOKENS = 8, 16  # Of the answers that a model writes itself. A random one never ends them sooner.
LORA_RANK, LORA_ALPHA = 16, 32


@dataclass(frozen=True)
class Trial:
    model: str
    data: str
    out: str
    mode: str  # "full", "frozen tower", "LoRA" or "QLoRA"
    frozen: list[str]  # transformers' names of the parameters that do not train, without LoRA.
    targets: dict[str, str]  # The modules that take adapters: transformers' name by the published one.
    on_gpu: bool
    seq_length: int
    steps: int  # At most
    per_step: int  # Samples
    epochs: int = 1  # The steps in a row that have the same samples. Only with several does vlmkit cache features.
    objective: str = "sft"
    teacher: str | None = None
    batch: int = 1  # Samples in one forward pass.
    attention: str = "sdpa"
    compile: str = "nothing"  # Or "layers", or "model".

    @property
    def workers(self) -> int:
        return 4 * self.on_gpu


@dataclass(frozen=True)
class Step:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    loss: float
    trainable: int
    tokens: int = 0  # These two are vlmkit's to count.
    flops: float = 0.0


class Turns:
    """The trainer's side. A turn runs from the end of one step to the end of the next, so it has the data loading."""

    def __init__(self, driver: Connection) -> None:
        self._driver = driver

    def ready(self) -> None:
        self._report(None)

    def step_ended(self, loss: float, trainable: int, tokens: int = 0, flops: float = 0.0) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        seconds, cpu_seconds = time.perf_counter() - self._began, time.process_time() - self._cpu_began
        self._report(Step(seconds, cpu_seconds, peak, loss, trainable, tokens, flops))

    def _report(self, step: Step | None) -> None:
        self._driver.send(step)
        self._driver.recv()
        self._began, self._cpu_began = time.perf_counter(), time.process_time()


def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [float(sum(ids) % 7) for ids in completion_ids]


def serve(train: Callable[[Trial, Turns], None]) -> None:
    """Stdin is a socket, which brings a connection for each trial. On CPU each gets a fork, which spares imports."""
    requests = socket.socket(fileno=sys.stdin.fileno())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that they leave no zombies.
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with Connection(descriptors[0]) as driver:
            trial = driver.recv()
            if trial.on_gpu or not os.fork():
                _run(train, trial, driver)


def _run(train: Callable[[Trial, Turns], None], trial: Trial, driver: Connection) -> NoReturn:
    """In a process group of its own, which the driver stops, continues and ends with all its workers."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)
    try:
        driver.send(os.getpid())
        train(trial, Turns(driver))
        driver.send("ended early")
    except Exception as error:
        traceback.print_exc()
        driver.send(f"{type(error).__name__}: {' '.join(str(error).split())[:100]}")
    finally:
        os._exit(0)
