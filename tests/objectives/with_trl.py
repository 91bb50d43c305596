"""Run in TRL's environment: one step of each case in a JSON file, whose loss and gradients are saved beside it."""

import json
import sys
from pathlib import Path

import torch
import trl
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback

from benchmarks.speed.run_trl import dataset


class Gradients(TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        self.found = {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def checksum(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


def with_answers(trainer, answers):
    """In place of its own draws, each prompt gets those that vlmkit drew for it."""
    left = {prompt: iter(own) for prompt, own in answers.items()}

    def generate(prompt_ids, *_, **__):
        texts = trainer.processing_class.batch_decode(prompt_ids)
        ids = [next(next(left[prompt] for prompt in left if prompt in text)) for text in texts]
        return (ids, None, None) if isinstance(trainer, trl.GRPOTrainer) else ids

    trainer._generate_single_turn = generate


def up_to_the_end_of_turn(collator, end):
    """TRL also scores the line break that the template writes after an answer, which no model is asked to write."""

    def collate(examples):
        batch = collator(examples)
        ends = (batch["input_ids"] == end) & batch["completion_mask"].bool()
        batch["completion_mask"] *= ends.cumsum(1) - ends.long() == 0
        return batch

    return collate


def one_step(case):
    model, other = (
        AutoModelForImageTextToText.from_pretrained(case[key], dtype=torch.float32) for key in ("model", "other")
    )
    processor, data, witness = (
        AutoProcessor.from_pretrained(case["model"], padding_side="left"),
        dataset(case["data"]),
        Gradients(),
    )
    rows = len(data) * case["keys"].get("num_generations", 1)
    arguments = dict(
        output_dir="trl", max_steps=1, per_device_train_batch_size=rows, max_grad_norm=0, use_cpu=True, bf16=False
    )
    arguments |= dict(gradient_checkpointing=False, save_strategy="no", report_to="none", **case["keys"])
    common = dict(model=model, processing_class=processor, train_dataset=data, callbacks=[witness])
    if case["objective"] == "dpo":
        trainer = trl.DPOTrainer(args=trl.DPOConfig(**arguments, max_length=None), ref_model=other, **common)
        trainer.data_collator = up_to_the_end_of_turn(trainer.data_collator, processor.tokenizer.eos_token_id)
    elif case["objective"] == "grpo":
        trainer = trl.GRPOTrainer(args=trl.GRPOConfig(**arguments), reward_funcs=checksum, **common)
        if trainer.ref_model:
            trainer.ref_model.load_state_dict(other.state_dict())
    else:
        trainer = trl.DistillationTrainer(args=trl.DistillationConfig(**arguments), teacher_model=other, **common)
    if case["answers"]:
        with_answers(trainer, case["answers"])
    loss = trainer.train().training_loss
    save_file(witness.found, case["out"], {"loss": repr(loss)})


if __name__ == "__main__":
    for each in json.loads(Path(sys.argv[1]).read_text()):
        one_step(each)
