"""Recognise the YAML of LLaMA-Factory, ms-swift or axolotl, and write the recipe that means the same."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import yaml

from vlmkit.base.errors import InputError
from vlmkit.config.files import as_literal
from vlmkit.config.keys import Tree, check_value, kind_of, merged, nested

# Each key of ours, and what the others call it. Most take their names from transformers' TrainingArguments.
_NAMES = {
    "model.pretrained": "model_name_or_path base_model model",
    "model.revision": "model_revision revision_of_model",
    "peft.rank": "lora_rank lora_r",
    "peft.alpha": "lora_alpha",
    "peft.dropout": "lora_dropout",
    "peft.targets": "lora_target target_modules lora_target_modules",
    "peft.modules_to_save": "additional_target modules_to_save lora_modules_to_save",
    "freeze.vision": "freeze_vision_tower freeze_vit",
    "freeze.projector": "freeze_multi_modal_projector freeze_aligner",
    "freeze.language": "freeze_language_model freeze_llm",
    "data.train": "dataset datasets",
    "data.val": "eval_dataset val_dataset test_datasets",
    "data.val_fraction": "val_size split_dataset_ratio val_set_size",
    "data.media_root": "media_dir",
    "data.seq_length": "cutoff_len max_length sequence_len",
    "data.pack": "packing sample_packing",
    "data.max_pixels": "image_max_pixels max_pixels",
    "data.min_pixels": "image_min_pixels",
    "data.video_fps": "video_fps",
    "data.video_max_frames": "video_maxlen",
    "data.workers": "dataloader_num_workers",
    "train.epochs": "num_train_epochs num_epochs",
    "train.steps": "max_steps",
    "train.micro_batch": "per_device_train_batch_size micro_batch_size",
    "train.precision": "bf16 torch_dtype",
    "train.recompute": "gradient_checkpointing",
    "train.seed": "seed",
    "train.val_every": "eval_steps",
    "optim.lr": "learning_rate",
    "optim.vision_lr": "vit_lr",
    "optim.projector_lr": "aligner_lr",
    "optim.schedule": "lr_scheduler_type lr_scheduler",
    "optim.warmup": "warmup_ratio warmup_steps",
    "optim.weight_decay": "weight_decay",
    "optim.clip": "max_grad_norm",
    "optim.beta1": "adam_beta1",
    "optim.beta2": "adam_beta2",
    "optim.eps": "adam_epsilon",
    "checkpoint.every": "save_steps",
    "checkpoint.keep": "save_total_limit",
    "run.dir": "output_dir",
}
_OURS = {name: key for key, names in _NAMES.items() for name in names.split()}
_FOUR_BIT_KEYS = ("quantization_bit", "quant_bits")
_METHOD_KEYS = ("finetuning_type", "train_type", "tuner_type", "adapter")
_FILE = re.compile(r"(?i).*\.(jsonl?|csv|tsv|parquet|arrow|xlsx)(\.gz|\.zst)?|[./~].*")


def refuse_other_trainers(content: Mapping[str, Any]) -> None:
    if not (trainer := _trainer(content)):
        return
    recipe, unmatched = _translated(content, trainer)
    lines = [
        f"this is a config of {trainer}, and no vlmkit recipe. This recipe says the same:\n",
        yaml.safe_dump(as_literal(recipe), sort_keys=False, allow_unicode=True),
        "Save it, and give that file as the recipe. Keys that it leaves out take vlmkit's defaults.",
        "train.global_batch counts the rows of a step on all devices, so multiply it by their number.",
    ]
    if "train" not in recipe.get("data", {}):
        lines.append("Add data.train, with the dataset's file or folder, or hf://datasets/OWNER/NAME.")
    if unmatched:
        lines.append(f"These keys have no match: {', '.join(unmatched)}")
    raise InputError("\n".join(lines))


def _trainer(content: Mapping[str, Any]) -> str | None:
    if "model_name_or_path" in content:
        return "LLaMA-Factory"
    if "base_model" in content:
        return "axolotl"
    is_swift = isinstance(content.get("model"), str) and any(key in content for key in (*_METHOD_KEYS, "dataset"))
    return "ms-swift" if is_swift else None


def _translated(content: Mapping[str, Any], trainer: str) -> tuple[Tree, list[str]]:
    """Where the file is silent, the keys start from the trainer's own defaults, if ours differ."""
    rest = {str(name): value for name, value in content.items() if value is not None}
    default_method = "full" if trainer == "axolotl" else "lora"
    method = next((rest[name] for name in _METHOD_KEYS if name in rest), default_method)
    keys: dict[str, Any] = {"data.pack": False}
    if trainer != "axolotl":
        keys |= {"freeze.vision": True, "freeze.projector": True}
    if trainer != "axolotl" and method == "lora":
        keys |= {"peft.rank": 8, "peft.alpha": 32 if trainer == "ms-swift" else 2 * _number(rest.get("lora_rank"), 8)}
    if method == "lora" and (bits := next((name for name in _FOUR_BIT_KEYS if rest.get(name) == 4), None)):
        method = "qlora"
        del rest[bits]
    accumulated = _number(rest.pop("gradient_accumulation_steps", 1), 1)
    said = {"stage": "sft", "do_train": True, "lora_target_linear": True}
    unmatched = []
    for name in ("datasets", "test_datasets"):  # axolotl's are objects, which also say how to read them.
        if isinstance(listed := rest.get(name), list) and len(listed) == 1 and isinstance(entry := listed[0], dict):
            rest[name] = entry.get("path")
            unmatched += [f"{name}.{key}: {value}" for key, value in entry.items() if key != "path"]
    if rest.get("warmup_steps") == 0 and "warmup_ratio" in rest:
        del rest["warmup_steps"]
    if rest.get("warmup_steps") == 1:  # Ours would take it as a share.
        unmatched.append(f"warmup_steps: {rest.pop('warmup_steps')}")
    for name, value in rest.items():
        if said.get(name) == value or (name in _METHOD_KEYS and method in ("lora", "qlora", "full")):
            continue
        try:
            key = _OURS[name]
            keys[key] = _checked(key, _CONVERTERS[key](value) if key in _CONVERTERS else value)
        except (KeyError, ValueError, TypeError, AttributeError, InputError):
            unmatched.append(f"{name}: {value}" if name in (*_OURS, *_METHOD_KEYS, *said) else name)
    keys["train.global_batch"] = keys.get("train.micro_batch", 1) * accumulated
    if "train.steps" in keys:  # There, as here, steps win.
        keys.pop("train.epochs", None)
    if "data.val" in keys or not keys.get("data.val_fraction"):
        keys.pop("data.val_fraction", None)
    uses_lora = method in ("lora", "qlora")
    recipe: Tree = {"defaults": [{"parallel": "auto"}, *([{"peft": method}] if uses_lora else []), "_self_"]}
    for key in (key for key in (*_NAMES, "train.global_batch") if key in keys and (uses_lora or key[:5] != "peft.")):
        recipe = merged(recipe, nested(key, keys[key]))
    return recipe, unmatched


