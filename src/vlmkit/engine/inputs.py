"""Open and check what a job reads, before any weight is allocated: the data, and the processor.

That has the tokenizer and chat template of the language part, and the image processor of the tower.
"""

import functools
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoProcessor

from vlmkit.base.errors import InputError, one_line
from vlmkit.base.text import counted, shown
from vlmkit.config.objectives import wanted_by
from vlmkit.config.schema import Config, DataConfig
from vlmkit.data.batch import BatchForm
from vlmkit.data.conversation import printable
from vlmkit.data.corpus import Corpus, is_demo, open_corpus
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder, cook_record
from vlmkit.data.order import RowPlan
from vlmkit.data.roster import as_the_run_began
from vlmkit.job import sources
from vlmkit.job.job import Job
from vlmkit.models.joined import JoinedArchitecture
from vlmkit.models.prompts.extension import extend_tokenizer
from vlmkit.runs.run import Run

LABELS = {"train": "Data", "val": "Validation"}
_FEW_STEPS = 20
_OVERLAPS_NAMED = 5
_FP8_TOKEN_MULTIPLE = 16
ORIGINALS = "original"  # In a run's processor folder: the sources' own files, which an export starts from.


def parameter_dtype(job: Job) -> torch.dtype:
    return torch.float32 if job.config.train.precision == "fp32" else torch.bfloat16


