"""The first step's loss and gradients from transformers, one sample at a time, through its own processor."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForImageTextToText

from vlmkit.data.conversation import Conversation
from vlmkit.data.images import load_image
from vlmkit.data.packing import Cursor
from vlmkit.data.task_encoder import cook_record
from vlmkit.models.family import Architecture
from vlmkit.planning.job import Job
from vlmkit.verification.measure import Measurement, training_data
from vlmkit.weights.table import StackedExperts, Weight


def measure_transformers(job: Job) -> Measurement:
    data = training_data(job)
    loader = data.train_dataloader()
    rows, _ = next(loader.plan.steps(Cursor(), job.config.train.global_batch))
    reader = loader.index.reader()
    samples = [cook_record(reader[number]) for row in rows for number in row]
    labels = [torch.from_numpy(data.encoder.encode_sample(sample).labels) for sample in samples]
    model = load_oracle(Path(str(job.config.model.pretrained)))
    trained = {key: weight for key, weight in job.architecture.weights.items() if key not in job.frozen}
    loss = _accumulate(model, data.encoder.processor, zip(samples, labels, strict=True))
    gradients = _published_gradients(model, job.architecture, trained)
    norm = sum(gradient.double().square().sum().item() for gradient in gradients.values()) ** 0.5
    return Measurement([loss], [norm], gradients)


def load_oracle(folder: Path) -> Any:
    model, report = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model


def oracle_logits(model: Any, processor: Any, sample: Conversation) -> torch.Tensor:
    messages = [
        {
            "role": turn["role"],
            "content": [{"type": "text", "text": part} if part else {"type": "image"} for part in turn["parts"]],
        }
        for turn in sample.turns
    ]
    text, images = processor.apply_chat_template(messages, tokenize=False), [load_image(path) for path in sample.images]
    inputs = processor(text=[text], images=images or None, add_special_tokens=False, return_tensors="pt")
    return model(**inputs.to(torch.float32), use_cache=False).logits[0]


def _accumulate(model: Any, processor: Any, labelled: Iterable[tuple[Conversation, torch.Tensor]]) -> float:
    """Return the mean loss, and leave its gradient in the model."""
    samples, total = list(labelled), 0.0
    count = sum(int((labels >= 0).sum()) for _, labels in samples)
    for sample, labels in samples:
        loss = F.cross_entropy(oracle_logits(model, processor, sample), labels, reduction="sum") / count
        loss.backward()
        total += loss.item()
    return total


def _published_gradients(
    model: Any, architecture: Architecture, table: Mapping[str, Weight]
) -> dict[str, torch.Tensor]:
    def parameter(name: str) -> Any:
        return model.get_parameter(architecture.transformers_name(name))

    experts = [weight for weight in table.values() if isinstance(weight.packing, StackedExperts)]
    held_transposed = all(parameter(weight.published[0]).shape == weight.shape for weight in experts)
    gradients = {}
    for weight in table.values():
        for name in weight.published:
            gradient = torch.zeros_like(parameter(name)) if parameter(name).grad is None else parameter(name).grad
            gradients[name] = (gradient.mT if held_transposed and weight in experts else gradient).unsqueeze(0)
    return gradients
