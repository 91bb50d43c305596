"""TRL's trainers for DPO, GRPO and distillation. It has no vLLM on CPU, so answers come from transformers."""

import json
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset, Image, List
from transformers import AutoProcessor

from benchmarks.speed import trial as settings
from benchmarks.speed.run_transformers import load_model
from benchmarks.speed.trainer_peers import Clock, training_arguments
from benchmarks.speed.trial import Trial, Turns, serve

_ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}


def dataset(path: str) -> Dataset:
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    as_chats = [
        row | {key: [{"role": _ROLES[key], "content": row[key]}] for key in _ROLES.keys() & row} for row in rows
    ]
    return Dataset.from_list(as_chats).cast_column("images", List(Image()))


def train(trial: Trial, turns: Turns) -> None:
    processor, arguments = AutoProcessor.from_pretrained(trial.model, padding_side="left"), training_arguments(trial)
    common: dict[str, Any] = {"model": load_model(trial), "processing_class": processor}
    common |= {"train_dataset": dataset(trial.data), "callbacks": [Clock(trial, turns)]}
    banned = {"suppress_tokens": [processor.image_token_id, processor.video_token_id]}
    drawing = {"max_completion_length": settings.ANSWER_TOKENS, "generation_kwargs": banned, "shuffle_dataset": False}
    if trial.objective == "dpo":
        config = trl.DPOConfig(**arguments, max_length=None, train_sampling_strategy="sequential")
        trl.DPOTrainer(args=config, **common).train()
    elif trial.objective == "grpo":
        arguments["per_device_train_batch_size"] *= settings.GROUP
        config = trl.GRPOConfig(**arguments, **drawing, num_generations=settings.GROUP)
        trl.GRPOTrainer(args=config, reward_funcs=settings.reward, **common).train()
    else:
        config = trl.DistillationConfig(**arguments, **drawing)
        trl.DistillationTrainer(args=config, teacher_model=trial.teacher, **common).train()


if __name__ == "__main__":
    serve(train)