def task_encoder(job: Job) -> ChatTaskEncoder:
    config, architecture = job.config, job.architecture
    longest_row = max(config.data.seq_length, config.data.max_sample_length or 0) + wanted_by(config).room
    form = BatchForm(
        shards=job.layout.sequence_shards,
        shard_multiple=_FP8_TOKEN_MULTIPLE if config.train.precision == "fp8" else 1,
        chunk=architecture.decoder.chunk,
        position_axes=len(architecture.decoder.rotary.sections or [0]),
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
    encoder.wanted = wanted_by(config)
    language = sources.part_sources(config.model).get("language")
    is_published = language and not Run.find(language.name) and config.model.processor != str(job.run.path)
    if is_published and encoder.feature_id != architecture.image_token_id:
        raise InputError(
            f"the tokenizer's {encoder.feature_token} is {encoder.feature_id}, but the weights were trained with "
            f"{architecture.image_token_id}; set model.processor to the processor that belongs to them"
        )
    return encoder


def checked_corpora(
    job: Job, encoder: ChatTaskEncoder, splits: Sequence[str], say: Callable[[str], None]
) -> dict[str, Corpus]:
    """Open those of the splits, "train" and "val", that the job has."""
    corpora = {split: corpus for split in splits if (corpus := open_corpus(split, encoder, say))}
    if "train" in corpora and job.config.data.on_error == "skip" and job.run.saved_steps():
        corpora["train"] = as_the_run_began(corpora["train"], job.run.roster, say)
    for corpus in corpora.values():
        corpus.check(job.config.data)
    if not corpora:
        raise InputError("there is nothing to evaluate on; add data.val=FILE or data.val_fraction=0.05")
    return corpora


def total_steps(config: Config, corpus: Corpus) -> int:
    plan = training_plan(config, corpus, config.train.epochs)
    return config.train.steps or math.ceil(corpus.count_rows(plan) / config.train.global_batch)


def warning_of_few_steps(config: Config, steps: int) -> str | None:
    if steps >= _FEW_STEPS or config.scale == "tiny" or is_demo(config.data, "train"):
        return None
    if config.train.steps:
        advice = "raise train.steps, or rehearse with scale=tiny"
    elif "train.global_batch" in config.chosen:
        advice = "add samples, or raise train.epochs"
    else:
        advice = "set train.global_batch=auto, or raise train.epochs"
    return f"a model learns little in {counted(steps, 'step')}; {advice}"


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
    if held_out and data.val_by == "image":
        lines.append(f"they have no image in common with the rest (data.val_fraction={data.val_fraction:g})")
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


def overlap_lines(corpus: Corpus, questions: np.ndarray, media: np.ndarray) -> list[tuple[str, str]]:
    """Name the validation samples that the model may know from training, whose fingerprints these are."""
    repeated, own, reader = np.flatnonzero(np.isin(corpus.questions(), questions)), corpus.media(), corpus.reader()
    sharing = np.setdiff1d(own[np.isin(own[:, 1], media), 0].astype(int), repeated)
    lines = []
    for numbers, what in ((repeated, "also in the training data"), (sharing, "with an image that is trained on")):
        if len(numbers):
            names = ", ".join(shown(cook_record(reader[number]).source) for number in numbers[:_OVERLAPS_NAMED])
            more = f" and {len(numbers) - _OVERLAPS_NAMED:,} more" if len(numbers) > _OVERLAPS_NAMED else ""
            found = f"{len(numbers):,} of {counted(len(corpus.lengths), 'validation sample')} {what}"
            lines.append(("Warning", printable(f"{found}, which flatters the figures: {names}{more}")))
    return lines


def skipped_lines(corpus: Corpus) -> list[tuple[str, str]]:
    lines = []
    for index in (member.index for member in corpus.members if member.index.bad_samples):
        lines.append(f"{index.bad_samples:,} bad samples skipped, such as {next(index.problems())}")
        lines.append(f"all are listed in {index.problem_list}")
    return [("", line) for line in lines]


def job_processor(job: Job) -> Any:
    model, architecture = job.config.model, job.architecture
    text, images = _text_source(job), sources.part_sources(model).get("vision")
    encoder = architecture.task_encoder_class()

    def whole(source: sources.ModelSource | None, load: Callable[[Path], Any] = _auto_processor) -> Any:
        processor = _load(source, load) if source else encoder.builtin_processor(architecture.tower)
        if not _is_whole(processor):
            raise InputError(f"{source} lacks a tokenizer or an image processor; name a whole one with model.processor")
        return processor

    if text and (tokenizer := _lone_tokenizer(job, text)) is not None:
        template = tokenizer.chat_template
    else:
        processor = whole(text)
        if model.processor or text == images:
            return processor
        tokenizer, template = processor.tokenizer, processor.chat_template
    processor = whole(images, functools.partial(encoder.processor_for_images, architecture.tower))
    processor.tokenizer, processor.chat_template = tokenizer, template
    return processor


def store_processor(job: Job, processor: Any) -> None:
    """The sources' own files go with it, as an export may come when they are out of reach."""
    originals = _original_files(job)
    processor.save_pretrained(job.run.processor)
    shutil.rmtree(job.run.processor / ORIGINALS, ignore_errors=True)
    write_files(job.run.processor / ORIGINALS, originals)
    source = sources.part_sources(job.config.model).get("language")
    if source and (settings := sources.processor_folder(source) / sources.GENERATION_FILE).is_file():
        shutil.copyfile(settings, job.run.processor / sources.GENERATION_FILE)


def read_files(folder: Path, patterns: Sequence[str]) -> dict[str, bytes]:
    return {str(file.relative_to(folder)): file.read_bytes() for pattern in patterns for file in folder.glob(pattern)}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _original_files(job: Job) -> dict[str, bytes]:
    """A tokenizer that gained tokens has none, and neither has a part that is built in."""
    text, images = _text_source(job), sources.part_sources(job.config.model).get("vision")
    if isinstance(job.architecture, JoinedArchitecture) and sources.named_parts(job.config.model):
        return {}  # Each source's files would name another class of processor.
    if text and _lone_tokenizer(job, text) is not None:
        text = None
    elif job.config.model.processor:
        images = text
    files: dict[str, bytes] = {}
    for source, patterns in ((text, sources.TEXT_FILES), (images, sources.MEDIA_FILES)):
        if source:
            folder = sources.processor_folder(source)
            files |= read_files(folder / ORIGINALS if Run.find(source.name) else folder, patterns)
    return files


def _text_source(job: Job) -> sources.ModelSource | None:
    model = job.config.model
    return sources.source_of(model, "processor") if model.processor else sources.part_sources(model).get("language")


def _lone_tokenizer(job: Job, text: sources.ModelSource) -> Any:
    """Return the tokenizer, made to take the tower's images, unless it comes with a processor that takes them."""
    model, prompt = job.config.model, job.architecture.prompt_format
    if not ((model.language_from or model.vision_from) and prompt.markup):
        return None
    tokenizer = sources.load_tokenizer(text)
    return tokenizer if extend_tokenizer(tokenizer, prompt) or not _is_whole(_load(text)) else None


def _is_whole(processor: Any) -> bool:
    return hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")


def _auto_processor(folder: Path) -> Any:
    return AutoProcessor.from_pretrained(folder, trust_remote_code=False)


def _load(source: sources.ModelSource, load: Callable[[Path], Any] = _auto_processor) -> Any:
    folder = sources.processor_folder(source)
    try:
        return load(folder)
    except Exception as error:  # transformers raises many kinds for a folder that lacks a file.
        raise InputError(
            f"{source} has no usable processor ({one_line(error)}); name one with model.processor"
        ) from None
