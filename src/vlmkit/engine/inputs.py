"""Open and check what a job reads, before any weight is allocated: the processor and the data."""

from collections.abc import Callable

import torch

from vlmkit.base.errors import InputError
from vlmkit.base.text import shown
from vlmkit.config.schema import Config, DataConfig
from vlmkit.data.conversation import printable
from vlmkit.data.corpus import Corpus
from vlmkit.data.encoding.collate import BatchForm
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.data.order import RowPlan
from vlmkit.data.splits import is_demo, open_corpus
from vlmkit.engine.processor import job_processor
from vlmkit.job.job import Job
from vlmkit.job.sources import part_sources
from vlmkit.runs.run import Run

LABELS = {"train": "Data", "val": "Validation"}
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
    processor = job_processor(job)
    if (size := len(processor.tokenizer)) > architecture.decoder.vocab:
        raise InputError(
            f"the tokenizer has {size} tokens but the model's vocabulary has {architecture.decoder.vocab}; "
            "set model.overrides.text_config.vocab_size, or choose another model.processor"
        )
    encoder = architecture.task_encoder_class()(architecture, processor, config.data, form)
    language = part_sources(config.model).get("language")
    is_published = language and not Run.find(language.name) and config.model.processor != str(job.run.path)
    if is_published and encoder.feature_id != architecture.image_token_id:
        raise InputError(
            f"the tokenizer's {encoder.feature_token} is {encoder.feature_id}, but the weights were trained with "
            f"{architecture.image_token_id}; set model.processor to the processor that belongs to them"
        )
    return encoder


def open_split(split: str, encoder: ChatTaskEncoder, say: Callable[[str], None]) -> Corpus | None:
    """`split` is "train" or "val". With no data.train, the demo set stands in."""
    corpus = open_corpus(split, encoder, say)
    if corpus:
        corpus.check(encoder.data)
    return corpus


def training_plan(config: Config, corpus: Corpus, epochs: int | None) -> RowPlan:
    data = config.data
    seed = config.train.seed if data.shuffle else None
    return RowPlan(corpus.lengths, data.seq_length if data.pack else None, seed, epochs, corpus.draws)


def data_lines(split: str, corpus: Corpus, data: DataConfig) -> list[tuple[str, str]]:
    """What a split holds, where from, and all that was done to its samples."""
    names = [shown(str(member.index.source)) for member in corpus.members]
    whence = names[0] if len(names) == 1 else f"{len(names)} sources"
    if is_demo(data, split):
        whence = "the demo set of handwritten digits, as data.train is not set"
    held_out = split == "val" and data.val_fraction
    verb = "held out from" if held_out else "from"
    lines = [f"{len(corpus.lengths):,} samples ({int(corpus.lengths.sum()):,} tokens) {verb} {whence}"]
    for name, member, draw in zip(names, corpus.members, corpus.draws, strict=True):
        index = member.index
        if held_out:  # The rest is said of the training split.
            break
        if len(names) > 1:
            in_epoch = f", {draw.per_epoch:,} in each epoch" if split == "train" else ""
            lines.append(f"{name}: {draw.size:,} samples{in_epoch}")
        if not is_demo(data, split):
            unread = f"; keys not read: {', '.join(index.unread_keys)}" if index.unread_keys else ""
            lines.append(f"read as {index.format}{unread}")
        lines += [f"{count:,} of them {note}" for note, count in index.notes.items()]
    return [("" if number else LABELS[split], printable(line)) for number, line in enumerate(lines)]


def skipped_lines(corpus: Corpus) -> list[tuple[str, str]]:
    lines = []
    for index in (member.index for member in corpus.members if member.index.bad_samples):
        lines.append(f"{index.bad_samples:,} bad samples skipped, such as {next(index.problems())}")
        lines.append(f"all are listed in {index.problem_list}")
    return [("", line) for line in lines]
