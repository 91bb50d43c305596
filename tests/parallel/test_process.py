"""A library call leaves its process as it found it."""

import gc
import logging
import math
import os
import random
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from megatron.core.optimizer import optimizer as megatron_optimizer

import vlmkit
from tests.support.commands import make_job
from tests.support.measuring import CPU, fine_tune, measured
from tests.support.ranks import run_alone
from tests.support.runs import short_run, write_samples
from vlmkit.engine import backend_choice
from vlmkit.parallel.groups import alone

EXTENSION = "megatron.core.extensions.transformer_engine"
HIDDEN = ("transformer_engine", "transformer_engine.pytorch", "apex")


def process_state():
    megatron = [vars(module) for name, module in sys.modules.copy().items() if name.startswith("megatron.core")]
    return {
        "collects": gc.isenabled(),
        "hidden modules": {name for name, module in sys.modules.copy().items() if module is None},
        "variables": dict(os.environ),
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "tensor methods": {name: value for name, value in vars(torch.Tensor).items() if callable(value)},
        "Megatron's torch": {names["torch"] for names in megatron if "torch" in names},
        "torch's settings": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "random numbers": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "warnings": list(warnings.filters),
        "scheduler": os.sched_getscheduler(0),
        "streams": (sys.stdin, sys.stdout, sys.stderr, os.fstat(1).st_ino, os.fstat(2).st_ino),
        "threads that hold the process": [each for each in threading.enumerate() if not each.daemon],
        "in a group": dist.is_initialized(),
    }


def traces_of(call):
    """Return the names of what the call changed, and its result."""
    before, result = process_state(), call()
    return [name for name, value in process_state().items() if value != before[name]], result


@pytest.fixture
def words(tmp_path):
    return short_run(write_samples(tmp_path / "data", 4), "run", "train.steps=1", "launcher.env.FOR_THE_RUN=1")


def test_training_loading_and_generating_leave_no_trace(words):
    class Look(Callback):
        def on_train_start(self, trainer, module):
            assert os.environ["FOR_THE_RUN"] == "1" and gc.isenabled() and megatron_optimizer.torch is not torch

    def script():
        frozen = gc.get_freeze_count()
        assert traces_of(lambda: vlmkit.train(vlmkit.compose(*words), callbacks=[Look()])) == ([], {"step": 1})
        assert gc.get_freeze_count() < frozen + 1000  # Python 3.12 moves a few there itself.
        traces, model = traces_of(lambda: vlmkit.load_model("run"))
        assert traces == []
        traces, (answer,) = traces_of(lambda: model.generate([{"prompt": "Hi"}], max_new_tokens=2))
        assert traces == [] and answer.tokens

    run_alone(script)


@pytest.mark.parametrize("collects", [True, False])
def test_a_failed_choice_of_backend_leaves_no_trace(words, collects):
    def fail():
        with pytest.raises(vlmkit.InputError, match="no backend"):
            vlmkit.train(vlmkit.compose(*words))

    def script():
        if not collects:
            gc.disable()
        with mock.patch.object(backend_choice, "choose_backend", side_effect=vlmkit.InputError("no backend")):
            return traces_of(fail)[0]

    assert run_alone(script) == []


def test_megatron_is_adapted_to_the_cpu_only_within_a_layout():
    layout = make_job("recipe=demo").layout

    def current_device():
        with alone(layout, CPU):
            return megatron_optimizer.torch.cuda.current_device()

    assert run_alone(lambda: [traces_of(current_device) for _ in range(2)]) == [([], CPU)] * 2


@pytest.mark.parametrize(("in_script", "gpus", "hidden"), [(True, 1, False), (True, 0, True), (False, 1, True)])
def test_a_script_on_cpu_keeps_transformer_engine_for_a_later_run_on_a_gpu(in_script, gpus, hidden, monkeypatch):
    job = make_job("recipe=demo", "model.backend=auto")
    (package := Path("transformer_engine")).mkdir()
    (package / "pytorch.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(backend_choice, "visible_gpus", lambda: ["H100"] * gpus)

    def choose():
        for name in (*HIDDEN, EXTENSION):  # As before Megatron is loaded.
            sys.modules.pop(name, None)
        settled, reason = backend_choice.choose_backend(job, in_script)
        return settled.config.model.backend, reason, sys.modules["transformer_engine"] is None

    assert run_alone(choose) == ("torch", "the run is on CPU", hidden)


def test_it_is_said_when_megatron_was_loaded_without_transformer_engine(monkeypatch):
    Path("transformer_engine").mkdir()
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys.modules[EXTENSION], "HAVE_TE", False)
    assert "an earlier call in this process" in run_alone(backend_choice.transformer_engine_fault)


@pytest.mark.te
@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_vl_moe"])
def test_the_cpu_trains_where_megatron_has_transformer_engine(kind, checkpoint, chats):
    assert sys.modules[EXTENSION].HAVE_TE
    losses = measured(*fine_tune(checkpoint(kind), chats)).losses
    assert len(losses) == 3 and all(0 < loss < math.inf for loss in losses)


@pytest.mark.exhaustive
def test_in_a_new_process_sizing_loads_no_megatron_and_loading_hides_nothing(checkpoint, chats):
    script = """if True:
        import os, sys, vlmkit
        variables, model, data = dict(os.environ), *sys.argv[1:]
        vlmkit.compose(f"model.pretrained={model}", f"data.train={data}", "launcher.env.FOR_THE_RUN=1")
        assert "vlmkit.data.index" in sys.modules and "megatron.core" not in sys.modules
        assert vlmkit.load_model(model).generate([{"prompt": "Hi"}], max_new_tokens=1)
        assert sys.modules.get("transformer_engine", "absent") is not None and dict(os.environ) == variables
    """
    subprocess.run([sys.executable, "-c", script, checkpoint("qwen3_vl"), chats], check=True)
