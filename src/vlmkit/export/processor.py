"""An export's tokenizer, chat template and image and video processors: the base's files, with the run's limits."""

import json
from pathlib import Path
from typing import Any

from vlmkit.base.files import read_json, update_json
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.engine.processor import MEDIA_FILES, ORIGINALS, TEXT_FILES, read_files, write_files

# An older spelling of Qwen's limits, which wins over `size` where a file has both.
_SIZE_ALIASES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
# transformers 4 has these only with the suffix, or else resizes with another library than 5 does.
_FAST_IMAGE_PROCESSORS = ("Llama4ImageProcessor", "Qwen2VLImageProcessor")


def write_processor(folder: Path, encoder: ChatTaskEncoder, stored: Path) -> None:
    """`stored` is the run's processor folder. What transformers saved there stands in where it has no originals."""
    for names in (TEXT_FILES, MEDIA_FILES):
        write_files(folder, read_files(stored / ORIGINALS, names) or read_files(stored, names))
    respell_tokenizer(folder)
    respell_media(folder)
    processor = encoder.processor
    if not any(folder.glob("chat_template.*")):  # A processor does not look in its tokenizer's config.
        write_files(folder, {"chat_template.jinja": encoder.template.encode()})
    _carry_changes(folder / "preprocessor_config.json", processor.image_processor)
    if encoder.video:
        videos = processor.video_processor
        videos.fps, videos.max_frames = encoder.video.sampling.fps, encoder.video.sampling.max_frames
        videos.min_frames = min(videos.min_frames, videos.max_frames)
        _carry_changes(folder / "video_preprocessor_config.json", videos)
    _name_the_class(folder, processor)


def _carry_changes(file: Path, part: Any) -> None:
    """Write the settings in which an image or video processor differs from the one that the folder gives."""
    now = json.loads(part.to_json_string())
    before = json.loads(type(part).from_pretrained(file.parent).to_json_string())
    changes = {name: value for name, value in now.items() if value != before.get(name)}
    if not file.is_file():  # Video then goes by the image processor's file, which may have changed.
        update_json(file, now)
        return
    settings = read_json(file) | changes
    if "size" in changes:
        settings |= {alias: now["size"][edge] for alias, edge in _SIZE_ALIASES.items() if settings.get(alias)}
    update_json(file, settings)


def _name_the_class(folder: Path, processor: Any) -> None:
    """A base may leave that to its `config.json`, which an adapter's folder lacks."""
    files = (folder / name for name in (*MEDIA_FILES, "tokenizer_config.json"))
    if not any(file.is_file() and "processor_class" in read_json(file) for file in files):
        file = folder / "preprocessor_config.json"
        update_json(file, read_json(file) | {"processor_class": type(processor).__name__})


def respell_tokenizer(folder: Path) -> None:
    """So that transformers 4.57 reads what 5 saves."""
    if not (file := folder / "tokenizer_config.json").is_file():
        return
    settings = read_json(file)
    if isinstance(extra := settings.get("extra_special_tokens"), list):
        del settings["extra_special_tokens"]
        settings["additional_special_tokens"] = extra
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    update_json(file, settings)


def respell_media(folder: Path) -> None:
    """Give the image and video processors files of their own, as version 5 puts them inside the processor's."""
    if not (file := folder / "processor_config.json").is_file():
        return
    settings = read_json(file)
    owner = {name: settings[name] for name in ("processor_class",) if name in settings}
    if images := settings.pop("image_processor", None):
        if images.get("image_processor_type") in _FAST_IMAGE_PROCESSORS:
            images["image_processor_type"] += "Fast"
        update_json(folder / "preprocessor_config.json", images | owner)
    if videos := settings.pop("video_processor", None):
        update_json(folder / "video_preprocessor_config.json", videos | owner)
    update_json(file, settings)
