"""What the peers share, as both train with transformers' Trainer."""

from typing import Any

import torch
from transformers import TrainerCallback

from benchmarks.speed import trial as settings
from benchmarks.speed.trial import Trial, Turns


def training_arguments(trial: Trial) -> dict[str, Any]:
    return {
        "output_dir": trial.out,
        "max_steps": trial.steps,
        "per_device_train_batch_size": trial.batch,
        "gradient_accumulation_steps": trial.per_step // trial.batch,
        "optim": "adamw_torch_fused",
        "learning_rate": settings.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "adam_beta1": settings.BETAS[0],
        "adam_beta2": settings.BETAS[1],
        "weight_decay": settings.WEIGHT_DECAY,
        "max_grad_norm": settings.CLIP,
        "bf16": trial.on_gpu,
        "use_cpu": not trial.on_gpu,
        "gradient_checkpointing": False,
        "torch_compile": trial.compile == "model",
        "dataloader_num_workers": trial.workers,
        "dataloader_pin_memory": trial.on_gpu,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


class Clock(TrainerCallback):
    def __init__(self, trial: Trial, turns: Turns) -> None:
        self._trial, self._turns = trial, turns

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        self._trainable = sum(each.numel() for each in model.parameters() if each.requires_grad)
        torch._dynamo.config.recompile_limit = 64  # All kinds of layer share one wrapper, and would use up the 8.
        if self._trial.compile == "layers":
            for layer in (
                each for stack in model.modules() if isinstance(stack, torch.nn.ModuleList) for each in stack
            ):
                layer.compile(dynamic=True)
        self._turns.ready()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        self._turns.step_ended(float(logs["loss"]), self._trainable)
