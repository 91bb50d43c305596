"""A job's processor: the tokenizer and chat template of its language part, and the image processor of its tower."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError, one_line
from vlmkit.job.job import Job
from vlmkit.job.sources import (
    GENERATION_FILE,
    ModelSource,
    load_tokenizer,
    part_sources,
    processor_folder,
    source_of,
)
from vlmkit.models.architecture import TextModels
from vlmkit.runs.run import Run

ORIGINALS = "original"  # In a run's processor folder: the sources' own files, which an export starts from.
TEXT_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
MEDIA_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def job_processor(job: Job) -> Any:
    model, architecture = job.config.model, job.architecture
    text, images = _text_source(job), part_sources(model).get("vision")

    def whole(source: ModelSource | None) -> Any:
        processor = _load(source) if source else architecture.task_encoder_class().builtin_processor(architecture.tower)
        if not _is_whole(processor):
            raise InputError(f"{source} lacks a tokenizer or an image processor; name a whole one with model.processor")
        return processor

    if text and (text_models := _extender(job, text)):
        tokenizer = load_tokenizer(text)
        text_models.extend_tokenizer(tokenizer)
        template = tokenizer.chat_template
    else:
        processor = whole(text)
        if model.processor or text == images:
            return processor
        tokenizer, template = processor.tokenizer, processor.chat_template
    processor = whole(images)
    processor.tokenizer, processor.chat_template = tokenizer, template
    return processor


def store_processor(job: Job, processor: Any) -> None:
    """The sources' own files go with it, as an export may come when they are out of reach."""
    originals = _original_files(job)
    processor.save_pretrained(job.run.processor)
    shutil.rmtree(job.run.processor / ORIGINALS, ignore_errors=True)
    write_files(job.run.processor / ORIGINALS, originals)
    source = part_sources(job.config.model).get("language")
    if source and (settings := processor_folder(source) / GENERATION_FILE).is_file():
        shutil.copyfile(settings, job.run.processor / GENERATION_FILE)


def read_files(folder: Path, patterns: Sequence[str]) -> dict[str, bytes]:
    return {str(file.relative_to(folder)): file.read_bytes() for pattern in patterns for file in folder.glob(pattern)}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _original_files(job: Job) -> dict[str, bytes]:
    """A tokenizer that gained tokens has none, and neither has a part that is built in."""
    text, images = _text_source(job), part_sources(job.config.model).get("vision")
    if text and _extender(job, text):
        text = None
    elif job.config.model.processor:
        images = text
    files: dict[str, bytes] = {}
    for source, patterns in ((text, TEXT_FILES), (images, MEDIA_FILES)):
        if source:
            folder = processor_folder(source)
            files |= read_files(folder / ORIGINALS if Run.find(source.name) else folder, patterns)
    return files


def _text_source(job: Job) -> ModelSource | None:
    model = job.config.model
    return source_of(model, "processor") if model.processor else part_sources(model).get("language")


def _extender(job: Job, text: ModelSource) -> TextModels | None:
    """Return what adds the family's tokens, if the tokenizer is of a model without vision."""
    text_models = job.architecture.text_models() if job.config.model.language_from else None
    return text_models if text_models and not _is_whole(_load(text)) else None


def _is_whole(processor: Any) -> bool:
    return hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")


def _load(source: ModelSource) -> Any:
    from transformers import AutoProcessor

    folder = processor_folder(source)
    try:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds for a folder that lacks a file.
        raise InputError(
            f"{source} has no usable processor ({one_line(error)}); name one with model.processor"
        ) from None
