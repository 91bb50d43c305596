"""The first step's loss and gradients from transformers, one sample at a time, through its own processor."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForImageTextToText

from vlmkit.data.conversation import Conversation
from vlmkit.data.encoding.task_encoder import cook_record
from vlmkit.data.media.images import load_image
from vlmkit.data.order import Cursor
from vlmkit.job.job import Job
from vlmkit.parallel.groups import local_device
from vlmkit.verification.measure import Measurement, moved_adapters, training_data
from vlmkit.weights.fresh import FreshWeights
from vlmkit.weights.huggingface import to_published
from vlmkit.weights.table import Adapter, StackedExperts, Weight


def measure_transformers(job: Job, model: Any = None) -> Measurement:
    """By default `model` is the job's own, in fp32."""
    data = training_data(job)
    loader = data.train_dataloader()
    rows, _ = next(loader.plan.steps(Cursor(), job.config.train.global_batch))
    reader = loader.corpus.reader()
    samples = [cook_record(reader[number]) for row in rows for number in row]
    labels = [torch.from_numpy(data.encoder.encode_sample(sample).labels) for sample in samples]
    model = model or load_oracle(Path(str(job.config.model.pretrained)))
    _round_to_four_bits(model, job)
    matrices = _merge_adapters(model, job)
    loss = _accumulate(model, data.encoder.processor, zip(samples, labels, strict=True))
    gradients = _published_gradients(model, job, matrices)
    norm = sum(gradient.double().square().sum().item() for gradient in gradients.values()) ** 0.5
    return Measurement([loss], [norm], gradients)


def load_oracle(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    model, report = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, output_loading_info=True)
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
    text, images = chat_text(processor, messages), [load_image(path) for path in sample.images]
    inputs = processor(text=[text], images=images or None, add_special_tokens=False, return_tensors="pt")
    return model(**inputs.to(model.dtype), use_cache=False).logits[0].float()


def chat_text(processor: Any, messages: list[dict[str, Any]]) -> str:
    """A model that is asked with an empty thought has one before its last answer."""
    text = processor.apply_chat_template(messages, tokenize=False)
    if messages[-1]["role"] != "assistant" or messages[-2]["role"] != "user":
        return text
    asked = processor.apply_chat_template(messages[:-1], tokenize=False, add_generation_prompt=True)
    return asked + text[asked.rindex("<|channel>") :] if asked.endswith("<channel|>") else text


def _accumulate(model: Any, processor: Any, labelled: Iterable[tuple[Conversation, torch.Tensor]]) -> float:
    """Return the mean loss, and leave its gradient in the model."""
    samples, total = list(labelled), 0.0
    count = sum(int((labels >= 0).sum()) for _, labels in samples)
    for sample, labels in samples:
        logits = oracle_logits(model, processor, sample).double()  # An fp32 softmax drops a real vocabulary's tail.
        loss = F.cross_entropy(logits, labels, reduction="sum") / count
        loss.backward()
        total += loss.item()
    return total


def _published(model: Any, job: Job, weight: Weight, name: str, gradient: bool = False) -> torch.Tensor:
    """Return a view of transformers' tensor, or of its gradient, as it is published."""

    def parameter(name: str) -> Any:
        return model.get_parameter(job.architecture.transformers_name(name))

    held = parameter(name)
    tensor = held.detach() if not gradient else torch.zeros_like(held) if held.grad is None else held.grad
    experts = (each for each in job.architecture.weights.values() if isinstance(each.packing, StackedExperts))
    as_we_do = all(parameter(each.published[0]).shape == each.shape for each in experts)
    return tensor.mT if as_we_do and weight.is_transposed else tensor


def _adapted(model: Any, job: Job, adapter: Adapter, gradient: bool = False) -> torch.Tensor:
    """Return the view [..., outputs, inputs] of what an adapter changes."""
    base = adapter.base
    if not isinstance(base.packing, StackedExperts):
        return _published(model, job, base, base.published[adapter.piece], gradient)
    stack = _published(model, job, base, base.published[0], gradient)
    return (stack.mT if base.is_transposed else stack).split(adapter.b.shape[1], dim=1)[adapter.piece]


def _round_to_four_bits(model: Any, job: Job) -> None:
    """By the library's own two calls, on each published matrix and each expert's, on the job's kind of device."""
    if not job.quantized:
        return
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    device = local_device(job.config.launcher.accelerator)
    stored = model if model.dtype == torch.float32 else load_oracle(Path(str(job.config.model.pretrained)))

    def matrices(of: Any) -> Iterator[torch.Tensor]:
        for weight in job.quantized.values():
            for tensor in (_published(of, job, weight, name) for name in weight.published):
                yield from tensor.mT if weight.is_transposed else tensor if tensor.ndim == 3 else [tensor]

    for matrix, exact in zip(matrices(model), matrices(stored), strict=True):
        codes, state = quantize_4bit(exact.to(device).contiguous(), quant_type="nf4", compress_statistics=True)
        matrix.copy_(dequantize_4bit(codes, state))


def _merge_adapters(model: Any, job: Job) -> dict[str, torch.Tensor]:
    """Add the adapters that `measure` starts from to transformers' weights, and return their matrices by key."""
    peft, matrices = job.config.peft, {}
    fresh = FreshWeights(moved_adapters(job), job.config.train.seed, local_device(job.config.launcher.accelerator))
    for adapter in job.adapters:
        for weight in (adapter.a, adapter.b):
            (matrices[weight.key],) = to_published(weight, fresh.read(weight.key))
        _adapted(model, job, adapter).add_(
            matrices[adapter.b.key] @ matrices[adapter.a.key], alpha=peft.alpha / peft.rank
        )
    return matrices


def _published_gradients(model: Any, job: Job, matrices: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """An adapter's gradients follow from its merged weight's by the chain rule."""
    trained = (weight for key, weight in job.architecture.weights.items() if key not in job.frozen)
    gradients = {name: _published(model, job, weight, name, True) for weight in trained for name in weight.published}
    for adapter in job.adapters:
        whole = _adapted(model, job, adapter, gradient=True).float() * job.config.peft.alpha / job.config.peft.rank
        gradients[adapter.a.published[0]] = matrices[adapter.b.key].mT @ whole
        gradients[adapter.b.published[0]] = whole @ matrices[adapter.a.key].mT
    return {name: gradient.float().unsqueeze(0) for name, gradient in gradients.items()}
