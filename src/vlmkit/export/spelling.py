"""Respell what transformers 5 saves so that 4.57 and the serving engines read it too. Published files need none."""

from pathlib import Path
from typing import Any

from vlmkit.base.files import read_json
from vlmkit.export.json_files import update_json
from vlmkit.specs.rotary import Rotary

# transformers 4 has these only with the suffix, or else resizes with another library than 5 does.
_FAST_IMAGE_PROCESSORS = ("Llama4ImageProcessor", "Qwen2VLImageProcessor")


def respell_rotary(config: dict[str, Any], rotary: Rotary) -> None:
    text, vision = config["text_config"], config["vision_config"]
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


def respell_tokenizer(folder: Path) -> None:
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
