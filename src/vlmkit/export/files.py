"""An export's config, generation settings, tokenizer and processors: the base's, but for what the run changed."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from vlmkit.base.files import read_json, update_json
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.engine.inputs import ORIGINALS, read_files, write_files
from vlmkit.job.job import Job
from vlmkit.job.sources import GENERATION_FILE, MEDIA_FILES, TEXT_FILES
from vlmkit.specs.stack import Rotary

# An older spelling of Qwen's limits, which wins over `size` where a file has both.
_SIZE_ALIASES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
# transformers 4 has these only with the suffix, or else resizes with another library than 5 does.
_FAST_IMAGE_PROCESSORS = ("Llama4ImageProcessor", "Qwen2VLImageProcessor", "CLIPImageProcessor", "SiglipImageProcessor")


def model_config(job: Job, encoder: ChatTaskEncoder, dtype: str) -> dict[str, Any]:
    architecture, tokenizer = job.architecture, encoder.processor.tokenizer
    settings = copy.deepcopy(job.config.model.architecture or {})
    config = {name: value for name, value in settings.items() if not name.startswith("_")}
    text, tied = config.get("text_config") or {}, architecture.decoder.tied
    if "architectures" not in config:  # No saved model had this config, so the defaults may not suit it.
        text.update(_control_ids(encoder), tie_word_embeddings=tied)
        config["tie_word_embeddings"] = tied
    for key, token in architecture.prompt_format.token_settings.items():
        if (id_ := tokenizer.backend_tokenizer.token_to_id(token)) is not None:
            config[key] = id_
    if model_class := MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config["model_type"]):
        config["architectures"] = [model_class]
    else:  # Any that it names is another family's.
        config.pop("architectures", None)
    config["dtype"] = dtype
    for level in (config, text):
        if tied or "tie_word_embeddings" in level:
            level["tie_word_embeddings"] = tied
    for level in (config, text, config.get("vision_config") or {}):
        level.update({name: dtype for name in ("dtype", "torch_dtype") if level.get(name)})
        level.update(_corrected_ids(level, encoder))
    if model_class and architecture.in_transformers_4:
        respell_rotary(config, architecture.decoder.rotary)
    return architecture.respelled(config)


def write_generation_config(folder: Path, encoder: ChatTaskEncoder, origin: Path) -> None:
    """`origin` has the tuned model's ways of sampling and stopping, which carry over."""
    file = folder / GENERATION_FILE
    if (origin / GENERATION_FILE).is_file():
        settings = read_json(shutil.copyfile(origin / GENERATION_FILE, file))
    else:
        settings = _control_ids(encoder)
    changes = _corrected_ids(settings, encoder)
    ends = _listed((settings | changes).get("eos_token_id"))
    if missing := sorted(encoder.end_ids - set(ends)):
        changes["eos_token_id"] = missing + ends
    if changes:  # transformers may set aside a file that says it was derived from the model's config.
        settings.pop("_from_model_config", None)
    update_json(file, settings | changes)


def _control_ids(encoder: ChatTaskEncoder) -> dict[str, Any]:
    tokenizer, ends = encoder.processor.tokenizer, sorted(encoder.end_ids)
    return {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": ends if len(ends) > 1 else ends[0],
        "pad_token_id": tokenizer.pad_token_id,
    }


def _corrected_ids(settings: dict[str, Any], encoder: ChatTaskEncoder) -> dict[str, Any]:
    """An id that is no special token here was another tokenizer's, and gives way to the run's."""
    special = {id_ for id_, token in encoder.processor.tokenizer.added_tokens_decoder.items() if token.special}
    return {name: id_ for name, id_ in _control_ids(encoder).items() if set(_listed(settings.get(name))) - special}


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def respell_rotary(config: dict[str, Any], rotary: Rotary) -> None:
    """So that 4.57 and the serving engines read what transformers 5 saves. Published files need none."""
    text, vision = config.get("text_config") or {}, config.get("vision_config") or {}
    scaling = dict(text.get("rope_scaling") or text.get("rope_parameters") or {})
    scaling.pop("rope_theta", None)
    if text.pop("rope_parameters", None) and not rotary.scaling and not rotary.sections:
        scaling = {}  # Version 4 takes any section in Llama 4 for Llama 3's scaling.
    if rotary.sections:
        scaling |= {"mrope_section": list(rotary.sections), "mrope_interleaved": True}
    if scaling:
        text["rope_scaling"] = {"rope_type": scaling.get("type", "default")} | scaling
    text["rope_theta"] = text.get("rope_theta") or rotary.theta
    if theta := (vision.pop("rope_parameters", None) or {}).get("rope_theta"):
        vision["rope_theta"] = theta


def write_processor(folder: Path, encoder: ChatTaskEncoder, stored: Path, is_adapter: bool = False) -> None:
    """`stored` is the run's processor folder. What transformers saved there stands in where it has no originals."""
    for names in (TEXT_FILES, MEDIA_FILES):
        write_files(folder, read_files(stored / ORIGINALS, names) or read_files(stored, names))
    processor = encoder.processor
    if is_adapter and (file := folder / "tokenizer_config.json").is_file():
        # Qwen3.5's names a class that splits words otherwise, which transformers corrects only beside a config.json.
        update_json(file, read_json(file) | {"tokenizer_class": type(processor.tokenizer).__name__})
    respell_tokenizer(folder)
    respell_media(folder)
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
