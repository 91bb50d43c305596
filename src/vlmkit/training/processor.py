"""A job's processor: the tokenizer and chat template of its language part, and the image processor of its tower."""

import shutil
from typing import Any

from vlmkit.errors import InputError
from vlmkit.planning.job import Job
from vlmkit.planning.sources import GENERATION_FILE, Source, load_tokenizer, part_sources, processor_folder


def job_processor(job: Job) -> Any:
    model, architecture = job.config.model, job.architecture
    sources = part_sources(model)
    text = Source("model.processor", model.processor) if model.processor else sources.get("language")
    images, text_models = sources.get("vision"), architecture.text_models() if model.language_from else None

    def whole(source: Source | None) -> Any:
        processor = _load(source) if source else architecture.task_encoder_class().builtin_processor(architecture)
        if not _is_whole(processor):
            raise InputError(f"{source} lacks a tokenizer or an image processor; name a whole one with model.processor")
        return processor

    if text and text_models and not _is_whole(_load(text)):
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
    """The tuned model's generation settings go with it, as an export may come when that model is out of reach."""
    processor.save_pretrained(job.run.processor)
    source = part_sources(job.config.model).get("language")
    if source and (settings := processor_folder(source) / GENERATION_FILE).is_file():
        shutil.copyfile(settings, job.run.processor / GENERATION_FILE)


def _is_whole(processor: Any) -> bool:
    return hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")


def _load(source: Source) -> Any:
    from transformers import AutoProcessor

    folder = processor_folder(source)
    try:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds for a folder that lacks a file.
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{source} has no usable processor ({reason}); name one with model.processor") from None
