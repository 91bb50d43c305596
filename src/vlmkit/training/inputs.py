"""Open and check what a job reads, before any weight is allocated: the processor and the data."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from vlmkit.data.collate import BatchForm
from vlmkit.data.demo import demo_file
from vlmkit.data.index import SampleIndex, load_index
from vlmkit.data.task_encoder import ChatTaskEncoder
from vlmkit.errors import InputError
from vlmkit.planning.job import Job
from vlmkit.planning.sources import PROCESSOR_FILES, as_run, local_folder
from vlmkit.training.summary import shown

_FP8_TOKEN_MULTIPLE = 16


def parameter_dtype(job: Job) -> torch.dtype:
    return torch.float32 if job.config.train.precision == "fp32" else torch.bfloat16


def task_encoder(job: Job) -> ChatTaskEncoder:
    config, architecture = job.config, job.architecture
    longest_row = max(config.data.seq_length, config.data.max_sample_length or 0)
    form = BatchForm(
        shards=job.layout.sequence_shards,
        shard_multiple=_FP8_TOKEN_MULTIPLE if config.train.precision == "fp8" else 1,
        chunk=architecture.decoder.chunk,
        # Padding to capacity needs one capacity, and so one length, on all ranks.
        min_length=config.train.micro_batch * longest_row if config.model.pad_to_capacity else 1,
        pixel_dtype=parameter_dtype(job),
    )
    kind = architecture.task_encoder_class()
    source = config.model.processor or config.model.pretrained
    key = "model.processor" if config.model.processor else "model.pretrained"
    processor = _load_processor(key, source) if source else kind.builtin_processor(architecture)
    encoder = kind(architecture, processor, config.data, form)
    if (
        config.model.pretrained
        and not as_run(config.model.pretrained)
        and encoder.feature_id != architecture.image_token_id
    ):
        raise InputError(
            f"the tokenizer's {encoder.feature_token} is {encoder.feature_id}, but the weights were trained with "
            f"{architecture.image_token_id}; set model.processor to the processor that belongs to them"
        )
    return encoder


def _load_processor(key: str, source: str) -> Any:
    from transformers import AutoProcessor

    folder = run.processor if (run := as_run(source)) else local_folder(key, source, PROCESSOR_FILES)
    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds for a folder that lacks a file.
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{key}={source} has no usable processor ({reason}); name one with model.processor") from None
    if not hasattr(processor, "image_processor") or not hasattr(processor, "tokenizer"):
        raise InputError(
            f"{key}={source} lacks a tokenizer or an image processor; name a whole one with model.processor"
        )
    return processor


def open_split(job: Job, split: str, encoder: ChatTaskEncoder, say: Callable[[str], None]) -> SampleIndex | None:
    """`split` is "train" or "val". With no data.train, the demo set stands in."""
    data = job.config.data
    if given := getattr(data, split):
        source, media_root = Path(given), Path(data.media_root or Path(given).parent)
    elif data.train:
        return None
    else:
        source = demo_file(split)
        media_root = source.parent
    index = load_index(source, media_root, encoder, say)
    index.check(data.on_error)
    return index


def data_lines(label: str, index: SampleIndex, is_demo: bool) -> list[tuple[str, str]]:
    name = "the demo set of handwritten digits, as data.train is not set" if is_demo else shown(index.source)
    lines = [(label, f"{len(index.lengths):,} samples ({int(index.lengths.sum()):,} tokens) from {name}")]
    if index.shortened:
        lines.append(("", f"{index.shortened:,} of them lost trailing turns to fit data.seq_length"))
    if index.problems:
        lines.append(("", f"{len(index.problems):,} bad samples skipped, such as {index.problems[0]}"))
        lines.append(("", f"all are listed in {index.folder / 'problems.txt'}"))
    return lines
