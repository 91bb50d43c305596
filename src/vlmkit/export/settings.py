"""An export's `config.json` and `generation_config.json`: the base's, but for what the run changed."""

import copy
import shutil
from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from vlmkit.base.files import read_json, update_json
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.job.job import Job
from vlmkit.job.sources import GENERATION_FILE
from vlmkit.specs.stack import Rotary


def model_config(job: Job, encoder: ChatTaskEncoder, dtype: str) -> dict[str, Any]:
    architecture, tokenizer = job.architecture, encoder.processor.tokenizer
    settings = copy.deepcopy(job.config.model.architecture or {})
    config = {name: value for name, value in settings.items() if not name.startswith("_")}
    text, tied = config["text_config"], architecture.decoder.tied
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
    for level in (config, text, config["vision_config"]):
        level.update({name: dtype for name in ("dtype", "torch_dtype") if level.get(name)})
        level.update(_corrected_ids(level, encoder))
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
