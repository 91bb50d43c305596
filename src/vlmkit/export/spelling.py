"""Respell what transformers 5 saves so that 4.57 and the serving engines read it too. Published files need none."""

from pathlib import Path
from typing import Any

from vlmkit.base.files import read_json
from vlmkit.export.json_files import update_json
from vlmkit.specs.shapes import DecoderShape

# transformers 4 has these only with the suffix, or else resizes with another library than 5 does.
_FAST_IMAGE_PROCESSORS = ("Llama4ImageProcessor", "Qwen2VLImageProcessor")
_LLAMA4_CONTEXT = 131072  # transformers' default.


def respell_config(config: dict[str, Any], decoder: DecoderShape) -> None:
    text, vision = config["text_config"], config["vision_config"]
    scaling = dict(text.get("rope_scaling") or text.get("rope_parameters") or {})
    scaling.pop("rope_theta", None)
    if text.pop("rope_parameters", None) and not decoder.rotary.scaling and not decoder.rotary.sections:
        scaling = {}  # Version 4 takes any section in Llama 4 for Llama 3's scaling.
    if decoder.rotary.sections:
        scaling |= {"mrope_section": list(decoder.rotary.sections), "mrope_interleaved": True}
    if scaling or config["model_type"] == "mllama":
        text["rope_scaling"] = {"rope_type": scaling.get("type", "default")} | scaling
    text["rope_theta"] = text.get("rope_theta") or decoder.rotary.theta
    if theta := (vision.pop("rope_parameters", None) or {}).get("rope_theta"):
        vision["rope_theta"] = theta

    if config["model_type"] == "qwen3_vl_moe" and "num_local_experts" in text:
        text.setdefault("num_experts", text.pop("num_local_experts"))
    if config["model_type"] == "llama4":
        _respell_llama4(text, decoder)


def _respell_llama4(text: dict[str, Any], decoder: DecoderShape) -> None:
    if step := expert_layer_step(decoder):
        text["interleave_moe_layer_step"] = step
    if not decoder.chunk:  # Version 4 needs a size. With a chunk of the whole context, no reader cuts anything off.
        text["attention_chunk_size"] = text.get("max_position_embeddings") or _LLAMA4_CONTEXT
        text["layer_types"] = ["full_attention"] * decoder.layers


def expert_layer_step(decoder: DecoderShape) -> int | None:
    """Return n if just every nth layer has experts. The engines go by that, and not by `moe_layers`."""
    if not decoder.experts:
        return decoder.layers + 1
    step = min(decoder.experts.layers) + 1
    return step if decoder.experts.layers == set(range(step - 1, decoder.layers, step)) else None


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
