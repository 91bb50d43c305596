"""transformers' Trainer, with peft."""

import functools
import json
import re
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    BitsAndBytesConfig,
    Trainer,
    TrainingArguments,
)
from transformers.loss.loss_utils import ForCausalLMLoss

from benchmarks.speed import trial as settings
from benchmarks.speed.trainer_peers import Clock, training_arguments
from benchmarks.speed.trial import Trial, Turns, serve


class Collator:
    """Pads to the longest sample, and labels each answer and its end-of-turn token."""

    def __init__(self, model: str) -> None:
        self.processor = AutoProcessor.from_pretrained(model, padding_side="right")
        question = [{"role": "user", "content": "?"}]
        asked, prompt = (self.processor.apply_chat_template(question, add_generation_prompt=add) for add in (0, 1))
        # The prompt may end in an empty thought, which not every answer has.
        header, *thought = re.split(r"(?=<think>|<\|channel>)", prompt[len(asked) :])
        tokenizer = self.processor.tokenizer
        encode = functools.partial(tokenizer.encode, add_special_tokens=False)
        self.header, self.supplied = torch.tensor(encode(header)), encode("".join(thought))
        # As vlmkit does, put Gemma's before the last answer, where its template does not.
        self.last_header = header, header + "".join(thought) * prompt.endswith("<channel|>")
        self.end_of_turn = getattr(tokenizer, "eot_token_id", tokenizer.eos_token_id)

    def __call__(self, samples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        texts = [self.processor.apply_chat_template(list(map(_in_parts, each["messages"]))) for each in samples]
        texts = [self.last_header[1].join(text.rsplit(self.last_header[0], 1)) for text in texts]
        images = [[Image.open(path).convert("RGB") for path in each["images"]] for each in samples]
        batch = self.processor(text=texts, images=images, padding=True, add_special_tokens=False, return_tensors="pt")
        ids = batch["input_ids"]
        batch["labels"] = torch.full_like(ids, -100)
        for row, place in (ids.unfold(1, len(self.header), 1) == self.header).all(dim=2).nonzero().tolist():
            start = place + len(self.header)
            start += len(self.supplied) * (ids[row, start : start + len(self.supplied)].tolist() == self.supplied)
            end = start + ids[row, start:].tolist().index(self.end_of_turn) + 1
            batch["labels"][row, start:end] = ids[row, start:end]
        return dict(batch.to(torch.float32))


def _in_parts(message: dict[str, str]) -> dict[str, Any]:
    *images, text = message["content"].split("<image>")
    return {"role": message["role"], "content": [*({"type": "image"} for _ in images), {"type": "text", "text": text}]}


def load_model(trial: Trial) -> Any:
    dtype = torch.bfloat16 if trial.on_gpu and trial.mode.endswith("LoRA") else torch.float32
    config = AutoConfig.from_pretrained(trial.model)
    if hasattr(config, "audio_config"):  # vlmkit builds no audio tower either.
        config.audio_config = None
    options: dict[str, Any] = {"config": config, "dtype": dtype, "attn_implementation": trial.attention}
    if trial.mode == "QLoRA":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    model = AutoModelForImageTextToText.from_pretrained(trial.model, **options)
    model.config.get_text_config().use_cache = False
    if trial.mode.endswith("LoRA"):
        lora = LoraConfig(
            r=settings.LORA_RANK, lora_alpha=settings.LORA_ALPHA, target_modules=[*trial.targets.values()]
        )
        return get_peft_model(model, lora)
    for name in trial.frozen:
        model.get_parameter(name).requires_grad_(False)
    return model


def _step_mean(outputs: Any, labels: torch.Tensor, num_items_in_batch: int) -> torch.Tensor:
    """Left to themselves, these models give a mean of the micro-batches' means."""
    return ForCausalLMLoss(outputs.logits, labels, outputs.logits.shape[-1], num_items_in_batch)


def train(trial: Trial, turns: Turns) -> None:
    arguments = TrainingArguments(
        **training_arguments(trial), train_sampling_strategy="sequential", remove_unused_columns=False
    )
    samples = [json.loads(line) for line in Path(trial.data).read_text().splitlines()]
    model, collator = load_model(trial), Collator(trial.model)
    loss = _step_mean if trial.compile == "nothing" else torch.compile(_step_mean, dynamic=True)
    Trainer(model, arguments, collator, samples, compute_loss_func=loss, callbacks=[Clock(trial, turns)]).train()


if __name__ == "__main__":
    serve(train)
