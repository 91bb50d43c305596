"""vlmkit, through its public API."""

import os
from typing import Any

from lightning.pytorch import Callback

import vlmkit
import vlmkit.training.run
from benchmarks.speed import trial as settings
from benchmarks.speed.trial import Trial, Turns, serve


def words(trial: Trial) -> list[str]:
    """Unpacked, so that each step has the samples that the peers' has. A micro-batch is still one sequence."""
    keys = {
        "recipe": "demo",
        "model.pretrained": trial.model,
        "model.router_loss": 0,
        "freeze": "none" if trial.mode == "full" else "vision",
        "data.train": trial.data,
        "data.seq_length": trial.seq_length,
        "data.pack": False,
        "data.shuffle": False,
        "data.workers": trial.workers,
        "train.steps": trial.steps,
        "train.global_batch": trial.per_step,
        "train.micro_batch": trial.batch,
        "train.compile": trial.compile != "nothing",
        "train.cache_features": trial.epochs > 1,
        "optim.lr": settings.LEARNING_RATE,
        "optim.schedule": "constant",
        "optim.warmup": 0,
        "optim.weight_decay": settings.WEIGHT_DECAY,
        "optim.clip": settings.CLIP,
        "launcher.check_fit": False,
        "run.dir": f"{trial.out}/run",
    }
    keys["objective"] = trial.objective
    if trial.objective == "grpo":
        keys |= {"objective.rewards": f"{settings.__name__}.reward", "objective.num_generations": settings.GROUP}
    if trial.objective == "distill":
        keys |= {"objective.teacher": trial.teacher, "objective.on_policy": 1}
    if trial.objective in ("grpo", "distill"):
        keys["objective.max_completion_length"] = settings.ANSWER_TOKENS
    if trial.mode.endswith("LoRA"):
        keys |= {"peft": trial.mode.lower(), "peft.rank": settings.LORA_RANK, "peft.alpha": settings.LORA_ALPHA}
        keys["peft.targets"] = f"[{','.join(trial.targets)}]"
    return [f"{key}={value}" for key, value in keys.items()]


def train(trial: Trial, turns: Turns) -> None:
    class Clock(Callback):
        def on_train_start(self, *_: Any) -> None:
            turns.ready()

        def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
            metrics = outputs["metrics"]
            flops = metrics["tflops"] * 1e12 * metrics["step_seconds"]
            turns.step_ended(metrics["loss"], module.job.trainable_parameters, metrics["tokens"], flops)

    os.environ["VLMKIT_CACHE"] = f"{trial.out}/cache"  # So that it starts empty.
    vlmkit.train(vlmkit.compose(*words(trial)), callbacks=[Clock()])


if __name__ == "__main__":
    serve(train)
