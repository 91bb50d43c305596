"""A thin Lightning strategy: Megatron owns the process groups, the wrapping and the checkpoint's tensors."""

import signal
import threading
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn

from vlmkit.parallel import groups
from vlmkit.parallel.replicas import is_first_copy
from vlmkit.planning.job import Job
from vlmkit.weights.checkpoint import load_tensors, read_state, save_checkpoint, weights_to_write


class _AlreadyLaunched(LightningEnvironment):
    @property
    def creates_processes_externally(self) -> bool:
        return True


class MegatronStrategy(DDPStrategy):
    grid: groups.Grid

    def __init__(self, job: Job, identity: dict[str, Any]) -> None:
        """`identity` goes into each checkpoint, for a resume to compare."""
        super().__init__(cluster_environment=_AlreadyLaunched())
        self.job, self.identity = job, identity

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        self.grid = groups.join(self.job.layout, self.root_device, self.job.config.train.seed)

    def setup(self, trainer: Trainer) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)

    def on_train_start(self) -> None:
        # Lightning's handler waits for the step to end, which it never does once another rank has died.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def teardown(self) -> None:
        """Lightning's would copy the model and the optimizer to the host."""
        groups.leave()

    def on_exception(self, exception: BaseException) -> None:
        if self.job.layout.world == 1:  # With other ranks this could wait for ever; the process ends instead.
            groups.leave()

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}  # The tensors go straight from the engine to the disk, and back.

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
        return {}

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None: ...

    def load_optimizer_state_dict(self, checkpoint: Any) -> None: ...

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        module: Any = self.lightning_module
        state = module.data.state_dict() | {"identity": self.identity, "callbacks": checkpoint["callbacks"]}
        moments = module.optimizer.state_tensors(of=lambda parameter: is_first_copy(parameter, self.grid))
        with module.engine.whole_parameters():
            save_checkpoint(Path(filepath), [*weights_to_write(module.engine.parameters, self.grid), *moments], state)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        module: Any = self.lightning_module
        folder, trainer = Path(checkpoint_path), module.trainer
        state, fitting = read_state(folder), trainer.state.fn == TrainerFn.FITTING
        load_tensors(folder, module.engine.parameters + (module.optimizer.state_tensors() if fitting else []))
        restored = {"pytorch-lightning_version": lightning.__version__, "callbacks": state["callbacks"]}
        if not fitting:
            return restored
        module.optimizer.set_steps_taken(state["step"])
        module.data.load_state_dict(state)
        loops = {"fit_loop": _fit_loop_after(trainer, state["step"])}
        return restored | {"loops": loops, "optimizer_states": [], "lr_schedulers": []}


def _fit_loop_after(trainer: Trainer, step: int) -> dict[str, Any]:
    """Lightning's counters follow from the step, so a checkpoint does not depend on Lightning's own format."""
    loop = trainer.fit_loop.state_dict()
    for name in ("epoch_loop.batch_progress", "epoch_loop.manual_optimization.optim_step_progress"):
        loop[name]["total"] = dict.fromkeys(loop[name]["total"], step)
    return loop
