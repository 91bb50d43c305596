"""ms-swift, in an environment of its own. Its packing needs FlashAttention, and would change a step's samples."""

import json
import os
from pathlib import Path
from typing import Any

import qwen_vl_utils
from PIL import Image
from swift import SftArguments, sft_main
from swift.callbacks import callbacks_map
from swift.template import TEMPLATE_MAPPING
from torchvision.transforms.v2 import functional as vision
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from benchmarks.speed import trial as settings
from benchmarks.speed.trainer_peers import Clock, training_arguments
from benchmarks.speed.trial import Trial, Turns, serve

# Its names for the model and the template, by model_type.
_KINDS = {
    "qwen3_vl": ("qwen3_vl", "qwen3_vl"),
    "qwen3_vl_moe": ("qwen3_vl_moe", "qwen3_vl"),
    "llama4": ("llama4", "llama4"),
    "mllama": ("llama3_2_vision", "llama3_2_vision"),
}


def _match_the_processor(model: Path, template: str) -> None:
    """It has templates and image limits of its own, which must give the others' tokens and labels."""
    meta = TEMPLATE_MAPPING[template]
    if template == "qwen3_vl":
        size = json.loads((model / "processor_config.json").read_text())["image_processor"]["size"]
        os.environ["IMAGE_MIN_TOKEN_NUM"] = str(size["shortest_edge"] // 32**2)
        os.environ["IMAGE_MAX_TOKEN_NUM"] = str(size["longest_edge"] // 32**2)
        config = json.loads((model / "config.json").read_text())
        meta.template_cls.image_token_id = config["image_token_id"]
        meta.template_cls.video_token_id = config["video_token_id"]
        meta.suffix = ["<|im_end|>"]
    if template == "llama3_2_vision":  # With no system turn of dates.
        meta.prefix, meta.system_prefix = ["<|begin_of_text|>"], ["<|begin_of_text|>{{SYSTEM}}"]


def _resize_as_the_processor(model: Path) -> None:
    """It resizes with Pillow, whose other rounding sends some image tokens to other experts and so moves the loss."""
    size = json.loads((model / "processor_config.json").read_text())["image_processor"]["size"]

    def fetch_image(element: dict[str, Any], image_patch_size: int) -> Any:
        image = element["image"]
        shape = smart_resize(
            image.height, image.width, 2 * image_patch_size, size["shortest_edge"], size["longest_edge"]
        )
        return vision.to_pil_image(vision.resize(vision.pil_to_tensor(image), shape, Image.Resampling.BICUBIC))

    qwen_vl_utils.fetch_image = fetch_image


class _Clock(Clock):
    def on_train_begin(self, *details: Any, model: Any, **more: Any) -> None:
        """Llama 4's image processor returns bf16, which ms-swift hands to an fp32 model as it is."""
        for name, module in model.named_modules():
            if name.endswith("patch_embedding"):
                module.register_forward_pre_hook(lambda layer, pixels: pixels[0].to(next(layer.parameters()).dtype))
        super().on_train_begin(*details, model=model, **more)


def train(trial: Trial, turns: Turns) -> None:
    model_type, template = _KINDS[json.loads((Path(trial.model) / "config.json").read_text())["model_type"]]
    _match_the_processor(Path(trial.model), template)
    if model_type == "qwen3_vl_moe":
        _resize_as_the_processor(Path(trial.model))
    callbacks_map["clock"] = lambda *_: _Clock(trial, turns)
    tuning = {"tuner_type": "full", "freeze_parameters": trial.frozen}
    if trial.mode == "LoRA":
        tuning = {"tuner_type": "lora", "target_modules": [*trial.targets.values()], "lora_dropout": 0.0}
        tuning |= {"lora_rank": settings.LORA_RANK, "lora_alpha": settings.LORA_ALPHA}
    arguments = SftArguments(
        model=trial.model,
        model_type=model_type,
        template=template,
        check_model=False,
        torch_dtype="bfloat16" if trial.on_gpu and trial.mode == "LoRA" else "float32",
        fp16=False,
        attn_impl=trial.attention,
        freeze_vit=False,
        freeze_aligner=False,
        vit_gradient_checkpointing=False,
        dataset=[trial.data],
        split_dataset_ratio=0,
        dataset_shuffle=False,
        train_dataloader_shuffle=False,
        max_length=trial.seq_length,
        callbacks=["clock"],
        **tuning,
        **training_arguments(trial),
    )
    sft_main(arguments)


if __name__ == "__main__":
    serve(train)
