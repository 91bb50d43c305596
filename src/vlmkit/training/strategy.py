"""A thin Lightning strategy: Megatron owns the process groups, the wrapping and the checkpoint's tensors."""

import json
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from megatron.core import parallel_state

from vlmkit.base.errors import RunError
from vlmkit.base.files import flush_to_disk, write_whole
from vlmkit.base.hardware import host_memory, resident_memory
from vlmkit.engine.ranks import from_all, patience
from vlmkit.engine.starting_weights import check_added_parameters
from vlmkit.parallel import groups
from vlmkit.parallel.cpu import return_freed_memory
from vlmkit.parallel.groups import is_first_copy
from vlmkit.planning.host import USABLE_HOST_SHARE
from vlmkit.runs.checkpoint_files import read_state
from vlmkit.training import callback_states
from vlmkit.training.module import VisionLanguageModule
from vlmkit.weights.checkpoint import SavedWeights, host_copy, load_tensors, save_checkpoint, weights_to_write
from vlmkit.weights.placement import Placed

log = logging.getLogger(__name__)


class _AlreadyConnected(LightningEnvironment):
    """The ranks have met before Lightning starts, so it has none to launch or to number."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return dist.get_world_size() if dist.is_initialized() else 1

    def global_rank(self) -> int:
        return dist.get_rank() if dist.is_initialized() else 0


class MegatronStrategy(DDPStrategy):
    def __init__(self, module: VisionLanguageModule, identity: dict[str, Any]) -> None:
        """`identity` goes into each checkpoint, for a resume to compare."""
        super().__init__(cluster_environment=_AlreadyConnected())
        self.module, self.job, self.identity = module, module.job, identity
        self._saving: Future[None] | None = None

    @property
    def root_device(self) -> torch.device:
        return groups.local_device(self.job.config.launcher.accelerator)

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        self.module.grid = grid = groups.join(self.job.layout, self.root_device, self.job.config.train.seed)
        if self.world_size > 1:
            for group in (None, grid.tower.tp, grid.tower.cp, grid.tower_copies):
                parallel_state.update_pg_timeout(patience(self.job), group)

    def setup(self, trainer: Trainer) -> None:
        # Lightning's SIGTERM handler starts a collective wherever the signal finds a rank, and has no switch.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            try:
                self._savers: Any = dist.new_group(backend="gloo", timeout=patience(self.job))
            except RuntimeError as error:
                raise RunError(
                    f"the ranks cannot reach each other over gloo, which saving uses ({error}); "
                    "name the network with launcher.env.GLOO_SOCKET_IFNAME=eth0"
                ) from error

    def teardown(self) -> None:
        """Lightning's would copy the model and the optimizer to the host."""

    def on_exception(self, exception: BaseException) -> None:
        if self._saving and self.world_size == 1:  # With other ranks, it may never end.
            self._saving.exception()

    def on_validation_start(self) -> None:
        if self.job.config.data.workers:  # They are about to be forked, which is not safe beside a thread that writes.
            self.finish_saving()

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
        """With `storage_options={"background": True}`, return once this rank has a copy of what it writes."""
        self.finish_saving()
        module = self.module
        state = module.data.state_dict() | {
            "updates": module.optimizer.updates,
            "identity": self.identity,
            "callbacks": json.loads(self.states_of_callbacks()),
        }
        moments = module.optimizer.state_tensors(of=lambda parameter: is_first_copy(parameter, module.grid))
        with module.engine.whole_parameters():
            tensors = [*weights_to_write(self._stored_parameters(), module.grid), *moments]
            if (storage_options or {}).get("background") and self._has_room_for(tensors):
                thread = ThreadPoolExecutor(1, "checkpoint")
                self._saving = thread.submit(self._write, Path(filepath), host_copy(tensors), state)
                thread.shutdown(wait=False)
            else:
                return_freed_memory()  # Memory may be short, and writing copies each tensor.
                self._write(Path(filepath), tensors, state)

    def states_of_callbacks(self) -> str:
        return callback_states.to_json(self.module.trainer.callbacks)  # type: ignore[attr-defined]

    def finish_saving(self, wait: bool = True) -> None:
        """Raise the error of a save in the background, if it had one."""
        if self._saving and (wait or self._saving.done()):
            saving, self._saving = self._saving, None
            saving.result()

    def _stored_parameters(self) -> list[Placed]:
        return [placed for placed in self.module.engine.parameters if placed.key not in self.job.borrowed]

    def _write(self, folder: Path, tensors: list[Placed], state: dict[str, Any]) -> None:
        began, run = time.monotonic(), self.job.run
        if self.is_global_zero:
            flush_to_disk(run.metrics)
        save_checkpoint(folder, tensors, state, self._savers)
        if self.is_global_zero:
            run.prune(self.job.config)
            pace = {"step_seconds": self.module.metrics["step_seconds"], "save_seconds": time.monotonic() - began}
            run.logs.mkdir(exist_ok=True)
            write_whole(run.pace, json.dumps(pace))
        dist.barrier(self._savers)  # So that no rank begins the next save while the first is pruning.

    def _has_room_for(self, tensors: list[Placed]) -> bool:
        needed = resident_memory() + sum(placed.local.nbytes for placed in tensors)
        if needed * (self.job.config.launcher.devices or 1) > USABLE_HOST_SHARE * host_memory():
            log.warning("there is no host memory for a copy of the checkpoint, so training waits while it is written")
            return False
        return True

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        module, folder, trainer = self.module, Path(checkpoint_path), self.module.trainer
        state, fitting = read_state(folder), trainer.state.fn == TrainerFn.FITTING
        built = set().union(*from_all({placed.key for placed in module.engine.parameters} - self.job.weights.keys()))
        check_added_parameters(self.job, folder, SavedWeights(folder), built)
        load_tensors(folder, self._stored_parameters() + (module.optimizer.state_tensors() if fitting else []))
        module.data.load_state_dict(state)
        callbacks = callback_states.restored(folder, state["callbacks"])
        restored = {"pytorch-lightning_version": lightning.__version__, "callbacks": callbacks}
        if not fitting:
            return restored
        module.optimizer.set_steps_taken(state["updates"])
        loops = {"fit_loop": _fit_loop_after(trainer, state["step"])}
        return restored | {"loops": loops, "optimizer_states": [], "lr_schedulers": []}


def _fit_loop_after(trainer: Trainer, step: int) -> dict[str, Any]:
    """Lightning's counters follow from the step, so a checkpoint does not depend on Lightning's own format."""
    loop = trainer.fit_loop.state_dict()
    for name in ("epoch_loop.batch_progress", "epoch_loop.manual_optimization.optim_step_progress"):
        loop[name]["total"] = dict.fromkeys(loop[name]["total"], step)
    return loop
