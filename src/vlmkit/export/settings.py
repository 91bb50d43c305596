"""All of a Hugging Face folder but its weights: the config, the processor, the chat template and how to generate."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from vlmkit.config.run_folder import read_json
from vlmkit.data.task_encoder import ChatTaskEncoder
from vlmkit.planning.job import Job
from vlmkit.planning.sources import GENERATION_FILE


def model_config(job: Job, encoder: ChatTaskEncoder, dtype: str) -> dict[str, Any]:
    """The run's settings keep their form, so an engine that reads the published config reads this one."""
    architecture, tokenizer = job.architecture, encoder.processor.tokenizer
    settings = {name: value for name, value in (job.config.model.architecture or {}).items() if name[0] != "_"}
    ids = {key: tokenizer.backend_tokenizer.token_to_id(token) for key, token in architecture.token_settings.items()}
    tied = {"tie_word_embeddings": architecture.decoder.tied}
    config: dict[str, Any] = settings | tied | {key: id_ for key, id_ in ids.items() if id_ is not None}
    config |= {"architectures": [MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[settings["model_type"]]], "dtype": dtype}
    config["text_config"] = settings["text_config"] | tied | _control_ids(encoder)
    config["vision_config"] = dict(settings["vision_config"])
    for level in (config, config["text_config"], config["vision_config"]):
        current = _control_ids(encoder) | {"dtype": dtype, "torch_dtype": dtype}
        level.update({name: value for name, value in current.items() if level.get(name) is not None})
    return config


def _control_ids(encoder: ChatTaskEncoder, more_ends: Sequence[Any] = ()) -> dict[str, Any]:
    """Of `more_ends`, those count that are special tokens here too: they may have been another tokenizer's."""
    tokenizer = encoder.processor.tokenizer
    special = [id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special and id_ in more_ends]
    ends = list(dict.fromkeys([*sorted(encoder.end_ids), *special]))
    return {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": ends if len(ends) > 1 else ends[0],
        "pad_token_id": tokenizer.pad_token_id,
    }


def write_generation_config(folder: Path, encoder: ChatTaskEncoder, origin: Path) -> None:
    """`origin` has the tuned model's ways of sampling and stopping, which carry over."""
    inherited = read_json(origin / GENERATION_FILE) if (origin / GENERATION_FILE).is_file() else {}
    kept = {name: value for name, value in inherited.items() if name[0] != "_" and not name.endswith("token_id")}
    ends = inherited.get("eos_token_id")
    ids = _control_ids(encoder, ends if isinstance(ends, list) else [ends])
    write_json(folder / GENERATION_FILE, kept | {name: id_ for name, id_ in ids.items() if id_ is not None})


def write_processor(folder: Path, encoder: ChatTaskEncoder) -> None:
    """The task encoder has already put the run's image limits into it."""
    processor = encoder.processor
    processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
    # Published folders have a file for each of these, and transformers 4 reads no other.
    processor.image_processor.save_pretrained(folder)
    if encoder.video:
        videos = processor.video_processor
        videos.fps, videos.max_frames = encoder.video.sampling.fps, encoder.video.sampling.max_frames
        videos.min_frames = min(videos.min_frames, videos.max_frames)
        videos.save_pretrained(folder)
    processor.save_pretrained(folder)


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
