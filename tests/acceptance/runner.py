"""Run cases in a process apart, which is replaced when one fails: after a bad kernel, all later CUDA calls fail too."""

import contextlib
import importlib
import logging
import multiprocessing
import os
import signal
import sys
import time
import traceback
import warnings
from typing import NamedTuple

_SECONDS_TO_END = 3


class Figure(NamedTuple):
    """What a case returns."""

    name: str
    value: float
    limit: float


class Row(NamedTuple):
    case: str
    backend: str
    measured: str
    seconds: str
    result: str


def run_cases(module, accelerator, backends, folder, only, seconds):
    """Return the machine's description and a row for each case. `module` has `describe` and `cases`."""
    deadline, machine, rows = time.monotonic() + seconds, "", []
    for backend in backends:
        worker = _Worker(module, accelerator, backend, folder)
        try:
            machine, titles = worker.ask(None, deadline)
        except _Failed as failure:
            titles = []
            rows.append(Row("Starting", backend, "", "", str(failure)))
        for title in (title for title in titles if only in title):
            began = time.monotonic()
            try:
                name, value, limit = worker.ask(title, deadline)
                measured, result = f"{name} {value:.3g}, limit {limit:.3g}", "pass" if value <= limit else "FAIL"
            except _Failed as failure:
                measured, result = "", str(failure)
            rows.append(Row(title, backend, measured, f"{time.monotonic() - began:.0f}", result))
            print(f"{title} ({backend}): {result}", file=sys.stderr, flush=True)
        worker.end()
    return machine, rows


def as_table(rows):
    """In Markdown."""
    lines = [[name.title() for name in Row._fields], *([cell.replace("|", "/") for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


class _Failed(Exception):
    pass


class _Worker:
    def __init__(self, *settings):
        self._settings, self._process = settings, None

    def ask(self, title, deadline):
        if time.monotonic() >= deadline:
            raise _Failed("NOT RUN: no time was left")
        if not self._process:
            context = multiprocessing.get_context("spawn")  # CUDA does not outlive a fork.
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, *self._settings))
            self._process.start()
            theirs.close()
        self._pipe.send(title)
        try:
            answer = self._pipe.recv() if self._pipe.poll(deadline - time.monotonic()) else "the time ran out"
        except (EOFError, ConnectionResetError):
            self._process.join()
            answer = f"its process ended with status {self._process.exitcode}"
        except KeyboardInterrupt:
            self.end()
            raise
        if isinstance(answer, str):
            self.end()
            raise _Failed(f"FAIL: {answer}")
        return answer

    def end(self):
        if self._process:
            self._pipe.close()
            self._process.join(_SECONDS_TO_END)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # With its data workers and commands.
            self._process.kill()
            self._process.join()
            self._process = None


def _serve(pipe, module, accelerator, backend, folder):
    os.setsid()
    os.dup2(2, 1)  # Only the table goes to the output.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    while True:
        try:
            title = pipe.recv()
        except EOFError:
            return
        try:
            if backend == "torch":  # Before Megatron is imported.
                sys.modules.setdefault("transformer_engine", None)
            source = importlib.import_module(module)
            os.chdir(folder)
            cases = source.cases(accelerator, backend)
            pipe.send(cases[title]() if title else (source.describe(accelerator), list(cases)))
        except Exception as error:
            traceback.print_exc()
            pipe.send(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}")