def _number(value: Any, default: int) -> int:
    return value if isinstance(value, int) and value > 0 else default


def _checked(key: str, value: Any) -> Any:
    if kind_of(key) is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    check_value(key, value)
    return value


def _dataset(value: Any) -> str:
    """One file, or one id on the hub. LLaMA-Factory's own names stand for entries of another file."""
    (entry,) = value if isinstance(value, list) else [value]
    if _FILE.fullmatch(entry) and "#" not in entry and "," not in entry:
        return str(entry)
    if re.fullmatch(r"[\w.-]+/[\w.-]+", entry):
        return f"hf://datasets/{entry}"
    raise ValueError


def _names(value: Any) -> list[str]:
    names = value if isinstance(value, list) else re.split(r"[,\s]+", value.strip())
    if not all(re.fullmatch(r"[\w.-]+", name) for name in names):  # A pattern.
        raise ValueError
    return ["all-linear" if name == "all" else name for name in names]


def _share(value: Any) -> Any:
    if not 0 <= value < 1:  # A count of samples.
        raise ValueError
    return value


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "data.train": _dataset,
    "data.val": _dataset,
    "data.val_fraction": _share,
    "peft.targets": _names,
    "peft.modules_to_save": _names,
    "train.precision": {True: "bf16", "auto": "bf16", "bfloat16": "bf16", "float32": "fp32"}.__getitem__,
    "train.recompute": lambda value: "full" if value else "none",
}
